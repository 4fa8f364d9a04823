//! Has the kernel pass on stores to shared mappings. A child process asks it, because the daemon must
//! not use its own mount.

use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use twinlog_journal::ObjectId;

use super::processes;
use super::tree::Tree;

const POLL: Duration = Duration::from_millis(50);

impl Tree {
    /// False if some may be left.
    pub(super) fn flush_mappings(&self) -> bool {
        // The fence would refuse them, and the kernel would then drop them.
        if self.mount_device.get().is_none() || self.is_fenced() {
            return true;
        }
        let mut mapped = processes::mapped_objects(self.mount_device());
        mapped.retain(|&id| self.state.lock().catalog.get(id).is_some());
        mapped
            .into_iter()
            .all(|id| self.answers_syncs() && self.flush(id))
    }

    /// The child's sync waits for a backup, or for the next daemon, as any other does.
    fn answers_syncs(&self) -> bool {
        !self.awaits_restart()
            && !self
                .journals
                .receipts
                .iter()
                .flatten()
                .any(|receipts| receipts.is_stalled())
    }

    fn flush(&self, id: ObjectId) -> bool {
        let (mut sync, (done, ended)) = (Command::new("sync"), mpsc::channel());
        sync.arg("--")
            .arg(self.path(id))
            .stdin(Stdio::null())
            .stderr(Stdio::null());
        std::thread::spawn(move || {
            let status = sync
                .status()
                .inspect_err(|error| tracing::warn!("cannot run `sync`: {error}"));
            done.send(status.is_ok_and(|status| status.success()))
        });
        loop {
            match ended.recv_timeout(POLL) {
                Err(RecvTimeoutError::Timeout) if self.answers_syncs() => {}
                ended => return ended == Ok(true),
            }
        }
    }
}
