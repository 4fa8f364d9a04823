//! Makes a database that has data already a backup's. It can be done twice.

use std::collections::BTreeSet;
use std::path::Path;

use twinlog_journal::{ObjectId, Sequence};
use twinlog_replicator::Record;

use crate::apply::ownership;
use crate::apply::progress::restart_progress;
use crate::capture::publish::thin_out;
use crate::capture::standby;
use crate::catalog::Catalog;
use crate::client::{Connection, identifier, literal};
use crate::installed::Installed;
use crate::{Result, Target, fence};

const OWN_SLOTS: &str = "FROM pg_replication_slots WHERE database = current_database() AND \
                         slot_name LIKE 'twinlog\\_%' AND NOT temporary";

/// A wrong `postgres` must not have this node fence the primary's database.
pub(crate) fn require_unused(connection: &mut Connection) -> Result<()> {
    match connection.text(&format!("SELECT slot_name {OWN_SLOTS} AND active"))? {
        Some(slot) => Err(twinlog_replicator::Error::Unavailable(format!(
            "a twinlog primary is capturing this database, through the slot {slot}; check \
             `postgres`"
        ))
        .into()),
        None => Ok(()),
    }
}

/// A group's members, and the last entry that the database has.
type Reached = (BTreeSet<ObjectId>, Sequence);

/// A group that has reached nothing begins with a copy.
pub(super) fn become_backup(
    target: &Target,
    node_directory: &Path,
    groups: &[(&str, Option<Reached>)],
) -> Result<()> {
    let connect = &|| Connection::open_plain(target);
    let mut connection = connect()?;
    let token = ownership::token(node_directory)?;
    Installed::read(&mut connection)?;
    require_unused(&mut connection)?;
    for (group, _) in groups {
        Installed::add_group(&mut connection, group)?;
    }
    fence::raise(&mut connection, connect)?;
    standby::stand_down(&mut connection)?;
    connection.run(&format!(
        "SELECT pg_drop_replication_slot(slot_name) {OWN_SLOTS}"
    ))?;
    let mut sql = String::new();
    let publications = "SELECT pubname FROM pg_publication WHERE pubname IN (SELECT publication FROM twinlog.groups)";
    for name in connection.list::<String>(publications)? {
        while let Some(some) = thin_out(&mut connection, &name)? {
            fence::insist(&mut connection, connect, &some)?;
        }
        sql += &format!("DROP PUBLICATION {};", identifier(&name));
    }
    let catalog = Catalog::read(&mut connection)?;
    for (group, state) in groups {
        sql += &catalog.store(group, state.iter().flat_map(|(members, _)| members))?;
        let record = state.as_ref().map(|(_, last)| Record::after(*last));
        sql += &restart_progress(&literal(group), record.as_ref());
    }
    // Until now these tables were unlogged, and a reader of twinlog.progress may be in the way.
    let sql = format!(
        "{} {sql} DELETE FROM information_schema.twinlog_own; SELECT twinlog.note(kind, name, NULL) FROM twinlog.groups, unnest(ARRAY['default group', 'fingerprint']) AS kind; \
         UPDATE information_schema.twinlog_groups SET totals = NULL; UPDATE information_schema.twinlog_node SET has_copy = true; SELECT twinlog.note('unmade', '', NULL); \
         SELECT twinlog.rebase_roles(twinlog.roles()::jsonb, false)",
        Installed::as_backup(&token)
    );
    fence::insist(&mut connection, connect, &sql)
}
