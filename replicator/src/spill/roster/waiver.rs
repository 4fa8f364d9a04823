//! Tells the operator's `--force` from the journal's own call for a copy.
//!
//! Both take the [`Brake`](crate::Brake) off. But the journal says nothing of what a backup has made by
//! itself, so only the operator can let that go unsaved.

use std::collections::HashSet;

use twinlog_journal::ObjectId;

use super::Roster;

/// Lasts for as long as the command runs. A copy that begins later is refused at `saved_limit` again.
pub struct Waiver<'a> {
    roster: &'a Roster,
    ids: Vec<ObjectId>,
}

impl Roster {
    /// Lets the copies of these objects, each named once, go on even if what they replace cannot be saved.
    /// [`WHOLE_STORE`](crate::WHOLE_STORE) stands for a copy of the whole store.
    pub fn waive_saving(&self, ids: &[ObjectId]) -> Waiver<'_> {
        self.waived.lock().extend(ids);
        Waiver {
            roster: self,
            ids: ids.to_vec(),
        }
    }

    pub fn is_saving_waived(&self, id: ObjectId) -> bool {
        self.waived.lock().contains(&id)
    }
}

impl Drop for Waiver<'_> {
    fn drop(&mut self) {
        // One pass, since a resync may name millions of files.
        let mut own: HashSet<_> = self.ids.iter().collect();
        self.roster.waived.lock().retain(|id| !own.remove(id));
    }
}
