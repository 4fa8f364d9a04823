//! One worker's connection, and the transaction on it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use twinlog_journal::{CommitLsn, ObjectId};
use twinlog_replicator::state_file::decode;
use twinlog_replicator::{Item, Record, ResyncCause, Session, SessionId, SpillKey, Spilled};

use super::blame::{blame, misshapen, rejected};
use super::net::Net;
use super::procedures::{Call, RowOperation};
use super::progress::store_record;
use super::relations::{refresh, set_sequences, truncate};
use super::rows::write_plan;
use super::state::{BackupGroup, SessionKind};
use super::{migrate, views};
use crate::catalog::{Catalog, Table};
use crate::change::{RoleList, TableChange};
use crate::client::{Connection, lsn};
use crate::{Error, Result, StoreResult};

pub(crate) struct ApplySession {
    connection: Connection,
    backup: Arc<BackupGroup>,
    catalog: Arc<Catalog>,
    /// By the table and the kind of change.
    calls: HashMap<(ObjectId, RowOperation), Call>,
    in_transaction: bool,
    /// What the catalog was before this transaction, if that has replayed DDL.
    before_ddl: Option<Arc<Catalog>>,
}

impl ApplySession {
    pub(crate) fn open(backup: &Arc<BackupGroup>) -> Result<Self> {
        Ok(Self {
            connection: backup.connect_as(SessionKind::Apply)?,
            backup: Arc::clone(backup),
            catalog: Arc::default(),
            before_ddl: None,
            calls: HashMap::new(),
            in_transaction: false,
        })
    }

    /// Applies changes from a spill queue, and records the last of them in the same transaction.
    pub(crate) fn catch_up(&mut self, id: ObjectId, mut changes: Vec<Spilled>) -> Result<()> {
        let group = self.backup.group_literal();
        // The reader waits for this, and may have an open cycle that holds the lock.
        let done: Option<(u64, u64)> = self.connection.json(&format!(
            "BEGIN; SET LOCAL lock_timeout = '5s'; \
             SELECT json_build_array(stamp - '0/0', place) FROM information_schema.twinlog_drained WHERE (group_name, object) = ({group}, {id})"
        ))?;
        let done = done.map(|(commit, index)| SpillKey { commit, index });
        changes.retain(|change| Some(change.key) > done);
        self.apply_all(changes.iter().map(|change| (id, &*change.payload)))?;
        let record = changes.last().map(|Spilled { key, .. }| {
            format!(
                "INSERT INTO information_schema.twinlog_drained VALUES ({group}, {id}, '{}', {}) \
                 ON CONFLICT (group_name, object) DO UPDATE SET stamp = excluded.stamp, place = excluded.place;",
                lsn(CommitLsn(key.commit)),
                key.index
            )
        });
        self.connection
            .run(&(record.unwrap_or_default() + "COMMIT"))
    }

    fn apply_all<'a>(&mut self, items: impl Iterator<Item = (ObjectId, &'a [u8])>) -> Result<()> {
        let catalog = self.backup.view().catalog;
        let backup = Arc::clone(&self.backup);
        if !Arc::ptr_eq(&self.catalog, &catalog) {
            self.catalog = Arc::clone(&catalog);
            self.calls.clear();
        }
        let mut nets = BTreeMap::new();
        let mut sequences = BTreeMap::new();
        let mut truncated = Vec::new();
        for (id, payload) in items {
            let unknown = || Error::Mismatch("a change does not fit the backup's schema".into());
            let change = decode(payload).ok_or_else(unknown)?;
            let table = || catalog.tables.get(&id).ok_or_else(unknown);
            if !matches!(change, TableChange::Truncate(_)) {
                truncate(&mut self.connection, &std::mem::take(&mut truncated))?;
            }
            match change {
                TableChange::Schema => return Err(unknown()),
                // It comes by itself, so nothing is left to write under the old catalog.
                TableChange::Ddl(json) => {
                    self.before_ddl.get_or_insert_with(|| Arc::clone(&catalog));
                    migrate::replay(&backup, &mut self.connection, json)?;
                }
                TableChange::Overlap => {
                    migrate::doubt_schema(&backup, "two migrations have run at once")
                }
                TableChange::Unsent(id) => {
                    if let Some(table) = backup.view().member(id) {
                        let reason = "its transaction had a row too large for PostgreSQL to send";
                        backup.request_resync(id, table, ResyncCause::Outdated(reason.into()));
                    }
                }
                TableChange::Roles { .. } if !backup.is_keeper() => {}
                TableChange::Roles { all, is_current } => {
                    let list = if is_current {
                        RoleList::Current
                    } else {
                        RoleList::Partial
                    };
                    migrate::follow_roles(&backup, &mut self.connection, all, list)?
                }
                TableChange::Sequence(state) => drop(sequences.insert(id, state)),
                TableChange::Refresh { with_data } => {
                    self.write(&catalog, &mut nets)?;
                    if let Some(view) = catalog.tables.get(&id) {
                        refresh(&mut self.connection, view, with_data).map_err(rejected)?;
                    }
                }
                TableChange::Refreshed { view, is_populated } => {
                    views::note_stale(&backup, &mut self.connection, &catalog, view, is_populated)?
                }
                TableChange::Verify(doubt) => {
                    migrate::verify(&backup, &mut self.connection, doubt)?
                }
                TableChange::Truncate(_) => {
                    self.write(&catalog, &mut nets)?;
                    truncated.push((id, table()?));
                }
                change => {
                    let table = table()?;
                    let procedures = backup.options.procedures.get(&table.name);
                    match procedures
                        .and_then(|procedures| procedures.get(RowOperation::of(&change)))
                    {
                        Some(name) => {
                            self.write(&catalog, &mut nets)?;
                            self.call(id, table, name, change)
                                .map_err(blame(id, table))?;
                        }
                        None => {
                            let net = nets.entry(id).or_insert_with(|| Net::new(table));
                            net.add(change)
                                .ok_or_else(misshapen)
                                .map_err(blame(id, table))?;
                        }
                    }
                }
            }
        }
        truncate(&mut self.connection, &truncated)?;
        self.write(&catalog, &mut nets)?;
        if !sequences.is_empty() {
            self.connection
                .run(&set_sequences(&catalog, sequences))
                .map_err(rejected)?;
        }
        Ok(())
    }

    fn write(&mut self, catalog: &Catalog, nets: &mut BTreeMap<ObjectId, Net<'_>>) -> Result<()> {
        for (id, net) in std::mem::take(nets) {
            let table = &catalog.tables[&id];
            write_plan(&mut self.connection, table, net.plan()).map_err(blame(id, table))?;
        }
        Ok(())
    }

    fn call(
        &mut self,
        id: ObjectId,
        table: &Table,
        name: &str,
        change: TableChange<'_>,
    ) -> Result<()> {
        let key = (id, RowOperation::of(&change));
        let call = match self.calls.remove(&key) {
            Some(call) => call,
            None => Call::find(&mut self.connection, table, name, key.1)?,
        };
        call.run(&mut self.connection, table, change)?;
        self.calls.insert(key, call);
        Ok(())
    }
}

impl Session for ApplySession {
    fn id(&self) -> SessionId {
        SessionId(self.connection.pid.into())
    }

    fn apply(&mut self, items: &[Item]) -> StoreResult<()> {
        self.backup.context.cancel.check()?;
        if !std::mem::replace(&mut self.in_transaction, true) {
            self.connection.run("BEGIN")?;
        }
        let applied = self.apply_all(items.iter().map(|item| (item.object, &*item.payload)));
        Ok(applied.map_err(|error| match (&error, &self.before_ddl) {
            // It cannot be held, since it goes with this transaction. That is applied again without its rows.
            (Error::Table { id, .. }, Some(before)) if !before.tables.contains_key(id) => {
                tracing::info!("group {}: {error}", self.backup.group.name);
                self.backup.stillborn.lock().insert(*id);
                Error::Interrupted
            }
            _ => error,
        })?)
    }

    fn commit(&mut self, record: &Record, durable: bool) -> StoreResult<()> {
        let begin = if std::mem::take(&mut self.in_transaction) {
            ""
        } else {
            "BEGIN;"
        };
        let conclusion = match self.before_ddl.take() {
            Some(_) => migrate::conclusion(&self.backup)?,
            None => String::new(),
        };
        let wait = if durable { "local" } else { "off" };
        self.connection.run(&format!(
            "{begin} SET LOCAL synchronous_commit = {wait}; {conclusion} {} COMMIT",
            store_record(&self.backup.group_literal(), record)
        ))?;
        Ok(())
    }
}
