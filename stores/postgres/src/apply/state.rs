//! What all of one group's sessions on the backup share, and how they are opened and ended.
//!
//! Each session holds a share of two advisory locks: one for the database, and one for its group
//! and kind. That is how a recovery finds those of a killed daemon, which may be about to commit.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parking_lot::Mutex;
use twinlog_journal::ObjectId;
use twinlog_replicator::{
    Alarm, ApplyContext, Code, Error as ReplicationError, Flag, FlagCause, Resync, ResyncCause,
    Start, StoreGroup, StoreSettings,
};

use super::copies::CopyCoordinator;
use super::ownership;
use crate::Result;
use crate::catalog::{Catalog, Table};
use crate::client::{Connection, Interrupt, Purpose, bind, literal};
use crate::installed::Installed;
use crate::options::GroupOptions;

/// The first half of those locks' keys.
pub(crate) const WRITERS_LOCK: u32 = 0x7477_696e;
const WHOLE_DATABASE: u32 = 0;

#[derive(Clone, Copy)]
pub(crate) enum SessionKind {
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

impl View {
    pub(crate) fn member(&self, id: ObjectId) -> Option<&Table> {
        let table = self.catalog.tables.get(&id)?;
        self.members.contains(&id).then_some(table)
    }

    pub(crate) fn member_tables(&self) -> impl Iterator<Item = (ObjectId, &Table)> {
        self.members.iter().filter_map(|&id| self.catalog.entry(id))
    }
}

/// One group's part in a backup's database.
pub(crate) struct BackupGroup {
    pub(crate) group: StoreGroup,
    pub(crate) options: GroupOptions,
    pub(crate) start: Start,
    pub(crate) context: ApplyContext,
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

impl BackupGroup {
    /// For the group at `index` among the store's.
    pub(crate) fn new(
        settings: &StoreSettings,
        index: usize,
        options: &GroupOptions,
        start: &Start,
        context: &ApplyContext,
        copies: &Arc<CopyCoordinator>,
    ) -> Result<Self> {
        let cancel = context.cancel.clone();
        Ok(Self {
            group: settings.groups[index].clone(),
            options: options.clone(),
            start: start.clone(),
            context: context.clone(),
            token: ownership::token(&settings.node_directory)?,
            interrupt: Arc::new(move || cancel.check().is_err()),
            view: Mutex::default(),
            trusts_schema: AtomicBool::new(true),
            copies: Arc::clone(copies),
            is_first: index == 0,
            refreshes: Mutex::default(),
            unprotected: context.problems.alarm(Code::Unprotected),
            missing_tablespaces: Mutex::default(),
        })
    }

    pub(crate) fn view(&self) -> View {
        self.view.lock().clone()
    }

    pub(crate) fn has_procedures(&self, table: &Table) -> bool {
        self.options.procedures.contains_key(&table.name)
    }

    /// Has a table copied by itself.
    pub(crate) fn request_resync(&self, id: ObjectId, table: &Table, cause: ResyncCause) {
        let resync = Resync::of_object(id, table.object_name(), cause);
        self.context.states.request(resync);
    }

    /// `None` for a database that has no tables yet. Refuses one that is not this backup's.
    pub(crate) fn require_own_database(
        &self,
        connection: &mut Connection,
    ) -> Result<Option<Installed>> {
        ownership::require_own_database(&self.options.target, Some(&self.token), connection)
    }

    /// Whether the group has recorded any progress, which begins with its first copy.
    pub(crate) fn has_copy(&self, connection: &mut Connection) -> Result<bool> {
        connection.exists(&format!(
            "SELECT 1 FROM information_schema.twinlog_applied WHERE group_name = {} LIMIT 1",
            self.group_literal()
        ))
    }

    pub(crate) fn audits_schema(&self) -> bool {
        self.is_first
    }

    /// Whether the table's rows here are made by procedures, so that the primary may never have had them.
    pub(crate) fn calls_procedures(&self, table: &Table) -> bool {
        self.group.capture.journals_changes() && self.has_procedures(table)
    }

    /// The materialized views that the group carries.
    pub(crate) fn views<'a>(
        &self,
        catalog: &'a Catalog,
    ) -> impl Iterator<Item = ObjectId> + use<'a> {
        let is_first = self.is_first;
        let ids = catalog.tables.keys().copied();
        ids.filter(move |&id| is_first && catalog.has_view(id))
    }

    /// `members` are the tables that the group's journal has.
    pub(crate) fn view_of(&self, catalog: Catalog, mut members: BTreeSet<ObjectId>) -> View {
        members.retain(|id| !catalog.has_view(*id));
        members.extend(self.views(&catalog));
        View {
            catalog: Arc::new(catalog),
            members: Arc::new(members),
        }
    }

    /// Has an object compared with the primary's.
    pub(crate) fn flag(&self, id: ObjectId, cause: FlagCause, reason: &str) {
        let reason = reason.to_owned();
        self.context.states.flag(id, &Flag { reason, cause });
    }

    /// Whether the table is still a member, and as it was.
    pub(crate) fn is_current(&self, id: ObjectId, table: &Table) -> bool {
        self.view().member(id).is_some_and(|now| now.is_like(table))
    }

    pub(crate) fn group_literal(&self) -> String {
        literal(&self.group.name)
    }

    pub(crate) fn connect(&self) -> Result<Connection> {
        Connection::open(&self.options.target, Purpose::Queries, &self.interrupt)
    }

    pub(crate) fn connect_if_exists(&self) -> Result<Option<Connection>> {
        Connection::open_if_exists(&self.options.target, &self.interrupt)
    }

    /// The second half of the key of the group's lock. Its low bits are the kind, so it is never `WHOLE_DATABASE`.
    pub(crate) fn key(&self, kind: SessionKind) -> u32 {
        (crc_fast::crc32_iscsi(self.group.name.as_bytes()) >> 3 << 2) + kind as u32
    }

    /// Marks a session as this group's, for as long as it lasts. It waits while another group replaces the schema.
    pub(crate) fn register(&self, connection: &mut Connection, kind: SessionKind) -> Result<()> {
        let key = self.key(kind);
        let locks = format!(
            "SELECT pg_advisory_lock_shared({WRITERS_LOCK}, {WHOLE_DATABASE}), pg_advisory_lock_shared({WRITERS_LOCK}, {key})"
        );
        connection.run(&locks)
    }

    /// For a session that relies on the group's last copy.
    pub(crate) fn connect_as(&self, kind: SessionKind) -> Result<Connection> {
        let mut connection = self.connect()?;
        self.register(&mut connection, kind)?;
        if !self.has_copy(&mut connection)? {
            let reason = "another group has replaced the schema";
            return Err(ReplicationError::Unavailable(reason.into()).into());
        }
        Ok(connection)
    }

    pub(crate) fn end_sessions(
        &self,
        connection: &mut Connection,
        kinds: &[SessionKind],
    ) -> Result<()> {
        kinds
            .iter()
            .try_for_each(|&kind| self.take_alone(connection, self.key(kind)))
    }

    /// Within a transaction, it keeps every group out until that ends.
    pub(crate) fn end_all_sessions(&self, connection: &mut Connection) -> Result<()> {
        self.take_alone(connection, WHOLE_DATABASE)
    }

    fn take_alone(&self, connection: &mut Connection, key: u32) -> Result<()> {
        let template = include_str!("../sql/end_sessions.sql");
        let attempt = bind(template, &[&WRITERS_LOCK, &key]);
        while !connection.json::<bool>(&attempt)? {
            self.context.cancel.check()?;
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }
}
