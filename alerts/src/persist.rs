//! Keeps the outbox on the disk. Alerts go on without it, so none of its failures stops anything.

use std::path::PathBuf;
use std::time::Duration;

use parking_lot::MutexGuard;
use twinlog_config::LocalNode;
use twinlog_state::state_file;

use super::{Alerts, Outbox, Shared};

const RETRY: Duration = Duration::from_secs(5);

fn file(local: &LocalNode) -> PathBuf {
    local.state_dir.join("alerts.state")
}

pub(super) fn load(local: &LocalNode) -> Outbox {
    let file = file(local);
    let stored = state_file::load(&file).unwrap_or_else(|error| {
        let reason = match error {
            // The error's own message advises resetting the node, which this file does not call for.
            state_file::Error::Damaged(_) => format!("{} is damaged", file.display()),
            error => error.to_string(),
        };
        tracing::warn!(
            "earlier alerts are forgotten, and what is still wrong is raised again: {reason}"
        );
        None
    });
    stored.unwrap_or_default()
}

impl Alerts {
    /// Stores the outbox after each change, and retries while that fails. Runs until the process ends.
    pub(super) fn keep_storing(&self) {
        let file = file(&self.local);
        let mut has_failed = false;
        let mut shared = self.shared.lock();
        loop {
            let is_written = |shared: &mut Shared| shared.written == shared.version;
            if has_failed {
                self.changed.wait_while_for(&mut shared, is_written, RETRY);
            } else {
                self.changed.wait_while(&mut shared, is_written);
            }
            let outbox = shared.outbox.clone();
            let version = shared.version;
            has_failed = MutexGuard::unlocked(&mut shared, || {
                let saved = state_file::save(&file, &outbox);
                if !has_failed && let Err(error) = &saved {
                    tracing::warn!("{error}; alerts go on, but a restart may repeat some");
                }
                saved.is_err()
            });
            shared.written = version;
            self.changed.notify_all();
        }
    }
}
