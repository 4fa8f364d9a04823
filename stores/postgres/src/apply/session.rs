//! One worker's connection, and the transaction on it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use twinlog_journal::{CommitLsn, ObjectId};
use twinlog_replicator::state_file::decode;
use twinlog_replicator::{Item, Record, Session, SessionId, SpillKey, Spilled};

use super::blame::{blame, misshapen, rejected};
use super::net::Net;
use super::procedures::{Call, Operation};
use super::progress::store_record;
use super::relations::{refresh, set_sequences, truncate};
use super::rows::Writer;
use super::state::{Role, Setup};
use super::{migrate, views};
use crate::Error;
use crate::catalog::{Catalog, Table};
use crate::change::TableChange;
use crate::client::{Connection, lsn};

pub(crate) struct Worker {
    connection: Connection,
    setup: Arc<Setup>,
    catalog: Arc<Catalog>,
    /// By the table and the kind of change.
    calls: HashMap<(ObjectId, Operation), Call>,
    in_transaction: bool,
    /// What the catalog was before this transaction, if that has replayed DDL.
    before_ddl: Option<Arc<Catalog>>,
}

impl Worker {
    pub(crate) fn open(setup: &Arc<Setup>) -> Result<Self, Error> {
        Ok(Self {
            connection: setup.connect_as(Role::Apply)?,
            setup: Arc::clone(setup),
            catalog: Arc::default(),
            before_ddl: None,
            calls: HashMap::new(),
            in_transaction: false,
        })
    }

    /// Applies changes from a spill queue, and records the last of them in the same transaction.
    pub(crate) fn catch_up(
        &mut self,
        id: ObjectId,
        mut changes: Vec<Spilled>,
    ) -> Result<(), Error> {
        let group = self.setup.group_literal();
        // The reader waits for this, and may have an open cycle that holds the lock.
        let done: Option<(u64, u64)> = self.connection.json(&format!(
            "BEGIN; SET LOCAL lock_timeout = '5s'; \
             SELECT json_build_array(stamp - '0/0', place) FROM information_schema.twinlog_drained WHERE (group_name, object) = ({group}, {id})"
        ))?;
        changes.retain(|change| {
            Some(change.key) > done.map(|(commit, index)| SpillKey { commit, index })
        });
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
            .map(drop)
    }

    fn apply_all<'a>(
        &mut self,
        items: impl Iterator<Item = (ObjectId, &'a [u8])>,
    ) -> Result<(), Error> {
        let catalog = Arc::clone(&self.setup.view.lock().catalog);
        let setup = Arc::clone(&self.setup);
        if !Arc::ptr_eq(
            &std::mem::replace(&mut self.catalog, Arc::clone(&catalog)),
            &catalog,
        ) {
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
                    migrate::replay(&setup, &mut self.connection, json)?;
                }
                TableChange::Overlap => {
                    migrate::doubt_schema(&setup, "two migrations have run at once")
                }
                TableChange::Roles { all, is_current } => {
                    migrate::follow_roles(&setup, &mut self.connection, all, is_current)?
                }
                TableChange::Sequence(state) => drop(sequences.insert(id, state)),
                TableChange::Refresh { with_data } => {
                    self.write(&catalog, &mut nets)?;
                    if let Some(view) = catalog.tables.get(&id) {
                        refresh(&mut self.connection, view, with_data).map_err(rejected)?;
                    }
                }
                TableChange::Refreshed { view, is_populated } => {
                    views::note_stale(&setup, &mut self.connection, &catalog, view, is_populated)?
                }
                TableChange::Verify(doubt) => migrate::verify(&setup, &mut self.connection, doubt)?,
                TableChange::Truncate(_) => {
                    self.write(&catalog, &mut nets)?;
                    truncated.push((id, table()?));
                }
                change => {
                    let table = table()?;
                    let procedures = setup.settings.procedures.get(&table.name);
                    match procedures.and_then(|procedures| procedures.get(Operation::of(&change))) {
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

    fn write(
        &mut self,
        catalog: &Catalog,
        nets: &mut BTreeMap<ObjectId, Net<'_>>,
    ) -> Result<(), Error> {
        for (id, net) in std::mem::take(nets) {
            Writer {
                connection: &mut self.connection,
                table: &catalog.tables[&id],
            }
            .write(net.plan())
            .map_err(blame(id, &catalog.tables[&id]))?;
        }
        Ok(())
    }

    fn call(
        &mut self,
        id: ObjectId,
        table: &Table,
        name: &str,
        change: TableChange<'_>,
    ) -> Result<(), Error> {
        let key = (id, Operation::of(&change));
        let call = match self.calls.remove(&key) {
            Some(call) => call,
            None => Call::find(&mut self.connection, table, name, key.1)?,
        };
        call.run(&mut self.connection, table, change)?;
        self.calls.insert(key, call);
        Ok(())
    }
}

impl Session for Worker {
    fn id(&self) -> SessionId {
        SessionId(self.connection.pid.into())
    }

    fn apply(&mut self, items: &[Item]) -> Result<(), twinlog_replicator::Error> {
        self.setup.settings.context.cancel.check()?;
        if !std::mem::replace(&mut self.in_transaction, true) {
            self.connection.run("BEGIN")?;
        }
        let applied = self.apply_all(items.iter().map(|item| (item.object, &*item.payload)));
        Ok(applied.map_err(|error| match (&error, &self.before_ddl) {
            // It could not be held, since it goes with this transaction.
            (Error::Table { id, .. }, Some(before)) if !before.tables.contains_key(id) => {
                migrate::give_up(&self.setup, &error.to_string())
            }
            _ => error,
        })?)
    }

    fn commit(&mut self, record: &Record, durable: bool) -> Result<(), twinlog_replicator::Error> {
        let begin = if std::mem::take(&mut self.in_transaction) {
            ""
        } else {
            "BEGIN;"
        };
        let conclusion = self
            .before_ddl
            .take()
            .map(|_| migrate::conclusion(&self.setup))
            .transpose()?
            .unwrap_or_default();
        let wait = if durable { "local" } else { "off" };
        self.connection.run(&format!(
            "{begin} SET LOCAL synchronous_commit = {wait}; {conclusion} {} COMMIT",
            store_record(&self.setup.group_literal(), record)
        ))?;
        Ok(())
    }
}
