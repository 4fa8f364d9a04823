//! The primary's half of an audit, or of one table's resync.

use twinlog_journal::Sequence;
use twinlog_replicator::Channel;

use crate::capture::migration::{read_roles, send_roles};
use crate::capture::state::Capture;
use crate::capture::{boundary, sequences};
use crate::catalog::{Catalog, read_locale};
use crate::client::{Connection, Purpose};
use crate::dialogue::{Description, Question, ToBackup, ToPrimary, expect, parts, unexpected};
use crate::digest::{Total, count_rows};
use crate::error::code;
use crate::resync::primary::difference::send_difference;
use crate::resync::primary::snapshot::giving_way;
use crate::schema::dump::read_definitions;
use crate::schema::synonyms::stored_synonyms;
use crate::{Error, Result, reading};

pub(crate) fn serve_comparison(capture: &Capture, channel: &mut Channel) -> Result<()> {
    let ToPrimary::Ask(question) = channel.receive()? else {
        return Err(unexpected());
    };
    capture.await_streaming(channel)?;
    let mut side = capture.connect(Purpose::Queries)?;
    let ids = match &question {
        Question::Totals(ids) | Question::Counts(ids) => &ids[..],
        Question::Copy(id) => std::slice::from_ref(id),
        Question::Definitions { with_schema } => {
            return serve_description(capture, &mut side, channel, *with_schema);
        }
        Question::Restate => {
            capture.flow.lock().roles = None;
            capture.sequences.lock().restate();
            journal_state(capture, &mut side)?;
            until_applied(capture, channel)?;
            return Ok(channel.send(&ToBackup::Ready)?);
        }
    };
    let mut reader = capture.connect(Purpose::Queries)?;
    reading::prepare(&mut reader)?;
    boundary::until_journaled(capture, &mut side, None)?;
    until_applied(capture, channel)?;
    let oids: Vec<u32> = ids.iter().filter_map(|id| id.0.try_into().ok()).collect();
    let version = side.version;
    let catalog = Catalog::read_some(&mut side, Some(&oids), version)?;
    let tables: Option<Vec<_>> = ids.iter().map(|id| catalog.tables.get(id)).collect();
    let tables = tables.ok_or_else(|| Error::Failed("the table is gone".into()))?;
    let locks = reading::lock(tables.iter().copied());
    channel.send(&ToBackup::Ready)?;
    if let Question::Counts(_) = question {
        for table in tables {
            channel.send(&ToBackup::Count(count_rows(&mut reader, table)?))?;
        }
        return Ok(());
    }
    loop {
        expect(channel, ToPrimary::TrySnapshot)?;
        let taken = match boundary::take(capture, &mut reader, &mut side, &locks) {
            Err(Error::Failed(reason)) => Err(reason),
            Err(error) if error.has_code(code::LOCK_NOT_AVAILABLE) => {
                Err("a table is locked on the primary".into())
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

    let pid = reader.pid;
    giving_way(capture, &mut side, &[pid], || match question {
        Question::Copy(_) => send_difference(&mut reader, tables[0], channel),
        _ => {
            let totals = tables.iter().map(|table| Total::read(&mut reader, table));
            Ok(channel.send(&ToBackup::Totals(totals.collect::<Result<_>>()?))?)
        }
    })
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
) -> Result<()> {
    let earlier = sequences::read_carried(capture, connection)?;
    let before = journal_state(capture, connection)?;
    until_applied(capture, channel)?;
    channel.send(&ToBackup::Ready)?;
    expect(channel, ToPrimary::DefinitionsRead)?;
    let mut describe = || {
        let mut schema = None;
        if with_schema {
            schema = read_definitions(capture.target(), connection)?;
            if schema.is_none() {
                return Ok(None);
            }
        }
        let mut sequences = sequences::read_carried(capture, connection)?;
        sequences.retain(|id, state| earlier.get(id) == Some(state));
        Ok(Some(Description {
            schema,
            sequences,
            synonyms: stored_synonyms(connection)?,
            locale: read_locale(connection)?,
            roles: read_roles(connection)?,
        }))
    };
    let mut answer = describe().map_err(|error: Error| error.to_string());
    // Only a change that was committed meanwhile excuses a failure.
    if journal_state(capture, connection)? != before {
        answer = Ok(None);
    }
    capture.flow.lock().owes_verification |= matches!(answer, Ok(None));
    for part in parts(&answer) {
        channel.send(&part)?;
    }
    Ok(())
}
