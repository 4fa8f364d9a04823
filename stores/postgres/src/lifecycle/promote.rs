//! Makes a backup's database the primary's, with nothing copied.
//!
//! The database is fenced throughout, so this can be cut short and done again. Its slots begin where it
//! ends, and a takeover entry tells the backups of its oids.

use std::sync::Arc;
use std::time::Duration;

use twinlog_journal::{Body, CommitLsn};
use twinlog_replicator::state_file::encode;
use twinlog_replicator::{Rules, StoreGroup};

use crate::capture::members::Members;
use crate::capture::migration::read_roles;
use crate::capture::namespace::Namespace;
use crate::capture::publish::{make_publications, thin_out};
use crate::capture::setup;
use crate::capture::slot::Slot;
use crate::capture::state::Capture;
use crate::catalog::{Catalog, Takeover, own_name};
use crate::change::STORE;
use crate::client::{Connection, MOST_LOCKED, Purpose, literal, text_array};
use crate::describe::remember_names;
use crate::error::code;
use crate::installed::Installed;
use crate::{Result, fence};

/// How long a slot may take while production still runs.
pub(super) const SLOT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a failover waits for a transaction in another database of the server. It then goes on without a
/// slot, and the backups compare the tables.
const LATE_SLOT_TIMEOUT: Duration = Duration::from_millis(700);

/// A temporary slot. Making one waits for every transaction on the server, so that is done ahead of time.
pub(crate) struct Reservation {
    name: String,
    session: Connection,
}

impl Reservation {
    /// `None` if a transaction stays open for too long. It also brings twinlog's own objects up to date for `groups`.
    pub(super) fn make(
        mut connection: Connection,
        groups: &[StoreGroup],
        timeout: Duration,
    ) -> Result<Option<Self>> {
        let name = format!("twinlog_reserved_{}", connection.pid);
        connection.run(&format!(
            "SET statement_timeout = {}; SET lock_timeout = {}",
            SLOT_TIMEOUT.as_millis(),
            timeout.as_millis()
        ))?;
        let mut make = || {
            for group in groups {
                Installed::add_group(&mut connection, &group.name)?;
            }
            connection.run(&format!(
                "SELECT pg_create_logical_replication_slot('{name}', 'pgoutput', true)"
            ))
        };
        match make() {
            Err(error)
                if error.has_code(code::QUERY_CANCELED)
                    || error.has_code(code::LOCK_NOT_AVAILABLE) =>
            {
                return Ok(None);
            }
            made => made?,
        }
        let session = connection;
        Ok(Some(Self { name, session }))
    }

    /// Reads what a promotion will, while production still runs. That is several times as fast the second time.
    pub(super) fn rehearse(mut self, rules: &Rules) -> Result<Self> {
        let session = &mut self.session;
        session.run("SET statement_timeout = 0; SET lock_timeout = 0")?;
        Namespace::read(rules, session)?;
        Catalog::read(session)?;
        read_roles(session)?;
        Ok(self)
    }
}

/// Unless `is_complete`, the journal gets a gap.
pub(super) fn promote(
    all: &[Arc<Capture>],
    mut reservation: Option<Reservation>,
    is_complete: bool,
) -> Result<()> {
    let connect = || all[0].connect(Purpose::Queries);
    // The slot lasts as long as its session.
    if let Some(made) = &mut reservation
        && made.session.run("").is_err()
    {
        reservation = None;
    }
    let (reserved, mut connection) = match reservation {
        Some(Reservation { name, session }) => (Some(name), session),
        None => (None, connect()?),
    };
    let mut sql = "SELECT twinlog.retie(); SELECT twinlog.forget_ties();".to_owned();
    for capture in all {
        if reserved.is_none() {
            Installed::add_group(&mut connection, capture.name())?;
        }
        let name = own_name(capture.name());
        while let Some(some) = thin_out(&mut connection, &name)? {
            fence::insist(&mut connection, &connect, &some)?;
        }
        sql += &format!("DROP PUBLICATION IF EXISTS {name}; CREATE PUBLICATION {name};");
        for (place, some) in publishing(capture, &mut connection)?.iter().enumerate() {
            if place > 0 {
                fence::insist(&mut connection, &connect, &std::mem::take(&mut sql))?;
            }
            sql += some;
        }
    }
    sql += " UPDATE information_schema.twinlog_node SET role = 'primary'";
    fence::insist(&mut connection, &connect, &sql)?;
    let namespace = Namespace::read(all[0].rules(), &mut connection)?;
    let mut forget = String::new();
    for table in &namespace.tables {
        if table.is_excluded(all[0].rules()) {
            forget += &format!("SELECT twinlog.note('table', '{}', NULL);", table.id);
        }
    }
    connection.run(&forget)?;
    for capture in all {
        make_publications(capture, &mut connection)?;
    }
    let watcher = setup::require_watcher(&mut connection)?;

    let streams = is_complete && all.iter().any(|capture| capture.mode().journals_changes());
    let mut late = None;
    if streams && reserved.is_none() {
        match connect().and_then(|connection| Reservation::make(connection, &[], LATE_SLOT_TIMEOUT))
        {
            Ok(made) => late = made,
            Err(error) => tracing::warn!("cannot make a slot: {error}"),
        }
    }
    let reserved = reserved.as_ref().or(late.as_ref().map(|late| &late.name));
    let catalog = Catalog::read(&mut connection)?;
    let roles = read_roles(&mut connection)?;
    let server = setup::read_server(&mut connection)?;
    let from: CommitLsn = connection.json("SELECT pg_current_wal_flush_lsn() - '0/0'")?;
    for capture in all {
        let members = Members::begin(capture, namespace.members(capture.group))?;
        remember_names(capture.state_directory(), &catalog)?;
        let publication = setup::publication(capture, &mut connection)?;
        let mut slot = Slot::begin(capture, &server.identity, watcher, publication)?;
        slot.remove(&mut connection)?;
        let reserved = match reserved {
            Some(reserved) if is_complete && capture.mode().journals_changes() => reserved,
            _ => continue,
        };
        if let Err(error) = connection.run(&format!(
            "SELECT pg_copy_logical_replication_slot('{reserved}', '{}', false)",
            slot.name()
        )) {
            tracing::warn!("cannot make a slot: {error}");
            continue;
        }
        let takeover = Takeover {
            origin: catalog.origin.clone(),
            version: connection.version,
            names: catalog
                .names()
                .map(|(id, name)| (id, name.to_owned()))
                .collect(),
            members: members.tables.into_keys().collect(),
            roles: roles.clone(),
        };
        let entry = capture.appender.append(Body::Takeover {
            store: STORE,
            detail: &encode(&takeover),
        });
        // A slot that is not confirmed is given up at the next start, so a crash before this leaves a gap.
        capture.require_durable(entry)?;
        slot.confirm(from)?;
    }
    Ok(())
}

/// The statements that journal to a group just the tables that it has been applying, in parts that each lock few.
fn publishing(capture: &Capture, connection: &mut Connection) -> Result<Vec<String>> {
    let (catalog, members) = Catalog::stored(connection, capture.name())?;
    let tables = members.iter().filter_map(|id| catalog.tables.get(id));
    let tables = tables.filter(|table| !table.is_view);
    let present: Vec<String> = connection.list(&format!(
        "SELECT DISTINCT name FROM unnest({}) AS name JOIN pg_class ON oid = to_regclass(name) \
         WHERE (relkind, relpersistence) = ('r', 'p')",
        text_array(tables.map(|table| &table.sql_name))
    ))?;
    let name = own_name(capture.name());
    let group = literal(capture.name());
    let add = |some: &[String]| {
        format!(
            "ALTER PUBLICATION {name} ADD TABLE ONLY {}; \
             SELECT twinlog.note('table', relation::oid::text, jsonb_build_object('group', {group})) \
             FROM unnest({}::regclass[]) AS relation;",
            some.join(", ONLY "),
            text_array(some)
        )
    };
    Ok(present.chunks(MOST_LOCKED).map(add).collect())
}
