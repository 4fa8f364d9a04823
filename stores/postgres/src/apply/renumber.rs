//! Takes on the oids of a new primary. The relations are the same, so they are paired by name.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use twinlog_journal::ObjectId;
use twinlog_replicator::Record;
use twinlog_replicator::state_file::decode;

use super::migrate;
use super::progress::{REPLAYED, restart_progress};
use super::state::Setup;
use crate::Error;
use crate::catalog::{Catalog, Takeover};
use crate::client::{Connection, literal};
use crate::describe::remember_names;
use crate::error::protocol;

fn read(detail: &[u8]) -> Result<Takeover, Error> {
    decode(detail).ok_or_else(|| protocol("a malformed takeover"))
}

/// Each relation's old id, and its new one.
pub(crate) fn pairs(old: &Catalog, detail: &[u8]) -> Result<Vec<(ObjectId, ObjectId)>, Error> {
    let new =
        HashMap::<_, _>::from_iter(read(detail)?.names.into_iter().map(|(id, name)| (name, id)));
    Ok(old
        .names()
        .filter_map(|(id, name)| Some((id, *new.get(name)?)))
        .collect())
}

pub(crate) fn renumber(
    setup: &Setup,
    connection: &mut Connection,
    detail: &[u8],
    record: &Record,
) -> Result<(), Error> {
    let Takeover {
        origin,
        version,
        names,
        members,
        roles,
    } = read(detail)?;
    let mut own = Catalog::read_some(connection, None, version)?;
    let earlier = Arc::clone(&setup.view.lock().catalog);
    let earlier: HashMap<_, _> = (earlier.tables.values())
        .map(|table| (&table.sql_name, table))
        .collect();
    for table in own.tables.values_mut() {
        if let Some(earlier) = earlier.get(&table.sql_name) {
            table.order_like(earlier);
            table.encoding.clone_from(&earlier.encoding);
        }
    }
    let ids = HashMap::<_, _>::from_iter(names.iter().map(|(id, name)| (&**name, *id)));
    let tables = own
        .tables
        .into_values()
        .filter_map(|table| Some((*ids.get(&*table.sql_name)?, table)));
    let others = own
        .others
        .into_values()
        .filter_map(|name| Some((*ids.get(&*name)?, name)));
    let catalog = Catalog {
        tables: BTreeMap::from_iter(tables),
        others: others.collect(),
        origin,
    };
    if let Some(lacking) = members.iter().find(|id| !catalog.tables.contains_key(id)) {
        let name = names
            .get(lacking)
            .map(|name| name.escape_debug().to_string())
            .unwrap_or_default();
        return Err(migrate::give_up(
            setup,
            &format!("the new primary has the table {name}, and this backup has not"),
        ));
    }
    connection.run(&format!(
        "{} {} UPDATE information_schema.twinlog_node SET schema_state = '{REPLAYED}'; SELECT twinlog.rebase_roles({}, true)",
        catalog.store(&setup.settings.group, &members)?,
        restart_progress(&setup.group_literal(), Some(record)),
        literal(&roles)
    ))?;
    remember_names(&setup.settings.state_directory, &catalog)
}
