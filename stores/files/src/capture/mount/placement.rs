//! Checks that the application's paths still lead to the mount.

use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use twinlog_replicator::{Alarm, Code, Problems};

use super::bypasses::WHOLE_TREE;
use super::session::Mounted;
use crate::capture::tree::CapturedTree;
use crate::disk::dir_lock;
use crate::disk::mounts::{MountTable, TableWatch};
use crate::processes::Process;

struct LastCheck {
    table: TableWatch,
    has_inner_mount: bool,
    /// True until a look says otherwise.
    may_be_hidden: bool,
}

pub(super) struct PlacementCheck {
    last: Mutex<LastCheck>,
    is_removal_expected: AtomicBool,
    unmounted: Alarm,
    /// The same, by a code that a cluster manager can act on.
    lost: Alarm,
    inner_mount: Alarm,
    hidden: Alarm,
}

impl PlacementCheck {
    pub(super) fn new(problems: &Problems) -> Self {
        let last = LastCheck {
            table: TableWatch::default(),
            has_inner_mount: false,
            may_be_hidden: true,
        };
        Self {
            last: Mutex::new(last),
            is_removal_expected: AtomicBool::new(false),
            unmounted: problems.alarm(Code::Unprotected),
            lost: problems.alarm(Code::MountLost),
            inner_mount: problems.alarm(Code::Unprotected),
            hidden: problems.alarm(Code::Unprotected),
        }
    }

    /// For a stop, which takes the mount away while other threads still ask about it.
    pub(super) fn expect_removal(&self) {
        self.is_removal_expected.store(true, Ordering::SeqCst);
    }

    /// While the mount is out of place, changes can go around it.
    pub(super) fn is_in_place(&self, tree: &CapturedTree, mounted: &Mounted) -> bool {
        if mounted.is_in_place() {
            self.unmounted.clear();
            self.lost.clear();
            return true;
        } else if self.is_removal_expected.load(Ordering::SeqCst) {
            return false;
        }
        tree.state.lock().ensure_rescan();
        self.lost.raise(format!(
            "twinlog's mount is no longer on {}; restart the daemon",
            tree.dir_lock.path.display()
        ));
        self.unmounted.raise_about(
            WHOLE_TREE,
            format!(
                "twinlog's mount on {} was removed or covered, so changes are not captured; \
                 restart the daemon",
                tree.dir_lock.path.display()
            ),
        );
        false
    }

    /// False while something is mounted within the directory. What is written there is on another disk.
    pub(super) fn is_uncovered(&self, tree: &CapturedTree, mounted: &Mounted) -> bool {
        let mut last = self.last.lock();
        if let Some(table) = last.table.if_changed() {
            mounted.follow_flags();
            let found = dir_lock::require_one_file_system(&table, &tree.dir_lock.path);
            last.has_inner_mount = found.is_err();
            match found {
                Ok(()) => self.inner_mount.clear(),
                Err(error) => self.inner_mount.raise_about(WHOLE_TREE, error.to_string()),
            }
        }
        !last.has_inner_mount
    }

    /// False if no other process sees the mount.
    pub(super) fn check_namespace(&self, tree: &CapturedTree) -> bool {
        let mut last = self.last.lock();
        last.may_be_hidden = last.may_be_hidden && is_hidden(tree.mount_device());
        if !last.may_be_hidden {
            self.hidden.clear();
            return true;
        }
        self.hidden.raise_about(
            WHOLE_TREE,
            format!(
                "the daemon has a mount namespace of its own, so no other process sees its mount \
                 on {}. Start it without one: in its unit, remove settings such as PrivateTmp=, \
                 ProtectSystem= and ReadWritePaths=",
                tree.dir_lock.path.display()
            ),
        );
        false
    }
}

/// Whether the daemon is alone in its namespace, and whoever started it lacks its mount.
fn is_hidden(mount_device: u64) -> bool {
    let own = Process::own();
    let Some((namespace, parent)) = own.mount_namespace().zip(own.parent()) else {
        return false;
    };
    // A namespace that is kept in a file is there for others to enter.
    let has_access = |table: MountTable| {
        table
            .iter()
            .any(|mount| mount.device == mount_device || mount.root == namespace)
    };
    let shares_it =
        |process: Process| process.has_thread_in(&namespace) && process.parent() != Some(own);
    !parent.has_thread_in(&namespace)
        && parent.mount_namespace().is_some()
        && !parent.mounts().is_none_or(has_access)
        && !Process::others().any(shares_it)
}
