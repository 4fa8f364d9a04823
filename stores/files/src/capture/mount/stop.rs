//! Ends capture so that the next daemon can go on from the same entry.
//!
//! First the mount stops taking changes. Then the catalog is stored, and last the record of a clean stop.

use std::time::Duration;

use super::stranded::Users;
use super::{LAST_CALLS, MountCapture};
use crate::Error;
use crate::capture::checkpointer::Checkpointer;
use crate::capture::method::CaptureMethod;
use crate::capture::notification::Notification;
use crate::capture::state::CLOCK_TICK_NANOS;

impl MountCapture {
    pub(super) fn end_capture(&self, checkpointer: &mut Checkpointer) -> Result<(), Error> {
        let Self { tree, mounted, .. } = self;
        let is_working = self.is_working();
        self.placement.expect_removal();
        if is_working {
            tree.flush_mappings();
            self.take_changes();
        }
        let mut record = || {
            if !is_working {
                return Ok(());
            }
            tree.state.lock().is_closed = true;
            let_the_clock_move_on();
            // Telling the kernel of them could wait for a call that is being held.
            if self.bypasses.has_seen_changes() {
                tree.state.lock().distrust();
            }
            checkpointer.take(tree)?;
            self.record_clean_stop(checkpointer);
            Ok(())
        };
        if tree.awaits_restart() {
            // The mount is served until the process ends, and the kernel then sends these calls again.
            tree.hold_changes_for_good();
            record().unwrap_or_else(warn_of_resync);
            Ok(())
        } else if tree.is_fenced() {
            let recorded = record();
            // A handover relies on the checkpoint.
            mounted.give_way(tree.handles.root()).and(recorded)
        } else if is_working {
            self.uncover(checkpointer)
        } else {
            mounted.detach()
        }
    }

    /// Leaves the plain directory to the application.
    fn uncover(&self, checkpointer: &mut Checkpointer) -> Result<(), Error> {
        let tree = &self.tree;
        self.cut_off_users();
        let_the_clock_move_on();
        self.take_changes();
        // It vouches for the time up to now, which no later one can if the plain directory is written.
        let mut recorded = checkpointer.take(tree);
        if recorded.is_ok() {
            tree.state.lock().begin_downtime(checkpointer.trusted_until);
        }
        tree.expect_uncovering(&self.bypasses.monitor);
        let detached = self.mounted.detach();
        std::thread::sleep(LAST_CALLS);
        tree.set_fenced(true);
        tree.state.lock().is_closed = true;
        let_the_clock_move_on();

        // A last call may have hidden a change to the plain directory. Both are newer than the first checkpoint.
        if recorded.is_ok() && !self.bypasses.has_seen_changes() {
            recorded = checkpointer.take(tree);
        }
        recorded.map_or_else(warn_of_resync, |()| self.record_clean_stop(checkpointer));
        detached
    }

    fn record_clean_stop(&self, checkpointer: &Checkpointer) {
        let tree = &self.tree;
        let stop =
            tree.between_changes(|| tree.state.lock().clean_stop(checkpointer.trusted_until));
        if let Some(stop) = stop.filter(|_| !tree.disk_failed.is_raised()) {
            stop.store(&self.state_directory);
        }
    }

    /// Once the daemon is gone, the kernel would go on taking stores to the pages that it has, and could
    /// never write them. So those are written and dropped now, and none is read again: a later store faults.
    fn cut_off_users(&self) {
        let device = self.tree.mount_device();
        let users = Users::find(|hold| hold.device == device);
        let Some(advice) = users.advice(&self.tree.dir_lock.path) else {
            return;
        };
        tracing::warn!("{advice}");
        self.tree.kernel.lock().revoked = users.written.iter().copied().collect();
        self.mounted.invalidate(users.objects.iter().map(|&id| {
            if users.written.contains(&id) {
                Notification::drop_pages(id)
            } else {
                // No other file can then be opened from this directory.
                Notification::drop_attributes(id)
            }
        }));
    }
}

/// File times come from a coarse clock. Once that has moved on, any further change shows in them.
fn let_the_clock_move_on() {
    std::thread::sleep(Duration::from_nanos(CLOCK_TICK_NANOS as u64));
}

fn warn_of_resync(error: Error) {
    tracing::warn!("{error}; after the next start, recent changes are compared again");
}
