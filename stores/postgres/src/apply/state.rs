//! What all of one group's sessions on the backup share, and how they are opened and ended.
//!
//! Each session holds a share of two advisory locks: one for the database, and one for its group
//! and role. That is how a recovery finds those of a killed daemon, which may be about to commit.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parking_lot::Mutex;
use twinlog_journal::ObjectId;
use twinlog_replicator::{Alarm, ApplyContext, Code, Flag, FlagCause};

use super::copies::CopyCoordinator;
use super::ownership;
use super::procedures::Procedures;
use crate::catalog::{Catalog, Table};
use crate::client::{Connection, Interrupt, Purpose, literal};
use crate::{Error, Target};

/// The first half of those locks' keys.
pub(crate) const WRITERS_LOCK: u32 = 0x7477_696e;
const WHOLE_DATABASE: u32 = 0;

pub(crate) struct MirrorSettings {
    pub target: Target,
    pub group: String,
    /// The group's own directory.
    pub state_directory: PathBuf,
    /// The one that all groups share.
    pub node_directory: PathBuf,
    pub copy_streams: usize,
    pub takes_snapshots: bool,
    /// By `SCHEMA.NAME`.
    pub procedures: BTreeMap<String, Procedures>,
    /// While the node rejoins, the name of the saved folder that takes its own rows.
    pub rejoin_folder: Option<String>,
    pub context: ApplyContext,
}

#[derive(Clone, Copy)]
pub(crate) enum Role {
    Apply = 1,
    /// An audit, or one table's copy. It outlasts a recovery.
    Beside = 2,
}

#[derive(Clone, Default)]
pub(crate) struct View {
    /// Every table that the schema has, whichever group carries it.
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) members: Arc<BTreeSet<ObjectId>>,
}

pub(crate) struct Setup {
    pub(crate) settings: MirrorSettings,
    pub(crate) token: String,
    pub(crate) interrupt: Interrupt,
    pub(crate) view: Mutex<View>,
    /// False if the backup's schema may have been tampered with.
    pub(crate) trusts_schema: AtomicBool,
    pub(crate) copies: Arc<CopyCoordinator>,
    /// The first group on a database looks after its schema and its materialized views.
    is_first: bool,
    /// How many refreshes of each of those have been applied.
    pub(crate) refreshes: Mutex<BTreeMap<ObjectId, u64>>,
    pub(crate) unprotected: Alarm,
    /// The primary's that this server lacked at the last comparison.
    pub(crate) missing_tablespaces: Mutex<BTreeSet<String>>,
}

impl Setup {
    pub(crate) fn new(
        settings: MirrorSettings,
        copies: Arc<CopyCoordinator>,
        is_first: bool,
    ) -> Result<Self, Error> {
        let cancel = settings.context.cancel.clone();
        Ok(Self {
            token: ownership::token(&settings.node_directory)?,
            interrupt: Arc::new(move || cancel.check().is_err()),
            view: Mutex::default(),
            trusts_schema: AtomicBool::new(true),
            refreshes: Mutex::default(),
            unprotected: settings.context.problems.alarm(Code::Unprotected),
            missing_tablespaces: Mutex::default(),
            is_first,
            copies,
            settings,
        })
    }

    pub(crate) fn audits_schema(&self) -> bool {
        self.is_first
    }

    /// Whether the table's rows here are made by procedures, so that the primary may never have had them.
    pub(crate) fn calls_procedures(&self, table: &Table) -> bool {
        !self.settings.takes_snapshots && self.settings.procedures.contains_key(&table.name)
    }

    /// The materialized views that the group carries.
    pub(crate) fn views<'a>(
        &self,
        catalog: &'a Catalog,
    ) -> impl Iterator<Item = ObjectId> + use<'a> {
        let is_first = self.is_first;
        let views = catalog
            .tables
            .iter()
            .filter(move |(_, table)| is_first && table.is_view);
        views.map(|(id, _)| *id)
    }

    /// `members` are the tables that the group's journal has.
    pub(crate) fn view_of(&self, catalog: Catalog, mut members: BTreeSet<ObjectId>) -> View {
        members.retain(|id| catalog.tables.get(id).is_none_or(|table| !table.is_view));
        members.extend(self.views(&catalog));
        View {
            catalog: Arc::new(catalog),
            members: Arc::new(members),
        }
    }

    /// Has an object compared with the primary's.
    pub(crate) fn flag(&self, id: ObjectId, cause: FlagCause, reason: &str) {
        let reason = reason.to_owned();
        self.settings
            .context
            .states
            .flag(id, &Flag { reason, cause });
    }

    /// Whether the table is still a member, and as it was.
    pub(crate) fn is_current(&self, id: ObjectId, table: &Table) -> bool {
        let view = self.view.lock();
        view.members.contains(&id)
            && view
                .catalog
                .tables
                .get(&id)
                .is_some_and(|now| now.is_like(table))
    }

    pub(crate) fn group_literal(&self) -> String {
        literal(&self.settings.group)
    }

    pub(crate) fn connect(&self) -> Result<Connection, Error> {
        Connection::open(&self.settings.target, Purpose::Queries, &self.interrupt)
    }

    pub(crate) fn connect_if_exists(&self) -> Result<Option<Connection>, Error> {
        Connection::open_if_exists(&self.settings.target, &self.interrupt)
    }

    pub(crate) fn key(&self, role: Role) -> u32 {
        (crc32c::crc32c(self.settings.group.as_bytes()) >> 3 << 2) + role as u32
    }

    pub(crate) fn enlist(&self, connection: &mut Connection, role: Role) -> Result<(), Error> {
        let key = self.key(role);
        let locks = format!(
            "SELECT pg_advisory_lock_shared({WRITERS_LOCK}, {WHOLE_DATABASE}), pg_advisory_lock_shared({WRITERS_LOCK}, {key})"
        );
        connection.run(&locks).map(drop)
    }

    /// For a session that relies on the group's last copy.
    pub(crate) fn connect_as(&self, role: Role) -> Result<Connection, Error> {
        let mut connection = self.connect()?;
        self.enlist(&mut connection, role)?;
        match connection.text(&format!(
            "SELECT 1 FROM information_schema.twinlog_applied WHERE group_name = {} LIMIT 1",
            self.group_literal()
        ))? {
            Some(_) => Ok(connection),
            None => Err(twinlog_replicator::Error::Unavailable(
                "another group has replaced the schema".into(),
            )
            .into()),
        }
    }

    pub(crate) fn end_sessions(
        &self,
        connection: &mut Connection,
        roles: &[Role],
    ) -> Result<(), Error> {
        roles
            .iter()
            .try_for_each(|&role| self.take_alone(connection, self.key(role)))
    }

    /// Within a transaction, it keeps every group out until that ends.
    pub(crate) fn end_all_sessions(&self, connection: &mut Connection) -> Result<(), Error> {
        self.take_alone(connection, WHOLE_DATABASE)
    }

    fn take_alone(&self, connection: &mut Connection, key: u32) -> Result<(), Error> {
        let attempt = format!(
            "SELECT pg_terminate_backend(pid) FROM pg_locks \
             WHERE (locktype, classid, objid, objsubid) = ('advisory', {WRITERS_LOCK}, {key}, 2) AND granted AND pid <> pg_backend_pid() \
             AND database = (SELECT oid FROM pg_database WHERE datname = current_database()); \
             SELECT to_json(pg_try_advisory_xact_lock({WRITERS_LOCK}, {key}))"
        );
        while !connection.json::<bool>(&attempt)? {
            self.settings.context.cancel.check()?;
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }
}
