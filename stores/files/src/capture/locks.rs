//! One lock for each object, so that a slow change to one file holds up no other.
//!
//! Every change to an object's bytes or attributes holds its lock from before it touches the disk
//! until it is journaled. So the locks that are held also tell which changes are under way.

use foldhash::HashMap;
use parking_lot::{Condvar, Mutex};
use twinlog_journal::{ObjectId, Timestamp};

#[derive(Default)]
pub(crate) struct ObjectLocks {
    table: Mutex<LockTable>,
    released: Condvar,
}

#[derive(Default)]
struct LockTable {
    held: HashMap<ObjectId, HeldLock>,
    /// How many locks have ever been taken.
    taken: u64,
}

struct HeldLock {
    /// Its place in the order in which locks were taken.
    number: u64,
    since: Timestamp,
}

pub(crate) struct ObjectGuard<'a> {
    locks: &'a ObjectLocks,
    id: ObjectId,
}

impl ObjectLocks {
    pub(crate) fn lock(&self, id: ObjectId) -> ObjectGuard<'_> {
        let mut table = self.table.lock();
        self.released
            .wait_while(&mut table, |table| table.held.contains_key(&id));
        table.taken += 1;
        let hold = HeldLock {
            number: table.taken,
            since: Timestamp::now(),
        };
        table.held.insert(id, hold);
        ObjectGuard { locks: self, id }
    }

    /// Waits for the locks that are held now. Later ones are neither held up nor waited for.
    pub(super) fn wait_for_holders(&self) {
        let mut table = self.table.lock();
        let last = table.taken;
        self.released.wait_while(&mut table, |table| {
            table.held.values().any(|hold| hold.number <= last)
        });
    }

    /// Every change that began before this time has been journaled.
    pub(super) fn settled_until(&self) -> Timestamp {
        let table = self.table.lock();
        let starts = table.held.values().map(|hold| hold.since);
        starts.fold(Timestamp::now(), Timestamp::min)
    }
}

impl Drop for ObjectGuard<'_> {
    fn drop(&mut self) {
        self.locks.table.lock().held.remove(&self.id);
        self.locks.released.notify_all();
    }
}
