//! Stores the catalog, so that the next start copies only what has changed since.

use std::sync::Arc;
use std::time::{Duration, Instant};

use twinlog_journal::Appender;
use twinlog_replicator::{Alarm, Code, Problems};

use super::tree::CapturedTree;
use crate::Error;
use crate::catalog::file::CatalogFile;
use crate::error::Context;

const JOURNAL_WAIT: Duration = Duration::from_secs(2);

pub(crate) struct Checkpointer {
    pub(super) file: CatalogFile,
    pub(super) last: Instant,
    disk: Arc<DiskHealth>,
}

/// Linux reports a failed write just once, and forgets the data. So the alarm lasts for as long as the daemon.
pub(crate) struct DiskHealth(Alarm);

impl DiskHealth {
    pub(super) fn new(problems: &Problems) -> Arc<Self> {
        Arc::new(Self(problems.alarm(Code::DiskFailed)))
    }

    pub(crate) fn sync(&self, tree: &CapturedTree) -> Result<(), Error> {
        let path = &tree.dir_lock.path;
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

impl Checkpointer {
    pub(super) fn new(file: CatalogFile, disk: Arc<DiskHealth>) -> Self {
        let last = Instant::now();
        Self { file, last, disk }
    }

    /// The rows are taken first, so that no stored version is newer than what is on disk, or
    /// bears a number that the journal could give out again.
    pub(crate) fn take(&mut self, tree: &CapturedTree) -> Result<(), Error> {
        self.last = Instant::now();
        let settled_until = tree.objects.settled_until();
        let no_change_half_done = tree.names.write();
        let mut state = tree.state.lock();
        tree.kernel.lock().synced.clear();
        let mut header = state.header();
        let rows = state.catalog.take_unsaved();
        let noted = tree
            .handoff
            .as_ref()
            .map(|it| (&it.id_log, it.id_log.end()));
        drop((state, no_change_half_done));
        // A slow write that is still under way is in no version, whatever ctime the catalog has.
        header.trusted_until = header.trusted_until.min(settled_until);
        let written: Vec<_> = tree.journals.all().map(Appender::written).collect();
        let mut store = || {
            self.disk.sync(tree)?;
            for (journal, &written) in tree.journals.all().zip(&written) {
                if !journal.wait_durable(written, JOURNAL_WAIT) {
                    return Err(Error::JournalStuck);
                }
            }
            self.file.store(&header, &rows)?;
            if let Some((id_log, end)) = noted {
                id_log.discard_before(end, header.last_id());
            }
            Ok(())
        };
        store().inspect_err(|_| {
            let ids = rows.iter().map(|(id, _)| id);
            tree.state.lock().catalog.unsaved().extend(ids);
        })
    }
}
