//! Stores the catalog, so that the next start copies only what has changed since.

use std::sync::Arc;
use std::time::{Duration, Instant};

use twinlog_replicator::{Alarm, Code, Problems};

use super::tree::Tree;
use crate::Error;
use crate::catalog_file::CatalogFile;
use crate::error::Context;

const JOURNAL_WAIT: Duration = Duration::from_secs(2);

pub(super) struct Checkpoints {
    pub(super) file: CatalogFile,
    pub(super) last: Instant,
    disk: Arc<DiskHealth>,
}

/// Linux reports a failed write just once, and forgets the data. So the alarm lasts for as long as the daemon.
pub(super) struct DiskHealth(Alarm);

impl DiskHealth {
    pub(super) fn new(problems: &Problems) -> Arc<Self> {
        Arc::new(Self(problems.alarm(Code::DiskFailed)))
    }

    pub(super) fn sync(&self, tree: &Tree) -> Result<(), Error> {
        let path = &tree.claim.path;
        let root = tree.handles.root().reader().context("open", path)?;
        rustix::fs::syncfs(root).map_err(|cause| {
            let error = Error::DiskFailed {
                path: path.clone(),
                cause: cause.into(),
            };
            self.0.raise(error.to_string());
            error
        })
    }
}

impl Checkpoints {
    pub(super) fn new(file: CatalogFile, disk: Arc<DiskHealth>) -> Self {
        let last = Instant::now();
        Self { file, last, disk }
    }

    /// The rows are taken first, so that no stored version is newer than what is on disk, or
    /// bears a number that the journal could give out again.
    pub(super) fn take(&mut self, tree: &Tree) -> Result<(), Error> {
        self.last = Instant::now();
        let notes = tree.survival.as_ref().map(|survival| &survival.notes);
        let settled_until = tree.objects.settled_until();
        let (mut header, rows, noted) = {
            let _no_change_half_done = tree.names.write();
            let mut state = tree.state.lock();
            tree.kernel.lock().synced.clear();
            (
                state.header(),
                state.catalog.take_unsaved(),
                notes.map(|notes| (notes, notes.end())),
            )
        };
        // A slow write that is still under way is in no version, whatever ctime the catalog has.
        header.trusted_until = header.trusted_until.min(settled_until);
        let appenders = &tree.journals.appenders;
        let written: Vec<_> = appenders
            .iter()
            .map(|appender| appender.written())
            .collect();
        let mut store = || {
            self.disk.sync(tree)?;
            if !appenders
                .iter()
                .zip(&written)
                .all(|(appender, &written)| appender.wait_durable(written, JOURNAL_WAIT))
            {
                return Err(Error::JournalStuck);
            }
            self.file.store(&header, &rows)?;
            noted.inspect(|(notes, end)| notes.discard_before(*end, header.last_id()));
            Ok(())
        };
        store().inspect_err(|_| {
            let ids = rows.iter().map(|(id, _)| id);
            tree.state.lock().catalog.unsaved().extend(ids);
        })
    }
}
