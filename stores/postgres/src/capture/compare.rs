//! The primary's half of an audit, or of one table's resync.

use std::time::Duration;

use twinlog_replicator::{Channel, Cut};

use super::read_rows::giving_way;
use super::{Shared, cut, difference};
use crate::Error;
use crate::catalog::Catalog;
use crate::client::Purpose;
use crate::copy::Question;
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
    cut::until_journaled(shared, &mut side, None)?;
    channel.send(&shared.appender.written())?;

    let ids = match &question {
        Question::Totals(ids) | Question::Counts(ids) => &ids[..],
        Question::Copy(id) => std::slice::from_ref(id),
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
    giving_way(&mut side, &[pid], || match question {
        Question::Copy(_) => {
            channel.send(&tables[0].has_full_identity)?;
            difference::serve(&mut reader, tables[0], channel)
        }
        Question::Totals(_) | Question::Counts(_) => {
            let totals = tables
                .iter()
                .map(|table| Total::read(&mut reader, table))
                .collect::<Result<Vec<_>, _>>()?;
            Ok(channel.send(&totals)?)
        }
    })
}
