//! Tells the operator's `--force` from the journal's own call for a copy.
//!
//! Both take the [`DeleteGuard`](crate::DeleteGuard) off. But the journal says nothing of what a backup has made by
//! itself, so only the operator can let that go unsaved.

use std::collections::HashSet;

use twinlog_journal::ObjectId;

use super::SyncStates;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Waived {
    Object(ObjectId),
    Store,
    /// A resync of the store may delete most of it, but saves what it destroys.
    Brake,
}

/// Lasts for as long as the command runs. A copy that begins later may meet a primary that has lost its data
/// since, so it is guarded again, and is refused at `saved_limit`.
pub struct Waiver<'a> {
    states: &'a SyncStates,
    copies: Vec<Waived>,
}

impl SyncStates {
    /// Lets these copies, each named once, go on even if what they replace cannot be saved.
    pub fn waive_saving(&self, copies: impl IntoIterator<Item = Waived>) -> Waiver<'_> {
        let copies: Vec<_> = copies.into_iter().collect();
        self.waived.lock().extend(&copies);
        Waiver {
            states: self,
            copies,
        }
    }

    pub fn is_saving_waived(&self, copy: Waived) -> bool {
        self.waived.lock().contains(&copy)
    }
}

impl Drop for Waiver<'_> {
    fn drop(&mut self) {
        // One pass, since a resync may name millions of files.
        let mut own: HashSet<_> = self.copies.iter().collect();
        self.states.waived.lock().retain(|copy| !own.remove(copy));
        for &copy in &self.copies {
            self.states.withdraw_force(copy);
        }
    }
}
