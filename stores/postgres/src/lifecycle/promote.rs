//! Makes a backup's database the primary's, with nothing copied.
//!
//! The database is fenced throughout, so this can be cut short and done again. Its slots begin where it
//! ends, and a takeover entry tells the backups of its oids.

use std::time::Duration;

use twinlog_journal::{Body, CommitLsn};
use twinlog_replicator::state_file::encode;
use twinlog_replicator::{CaptureContext, Rules};

use crate::capture::members::Members;
use crate::capture::migration::read_roles;
use crate::capture::namespace::Namespace;
use crate::capture::publish::make_publications;
use crate::capture::slot::Slot;
use crate::capture::state::Shared;
use crate::capture::stream::require_durable;
use crate::capture::{CaptureSettings, setup};
use crate::catalog::{Catalog, Takeover, own_name};
use crate::change::STORE;
use crate::client::{Connection, Purpose, literal};
use crate::describe::remember_names;
use crate::error::code;
use crate::installed::Installed;
use crate::{Error, fence};

/// After this long, a takeover goes on without a slot, and the backups compare the tables.
const SLOT_TIMEOUT: Duration = Duration::from_secs(3);

/// A temporary slot. Making one waits for every transaction on the server, so that is done ahead of time.
pub(crate) struct Reservation {
    name: String,
    session: Connection,
}

impl Reservation {
    /// `None` if a transaction stays open for too long. It also brings twinlog's own objects up to date for `groups`.
    pub(crate) fn make<'a>(
        mut connection: Connection,
        mut groups: impl Iterator<Item = &'a str>,
    ) -> Result<Option<Self>, Error> {
        let name = format!("twinlog_reserved_{}", connection.pid);
        connection.run(&format!(
            "SET statement_timeout = {}",
            SLOT_TIMEOUT.as_millis()
        ))?;
        let installed = groups.try_for_each(|group| Installed::add_group(&mut connection, group));
        match installed.and_then(|()| {
            connection.run(&format!(
                "SELECT pg_create_logical_replication_slot('{name}', 'pgoutput', true)"
            ))
        }) {
            Err(error) if error.has_code(code::QUERY_CANCELED) => Ok(None),
            made => made.map(|_| {
                Some(Self {
                    name,
                    session: connection,
                })
            }),
        }
    }

    /// Reads what a promotion will, while production still runs. That is several times as fast the second time.
    pub(crate) fn rehearse(mut self, rules: &Rules) -> Result<Self, Error> {
        let session = &mut self.session;
        session.run("SET statement_timeout = 0")?;
        Namespace::read(rules, session)?;
        Catalog::read(session)?;
        read_roles(session)?;
        Ok(self)
    }
}

/// Unless `is_complete`, the journal gets a gap.
pub(crate) fn promote(
    settings: CaptureSettings,
    contexts: &[CaptureContext],
    reservation: Option<Reservation>,
    is_complete: bool,
) -> Result<(), Error> {
    let all = Shared::open(settings, contexts)?;
    let connect = || all[0].connect(Purpose::Queries);
    // The slot lasts as long as its session.
    let reservation = reservation.and_then(|mut made| made.session.run("").ok().map(|_| made));
    let (reserved, mut connection) = match reservation {
        Some(Reservation { name, session }) => (Some(name), session),
        None => (None, connect()?),
    };
    let mut sql = String::new();
    for shared in &all {
        if reserved.is_none() {
            Installed::add_group(&mut connection, shared.name())?;
        }
        sql += &publication(shared, &mut connection)?;
    }
    fence::insist(
        &mut connection,
        &connect,
        &format!("{sql} UPDATE information_schema.twinlog_node SET role = 'primary'"),
    )?;
    let namespace = Namespace::read(all[0].rules(), &mut connection)?;
    let excluded = namespace.tables.iter().filter(|table| {
        all[0]
            .rules()
            .all()
            .any(|(_, group)| group.excludes(&table.name()))
    });
    connection.run(&String::from_iter(excluded.map(|table| {
        format!("SELECT twinlog.note('table', '{}', NULL);", table.id)
    })))?;
    all.iter()
        .try_for_each(|shared| make_publications(shared, &mut connection))?;
    let watcher = setup::require_watcher(&mut connection)?;

    let streams = is_complete && all.iter().any(|shared| !shared.takes_snapshots());
    let reserve = || {
        connect()
            .and_then(|connection| Reservation::make(connection, std::iter::empty()))
            .inspect_err(|error| tracing::warn!("cannot make a slot: {error}"))
            .ok()?
    };
    let late = (streams && reserved.is_none()).then(reserve).flatten();
    let reserved = reserved
        .as_ref()
        .or(late.as_ref().map(|late| &late.name))
        .filter(|_| streams);
    let catalog = Catalog::read(&mut connection)?;
    let roles = read_roles(&mut connection)?;
    let server = setup::read_server(&mut connection)?;
    let from: CommitLsn = connection.json("SELECT pg_current_wal_flush_lsn() - '0/0'")?;
    for shared in &all {
        let members = Members::begin(shared, namespace.members(shared.group))?;
        remember_names(shared.state_directory(), &catalog)?;
        let mut slot = Slot::begin(
            shared,
            &server.identity,
            watcher,
            setup::publication(shared, &mut connection)?,
        )?;
        slot.remove(&mut connection)?;
        let Some(reserved) = reserved.filter(|_| !shared.takes_snapshots()) else {
            continue;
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
        require_durable(
            shared,
            shared.appender.append(Body::Takeover {
                store: STORE,
                detail: &encode(&takeover),
            }),
        )?;
        slot.confirm(from)?;
    }
    Ok(())
}

/// The statements that journal to a group just the tables that it has been applying.
fn publication(shared: &Shared, connection: &mut Connection) -> Result<String, Error> {
    let (catalog, members) = Catalog::stored(connection, shared.name())?;
    let names = members
        .iter()
        .filter_map(|id| catalog.tables.get(id))
        .filter(|table| !table.is_view)
        .map(|table| literal(&table.sql_name))
        .collect::<Vec<_>>()
        .join(", ");
    let present = format!(
        "FROM unnest(ARRAY[{names}]::text[]) AS name, to_regclass(name) AS relation WHERE \
         relation IS NOT NULL"
    );
    let tables = connection
        .text(&format!(
            "SELECT 'FOR TABLE ' || string_agg('ONLY ' || relation::text, ', ') {present}"
        ))?
        .unwrap_or_default();
    let name = own_name(shared.name());
    let group = literal(shared.name());
    Ok(format!(
        "DROP PUBLICATION IF EXISTS {name}; CREATE PUBLICATION {name} {tables}; \
         SELECT twinlog.note('table', relation::oid::text, jsonb_build_object('group', {group})) {present};"
    ))
}
