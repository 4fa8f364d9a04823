//! The primary's half of an audit, or of one table's resync.

use std::time::Duration;

use twinlog_replicator::{Channel, Cut};

use super::read_rows::giving_way;
use super::schema::send_roles;
use super::{Shared, cut, difference};
use crate::Error;
use crate::catalog::Catalog;
use crate::client::{Connection, Purpose};
use crate::copy::{Question, parts};
use crate::definitions::Definitions;
use crate::digest::{Total, count_rows};
use crate::error::code;

const POLL: Duration = Duration::from_millis(20);

pub(super) fn serve(shared: &Shared, channel: &mut Channel) -> Result<(), Error> {
    let question: Question = channel.receive()?;
    while !shared.flow.lock().is_streaming {
        channel.idle(POLL)?;
    }
    let (mut reader, mut side) = (
        shared.connect(Purpose::Queries)?,
        shared.connect(Purpose::Queries)?,
    );
    if let Question::Definitions = question {
        return serve_definitions(shared, &mut side, channel);
    }
    cut::until_journaled(shared, &mut side, None)?;
    channel.send(&shared.appender.written())?;

    let ids = match &question {
        Question::Totals(ids) | Question::Counts(ids) => &ids[..],
        Question::Copy(id) => std::slice::from_ref(id),
        Question::Definitions => &[],
    };
    channel.receive::<()>()?;
    let catalog = Catalog::read(&mut side)?;
    let tables = ids.iter().map(|id| {
        catalog
            .tables
            .get(id)
            .ok_or_else(|| Error::Failed("the table is gone".into()))
    });
    let tables = tables.collect::<Result<Vec<_>, _>>()?;
    let names = Vec::from_iter(
        tables
            .iter()
            .map(|table| format!("ONLY {}", table.sql_name)),
    )
    .join(", ");
    channel.send(&())?;
    if let Question::Counts(_) = question {
        return tables
            .iter()
            .try_for_each(|table| Ok(channel.send(&count_rows(&mut reader, table)?)?));
    }
    loop {
        channel.receive::<()>()?;
        let cut: Result<Cut, String> = match cut::take(shared, &mut reader, &mut side, &names) {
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
        Question::Copy(_) => difference::serve(&mut reader, tables[0], channel),
        _ => {
            let totals = tables
                .iter()
                .map(|table| Total::read(&mut reader, table))
                .collect::<Result<Vec<_>, _>>()?;
            Ok(channel.send(&totals)?)
        }
    })
}

fn serve_definitions(
    shared: &Shared,
    connection: &mut Connection,
    channel: &mut Channel,
) -> Result<(), Error> {
    let settle = |connection: &mut Connection| {
        send_roles(shared, connection)?;
        cut::until_journaled(shared, connection, None).map(|()| shared.flow.lock().last_migration)
    };
    let before = settle(connection)?;
    channel.send(&shared.appender.written())?;
    channel.receive::<()>()?;
    channel.send(&())?;
    channel.receive::<()>()?;
    let definitions = Definitions::read(connection)?;
    let is_still = settle(connection)? == before;
    Ok(parts(&definitions.filter(|_| is_still))
        .iter()
        .try_for_each(|part| channel.send(part))?)
}
