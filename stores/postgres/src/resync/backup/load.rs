//! Loads whole tables from the primary.

use std::collections::HashMap;
use std::sync::mpsc::sync_channel;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use twinlog_journal::ObjectId;
use twinlog_replicator::{Alarm, Channel};

use crate::apply::owner;
use crate::apply::state::{BackupGroup, SessionKind};
use crate::catalog::Table;
use crate::client::Connection;
use crate::dialogue::{MOST_STREAMS, Manifest, ToBackup, unexpected};
use crate::threads::join;
use crate::{Error, Result};

const PROGRESS_EVERY: Duration = Duration::from_millis(500);

/// How many tables are read and loaded at once.
pub(super) fn copy_streams() -> usize {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    cores.clamp(2, MOST_STREAMS)
}

/// For a table's lasting failure within a copy of them all.
pub(super) fn cannot_copy(table: &Table) -> impl Fn(Error) -> Error {
    move |error| {
        error.on_rejection(|reason| {
            Error::Failed(format!("cannot copy {} ({reason})", table.object_name()))
        })
    }
}

/// Returns how many rows that was.
pub(super) fn load_rows(connection: &mut Connection, table: &Table, lines: &[u8]) -> Result<u64> {
    owner::load(connection, table, &table.copied(), lines).map_err(cannot_copy(table))
}

pub(crate) struct Load<'a> {
    pub(crate) manifest: &'a Manifest,
    pub(crate) channel: &'a mut Channel,
    pub(crate) progress: &'a Alarm,
}

impl<'a> Load<'a> {
    /// Hands `load` whole lines.
    pub(super) fn receive_rows(
        &mut self,
        mut load: impl FnMut(&'a Table, Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        let tables = &self.manifest.catalog.tables;
        let mut begun = HashMap::<ObjectId, Vec<u8>>::new();
        let mut bytes = 0;
        let mut shown_at = Instant::now();
        self.progress.update("copying rows from the primary");
        loop {
            let (id, piece) = match self.channel.receive()? {
                ToBackup::Rows(id, piece) => (id, piece),
                ToBackup::EndOfRows if begun.values().all(Vec::is_empty) => return Ok(()),
                _ => return Err(unexpected()),
            };
            bytes += piece.len();
            let lines = begun.entry(id).or_default();
            lines.extend_from_slice(&piece);
            if lines.ends_with(b"\n") {
                let table = tables.get(&id).ok_or_else(unexpected)?;
                load(table, std::mem::take(lines))?;
            }
            if shown_at.elapsed() >= PROGRESS_EVERY {
                shown_at = Instant::now();
                self.progress.update(&format!(
                    "copying from the primary: at table {} of {}, {} KiB so far; `twinlog wait` \
                     returns when it is done",
                    begun.len(),
                    tables.len(),
                    bytes >> 10
                ));
            }
        }
    }

    pub(super) fn load_in_parallel(&mut self, backup: &BackupGroup) -> Result<()> {
        let streams = copy_streams();
        let (pieces, to_load) = sync_channel::<(&Table, Vec<u8>)>(streams);
        // Taken away by the first loader that fails, which ends the others and the receiving.
        let to_load = Mutex::new(Some(to_load));
        let load_all = || {
            let mut connection = backup.connect()?;
            backup.register(&mut connection, SessionKind::Apply)?;
            // The copy's last commit makes all of these durable.
            connection.run("SET synchronous_commit = off")?;
            let mut arriving = std::iter::from_fn(|| to_load.lock().as_ref()?.recv().ok());
            arriving
                .try_for_each(|(table, lines)| load_rows(&mut connection, table, &lines).map(drop))
        };
        std::thread::scope(|scope| {
            let loader = || load_all().inspect_err(|_| *to_load.lock() = None);
            let loaders: Vec<_> = (0..streams).map(|_| scope.spawn(loader)).collect();
            let received = self.receive_rows(move |table, lines| {
                pieces.send((table, lines)).map_err(|_| Error::Interrupted)
            });
            // Rows cannot be handed over only if a loader has failed, so its error comes first.
            loaders.into_iter().try_for_each(join)?;
            received
        })
    }
}
