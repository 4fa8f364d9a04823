//! Stores the catalog, so that the next start copies only what has changed since.
//!
//! A stored catalog is never ahead of the disk or of the journal: its rows are taken, then both of those are
//! made durable, and only then are the rows written.

use std::time::{Duration, Instant};

use twinlog_journal::{Appender, Timestamp};

use super::tree::CapturedTree;
use crate::Error;
use crate::catalog::file::CatalogFile;
use crate::error::Context;

const JOURNAL_WAIT: Duration = Duration::from_secs(2);

pub(crate) struct Checkpointer {
    pub(super) file: CatalogFile,
    pub(super) last: Instant,
    /// That of the header which it last stored.
    pub(super) trusted_until: Timestamp,
}

impl CapturedTree {
    pub(crate) fn sync_disk(&self) -> Result<(), Error> {
        let path = &self.dir_lock.path;
        let root = self.handles.root().reader().context("open", path)?;
        rustix::fs::syncfs(root).map_err(|cause| {
            let error = Error::DiskFailed {
                path: path.clone(),
                cause: cause.into(),
            };
            self.disk_failed.raise(error.to_string());
            error
        })
    }
}

impl Checkpointer {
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
        let id_log = tree.handoff.as_ref().map(|handoff| &handoff.id_log);
        let logged = id_log.map(|id_log| (id_log, id_log.end()));
        drop((state, no_change_half_done));
        // A slow write that is still under way is in no version, whatever ctime the catalog has.
        header.trusted_until = header.trusted_until.min(settled_until);
        let written: Vec<_> = tree.journals.all().map(Appender::written).collect();
        let mut store = || {
            tree.sync_disk()?;
            for (journal, &written) in tree.journals.all().zip(&written) {
                if !journal.wait_durable(written, JOURNAL_WAIT) {
                    return Err(Error::JournalStuck);
                }
            }
            self.file.store(&header, &rows)?;
            self.trusted_until = header.trusted_until;
            if let Some((id_log, end)) = logged {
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
