//! Finds rows that are in no journal: a materialized view's, and those of a table that was rewritten.
//!
//! The backup copies them a moment after the statement, and saves them in a base. They are those of an instant before
//! that base, unless something has changed them in between.

use std::fs::File;

use twinlog_journal::{Body, Change, Mark, ObjectId, Sequence};
use twinlog_replicator::Replay;
use twinlog_replicator::state_file::decode;

use crate::bases::index::{Index, SavedTable};
use crate::catalog::Catalog;
use crate::change::TableChange;
use crate::error::Result;

fn may_alter(change: &Change<'_>, id: ObjectId, is_view: bool) -> bool {
    change.object == id
        || change.object.0 == 0
            && match decode(change.payload) {
                Some(TableChange::Refreshed { view: other, .. } | TableChange::Unsent(other)) => {
                    other == id
                }
                Some(TableChange::Roles { .. } | TableChange::Verify(_)) => false,
                // A statement can change a table's rows without naming it, as by renaming a value of an enum.
                _ => !is_view,
            }
}

/// `catalog` is the instant's, and no cycle that is open then has begun by `after`.
pub(super) fn rows(
    replay: &Replay,
    catalog: &Catalog,
    id: ObjectId,
    after: Sequence,
) -> Result<Option<(SavedTable, File)>> {
    let Some(table) = catalog.tables.get(&id).filter(|table| !table.is_outdated) else {
        return Ok(None);
    };
    let mut read = after;
    let mut altering = Vec::new();
    for base in replay
        .later
        .iter()
        .filter(|base| base.span().exact_from > replay.through)
    {
        let mut is_overtaken = false;
        let scanned = replay.scan(
            "looking for copied rows",
            read,
            base.span().exact_from,
            |sequence, entry| {
                let alters = match entry.body {
                    Body::Change(change) if may_alter(&change, id, table.is_view) => {
                        altering.extend(
                            change
                                .cycle
                                .map(|cycle| cycle.id)
                                .filter(|it| !altering.contains(it)),
                        );
                        change.cycle.is_none()
                    }
                    Body::Commit { cycle, .. } => {
                        altering.extract_if(.., |it| *it == cycle).count() > 0
                    }
                    Body::Start { object, .. } | Body::End { object, .. } => object == id,
                    Body::Mark(Mark::Gap(_) | Mark::Downtime { .. }) | Body::Takeover { .. } => {
                        true
                    }
                    _ => false,
                };
                is_overtaken |= alters && sequence > replay.through;
                Ok(())
            },
        );
        replay.monitor.check()?;
        if scanned.is_err() || is_overtaken {
            break;
        }
        read = base.span().exact_from;
        let (index, parts) = Index::read(base, &replay.monitor)?;
        let is_same = |saved: &SavedTable| {
            index.catalog.origin == catalog.origin && index.id_of(&saved.table) == Some(id)
        };
        if let Some((number, saved)) = index.numbered().find(|(_, saved)| is_same(saved)) {
            return Ok(Some((
                saved.clone(),
                parts.read(number, || replay.monitor.check())?,
            )));
        }
    }
    Ok(None)
}
