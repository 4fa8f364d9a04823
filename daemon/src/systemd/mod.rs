//! What the daemon and systemd tell each other. With no systemd, all of it does nothing.

pub mod fd_store;
mod record;
mod unit;

use std::sync::Arc;
use std::time::Duration;

use sd_notify::NotifyState;
use tokio::signal::unix::{Signal, SignalKind, signal};
use twinlog_problems::Failure;

pub use self::record::Record;
pub use self::unit::stays_down;
use crate::status::Status;
use crate::{Daemon, Setup};

const REPORT_EVERY: Duration = Duration::from_secs(1);

pub(crate) struct Service {
    /// Present in one of twinlog's own units.
    record: Option<Record>,
    restart: Signal,
}

/// systemd notices for itself if it does not hear from the daemon.
fn tell(news: &[NotifyState<'_>]) {
    let _ = sd_notify::notify(news);
}

/// The unit of twinlog's that runs this process.
pub(crate) fn own_unit() -> Option<String> {
    std::env::var_os("NOTIFY_SOCKET").and(std::env::var("TWINLOG_UNIT").ok())
}

/// For a unit other than the daemon's.
pub fn tell_ready() {
    tell(&[NotifyState::Ready]);
}

impl Service {
    /// To be called before any store is opened, and any program is run.
    pub(crate) fn join(Setup { local, stores, .. }: &Setup) -> Result<Self, Failure> {
        let restart = signal(SignalKind::user_defined2())
            .map_err(|cause| Failure::failed(format!("cannot catch signals: {cause}")))?;
        let record = own_unit().map(|unit| Record::of(&unit)).transpose()?;
        // A descriptor that is kept hangs the application, unless something releases it when no daemon comes.
        if let Some(record) = &record {
            stores.use_fd_store()?;
            record.note_start(local);
        }
        Ok(Self { record, restart })
    }

    /// The stores have started. Reports on the daemon from now on.
    pub(crate) fn ready(&self, daemon: &Arc<Daemon>) {
        daemon.stores.on_started(daemon.role().takes_writes());
        self.record
            .iter()
            .for_each(|record| record.note_ready(&daemon.local));
        if std::env::var_os("NOTIFY_SOCKET").is_some() {
            tell(&[
                NotifyState::Ready,
                NotifyState::Status(&Status::of(daemon).headline()),
            ]);
            tokio::spawn(report(Arc::clone(daemon)));
        }
    }

    /// Returns at SIGUSR2, which is how the unit stops a daemon that it starts again at once.
    pub(crate) async fn until_restart(&mut self) {
        self.restart.recv().await;
    }
}

/// A status needs the runtime and every group, so a daemon that gives one is not stuck.
async fn report(daemon: Arc<Daemon>) {
    let every =
        sd_notify::watchdog_enabled().map_or(REPORT_EVERY, |timeout| REPORT_EVERY.min(timeout / 4));
    while daemon.require_running().is_ok() {
        tell(&[
            NotifyState::Watchdog,
            NotifyState::Status(&Status::of(&daemon).headline()),
        ]);
        tokio::time::sleep(every).await;
    }
}
