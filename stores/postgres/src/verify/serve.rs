//! The primary's half of an audit, or of one table's resync.

use std::collections::BTreeMap;
use std::time::Duration;

use twinlog_journal::Sequence;
use twinlog_replicator::{Channel, SnapshotBoundary};

use crate::capture::migration::{read_roles, send_roles};
use crate::capture::state::Shared;
use crate::capture::{boundary, sequences};
use crate::catalog::{Catalog, read_locale};
use crate::client::{Connection, Purpose};
use crate::dialogue::{Description, Question, parts};
use crate::digest::{Total, count_rows};
use crate::error::code;
use crate::resync::primary::difference::send_difference;
use crate::resync::primary::snapshot::giving_way;
use crate::schema::dump::read_definitions;
use crate::schema::synonyms::stored_synonyms;
use crate::{Error, reading};

const POLL: Duration = Duration::from_millis(20);

pub(crate) fn serve_comparison(shared: &Shared, channel: &mut Channel) -> Result<(), Error> {
    let question: Question = channel.receive()?;
    while !shared.flow.lock().is_streaming {
        channel.idle(POLL)?;
    }
    let mut side = shared.connect(Purpose::Queries)?;
    let ids = match &question {
        Question::Totals(ids) | Question::Counts(ids) => &ids[..],
        Question::Copy(id) => std::slice::from_ref(id),
        Question::Definitions { with_schema } => {
            return serve_description(shared, &mut side, channel, *with_schema);
        }
        Question::Restate => {
            shared.flow.lock().roles = None;
            shared.sequences.lock().restate();
            journal_state(shared, &mut side)?;
            return until_applied(shared, channel);
        }
    };
    let mut reader = shared.connect(Purpose::Queries)?;
    reading::prepare(&mut reader)?;
    boundary::until_journaled(shared, &mut side, None)?;
    channel.send(&shared.appender.written())?;
    channel.receive::<()>()?;
    let oids: Vec<u32> = ids.iter().filter_map(|id| id.0.try_into().ok()).collect();
    let version = side.version;
    let catalog = Catalog::read_some(&mut side, Some(&oids), version)?;
    let tables = ids.iter().map(|id| {
        catalog
            .tables
            .get(id)
            .ok_or_else(|| Error::Failed("the table is gone".into()))
    });
    let tables = tables.collect::<Result<Vec<_>, _>>()?;
    let locks = reading::lock(tables.iter().copied());
    channel.send(&())?;
    if let Question::Counts(_) = question {
        return tables
            .iter()
            .try_for_each(|table| Ok(channel.send(&count_rows(&mut reader, table)?)?));
    }
    loop {
        channel.receive::<()>()?;
        let cut: Result<SnapshotBoundary, String> =
            match boundary::take(shared, &mut reader, &mut side, &locks) {
                Err(Error::Failed(reason)) => Err(reason),
                Err(error) if error.has_code(code::LOCK_NOT_AVAILABLE) => {
                    Err("a table is locked on the primary".into())
                }
                taken => Ok(taken?),
            };
        channel.send(&cut)?;
        if cut.is_ok() {
            break;
        }
        reader.run("ROLLBACK")?;
    }

    let pid = reader.pid;
    giving_way(shared, &mut side, &[pid], || match question {
        Question::Copy(_) => send_difference(&mut reader, tables[0], channel),
        _ => {
            let totals = tables
                .iter()
                .map(|table| Total::read(&mut reader, table))
                .collect::<Result<Vec<_>, _>>()?;
            Ok(channel.send(&totals)?)
        }
    })
}

/// Returns once the journal has the roles, the sequences and every statement so far, with the last
/// entry that changed the schema or the roles.
fn journal_state(shared: &Shared, connection: &mut Connection) -> Result<Sequence, Error> {
    shared.sequences.lock().journal_all(shared, connection)?;
    send_roles(shared, connection)?;
    boundary::until_journaled(shared, connection, None)?;
    Ok(shared.flow.lock().last_migration)
}

fn until_applied(shared: &Shared, channel: &mut Channel) -> Result<(), Error> {
    channel.send(&shared.appender.written())?;
    channel.receive::<()>()?;
    Ok(channel.send(&())?)
}

fn serve_description(
    shared: &Shared,
    connection: &mut Connection,
    channel: &mut Channel,
    with_schema: bool,
) -> Result<(), Error> {
    let earlier: BTreeMap<_, _> = sequences::read_carried(shared, connection)?
        .into_iter()
        .collect();
    let before = journal_state(shared, connection)?;
    until_applied(shared, channel)?;
    // The backup has now read its own.
    channel.receive::<()>()?;
    let mut describe = || {
        let mut schema = None;
        if with_schema {
            schema = read_definitions(&shared.settings().target, connection)?;
            if schema.is_none() {
                return Ok(None);
            }
        }
        let mut sequences = sequences::read_carried(shared, connection)?;
        sequences.retain(|(id, state)| earlier.get(id) == Some(state));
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
    if journal_state(shared, connection)? != before {
        answer = Ok(None);
    }
    shared.flow.lock().owes_verification |= matches!(answer, Ok(None));
    Ok(parts(&answer)
        .iter()
        .try_for_each(|part| channel.send(part))?)
}
