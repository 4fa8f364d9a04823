//! Decides whether an error means a retry, a held object, a resync or an alarm. A store that can go on past
//! one object's failure holds that object itself, and returns no error.

use twinlog_journal::Error as JournalError;

use super::machine::{Applier, LONGEST_RETRY, State, Wait};
use crate::status::Blocked;
use crate::{DeleteGuard, Error};

impl Applier {
    /// Whatever the error, the replica is recovered or resynced before it is used again.
    pub(super) fn on_error(&mut self, error: Error) -> Wait {
        self.state = State::Recovering;
        let position = self.position();
        let shared = self.shared.clone();
        let group = &shared.uplink.settings.name;
        let blocked = match error {
            // A pause or a stop may be its cause. If not, it comes again.
            _ if shared.cancel.check().is_err() => return Wait::Nothing,
            Error::Cancelled => return Wait::Nothing,
            Error::Journal(JournalError::Damaged(damage)) => {
                shared.uplink.report_damage(&damage);
                let cut = shared.uplink.journal.cut_at(&damage);
                return cut.map_or_else(|error| self.on_error(error.into()), |()| Wait::Nothing);
            }
            Error::Object { id, name, reason } => {
                shared.states.hold(id, name, reason, true);
                let held = shared.states.sync();
                return held.map_or_else(|error| self.on_error(error), |()| Wait::Nothing);
            }
            // A second time at the same place, the recovery has not helped.
            Error::Drifted(reason) if self.drifted_at.replace(position) != Some(position) => {
                tracing::warn!("group {group}: the store has drifted, and is checked: {reason}");
                return Wait::Nothing;
            }
            Error::Outdated(reason) => {
                tracing::info!("group {group}: {reason}");
                self.begin_resync(DeleteGuard::Off);
                return Wait::Nothing;
            }
            Error::Mismatch(reason) => {
                let objects = shared.kind.objects();
                let message = format!("{reason}; the {objects} are copied from the primary again");
                self.mismatched.raise(message);
                self.begin_resync(DeleteGuard::On);
                return self.back_off();
            }
            Error::Guarded(reason) => {
                let reason = format!("a resync is refused: {reason}");
                self.failed.raise(reason.clone());
                shared.states.note_store_resync(DeleteGuard::On);
                self.state = State::Resyncing;
                self.has_failed = true;
                Blocked::Guarded(reason)
            }
            Error::Unavailable(reason) => {
                self.down
                    .raise(format!("apply waits: {reason}. Nothing is skipped"));
                self.retry = self.retry.min(LONGEST_RETRY / 10);
                Blocked::Failed(reason)
            }
            error => {
                self.has_failed = true;
                self.failed.raise(format!(
                    "apply has stopped: {error}. No entry is skipped, and it goes on once that is \
                     mended"
                ));
                Blocked::Failed(format!("apply has stopped: {error}"))
            }
        };
        self.publish(|status| status.blocked = Some(blocked));
        self.back_off()
    }
}
