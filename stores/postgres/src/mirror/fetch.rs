//! The backup's half of a copy.
//!
//! A first copy loads its rows in parallel, and is begun again if it is cut short. A later one is
//! one transaction, so the old copy stays whole until the new one is. It replaces the schema only
//! if that has changed.

use std::collections::HashMap;
use std::sync::mpsc::sync_channel;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use twinlog_journal::ObjectId;
use twinlog_replicator::state_file::decode;
use twinlog_replicator::{Alarm, Channel, Level, Record};

use super::session::{refresh, set_sequences, store_record};
use super::{Setup, database, guard};
use crate::Error;
use crate::catalog::{Installed, SENDS_GENERATED, Table, own_name};
use crate::client::{Connection, identifier, literal};
use crate::copy::{Manifest, Piece};
use crate::error::protocol;
use crate::narrator::remember_names;

type Fallible<T> = Result<T, twinlog_replicator::Error>;

const PROGRESS_EVERY: Duration = Duration::from_millis(500);
const FENCE: &str = include_str!("../sql/fence.sql");
/// By their names here, since the primary's may have changed while it listed them.
const NOTE_OBJECTS: &str = "UPDATE twinlog.node SET objects = \
    ARRAY(SELECT name FROM twinlog.objects() WHERE (classid, objid) NOT IN (TABLE pg_temp.twinlog_kept))";

/// `trusts_schema` is false if the backup's may have been tampered with.
pub(super) fn fetch(
    setup: &Setup,
    trusts_schema: &mut bool,
    channel: &mut Channel,
    progress: &Alarm,
) -> Fallible<()> {
    channel.send(&setup.settings.copy_streams)?;
    progress.update(
        "the primary is taking a snapshot of its tables, for which it waits out open transactions",
    );
    let manifest = receive_manifest(channel)?;
    let mut connection = database::prepare(setup, &manifest)?;
    let installed = guard::require_own_database(setup, &mut connection)?;
    connection.run(&(Installed::script("backup", &setup.settings.group, &setup.token) + FENCE))?;
    super::end_earlier_sessions(&mut connection)?;

    let digest = blake3::Hasher::new()
        .update(manifest.before_rows.as_bytes())
        .update(manifest.after_rows.as_bytes())
        .finalize();
    let (digest, earlier) = (
        digest.to_string(),
        installed.and_then(|installed| installed.schema_digest),
    );
    let keeps_schema = *trusts_schema && earlier.as_ref() == Some(&digest);
    let mut copy = Copy {
        manifest: &manifest,
        channel,
        progress,
    };
    let mut load = || {
        let (database, owner) = (
            identifier(&setup.settings.target.database()),
            &manifest.owner,
        );
        connection.run(&format!(
            "BEGIN; ALTER DATABASE {database} OWNER TO {owner}"
        ))?;
        if !keeps_schema {
            progress.update("replacing the schema, for which it waits out the backup's readers");
            replace_schema(&mut connection, &manifest)?;
        }
        // In a new schema too, since an extension may have filled its tables.
        let tables = manifest.catalog.tables.values();
        connection.run(&String::from_iter(
            tables.map(|table| format!("DELETE FROM ONLY {};", table.sql_name)),
        ))?;
        if earlier.is_some() {
            copy.receive_rows(|table, lines| load_rows(&mut connection, table, &lines))?;
        } else {
            connection.run("COMMIT")?;
            copy.load_in_parallel(setup)?;
            connection.run("BEGIN")?;
        }
        if !keeps_schema {
            progress.update("building indexes and constraints");
            connection.run(&manifest.after_rows)?;
            if connection.version >= SENDS_GENERATED {
                let name = own_name(&setup.settings.group);
                connection.run(&format!(
                    "ALTER PUBLICATION {name} SET (publish_generated_columns = stored)"
                ))?;
            }
            connection.run(NOTE_OBJECTS)?;
        }
        Fallible::Ok(finish(&mut connection, &manifest, &digest)?)
    };
    let loaded = load();
    // If only the rows were refused, the schema here is not what it was.
    *trusts_schema = !matches!(loaded, Err(twinlog_replicator::Error::Store(_)))
        && (*trusts_schema || loaded.is_ok());
    loaded?;
    Ok(remember_names(
        &setup.settings.state_directory,
        &manifest.catalog,
    )?)
}

fn receive_manifest(channel: &mut Channel) -> Fallible<Manifest> {
    let mut bytes = Vec::new();
    loop {
        match channel.receive()? {
            Piece::Manifest(piece) if piece.is_empty() => {
                return decode(&bytes).ok_or_else(Channel::unexpected);
            }
            Piece::Manifest(piece) => bytes.extend_from_slice(&piece),
            _ => return Err(Channel::unexpected()),
        }
    }
}

fn replace_schema(connection: &mut Connection, manifest: &Manifest) -> Result<(), Error> {
    let names = Vec::from_iter(manifest.objects.iter().map(|name| literal(name)));
    let objects = format!("ARRAY[{}]::text[]", names.join(", "));
    guard::require_no_namesake(connection, &objects)?;
    connection.run(&format!(
        "SELECT twinlog.drop_objects((SELECT objects FROM twinlog.node) || {objects}); UPDATE twinlog.node SET objects = {objects}"
    ))?;
    connection
        .run("CREATE TEMP TABLE twinlog_kept AS SELECT classid, objid FROM twinlog.objects()")?;
    connection.run(include_str!("../sql/reset_rights.sql"))?;
    connection.run(&manifest.before_rows)?;
    connection.run(NOTE_OBJECTS)?;
    connection.run(FENCE).map(drop)
}

fn load_rows(connection: &mut Connection, table: &Table, lines: &[u8]) -> Result<(), Error> {
    let loaded = connection.copy_in(&format!("COPY {} FROM STDIN", table.with_columns()), lines);
    loaded.map(drop).map_err(|error| {
        error.on_rejection(|reason| {
            Error::Failed(format!(
                "cannot copy table:{} ({reason})",
                table.name.escape_debug()
            ))
        })
    })
}

/// One view may need another, and one that cannot be computed must not hold up the tables.
fn refresh_views(connection: &mut Connection, manifest: &Manifest) -> Result<(), Error> {
    let (catalog, mut stale) = (&manifest.catalog, manifest.populated_views.clone());
    for &view in &stale {
        refresh(connection, catalog, view, false)?;
    }
    loop {
        let mut failed = Vec::new();
        for &view in &stale {
            match connection.attempt(|connection| refresh(connection, catalog, view, true)) {
                Err(error @ Error::Server { .. }) if !error.is_transient() => {
                    failed.push((view, error))
                }
                other => other?,
            }
        }
        if failed.len() == stale.len() {
            for (view, error) in failed {
                tracing::warn!(
                    "the materialized view {} is left unpopulated: {error}",
                    catalog.others[&view]
                );
            }
            return Ok(());
        }
        stale = failed.into_iter().map(|(view, _)| view).collect();
    }
}

fn finish(connection: &mut Connection, manifest: &Manifest, digest: &str) -> Result<(), Error> {
    let catalog = &manifest.catalog;
    // Apply's plans rely on statistics.
    connection.run("ANALYZE")?;
    refresh_views(connection, manifest)?;
    let record = Record::whole(Level {
        stamp: manifest.stamp,
        needed_after: manifest.as_of,
        position: manifest.as_of,
    });
    connection.run(&format!(
        "{} UPDATE twinlog.node SET schema_digest = '{digest}', catalog = {}; DELETE FROM twinlog.applied; {} COMMIT",
        set_sequences(catalog, manifest.sequences.iter().copied()),
        literal(&serde_json::to_string(catalog).map_err(protocol)?),
        store_record(&record)
    ))?;
    Ok(())
}

struct Copy<'a> {
    manifest: &'a Manifest,
    channel: &'a mut Channel,
    progress: &'a Alarm,
}

impl<'a> Copy<'a> {
    /// Hands `load` whole lines.
    fn receive_rows(
        &mut self,
        mut load: impl FnMut(&'a Table, Vec<u8>) -> Result<(), Error>,
    ) -> Fallible<()> {
        let (tables, mut begun) = (
            &self.manifest.catalog.tables,
            HashMap::<ObjectId, Vec<u8>>::new(),
        );
        let (mut bytes, mut shown_at) = (0, Instant::now());
        self.channel.send(&())?;
        self.progress.update("copying rows from the primary");
        loop {
            let (id, piece) = match self.channel.receive()? {
                Piece::Rows(id, piece) => (id, piece),
                Piece::End if begun.values().all(Vec::is_empty) => return Ok(()),
                _ => return Err(Channel::unexpected()),
            };
            bytes += piece.len();
            let lines = begun.entry(id).or_default();
            lines.extend_from_slice(&piece);
            if lines.ends_with(b"\n") {
                load(
                    tables.get(&id).ok_or_else(Channel::unexpected)?,
                    std::mem::take(lines),
                )?;
            }
            if shown_at.elapsed() >= PROGRESS_EVERY {
                shown_at = Instant::now();
                self.progress.update(&format!(
                    "copying from the primary: at table {} of {}, {} KiB so far; `twinlog wait` returns when it is done",
                    begun.len(),
                    tables.len(),
                    bytes >> 10
                ));
            }
        }
    }

    fn load_in_parallel(&mut self, setup: &Setup) -> Fallible<()> {
        let streams = setup.settings.copy_streams;
        let (pieces, to_load) = sync_channel::<(&Table, Vec<u8>)>(streams);
        // Taken away by the first loader that fails, which ends the others and the receiving.
        let to_load = Mutex::new(Some(to_load));
        let load_all = || {
            let mut connection = setup.connect_for_writing()?;
            // The copy's last commit makes all of these durable.
            connection.run("SET synchronous_commit = off")?;
            let mut arriving = std::iter::from_fn(|| to_load.lock().as_ref()?.recv().ok());
            arriving.try_for_each(|(table, lines)| load_rows(&mut connection, table, &lines))
        };
        std::thread::scope(|scope| {
            let loader = || load_all().inspect_err(|_| *to_load.lock() = None);
            let loaders = Vec::from_iter((0..streams).map(|_| scope.spawn(loader)));
            let received = self.receive_rows(move |table, lines| {
                pieces.send((table, lines)).map_err(|_| Error::Interrupted)
            });
            loaders
                .into_iter()
                .try_for_each(|loader| loader.join().unwrap_or(Err(Error::Interrupted)))?;
            received
        })
    }
}
