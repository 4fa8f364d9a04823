//! Takes on the oids of a new primary. The relations are the same, so they are paired by name.

use std::collections::HashMap;

use twinlog_journal::ObjectId;
use twinlog_replicator::state_file::decode;
use twinlog_replicator::{DeleteGuard, Record, Resync, ResyncCause};

use super::progress::restart_progress;
use super::state::BackupGroup;
use crate::Result;
use crate::catalog::{Catalog, Takeover};
use crate::client::{Connection, literal};
use crate::describe::remember_names;
use crate::error::protocol;

fn read(detail: &[u8]) -> Result<Takeover> {
    decode(detail).ok_or_else(|| protocol("a malformed takeover"))
}

/// Each relation's old id, and its new one.
pub(crate) fn pairs(old: &Catalog, detail: &[u8]) -> Result<Vec<(ObjectId, ObjectId)>> {
    let names = read(detail)?.names.into_iter();
    let new: HashMap<_, _> = names.map(|(id, name)| (name, id)).collect();
    let pair = |(id, name): (_, &str)| Some((id, *new.get(name)?));
    Ok(old.names().filter_map(pair).collect())
}

pub(crate) fn renumber(
    backup: &BackupGroup,
    connection: &mut Connection,
    detail: &[u8],
    record: &Record,
) -> Result<()> {
    let takeover = read(detail)?;
    let members = &takeover.members;
    let own = Catalog::read_some(connection, None, takeover.version)?;
    let earlier = backup.view().catalog;
    let earlier: HashMap<_, _> = (earlier.tables.values())
        .map(|table| (&table.sql_name, table))
        .collect();
    let ids: HashMap<_, _> = takeover
        .names
        .iter()
        .map(|(id, name)| (name, *id))
        .collect();
    let mut catalog = Catalog {
        origin: takeover.origin,
        ..Catalog::default()
    };
    for mut table in own.tables.into_values() {
        if let Some(earlier) = earlier.get(&table.sql_name) {
            table.order_like(earlier);
            table.encoding.clone_from(&earlier.encoding);
            table.is_outdated = earlier.is_outdated;
        }
        if let Some(&id) = ids.get(&table.sql_name) {
            catalog.tables.insert(id, table);
        }
    }
    for name in own.others.into_values() {
        if let Some(&id) = ids.get(&name) {
            catalog.others.insert(id, name);
        }
    }
    for &id in members.iter().filter(|id| !catalog.tables.contains_key(id)) {
        let name = takeover.names.get(&id).map_or("", |name| name);
        catalog.missing.insert(id, name.replace('"', ""));
    }
    let reason = "the new primary has another definition of it";
    for &id in members.iter().filter(|id| catalog.awaits_definition(**id)) {
        if let Some(name) = catalog.object_name(id) {
            let cause = ResyncCause::Outdated(reason.into());
            (backup.context.states).request(Resync::of_object(id, name, cause));
        }
        backup.request_definitions(reason, DeleteGuard::Off)?;
    }
    backup.context.states.sync()?;
    *backup.turns.lock() = Default::default();
    connection.run(&format!(
        "{} {} SELECT twinlog.rebase_roles({}, true)",
        catalog.store(&backup.group.name, members)?,
        restart_progress(&backup.group_literal(), Some(record)),
        literal(&takeover.roles)
    ))?;
    remember_names(&backup.group.directory, &catalog)
}
