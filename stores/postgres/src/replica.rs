//! One group's tables on a backup, as the store contract has them. The replicator orders the
//! transactions; this gives it sessions to run them in, and the progress that a recovery begins from.

use std::fmt::Display;
use std::sync::Arc;

use serde::Deserialize;
use twinlog_journal::{ObjectId, Sequence};
use twinlog_replicator::{
    Alarm, AwaitSpan, Channel, Code, CycleReplica, CycleStore, DEFINITIONS, DeleteGuard,
    Error as ReplicationError, FlagCause, ObjectName, OpenReplica, Record, Route, Session,
    SessionId, Spilled,
};

use crate::apply::progress::{note_known, read_records};
use crate::apply::renumber;
use crate::apply::route::route;
use crate::apply::session::ApplySession;
use crate::apply::state::{BackupGroup, SessionKind, View, WRITERS_LOCK};
use crate::catalog::{Catalog, Table};
use crate::client::{Connection, bind, number_array};
use crate::installed::Installed;
use crate::resync::backup::{database, fetch};
use crate::verify::TableVerifier;
use crate::{Error, Result, StoreResult};

/// The sessions that apply waits for.
#[derive(Deserialize)]
struct Blockers {
    all: Vec<i64>,
    /// Names those that are not twinlog's, once they have been in the way for a while.
    outsiders: Option<String>,
}

pub(crate) struct TableReplica {
    backup: Arc<BackupGroup>,
    view: View,
    members_as_of: Sequence,

    /// The last recovery found a copy, from which the journal was then applied.
    has_followed: bool,
    /// Open since the last recovery, so that it fails if the server has restarted.
    control: Option<Connection>,
    /// The session that applies spill queues.
    drainer: Option<ApplySession>,
    blocked: Alarm,
}

impl TableReplica {
    /// Returns it with its records, unless the server is down. Refuses a database that has tables of its own.
    pub(crate) fn open(backup: BackupGroup) -> Result<(Self, Vec<Record>)> {
        let mut replica = Self {
            blocked: backup.context.problems.alarm(Code::ApplyBlocked),
            backup: Arc::new(backup),
            has_followed: false,
            view: View::default(),
            members_as_of: Sequence::NONE,
            control: None,
            drainer: None,
        };
        match replica.read_state(&[SessionKind::Apply, SessionKind::Beside]) {
            Err(error) if error.is_transient() => Ok((replica, Vec::new())),
            records => Ok((replica, records?)),
        }
    }

    fn control(&mut self) -> StoreResult<&mut Connection> {
        let closed = || ReplicationError::Unavailable("the database has no copy yet".into());
        self.control.as_mut().ok_or_else(closed)
    }

    /// `records` is what `open` has found.
    pub(crate) fn into_replica(self, records: Vec<Record>) -> OpenReplica {
        let backup = Arc::clone(&self.backup);
        let replica = CycleReplica::new(
            Box::new(self),
            records,
            &backup.group.apply,
            &backup.context,
        );
        OpenReplica::new(replica, |applier, replica| {
            TableVerifier::new(applier, replica, backup)
        })
    }

    fn set_view(&mut self, view: View) {
        *self.backup.view.lock() = view.clone();
        self.view = view;
    }

    fn read_state(&mut self, ended: &[SessionKind]) -> Result<Vec<Record>> {
        self.control = None;
        self.drainer = None;
        let Some(mut connection) = self.backup.connect_if_exists()? else {
            return Ok(Vec::new());
        };
        if self.backup.require_own_database(&mut connection)?.is_none() {
            return Ok(Vec::new());
        }
        self.backup.end_sessions(&mut connection, ended)?;
        Installed::update(&mut connection)?;
        database::recall_unfit(&self.backup, &mut connection)?;
        // Another group may be replacing the schema, after which this one has no records.
        self.backup.register(&mut connection, SessionKind::Apply)?;
        let group = self.backup.group_literal();
        let (catalog, members) = Catalog::stored(&mut connection, &self.backup.group.name)?;
        self.set_view(self.backup.view_of(catalog, members));
        self.members_as_of = connection
            .json::<Option<_>>(&format!(
                "SELECT members_as_of FROM information_schema.twinlog_groups WHERE name = {group}"
            ))?
            .unwrap_or_default();
        let records = read_records(&mut connection, &group)?;
        self.control = Some(connection);
        Ok(records)
    }

    /// Has the schema compared again once a tablespace that was missing has been made.
    fn notice_tablespaces(&mut self) -> Result<()> {
        let mut missing = self.backup.missing_tablespaces.lock();
        if !missing.is_empty()
            && let Some(control) = &mut self.control
            && !database::tablespaces(control)?.is_disjoint(&missing)
        {
            missing.clear();
            let reason = "a tablespace has been made";
            self.backup.flag(DEFINITIONS, FlagCause::Rewrite, reason);
            self.backup.context.states.sync()?;
        }
        Ok(())
    }

    /// A typing error there would have the table's changes applied plainly, and nobody would know.
    fn require_procedure_tables(&self) -> Result<()> {
        let tables = &self.view.catalog.tables;
        let mut names = self.backup.options.procedures.keys();
        match names.find(|name| tables.values().all(|table| table.name != **name)) {
            Some(name) => Err(Error::Unsuitable(format!(
                "`procedures` names {name:?}, which is not a replicated table; for a partitioned \
                 table, name each partition"
            ))),
            None => Ok(()),
        }
    }
}

impl CycleStore for TableReplica {
    fn recover(&mut self) -> StoreResult<Vec<Record>> {
        let records = self.read_state(&[SessionKind::Apply])?;
        self.has_followed = !records.is_empty();
        if self.has_followed {
            self.require_procedure_tables()?;
        }
        Ok(records)
    }

    fn session(&self) -> StoreResult<Box<dyn Session>> {
        Ok(Box::new(ApplySession::open(&self.backup)?))
    }

    fn route(&self, id: ObjectId, payload: &[u8]) -> Route {
        route(&self.backup, &self.view.catalog, id, payload)
    }

    fn revise(&mut self) {
        self.view = self.backup.view();
    }

    fn ignores(&self, id: ObjectId) -> bool {
        !self.view.members.contains(&id) && self.view.catalog.tables.contains_key(&id)
    }

    fn members(&self) -> Vec<(ObjectId, ObjectName)> {
        let tables = self.view.member_tables();
        tables
            .map(|(id, table)| (id, table.object_name()))
            .collect()
    }

    fn name(&self, id: ObjectId) -> Option<ObjectName> {
        self.view.catalog.tables.get(&id).map(Table::object_name)
    }

    fn members_as_of(&self) -> Sequence {
        self.members_as_of
    }

    fn set_member(&mut self, id: ObjectId, is_member: bool, entry: Sequence) -> StoreResult<()> {
        let added = number_array(is_member.then_some(id));
        let group = self.backup.group_literal();
        let known = note_known(&group, self.view.catalog.tables.get(&id));
        self.control()?.run(&format!(
            "{known} UPDATE information_schema.twinlog_groups \
             SET members = array_remove(members, {id}) || {added}, members_as_of = {entry} \
             WHERE name = {group}"
        ))?;
        let mut view = self.view.clone();
        let members = Arc::make_mut(&mut view.members);
        if is_member {
            members.insert(id);
        } else {
            members.remove(&id);
        }
        self.set_view(view);
        self.members_as_of = entry;
        Ok(())
    }

    fn new_ids(&self, detail: &[u8]) -> StoreResult<Vec<(ObjectId, ObjectId)>> {
        Ok(renumber::pairs(&self.view.catalog, detail)?)
    }

    fn renumber(&mut self, detail: &[u8], record: &Record) -> StoreResult<()> {
        let backup = Arc::clone(&self.backup);
        Ok(renumber::renumber(
            &backup,
            self.control()?,
            detail,
            record,
        )?)
    }

    fn catch_up(&mut self, id: ObjectId, changes: Vec<Spilled>) -> StoreResult<()> {
        let drainer = self.drainer.take();
        let mut drainer = drainer.map_or_else(|| ApplySession::open(&self.backup), Ok)?;
        drainer.catch_up(id, changes)?;
        self.drainer = Some(drainer);
        Ok(())
    }

    fn blockers(&mut self, waiting: &[SessionId]) -> StoreResult<Vec<SessionId>> {
        self.notice_tablespaces()?;
        let pids = number_array(waiting.iter().map(|id| id.0));
        let values: [&dyn Display; 3] =
            [&pids, &WRITERS_LOCK, &self.backup.key(SessionKind::Beside)];
        let query = bind(include_str!("sql/blockers.sql"), &values);
        let Blockers { all, outsiders } = self.control()?.json(&query)?;
        match outsiders.map(|text| text.replace(char::is_control, " ")) {
            Some(outsiders) => self.blocked.raise(format!(
                "apply waits for a lock that is held on the backup by {outsiders}; end that \
                 transaction"
            )),
            None => self.blocked.clear(),
        }
        Ok(all.into_iter().map(SessionId).collect())
    }

    fn fetch(
        &mut self,
        channel: &mut Channel,
        progress: &Alarm,
        guard: DeleteGuard,
        await_span: AwaitSpan<'_>,
    ) -> StoreResult<()> {
        self.control = None;
        self.drainer = None;
        let backup = &self.backup;
        // Noted at once, since another group may replace the schema before this one gets to copy.
        if guard == DeleteGuard::On && self.has_followed && backup.group.capture.journals_changes()
        {
            backup.copies.note_unexplained(&backup.group.name);
        }
        Ok(fetch::fetch(backup, channel, progress, guard, await_span)?)
    }
}
