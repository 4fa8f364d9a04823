//! A backup's side: keeps a database equal to the primary's, and read-only to everyone else.
//!
//! Apply runs as a replica, so triggers and foreign keys do not fire again.

use std::sync::Arc;

use twinlog_journal::{CommitLsn, ObjectId, Sequence};
use twinlog_replicator::state_file::decode;
use twinlog_replicator::{
    Alarm, ApplySettings, AwaitSpan, Channel, Code, CycleReplica, CycleStore, DEFINITIONS,
    DeleteGuard, FlagCause, Level, ObjectName, OpenReplica, Record, Route, Session, SessionId,
    Spilled, Taken,
};

use crate::Error;
use crate::apply::copies::CopyCoordinator;
use crate::apply::progress::note_known;
use crate::apply::route::route_row;
use crate::apply::session::Worker;
use crate::apply::state::{MirrorSettings, Role, Setup, View, WRITERS_LOCK};
use crate::apply::{ownership, renumber};
use crate::catalog::{Catalog, Table};
use crate::change::TableChange;
use crate::client::Connection;
use crate::installed::Installed;
use crate::resync::backup::{database, fetch};
use crate::verify::TableVerifier;

pub(crate) struct TableReplica {
    setup: Arc<Setup>,
    view: View,
    members_as_of: Sequence,
    /// Among the groups on this database. DDL has no order against the rows of another group.
    is_alone: bool,
    /// The last recovery found a copy, from which the journal was then applied.
    has_followed: bool,
    /// Open since the last recovery, so that it fails if the server has restarted.
    control: Option<Connection>,
    /// The session that applies spill queues.
    drainer: Option<Worker>,
    blocked: Alarm,
}

impl TableReplica {
    /// One for each group that shares the database, with its records unless the server is down.
    /// Refuses a database that has tables of its own.
    pub(crate) fn open(groups: Vec<MirrorSettings>) -> Result<Vec<(Self, Vec<Record>)>, Error> {
        let copies = Arc::new(CopyCoordinator::new(&groups));
        let count = groups.len();
        let open = |(index, settings): (usize, MirrorSettings)| {
            let mut replica = Self {
                blocked: settings.context.problems.alarm(Code::ApplyBlocked),
                setup: Arc::new(Setup::new(settings, Arc::clone(&copies), index == 0)?),
                has_followed: false,
                view: View::default(),
                is_alone: count == 1,
                members_as_of: Sequence::NONE,
                control: None,
                drainer: None,
            };
            match replica.read_state(&[Role::Apply, Role::Beside]) {
                Err(error) if error.is_transient() => Ok((replica, Vec::new())),
                records => Ok((replica, records?)),
            }
        };
        groups.into_iter().enumerate().map(open).collect()
    }

    /// `records` is what `open` has found.
    pub(crate) fn into_replica(
        self,
        records: Vec<Record>,
        settings: &ApplySettings,
    ) -> OpenReplica {
        let setup = Arc::clone(&self.setup);
        let replica = CycleReplica::new(Box::new(self), records, settings, &setup.settings.context);
        OpenReplica::new(replica, |applier, replica| {
            TableVerifier::new(applier, replica, setup)
        })
    }

    fn set_view(&mut self, view: View) {
        *self.setup.view.lock() = view.clone();
        self.view = view;
    }

    fn read_state(&mut self, ended: &[Role]) -> Result<Vec<Record>, Error> {
        self.control = None;
        self.drainer = None;
        let Some(mut connection) = self.setup.connect_if_exists()? else {
            return Ok(Vec::new());
        };
        if ownership::require_own_database(
            &self.setup.settings.target,
            Some(&self.setup.token),
            &mut connection,
        )?
        .is_none()
        {
            return Ok(Vec::new());
        }
        self.setup.end_sessions(&mut connection, ended)?;
        Installed::update(&mut connection)?;
        database::recall_unfit(&self.setup, &mut connection)?;
        // Another group may be replacing the schema, after which this one has no records.
        self.setup.enlist(&mut connection, Role::Apply)?;
        let group = self.setup.group_literal();
        let (catalog, members) = Catalog::stored(&mut connection, &self.setup.settings.group)?;
        self.set_view(self.setup.view_of(catalog, members));
        self.members_as_of = connection
            .json::<Option<_>>(&format!(
                "SELECT members_as_of FROM information_schema.twinlog_groups WHERE name = {group}"
            ))?
            .unwrap_or_default();
        type Row = (
            u32,
            u32,
            CommitLsn,
            CommitLsn,
            Sequence,
            Sequence,
            Option<Taken>,
        );
        let rows: Vec<Row> = connection.json(&format!(
            "SELECT coalesce(json_agg(json_build_array(worker, workers, share - '0/0', level - '0/0', needed_after, entry, taken)), '[]') \
             FROM information_schema.twinlog_applied WHERE group_name = {group}"
        ))?;
        self.control = Some(connection);
        let record = |(worker, workers, share, lsn, needed_after, position, taken)| Record {
            taken,
            worker,
            workers,
            share,
            level: Level {
                lsn,
                needed_after,
                position,
            },
        };
        Ok(rows.into_iter().map(record).collect())
    }

    /// Has the schema compared again once a tablespace that was missing has been made.
    fn notice_tablespaces(&mut self) -> Result<(), Error> {
        let mut missing = self.setup.missing_tablespaces.lock();
        if let Some(control) = self.control.as_mut().filter(|_| !missing.is_empty())
            && !database::tablespaces(control)?.is_disjoint(&missing)
        {
            missing.clear();
            (self.setup).flag(
                DEFINITIONS,
                FlagCause::Rewrite,
                "a tablespace has been made",
            );
            self.setup.settings.context.states.sync()?;
        }
        Ok(())
    }

    /// A typing error there would have the table's changes applied plainly, and nobody would know.
    fn require_procedure_tables(&self) -> Result<(), Error> {
        let is_known = |name: &&String| {
            self.view
                .catalog
                .tables
                .values()
                .any(|table| table.name == **name)
        };
        match self
            .setup
            .settings
            .procedures
            .keys()
            .find(|name| !is_known(name))
        {
            Some(name) => Err(Error::Unsuitable(format!(
                "`procedures` names {name:?}, which is not a replicated table; for a partitioned \
                 table, name each partition"
            ))),
            None => Ok(()),
        }
    }
}

impl CycleStore for TableReplica {
    fn recover(&mut self) -> Result<Vec<Record>, twinlog_replicator::Error> {
        let records = self.read_state(&[Role::Apply])?;
        self.has_followed = !records.is_empty();
        if self.has_followed {
            self.require_procedure_tables()?;
        }
        Ok(records)
    }

    fn session(&self) -> Result<Box<dyn Session>, twinlog_replicator::Error> {
        Ok(Box::new(Worker::open(&self.setup)?))
    }

    fn route(&self, id: ObjectId, payload: &[u8]) -> Route {
        let tables = &self.view.catalog.tables;
        match (decode(payload), tables.get(&id)) {
            (Some(TableChange::Sequence(_) | TableChange::Verify(_)), _) => {
                Route::Hashed(id.0 as u32)
            }
            (
                Some(
                    TableChange::Refresh { .. }
                    | TableChange::Refreshed { .. }
                    | TableChange::Roles { .. }
                    | TableChange::Overlap,
                ),
                _,
            ) => Route::Exclusive,
            (Some(TableChange::Ddl(_)), _) if self.is_alone => Route::Schema,
            (Some(TableChange::Truncate(all)), _)
                if all.iter().all(|id| tables.contains_key(id)) =>
            {
                Route::Exclusive
            }
            (
                Some(TableChange::Truncate(_) | TableChange::Schema | TableChange::Ddl(_)) | None,
                _,
            )
            | (_, None) => Route::Copy,
            // A procedure may touch anything.
            (_, Some(table)) if self.setup.settings.procedures.contains_key(&table.name) => {
                Route::Ordered
            }
            (Some(TableChange::Insert(row) | TableChange::Delete(row)), Some(table)) => {
                route_row(id, table, &row, &row)
            }
            (Some(TableChange::Update { old, new }), Some(table)) => {
                route_row(id, table, old.as_ref().unwrap_or(&new), &new)
            }
        }
    }

    fn revise(&mut self) {
        self.view = self.setup.view.lock().clone();
    }

    fn ignores(&self, id: ObjectId) -> bool {
        !self.view.members.contains(&id) && self.view.catalog.tables.contains_key(&id)
    }

    fn members(&self) -> Vec<(ObjectId, ObjectName)> {
        self.view
            .members
            .iter()
            .filter_map(|&id| Some((id, self.name(id)?)))
            .collect()
    }

    fn name(&self, id: ObjectId) -> Option<ObjectName> {
        self.view.catalog.tables.get(&id).map(Table::object_name)
    }

    fn members_as_of(&self) -> Sequence {
        self.members_as_of
    }

    fn set_member(
        &mut self,
        id: ObjectId,
        is_member: bool,
        entry: Sequence,
    ) -> Result<(), twinlog_replicator::Error> {
        let added = if is_member {
            id.to_string()
        } else {
            String::new()
        };
        let group = self.setup.group_literal();
        let known = note_known(&group, self.view.catalog.tables.get(&id));
        let control = self.control.as_mut().ok_or(Error::Interrupted)?;
        control.run(&format!(
            "{known} UPDATE information_schema.twinlog_groups \
             SET members = array_remove(members, {id}) || '{{{added}}}', members_as_of = {entry} \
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

    fn new_ids(
        &self,
        detail: &[u8],
    ) -> Result<Vec<(ObjectId, ObjectId)>, twinlog_replicator::Error> {
        Ok(renumber::pairs(&self.view.catalog, detail)?)
    }

    fn renumber(
        &mut self,
        detail: &[u8],
        record: &Record,
    ) -> Result<(), twinlog_replicator::Error> {
        Ok(renumber::renumber(
            &self.setup,
            self.control.as_mut().ok_or(Error::Interrupted)?,
            detail,
            record,
        )?)
    }

    fn catch_up(
        &mut self,
        id: ObjectId,
        changes: Vec<Spilled>,
    ) -> Result<(), twinlog_replicator::Error> {
        let mut drainer = self
            .drainer
            .take()
            .map_or_else(|| Worker::open(&self.setup), Ok)?;
        drainer.catch_up(id, changes)?;
        self.drainer = Some(drainer);
        Ok(())
    }

    fn blockers(
        &mut self,
        waiting: &[SessionId],
    ) -> Result<Vec<SessionId>, twinlog_replicator::Error> {
        self.notice_tablespaces()?;
        let pids = waiting
            .iter()
            .map(|id| id.0.to_string())
            .collect::<Vec<_>>()
            .join(",");
        let query = include_str!("sql/blockers.sql")
            .replace("$1", &format!("'{{{pids}}}'"))
            .replace("$2", &WRITERS_LOCK.to_string())
            .replace("$3", &self.setup.key(Role::Beside).to_string());
        let (blockers, strangers, _ended): (Vec<i64>, Option<String>, u32) = self
            .control
            .as_mut()
            .ok_or(Error::Interrupted)?
            .json(&query)?;
        match strangers.map(|text| text.replace(char::is_control, " ")) {
            Some(strangers) => self.blocked.raise(format!(
                "apply waits for a lock that is held on the backup by {strangers}; end that \
                 transaction"
            )),
            None => self.blocked.clear(),
        }
        Ok(blockers.into_iter().map(SessionId).collect())
    }

    fn fetch(
        &mut self,
        channel: &mut Channel,
        progress: &Alarm,
        guard: DeleteGuard,
        await_span: AwaitSpan<'_>,
    ) -> Result<(), twinlog_replicator::Error> {
        self.control = None;
        self.drainer = None;
        let settings = &self.setup.settings;
        // Noted at once, since another group may replace the schema before this one has its turn.
        if guard == DeleteGuard::On && self.has_followed && !settings.takes_snapshots {
            self.setup.copies.note_unexplained(&settings.group);
        }
        Ok(fetch::fetch(
            &self.setup,
            channel,
            progress,
            guard,
            await_span,
        )?)
    }
}
