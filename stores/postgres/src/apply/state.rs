//! What all of one group's sessions on the backup share, and how they are opened and ended.
//!
//! Each session holds a share of an advisory lock for its group and kind. That is how a recovery finds
//! those of a killed daemon, which may be about to commit.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use twinlog_journal::ObjectId;
use twinlog_replicator::{
    Alarm, ApplyContext, Code, Error as ReplicationError, Flag, FlagCause, Pattern, Resync,
    ResyncCause, Start, StoreApplier, StoreGroup,
};

use super::groups::{DatabaseGroups, Turns};
use super::outdated::Migrated;
use super::ownership;
use super::unmade::Unmade;
use crate::Result;
use crate::catalog::{Catalog, Table};
use crate::client::{Connection, Interrupt, Purpose, bind, literal};
use crate::installed::Installed;
use crate::options::GroupOptions;
use crate::schema::ddl::Ddl;

/// The first half of those locks' keys.
pub(crate) const WRITERS_LOCK: u32 = 0x7477_696e;

#[derive(Clone, Copy)]
pub(crate) enum SessionKind {
    /// A repair of the definitions. Apply waits for its locks, as it would for a statement that it replays.
    Definitions = 0,
    Apply = 1,
    /// It outlasts a recovery, as the next does.
    Audit = 2,
    /// A copy of tables. It is ended as soon as it keeps apply waiting.
    Copy = 3,
    /// A base of the history, while apply must not end it. It only reads, so no recovery looks for it.
    Base = 4,
}

impl SessionKind {
    pub(crate) const ALL: [Self; 4] = [Self::Definitions, Self::Apply, Self::Audit, Self::Copy];
}

#[derive(Clone, Default)]
pub(crate) struct View {
    /// With the group's own tables, it has the others as far as the group has followed them.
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

    /// For a table that the primary has dropped.
    pub(crate) fn forget(&mut self, id: ObjectId) {
        let catalog = Arc::make_mut(&mut self.catalog);
        catalog.tables.remove(&id);
        catalog.missing.remove(&id);
        Arc::make_mut(&mut self.members).remove(&id);
    }

    /// Adds the tables that a statement has journaled to the group as it made them.
    pub(super) fn admit_born(&mut self, ddl: &Ddl, group: &str) {
        let Some((_, born)) = ddl.born.as_ref().filter(|(to, _)| to == group) else {
            return;
        };
        Arc::make_mut(&mut self.members).extend(born);
        for made in ddl.relations.iter().filter(|it| born.contains(&it.id)) {
            if !self.catalog.tables.contains_key(&made.id) {
                let name = made.sql_name.replace('"', "");
                (Arc::make_mut(&mut self.catalog).missing).insert(made.id, name);
            }
        }
    }

    /// The members that are missing or outdated.
    pub(crate) fn awaiting_definitions(&self) -> impl Iterator<Item = ObjectId> {
        let ids = self.members.iter().copied();
        ids.filter(|&id| self.catalog.awaits_definition(id))
    }
}

/// How a clone is applied differently.
pub(crate) struct CloneRules {
    /// With any, the tables that they do not match stay empty.
    pub(crate) loaded: Vec<Pattern>,
    /// Its server is the primary's or a backup's. A role that is missing there has been dropped, and must not log in again.
    pub(crate) is_on_node: bool,
    /// As of the last entry, in the form of `twinlog.roles()`.
    pub(crate) roles: Mutex<String>,
}

impl CloneRules {
    pub(crate) fn loads(&self, table: &Table) -> bool {
        self.loaded.is_empty() || Pattern::any_wants(&self.loaded, &table.object_name())
    }
}

/// One group's part in a backup's database.
pub(crate) struct BackupGroup {
    pub(crate) group: StoreGroup,
    pub(crate) options: GroupOptions,
    /// While the node rejoins, the saved folder that takes whatever a copy destroys.
    pub(crate) rejoin_folder: Mutex<Option<String>>,
    pub(crate) context: ApplyContext,
    pub(crate) token: String,
    pub(crate) interrupt: Interrupt,
    pub(crate) view: Mutex<View>,
    pub(crate) groups: Arc<DatabaseGroups>,
    /// Set once, as the groups start.
    pub(crate) others: OnceLock<Vec<Weak<Self>>>,
    pub(crate) applier: OnceLock<StoreApplier>,
    pub(crate) turns: Mutex<Turns>,
    /// Present while the definitions are being repaired.
    pub(crate) migrated: Mutex<Option<Migrated>>,
    pub(crate) unmade: Mutex<Unmade>,
    /// Tables that have refused rows in the transaction that made them. They are copied instead.
    pub(super) stillborn: Mutex<BTreeSet<ObjectId>>,
    /// How many refreshes of each materialized view have been applied.
    pub(crate) refreshes: Mutex<BTreeMap<ObjectId, u64>>,
    pub(crate) unprotected: Alarm,
    /// The primary's that this server lacked at the last comparison.
    pub(crate) missing_tablespaces: Mutex<BTreeSet<String>>,
    /// How many statements it has begun to replay.
    pub(crate) statements: AtomicU64,
    /// Present if the database is a clone, and not a backup.
    pub(crate) clone_rules: Option<CloneRules>,
}

impl BackupGroup {
    pub(crate) fn new(
        group: &StoreGroup,
        node_directory: &Path,
        options: &GroupOptions,
        start: &Start,
        context: &ApplyContext,
        groups: &Arc<DatabaseGroups>,
    ) -> Result<Self> {
        let cancel = context.cancel.clone();
        Ok(Self {
            group: group.clone(),
            options: options.clone(),
            rejoin_folder: Mutex::new(start.rejoin_folder.clone()),
            context: context.clone(),
            token: ownership::token(node_directory)?,
            interrupt: Arc::new(move || cancel.check().is_err()),
            view: Mutex::default(),
            groups: Arc::clone(groups),
            others: OnceLock::new(),
            applier: OnceLock::new(),
            turns: Mutex::default(),
            migrated: Mutex::default(),
            unmade: Mutex::new(Unmade::new(&context.problems)),
            stillborn: Mutex::default(),
            refreshes: Mutex::default(),
            unprotected: context.problems.alarm(Code::Unprotected),
            missing_tablespaces: Mutex::default(),
            statements: AtomicU64::new(0),
            clone_rules: None,
        })
    }

    pub(crate) fn view(&self) -> View {
        self.view.lock().clone()
    }

    pub(crate) fn leaves_out(&self, table: &Table) -> bool {
        self.clone_rules
            .as_ref()
            .is_some_and(|rules| !rules.loads(table))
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

    pub(crate) fn is_rejoining(&self) -> bool {
        self.rejoin_folder.lock().is_some()
    }

    pub(crate) fn is_keeper(&self) -> bool {
        self.groups.keeper == self.group.name
    }

    /// The other groups on the database that journal changes.
    pub(crate) fn others(&self) -> impl Iterator<Item = Arc<Self>> {
        let others = self
            .others
            .get()
            .into_iter()
            .flatten()
            .filter_map(Weak::upgrade);
        others.filter(|other| other.group.capture.journals_changes())
    }

    pub(crate) fn other_keeper(&self) -> Option<Arc<Self>> {
        self.others().find(|other| other.is_keeper())
    }

    pub(crate) fn applier(&self) -> Result<&StoreApplier> {
        let starting = || ReplicationError::Busy("a group is still starting".into()).into();
        self.applier.get().ok_or_else(starting)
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
        let is_keeper = self.is_keeper();
        let ids = catalog.tables.keys().copied();
        ids.filter(move |&id| is_keeper && catalog.has_view(id))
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

    /// The second half of the key of the group's lock. Its low bits are the kind.
    pub(crate) fn key(&self, kind: SessionKind) -> u32 {
        (crc_fast::crc32_iscsi(self.group.name.as_bytes()) >> 4 << 3) + kind as u32
    }

    /// Marks a session as this group's, for as long as it lasts.
    pub(crate) fn register(&self, connection: &mut Connection, kind: SessionKind) -> Result<()> {
        let key = self.key(kind);
        connection.run(&format!(
            "SELECT pg_advisory_lock_shared({WRITERS_LOCK}, {key})"
        ))
    }

    pub(crate) fn connect_as(&self, kind: SessionKind) -> Result<Connection> {
        let mut connection = self.connect()?;
        self.register(&mut connection, kind).map(|()| connection)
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
