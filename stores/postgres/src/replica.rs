//! One group's tables on a backup, as the store contract has them. The replicator orders the
//! transactions; this gives it sessions to run them in, and the progress that a recovery begins from.

use std::fmt::Display;
use std::sync::Arc;

use serde::Deserialize;
use twinlog_journal::{CommitLsn, ObjectId, Sequence};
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
use crate::apply::unmade::Unmade;
use crate::catalog::Catalog;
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
    /// A recovery has succeeded since the daemon started.
    has_started: bool,
    /// Open since the last recovery, so that it fails if the server has restarted.
    control: Option<Connection>,
    /// The session that applies spill queues.
    drainer: Option<ApplySession>,
    blocked: Alarm,
}

impl TableReplica {
    /// Returns it with its records, unless the server is down. Refuses a database that has tables of its own.
    pub(crate) fn open(backup: Arc<BackupGroup>) -> Result<(Self, Vec<Record>)> {
        let mut replica = Self {
            blocked: backup.context.problems.alarm(Code::ApplyBlocked),
            backup,
            has_started: false,
            view: View::default(),
            members_as_of: Sequence::NONE,
            control: None,
            drainer: None,
        };
        match replica.read_state(&SessionKind::ALL) {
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
        if !self.has_started && self.backup.is_keeper() {
            database::recall_unfit(&self.backup, &mut connection)?;
            let refusals = Unmade::stored(&mut connection)?;
            let mut unmade = self.backup.unmade.lock();
            unmade.show(refusals);
            unmade.plan_retry(false);
        }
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
        if !std::mem::replace(&mut self.has_started, true)
            && self.view.awaiting_definitions().next().is_some()
        {
            self.backup.unmade.lock().plan_retry(true);
        }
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

    /// Has the definitions tried again, if some could not be made.
    fn retry_definitions(&self) -> Result<()> {
        if self.backup.unmade.lock().take_due_retry() {
            let cause = match self.view.awaiting_definitions().next() {
                Some(_) => FlagCause::Rewrite,
                None => FlagCause::Unverified,
            };
            (self.backup).flag(DEFINITIONS, cause, "what could not be made is tried again");
            self.backup.context.states.sync()?;
        }
        Ok(())
    }

    /// A typing error there would have the table's changes applied plainly, and nobody would know.
    fn require_procedure_tables(&self) -> Result<()> {
        let Catalog {
            tables, missing, ..
        } = &*self.view.catalog;
        let known = || {
            tables
                .values()
                .map(|table| &table.name)
                .chain(missing.values())
        };
        let mut names = self.backup.options.procedures.keys();
        match names.find(|name| known().all(|known| known != *name)) {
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
        if !records.is_empty() {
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

    fn await_turn(&mut self, lsn: CommitLsn) -> StoreResult<()> {
        let backup = Arc::clone(&self.backup);
        let mut turns = backup.turns.lock();
        Ok(turns.wait(&backup.groups, &backup.group.name, self.control()?, lsn)?)
    }

    fn revise(&mut self) {
        self.view = self.backup.view();
    }

    fn ignores(&self, id: ObjectId) -> bool {
        (self.view.catalog.tables.get(&id))
            .is_some_and(|table| !self.view.members.contains(&id) || self.backup.leaves_out(table))
    }

    fn members(&self) -> Vec<(ObjectId, ObjectName)> {
        let named = |&id| Some((id, self.name(id)?));
        self.view.members.iter().filter_map(named).collect()
    }

    fn name(&self, id: ObjectId) -> Option<ObjectName> {
        self.view.catalog.object_name(id)
    }

    fn members_as_of(&self) -> Sequence {
        self.members_as_of
    }

    fn set_member(&mut self, id: ObjectId, is_member: bool, entry: Sequence) -> StoreResult<()> {
        let group = self.backup.group_literal();
        let mut view = self.view.clone();
        let mut sql = note_known(&group, view.catalog.tables.get(&id));
        if is_member {
            Arc::make_mut(&mut view.members).insert(id);
        } else {
            Arc::make_mut(&mut view.members).remove(&id);
        }
        if is_member && view.catalog.awaits_definition(id) {
            let reason = "a table has joined whose definition is not known here";
            self.backup.request_definitions(reason, DeleteGuard::Off)?;
            self.backup.context.states.sync()?;
        }
        // No trigger tells of a table that EXPLAIN ANALYZE has made, for one.
        if !view.catalog.tables.contains_key(&id) {
            let missing = &mut Arc::make_mut(&mut view.catalog).missing;
            if is_member {
                missing.entry(id).or_insert_with(|| format!("#{id}"));
            } else {
                missing.remove(&id);
            }
            sql += &view
                .catalog
                .store(&self.backup.group.name, &*view.members)?;
        }
        let added = number_array(is_member.then_some(id));
        self.control()?.run(&format!(
            "{sql} UPDATE information_schema.twinlog_groups \
             SET members = array_remove(members, {id}) || {added}, members_as_of = {entry} \
             WHERE name = {group}"
        ))?;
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
        self.retry_definitions()?;
        if self.backup.context.states.is_empty() {
            *self.backup.rejoin_folder.lock() = None;
        }
        let pids = number_array(waiting.iter().map(|id| id.0));
        // A table of another group's may be in a statement's way too.
        let keys = |kind| {
            let others = self.backup.others().map(|other| other.key(kind));
            number_array(others.chain([self.backup.key(kind)]))
        };
        let [copies, audits] = [SessionKind::Copy, SessionKind::Audit].map(keys);
        let values: [&dyn Display; 4] = [&pids, &WRITERS_LOCK, &copies, &audits];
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
        Ok(fetch::fetch(backup, channel, progress, guard, await_span)?)
    }
}
