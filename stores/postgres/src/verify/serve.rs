//! The primary's half of an audit, or of the resync of some tables.

use twinlog_journal::{ObjectId, Sequence};
use twinlog_replicator::Channel;

use crate::capture::boundary::Usage;
use crate::capture::migration::{read_roles, send_roles};
use crate::capture::state::Capture;
use crate::capture::{boundary, sequences};
use crate::catalog::{Catalog, read_locale};
use crate::client::{Connection, Purpose, number_array};
use crate::dialogue::{Description, Question, ToBackup, ToPrimary, expect, send_parts, unexpected};
use crate::digest::{Total, count_rows};
use crate::error::code;
use crate::resync::primary::serve::read_schema;
use crate::resync::primary::tables::{giving_way, serve_locked_tables};
use crate::schema::dump::is_locked;
use crate::{Error, Result, reading};

pub(crate) fn serve_comparison(capture: &Capture, channel: &mut Channel) -> Result<()> {
    let ToPrimary::Ask(question) = channel.receive()? else {
        return Err(unexpected());
    };
    capture.await_streaming(channel)?;
    let mut side = capture.connect(Purpose::Queries)?;
    let ids = match &question {
        Question::Totals(ids) | Question::Counts(ids) | Question::Copy(ids, _) => ids,
        &Question::Definitions {
            with_schema,
            is_for_repair,
        } => return serve_description(capture, &mut side, channel, with_schema, is_for_repair),
        Question::Restate => {
            capture.flow.lock().roles = None;
            capture.sequences.lock().restate();
            journal_state(capture, &mut side)?;
            until_applied(capture, channel)?;
            return Ok(channel.send(&ToBackup::Ready)?);
        }
    };
    let oids: Vec<u32> = ids.iter().filter_map(|id| id.0.try_into().ok()).collect();
    let mut reader = capture.connect(Purpose::Queries)?;
    reading::prepare(&mut reader, Some(&oids))?;
    boundary::until_journaled(capture, &mut side, None)?;
    until_applied(capture, channel)?;
    let version = side.version;
    let mut catalog = Catalog::read_some(&mut side, Some(&oids), version)?;
    let usage = match question {
        Question::Copy(_, queue_start) => Usage::Copy(queue_start),
        _ => Usage::Comparison,
    };
    let is_copy = usage != Usage::Comparison;
    if !is_copy && ids.iter().any(|id| !catalog.tables.contains_key(id)) {
        return Err(Error::Failed("the table is gone".into()));
    }
    channel.send(&ToBackup::Ready)?;
    if let Question::Counts(_) = question {
        for id in ids {
            let count = count_rows(&mut reader, &catalog.tables[id])?;
            channel.send(&ToBackup::Count(count))?;
        }
        return Ok(());
    }
    loop {
        expect(channel, ToPrimary::TrySnapshot)?;
        if is_copy {
            leave_out_busy(&mut side, &mut catalog)?;
        }
        let locks = reading::lock(catalog.tables.values());
        let taken = match boundary::take(capture, &mut reader, &mut side, &locks, usage) {
            Err(Error::Failed(reason)) => Err(reason),
            Err(error) if error.has_code(code::LOCK_NOT_AVAILABLE) => {
                Err("a table is locked on the primary".into())
            }
            Err(error) if is_copy && error.has_code(code::UNDEFINED_TABLE) => {
                Err(error.to_string())
            }
            taken => Ok(taken?),
        };
        let has_snapshot = taken.is_ok();
        channel.send(&ToBackup::Snapshot(taken))?;
        if has_snapshot {
            break;
        }
        reader.run("ROLLBACK")?;
    }
    if is_copy {
        return serve_locked_tables(capture, &mut reader, &mut side, &catalog, channel);
    }
    giving_way(capture, &mut side, reader.pid, || {
        let totals = (ids.iter()).map(|id| Total::read(&mut reader, &catalog.tables[id]));
        Ok(channel.send(&ToBackup::Totals(totals.collect::<Result<_>>()?))?)
    })
}

/// A table that is locked, or has just been dropped or renamed, must not keep the others from being copied.
fn leave_out_busy(connection: &mut Connection, catalog: &mut Catalog) -> Result<()> {
    let free: Vec<(ObjectId, String)> = connection.list(&format!(
        "SELECT json_build_array(oid::bigint, oid::regclass) FROM pg_class WHERE oid = ANY ({}) AND oid NOT IN (\
         SELECT relation FROM pg_locks WHERE (locktype, database, mode) = ('relation', twinlog.this_database(), 'AccessExclusiveLock'))",
        number_array(catalog.tables.keys())
    ))?;
    (catalog.tables).retain(|id, table| {
        free.iter()
            .any(|it| (it.0, &it.1) == (*id, &table.sql_name))
    });
    Ok(())
}

/// Returns once the journal has the roles, the sequences and every statement so far, with the last
/// entry that changed the schema or the roles.
fn journal_state(capture: &Capture, connection: &mut Connection) -> Result<Sequence> {
    capture.sequences.lock().journal_all(capture, connection)?;
    send_roles(capture, connection)?;
    boundary::until_journaled(capture, connection, None)?;
    Ok(capture.flow.lock().last_migration)
}

/// Waits until the backup has applied all that is journaled by now.
fn until_applied(capture: &Capture, channel: &mut Channel) -> Result<()> {
    channel.send(&ToBackup::Position(capture.appender.written()))?;
    expect(channel, ToPrimary::Applied)
}

fn serve_description(
    capture: &Capture,
    connection: &mut Connection,
    channel: &mut Channel,
    with_schema: bool,
    is_for_repair: bool,
) -> Result<()> {
    let earlier = sequences::read_carried(capture, connection)?;
    let before = journal_state(capture, connection)?;
    until_applied(capture, channel)?;
    channel.send(&ToBackup::Ready)?;
    expect(channel, ToPrimary::DefinitionsRead)?;
    let mut describe = || {
        if with_schema && !is_for_repair && is_locked(connection)? {
            return Ok(None);
        }
        let mut reader = capture.connect(Purpose::Queries)?;
        reader.run("BEGIN ISOLATION LEVEL REPEATABLE READ")?;
        let schema = match with_schema.then(|| read_schema(capture.target(), &mut reader)) {
            Some(Ok(None)) => return Ok(None),
            schema => schema.transpose()?.flatten(),
        };
        let mut sequences = sequences::read_carried(capture, connection)?;
        sequences.retain(|id, state| earlier.get(id) == Some(state));
        Ok(Some(Description {
            schema,
            sequences,
            catalog: Catalog::read(&mut reader)?,
            is_quiet: false,
            end: Sequence::NONE,
            locale: read_locale(connection)?,
            roles: read_roles(connection)?,
        }))
    };
    let mut answer = describe().map_err(|error: Error| error.to_string());
    let is_quiet = journal_state(capture, connection)? == before;
    match &mut answer {
        Ok(Some(description)) if is_quiet || is_for_repair => {
            description.is_quiet = is_quiet;
            description.end = capture.appender.written();
        }
        // Only a change that was committed meanwhile excuses a failure.
        Err(_) if is_quiet => {}
        _ => answer = Ok(None),
    }
    let is_partial = |description: &Description| {
        (description.schema.iter()).any(|schema| schema.definitions.is_partial)
    };
    let is_conclusive = |answer: &Option<Description>| {
        is_quiet && answer.as_ref().is_some_and(|it| !is_partial(it))
    };
    capture.flow.lock().owes_verification |= answer.as_ref().is_ok_and(|it| !is_conclusive(it));
    send_parts(channel, &answer)
}
