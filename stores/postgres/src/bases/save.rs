//! Writes a base of a backup's database, beside apply.
//!
//! A snapshot does not see past a `TRUNCATE` or a rewrite, and the functions that print a definition ignore it. So the
//! first attempts look whether apply has done any such thing meanwhile, and give way to it. They begin with the tables
//! that have spoilt an attempt before. Later ones hold apply for the definitions, and lock the tables.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;
use twinlog_journal::ObjectId;
use twinlog_replicator::{
    BaseDraft, BaseScope, BaseSpan, BaseWriter, CycleReplica, Error as ReplicationError,
    ReplicaAccess, StoreApplier,
};

use super::index::{Index, SavedTable, Whole};
use super::rows::write_rows;
use crate::apply::groups::OthersTables;
use crate::apply::progress::read_records;
use crate::apply::state::{BackupGroup, SessionKind};
use crate::capture::sequences::read_states;
use crate::catalog::{Catalog, Table, read_locale};
use crate::client::{Connection, Interrupt, MOST_LOCKED, Purpose, bind, literal};
use crate::error::{Error, Result, StoreResult, code};
use crate::reading;
use crate::resync::primary::serve::read_schema;
use crate::resync::primary::snapshot::{SinceSnapshot, begin_at};

pub(crate) struct TableBases {
    applier: StoreApplier,
    replica: ReplicaAccess<CycleReplica>,
    backup: Arc<BackupGroup>,
    /// The tables that apply has changed under earlier attempts, by their names in SQL.
    unsteady: Mutex<BTreeSet<String>>,
}

fn busy(reason: impl Into<String>) -> Error {
    ReplicationError::Busy(reason.into()).into()
}

impl TableBases {
    pub(crate) fn new(
        applier: StoreApplier,
        replica: ReplicaAccess<CycleReplica>,
        backup: Arc<BackupGroup>,
    ) -> Self {
        Self {
            applier,
            replica,
            backup,
            unsteady: Mutex::default(),
        }
    }

    fn connect(&self, kind: SessionKind) -> Result<Connection> {
        let applier = self.applier.clone();
        let interrupt: Interrupt = Arc::new(move || applier.require_running().is_err());
        let mut connection =
            Connection::open(&self.backup.options.target, Purpose::Queries, &interrupt)?;
        self.backup
            .register(&mut connection, kind)
            .map(|()| connection)
    }

    /// It moves whenever any group begins to change a definition.
    fn migrations(&self) -> Vec<u64> {
        let of = |group: &BackupGroup| {
            group.statements.load(Ordering::SeqCst) + group.context.states.disturbances()
        };
        self.backup
            .others()
            .map(|other| of(&other))
            .chain([of(&self.backup)])
            .collect()
    }

    fn save(&self, draft: &mut BaseDraft<'_>, scope: &BaseScope<'_>) -> Result<BaseSpan> {
        let backup = &*self.backup;
        let insists = scope.tries >= BaseScope::YIELDING_TRIES;
        let mut exporter = self.connect(SessionKind::Base)?;
        let mut reader = self.connect(if insists {
            SessionKind::Base
        } else {
            SessionKind::Copy
        })?;
        reading::prepare(&mut reader, None)?;

        let (hold, _) = self.applier.pin(scope)?;
        let span = hold.visit(&self.replica, |replica| Ok(replica.base_span()))?;
        let span = span.ok_or_else(|| busy("the workers are not level yet"))?;
        let migrations = self.migrations();
        let view = backup.view();
        let others = OthersTables::of(backup);
        let snapshot = exporter
            .string("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pg_export_snapshot()")?;
        let only = scope.only.and_then(|ids| {
            ids.iter()
                .map(|&id| Some(&view.member(id)?.sql_name))
                .collect::<Option<BTreeSet<_>>>()
        });
        // No snapshot has these.
        let sequences = only
            .is_none()
            .then(|| read_states(&mut reader))
            .transpose()?;
        let hold = insists.then_some(hold);

        let own_catalog = Catalog::read(&mut exporter)?;
        let mut tables: Vec<_> = own_catalog
            .tables
            .iter()
            .map(|(&oid, table)| (oid, table.clone()))
            .collect();
        tables.retain(|(_, table)| {
            only.as_ref()
                .is_none_or(|only| only.contains(&table.sql_name))
                && others.obstacle(table).is_none()
                && scope.wants(&table.object_name())
        });
        let unsteady = self.unsteady.lock().clone();
        tables.sort_by_key(|(_, table)| (!unsteady.contains(&table.sql_name), table.pages));
        let mut whole = None;
        if let Some(sequences) = sequences {
            let schema = read_schema(&backup.options.target, &mut exporter)?;
            let records = read_records(&mut exporter, &backup.group_literal())?;
            whole = Some(Whole {
                members: BTreeSet::clone(&view.members),
                lsn: records.iter().map(|record| record.low_water.lsn).max().unwrap_or_default(),
                locale: read_locale(&mut exporter)?,
                roles: exporter.string("SELECT twinlog.roles()")?,
                schema: schema.filter(|it| !it.definitions.is_partial).ok_or_else(|| busy("a table is locked on this backup"))?,
                stale_views: exporter.list("SELECT json_build_array(oid::regclass, value) FROM twinlog.notes('stale view') JOIN pg_class ON oid = name::oid")?,
                own_catalog,
                sequences,
            });
        }
        if insists {
            exporter.run(&reading::lock(
                tables.iter().map(|(_, table)| table).take(MOST_LOCKED),
            ))?;
        }
        if self.migrations() != migrations {
            return Err(busy("the definitions keep changing"));
        }
        drop(hold);

        let mut saved = Vec::new();
        for (number, (oid, table)) in (1..).zip(tables) {
            let is_populated = self.save_table(&mut reader, &snapshot, oid, &table, draft, number);
            let is_populated = is_populated
                .inspect_err(|_| _ = self.unsteady.lock().insert(table.sql_name.clone()))?;
            saved.push(SavedTable {
                table,
                is_populated,
            });
        }
        let is_partial = whole.is_none();
        Index {
            catalog: Catalog::clone(&view.catalog),
            tables: saved,
            whole,
        }
        .write(draft)?;
        Ok(BaseSpan { is_partial, ..span })
    }

    /// In a transaction of its own, so that the table's lock is held no longer than that.
    fn save_table(
        &self,
        reader: &mut Connection,
        snapshot: &str,
        oid: ObjectId,
        table: &Table,
        draft: &mut BaseDraft<'_>,
        number: u64,
    ) -> Result<bool> {
        let check = bind(
            include_str!("../sql/since_snapshot.sql"),
            &[&oid, &literal(&table.sql_name)],
        );
        let lock = reading::lock([table].into_iter());
        let since: SinceSnapshot =
            reader.json(&format!("{}; {lock} {check}", begin_at(snapshot)))?;
        if since.has_new_file != Some(false) || since.is_renamed {
            return Err(busy(format!(
                "{} keeps being altered or truncated",
                table.object_name()
            )));
        }
        let file = draft.create(number)?;
        let is_populated = write_rows(reader, table, &file, |bytes| Ok(draft.account(bytes)?))?;
        draft.seal(number, &file)?;
        reader.run("ROLLBACK").map(|()| is_populated)
    }
}

impl BaseWriter for TableBases {
    fn write(&self, draft: &mut BaseDraft<'_>, scope: &BaseScope<'_>) -> StoreResult<BaseSpan> {
        let before = self.migrations();
        match self.save(draft, scope) {
            // Apply has ended its session, or has replayed a statement under it.
            Err(error)
                if error.is_shutdown()
                    || error.has_code(code::DEADLOCK_DETECTED)
                    || matches!(error, Error::Unreachable { .. })
                        && scope.tries < BaseScope::YIELDING_TRIES
                    || (error.is_rejection()
                        || matches!(error, Error::Failed(_) | Error::Protocol(_)))
                        && self.migrations() != before =>
            {
                Err(ReplicationError::Busy(error.to_string()))
            }
            saved => Ok(saved?),
        }
    }
}
