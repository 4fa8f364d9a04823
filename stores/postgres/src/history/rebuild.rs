//! Builds a plain database from a base and the journal.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use twinlog_journal::{ObjectId, Sequence};
use twinlog_replicator::{
    CycleReplica, DEFINITIONS, Error as ReplicationError, Monitor, ObjectName, Parts, Pattern,
    Record, Replay, Replica, Start, StoreGroup, Watermark, first_few, require_room,
};

use super::scratch::{ScratchDatabase, identity_of};
use super::{later, selection};
use crate::apply::clone_roles::{self, Made};
use crate::apply::groups::DatabaseGroups;
use crate::apply::progress::restart_progress;
use crate::apply::relations::set_sequences;
use crate::apply::state::{BackupGroup, CloneRules};
use crate::apply::views::note_fresh;
use crate::bases::index::{Index, SavedTable, Whole};
use crate::bases::rows::load_rows;
use crate::catalog::{Catalog, Table};

use crate::client::{Connection, Interrupt, MOST_LOCKED, Purpose, literal};
use crate::error::{Error, Result, StoreResult, code, protocol};
use crate::fence::{self, FENCE};
use crate::installed::Installed;
use crate::options::GroupOptions;
use crate::replica::TableReplica;
use crate::resync::backup::snapshot::mend;
use crate::threads::join;

#[derive(Clone, Default)]
pub struct ClonedTables {
    pub objects: u64,
    pub bytes: u64,
    /// The materialized views whose rows no base has, and that were refreshed instead.
    pub recomputed: Vec<String>,
    /// The tables that were not journaled then. They have what rows the backup had.
    pub unreplicated: Vec<ObjectName>,
}

/// A clone that has one group's tables as of the instant, and is still a backup's database.
pub struct DatabaseClone {
    pub(super) scratch: ScratchDatabase,
    pub(super) connection: Connection,
    pub(super) backup: Arc<BackupGroup>,
    pub(super) patterns: Vec<Pattern>,
    /// The disks of its server.
    disks: Vec<PathBuf>,
    monitor: Monitor,
    pub(super) recomputed: Vec<String>,
    /// The group's tables, by their names in SQL.
    pub(super) members: BTreeSet<String>,
}

/// A full disk is a refusal, since nothing is left changed.
pub(super) fn explain(error: Error) -> ReplicationError {
    if error.has_code(code::DISK_FULL) {
        return ReplicationError::Refused(format!(
            "the server's disk is too full ({error}); free space there"
        ));
    }
    error.into()
}

impl DatabaseClone {
    /// `group` has a directory of its own for this.
    pub fn build(
        scratch: ScratchDatabase,
        replay: &Replay,
        group: StoreGroup,
        options: GroupOptions,
        patterns: &[Pattern],
    ) -> StoreResult<Self> {
        Self::try_build(scratch, replay, group, options, patterns).map_err(|error| match error {
            Error::Mismatch(reason) => replay.unrestorable(&reason),
            error => explain(error),
        })
    }

    fn try_build(
        mut scratch: ScratchDatabase,
        replay: &Replay,
        group: StoreGroup,
        options: GroupOptions,
        patterns: &[Pattern],
    ) -> Result<Self> {
        let monitor = replay.monitor.clone();
        let (index, parts) = Index::read(&replay.base, &monitor)?;
        let whole = index
            .whole
            .as_ref()
            .ok_or_else(|| protocol("a base with no definitions"))?;
        let is_narrow = !patterns.is_empty() && selection::can_be_narrow(replay)?;
        let server = scratch.identity()?;
        let rules = CloneRules {
            loaded: if is_narrow {
                patterns.to_vec()
            } else {
                Vec::new()
            },
            is_on_node: identity_of(&options.target).is_ok_and(|own| own == server)
                || [&index.catalog, &whole.own_catalog]
                    .iter()
                    .any(|it| it.origin.split('/').next() == Some(&server)),
            roles: whole.roles.clone().into(),
        };
        let tables: Vec<_> = index
            .numbered()
            .filter(|(_, saved)| rules.loads(&saved.table))
            .collect();

        monitor.report("making the definitions", 0, 0);
        let options = GroupOptions {
            target: scratch.target().clone(),
            ..options
        };
        let groups =
            DatabaseGroups::new(std::slice::from_ref(&group), std::slice::from_ref(&options));
        let context = replay.context(&group.directory)?;
        let mut backup = BackupGroup::new(
            &group,
            &group.directory,
            &options,
            &Start::default(),
            &context,
            &Arc::new(groups),
        )?;
        let bytes = tables.iter().map(|(_, saved)| saved.table.bytes()).sum();
        let mut connection = scratch.create(&whole.locale, bytes, &backup.interrupt)?;
        Installed::add_group(&mut connection, &group.name)?;
        connection.run(
            &(Installed::as_backup(&backup.token)
                + FENCE
                + "UPDATE information_schema.twinlog_node SET has_copy = true"),
        )?;
        clone_roles::follow_in_clone(&mut connection, &whole.roles, Made::AsStandIns)?;
        backup.clone_rules = Some(rules);
        let mut clone = Self {
            disks: scratch.directories()?,
            backup: Arc::new(backup),
            patterns: patterns.to_vec(),
            recomputed: Vec::new(),
            members: BTreeSet::new(),
            scratch,
            connection,
            monitor,
        };
        clone.make_definitions(whole)?;
        let here = by_name(Catalog::read(&mut clone.connection)?);
        clone.load(&parts, &tables, &here)?;
        clone.take_place(&index, whole, replay)?;
        clone.replay(replay)?;
        if parts.is_disposable() {
            clone.require_saved(&index, replay)?;
        }
        Ok(clone)
    }

    fn make_definitions(&mut self, whole: &Whole) -> Result<()> {
        mend(
            &self.backup,
            &mut self.connection,
            &whole.own_catalog,
            &whole.locale,
            &whole.schema,
        )?;
        match self.backup.unmade.lock().in_words() {
            all if all.is_empty() => Ok(()),
            all => Err(Error::Refused(format!(
                "the server at {} cannot make all that the database had: {all}",
                self.scratch.target().server()
            ))),
        }
    }

    pub(super) fn account(&self, bytes: u64) -> Result<()> {
        self.monitor.check()?;
        Ok(self
            .disks
            .iter()
            .try_for_each(|disk| require_room(disk, bytes))?)
    }

    /// Side by side, and the largest first.
    fn load(
        &mut self,
        parts: &Parts,
        tables: &[(u64, &SavedTable)],
        here: &HashMap<String, Table>,
    ) -> Result<()> {
        let next = AtomicUsize::new(0);
        let done = AtomicU64::new(0);
        let Self {
            backup,
            monitor,
            disks,
            ..
        } = &*self;
        let work = || {
            let mut connection = backup.connect()?;
            while let Some(&(number, saved)) =
                tables.iter().nth_back(next.fetch_add(1, Ordering::Relaxed))
            {
                let lacking =
                    || Error::Mismatch(format!("{} cannot be made", saved.table.object_name()));
                let table = here.get(&saved.table.sql_name).ok_or_else(lacking)?;
                let account = |bytes| {
                    monitor.check()?;
                    Ok(disks
                        .iter()
                        .try_for_each(|disk| require_room(disk, bytes))?)
                };
                load_rows(
                    &mut connection,
                    table,
                    saved,
                    parts.read(number, || monitor.check())?,
                    account,
                )?;
                monitor.report(
                    "loading the tables",
                    done.fetch_add(1, Ordering::Relaxed) + 1,
                    tables.len() as u64,
                );
            }
            Ok(())
        };
        let count = backup.group.apply.workers.min(tables.len());
        std::thread::scope(|scope| {
            let work =
                || work().inspect_err(|_: &Error| next.store(tables.len(), Ordering::Relaxed));
            let threads: Vec<_> = (0..count).map(|_| scope.spawn(work)).collect();
            threads.into_iter().map(join).fold(Ok(()), Result::and)
        })
    }

    /// Records what apply goes on from.
    fn take_place(&mut self, index: &Index, whole: &Whole, replay: &Replay) -> Result<()> {
        let sequences: Vec<_> = whole
            .sequences
            .iter()
            .map(|(&id, &state)| (id, state))
            .collect();
        for some in sequences.chunks(MOST_LOCKED) {
            self.connection
                .run(&set_sequences(&whole.own_catalog, some.iter().copied()))?;
        }
        let span = replay.base.span();
        let record = Record::unsplit(Watermark {
            lsn: whole.lsn,
            needed_after: span.replay_after,
            position: span.exact_from,
        });
        let mut sql = index
            .catalog
            .store(&self.backup.group.name, &whole.members)?;
        for (view, is_populated) in &whole.stale_views {
            sql += &format!(
                "SELECT twinlog.note('stale view', {}::regclass::oid::text, '{is_populated}');",
                literal(view)
            );
        }
        self.connection
            .run(&(sql + &restart_progress(&self.backup.group_literal(), Some(&record))))
    }

    fn replay(&mut self, replay: &Replay) -> Result<()> {
        let backup = Arc::clone(&self.backup);
        let states = &backup.context.states;
        let (store, records) = TableReplica::open(Arc::clone(&backup))?;
        let mut replica = CycleReplica::new(
            Box::new(store),
            records,
            &backup.group.apply,
            &backup.context,
        );

        // Only a table's last copy counts. Until then it is held, if it does not take its changes.
        let passed = replay
            .later
            .iter()
            .filter(|it| it.span().is_partial && it.span().exact_from <= replay.through);
        let mut last_copies = BTreeMap::new();
        for (place, base) in passed.clone().enumerate() {
            let (index, _) = Index::read(base, &self.monitor)?;
            for saved in &index.tables {
                last_copies.insert(
                    (index.catalog.origin.clone(), index.id_of(&saved.table)),
                    place,
                );
            }
        }
        for (place, base) in passed
            .enumerate()
            .filter(|(place, _)| last_copies.values().any(|it| it == place))
        {
            replay.apply(&mut replica, states, base.span().exact_from)?;
            let (index, parts) = Index::read(base, &self.monitor)?;
            for (number, saved) in index.numbered() {
                let id = index.id_of(&saved.table);
                if let Some(id) =
                    id.filter(|_| last_copies[&(index.catalog.origin.clone(), id)] == place)
                {
                    self.replace_rows(id, saved, parts.read(number, || self.monitor.check())?)?;
                }
            }
        }
        replay.apply(&mut replica, states, replay.through)?;
        let needed_after = replica.needed_after();
        drop(replica);

        let view = backup.view();
        self.members = view
            .member_tables()
            .map(|(_, table)| table.sql_name.clone())
            .collect();
        let patterns = self.patterns.clone();
        let is_matched = |id| {
            view.catalog
                .object_name(id)
                .is_none_or(|name| Pattern::any_wants(&patterns, &name))
        };
        let is_wanted = |id| id == DEFINITIONS || (view.members.contains(&id) && is_matched(id));
        let mut unjournaled = view
            .catalog
            .tables
            .iter()
            .filter(|(id, _)| !view.members.contains(id) && is_matched(**id))
            .peekable();
        if unjournaled.peek().is_some() {
            let starting = replay.about_to_start()?;
            if let Some((_, table)) = unjournaled.find(|(id, _)| starting.contains(id)) {
                return Err(Error::Mismatch(format!(
                    "{} had rows, and was not journaled yet",
                    table.object_name()
                )));
            }
        }
        let doubts = states
            .flags()
            .into_iter()
            .filter(|(_, flag)| flag.cause.blocks_takeover());
        let mut faults: BTreeMap<_, _> = doubts
            .map(|(id, flag)| (id, flag.reason))
            .chain(states.reasons())
            .collect();
        faults.retain(|id, _| is_wanted(*id));
        while let Some(fault) = faults.first_entry()
            && self.take_later_rows(replay, *fault.key(), needed_after)?
        {
            fault.remove();
        }
        if !faults.is_empty() {
            return Err(Error::Mismatch(first_few(faults.into_values())));
        }
        let stale: Vec<String> = self.connection.list("SELECT oid::regclass FROM twinlog.notes('stale view') JOIN pg_class ON oid = name::oid")?;
        for (id, table) in view
            .member_tables()
            .filter(|(id, table)| stale.contains(&table.sql_name) && is_wanted(*id))
            .collect::<Vec<_>>()
        {
            if !self.take_later_rows(replay, id, needed_after)? {
                self.recomputed.push(table.object_name().to_string());
            }
        }
        Ok(())
    }

    /// Once every group's tables are there.
    fn recompute_views(&mut self) -> Result<()> {
        let reason = match &self.recomputed[..] {
            [] => None,
            [view, ..] if !self.patterns.is_empty() => Some(format!(
                "{view} needs the tables that it reads; give no `table:` pattern"
            )),
            _ => self
                .connection
                .text("SET twinlog.internal = on; SELECT twinlog.refresh_stale_views()")?,
        };
        reason.map_or(Ok(()), |reason| {
            Err(Error::Refused(format!(
                "a materialized view cannot be refreshed: {reason}"
            )))
        })
    }

    fn replace_rows(&mut self, id: ObjectId, saved: &SavedTable, file: File) -> Result<()> {
        let backup = Arc::clone(&self.backup);
        let view = backup.view();
        let Some(table) = view.member(id).filter(|table| !backup.leaves_out(table)) else {
            return Ok(());
        };
        let mut connection = backup.connect()?;
        load_rows(&mut connection, table, saved, file, |bytes| {
            self.account(bytes)
        })?;
        connection.run(&note_fresh(table))?;
        let states = &backup.context.states;
        states.release(id);
        states.begin_audit_of_flags();
        states.unflag(id);
        Ok(states.sync()?)
    }

    /// False if no later base has the rows that the table had at the instant.
    fn take_later_rows(
        &mut self,
        replay: &Replay,
        id: ObjectId,
        needed_after: Sequence,
    ) -> Result<bool> {
        let view = self.backup.view();
        match later::rows(replay, &view.catalog, id, needed_after)? {
            Some((saved, file)) => self.replace_rows(id, &saved, file).map(|()| true),
            None => Ok(false),
        }
    }

    /// A base for one clone has only the tables that matched as it was taken.
    fn require_saved(&self, index: &Index, replay: &Replay) -> Result<()> {
        let view = self.backup.view();
        let is_lacking = |(id, table): &(ObjectId, &Table)| {
            let was_left_out =
                |old: &Table| !Pattern::any_wants(&self.patterns, &old.object_name());
            let is_renumbered = view.catalog.origin != index.catalog.origin;
            Pattern::any_wants(&self.patterns, &table.object_name())
                && !is_renumbered
                && index.catalog.tables.get(id).is_some_and(was_left_out)
        };
        match view.member_tables().find(is_lacking) {
            Some((_, table)) => Err(replay
                .unrestorable(&format!(
                    "{} has just been given that name",
                    table.object_name()
                ))
                .into()),
            None => Ok(()),
        }
    }

    /// A script that makes the roles of the instant.
    pub fn roles_script(&mut self) -> StoreResult<String> {
        let all = self
            .backup
            .clone_rules
            .iter()
            .map(|rules| rules.roles.lock().clone())
            .collect::<String>();
        Ok(clone_roles::script(&mut self.connection, &all)?)
    }

    /// Takes twinlog out of it, and all that is not wanted.
    pub fn finish(mut self) -> StoreResult<(ScratchDatabase, ClonedTables)> {
        let cloned = self.try_finish().map_err(explain)?;
        Ok((self.scratch, cloned))
    }

    fn try_finish(&mut self) -> Result<ClonedTables> {
        self.monitor.report("making it writable", 0, 0);
        self.recompute_views()?;
        let target = self.scratch.target();
        let interrupt: &Interrupt = &self.backup.interrupt;
        let connection = &mut self.connection;
        fence::lift(connection, &|| {
            Connection::open(target, Purpose::Queries, interrupt)
        })?;
        if !self.patterns.is_empty() {
            selection::drop_unwanted(connection, &self.patterns)?;
        }
        let identities: Vec<(String, String)> =
            connection.json(include_str!("../sql/original_identities.sql"))?;
        for (table, identity) in identities {
            connection.run(&format!(
                "ALTER TABLE ONLY {table} REPLICA IDENTITY {identity}"
            ))?;
        }
        let mut catalog = Catalog::read(connection)?;
        catalog
            .tables
            .retain(|_, table| Pattern::any_wants(&self.patterns, &table.object_name()));
        let unjournaled = catalog
            .tables
            .values()
            .filter(|table| !self.members.contains(&table.sql_name));
        let unlogged: Vec<String> = connection.list(
            "SELECT nspname || '.' || relname FROM pg_class JOIN pg_namespace AS n ON n.oid = relnamespace \
             WHERE (relkind, relpersistence) = ('r', 'u') AND nspname NOT IN ('twinlog', 'information_schema')")?;
        let unreplicated = unjournaled
            .map(Table::object_name)
            .chain(unlogged.into_iter().map(ObjectName::table))
            .collect();
        if let Some(rules) = self
            .backup
            .clone_rules
            .as_ref()
            .filter(|rules| !rules.is_on_node)
        {
            self.monitor.check()?;
            clone_roles::follow_in_clone(connection, &rules.roles.lock(), Made::ForGood)?;
        }
        // Its commit also makes the earlier ones durable.
        connection.run(include_str!("../sql/drop_schema.sql"))?;

        Ok(ClonedTables {
            unreplicated,
            objects: catalog.tables.len() as u64,
            bytes: catalog.tables.values().map(Table::bytes).sum(),
            recomputed: std::mem::take(&mut self.recomputed),
        })
    }
}

pub(super) fn by_name(catalog: Catalog) -> HashMap<String, Table> {
    catalog
        .tables
        .into_values()
        .map(|table| (table.sql_name.clone(), table))
        .collect()
}
