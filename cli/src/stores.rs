//! Gives the daemon directories and PostgreSQL databases for its stores.

use std::collections::HashMap;
use std::io;
use std::os::fd::BorrowedFd;

use parking_lot::Mutex;
use twinlog_config::{GroupConfig, LocalNode};
use twinlog_daemon::systemd::fd_store;
use twinlog_daemon::{Checked, Fault, Stores};
use twinlog_files::Directory;
use twinlog_journal::Sequence;
use twinlog_postgres::{Database, GroupOptions, Target};
use twinlog_problems::Failure;
use twinlog_replicator::{SavedFile, Store, StoreKind, StoreSettings};

use crate::commands::{CheckRounds, save_journal};
use crate::offline::group_options;

#[derive(Default)]
pub struct RealStores {
    /// By their text. Each is read once, so that an edit of a service file moves no running daemon.
    targets: Mutex<HashMap<String, Target>>,
    checks: Mutex<CheckRounds>,
}

struct Systemd;

impl twinlog_files::FdStore for Systemd {
    fn put(&self, name: &str, descriptor: BorrowedFd<'_>) -> io::Result<()> {
        fd_store::put(name, descriptor)
    }

    fn remove(&self, name: &str) {
        fd_store::remove(name);
    }
}

impl RealStores {
    fn database_options(&self, group: &GroupConfig) -> Option<GroupOptions> {
        let text = &group.postgres.as_ref()?.text;
        let mut targets = self.targets.lock();
        let target = targets.entry(text.clone()).or_insert(text.parse().ok()?);
        Some(group_options(group, target.clone()))
    }
}

impl Stores for RealStores {
    fn make(
        &self,
        kind: StoreKind,
        groups: &[&GroupConfig],
        settings: StoreSettings,
    ) -> Box<dyn Store> {
        let checked = "the configuration has read where each store is";
        match kind {
            StoreKind::Files => Box::new(Directory::new(
                groups[0].path.clone().expect(checked),
                settings,
            )),
            StoreKind::Tables => {
                let options = groups
                    .iter()
                    .map(|group| self.database_options(group).expect(checked));
                Box::new(Database::new(settings, options.collect()))
            }
        }
    }

    fn save_journal(
        &self,
        local: &LocalNode,
        group: &str,
        after: Sequence,
        file: SavedFile<'_>,
    ) -> Result<(), Failure> {
        save_journal(local, group, after, file)
    }

    fn find_faults(&self, node: &Checked<'_>) -> Vec<Fault> {
        if node.is_thorough {
            return CheckRounds::default().find_faults(node);
        }
        self.checks.lock().find_faults(node)
    }

    fn use_fd_store(&self) -> Result<(), Failure> {
        twinlog_files::keep_mounts_in(Box::new(Systemd), fd_store::inherited()?);
        Ok(())
    }

    fn on_started(&self, takes_writes: bool) {
        if let Err(error) = twinlog_files::end_unclaimed_mounts(takes_writes) {
            tracing::warn!("{error}");
        }
    }
}
