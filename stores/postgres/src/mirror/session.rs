//! One worker's connection, and the transaction on it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use twinlog_journal::{ObjectId, Stamp};
use twinlog_replicator::state_file::decode;
use twinlog_replicator::{Item, Record, Session, SessionId, SpillKey, Spilled};

use super::net::Net;
use super::procedures::{Call, Operation, as_user_expects};
use super::rows::Writer;
use super::setup::{Role, Setup};
use super::{migrate, owner};
use crate::Error;
use crate::catalog::{Catalog, Table};
use crate::change::{SequenceState, TableChange};
use crate::client::{Connection, literal, lsn};
use crate::error::code;

pub(super) struct Worker {
    connection: Connection,
    setup: Arc<Setup>,
    catalog: Arc<Catalog>,
    /// By the table and the kind of change.
    calls: HashMap<(ObjectId, Operation), Call>,
    in_transaction: bool,
    /// What the catalog was before this transaction, if that has replayed DDL.
    before_ddl: Option<Arc<Catalog>>,
}

pub(super) fn misshapen() -> Error {
    Error::Mismatch("a change does not have its shape on the backup".into())
}

/// Makes a lasting failure that of one table, which is then held.
fn blame(id: ObjectId, table: &Table) -> impl Fn(Error) -> Error {
    move |error| match error
        .on_rejection(|reason| Error::Mismatch(format!("the backup rejects a change ({reason})")))
    {
        Error::Mismatch(reason) | Error::Failed(reason) => Error::Table {
            id,
            name: table.object_name().to_string(),
            reason,
        },
        error if error.has_code(code::UNDEFINED_FILE) => Error::Table {
            id,
            name: table.object_name().to_string(),
            reason: error.to_string(),
        },
        other => other,
    }
}

/// The statement that stores a record. `group` is a literal.
pub(super) fn store_record(
    group: &str,
    Record {
        worker,
        workers,
        share,
        level,
        taken,
    }: &Record,
) -> String {
    let taken = taken
        .as_ref()
        .and_then(|taken| serde_json::to_string(taken).ok());
    format!(
        "INSERT INTO twinlog.applied VALUES ({group}, {worker}, {workers}, '{}', '{}', {}, {}, clock_timestamp(), {}) \
         ON CONFLICT (group_name, worker) DO UPDATE SET (workers, share, level, needed_after, entry, updated_at, taken) = \
         (excluded.workers, excluded.share, excluded.level, excluded.needed_after, excluded.entry, excluded.updated_at, excluded.taken);",
        lsn(*share),
        lsn(level.stamp),
        level.needed_after,
        level.position,
        taken.map_or("NULL".into(), |taken| literal(&taken))
    )
}

/// The statements that put `record` in place of all that a group has recorded. `group` is a literal.
pub(super) fn restart_progress(group: &str, record: Option<&Record>) -> String {
    format!(
        "DELETE FROM twinlog.drained WHERE group_name = {group}; DELETE FROM twinlog.applied WHERE group_name = {group}; \
         UPDATE twinlog.groups SET members_as_of = {} WHERE name = {group}; {}",
        record
            .map(|record| record.level.position)
            .unwrap_or_default(),
        record
            .map(|record| store_record(group, record))
            .unwrap_or_default()
    )
}

/// A sequence that the catalog lacks is still to be made, and its state is then sent again.
pub(super) fn set_sequences(
    catalog: &Catalog,
    states: impl IntoIterator<Item = (ObjectId, SequenceState)>,
) -> String {
    let statement = |(
        id,
        SequenceState {
            last_value,
            is_called,
        },
    )| {
        // It may have been read after a change to its bounds that is still to come.
        Some(format!(
            "SELECT setval(seqrelid, '{last_value}', {is_called}) FROM pg_sequence \
             WHERE seqrelid = to_regclass({}) AND '{last_value}' BETWEEN seqmin AND seqmax;",
            literal(catalog.others.get(&id)?)
        ))
    };
    states.into_iter().filter_map(statement).collect()
}

pub(super) fn refresh(
    connection: &mut Connection,
    catalog: &Catalog,
    view: ObjectId,
    with_data: bool,
) -> Result<(), Error> {
    let Some(name) = catalog.others.get(&view) else {
        return Ok(());
    };
    let sql = format!(
        "REFRESH MATERIALIZED VIEW {name} WITH {} DATA",
        if with_data { "" } else { "NO" }
    );
    as_user_expects(connection, |connection| connection.run(&sql).map(drop))
}

/// Tables that a foreign key joins can be truncated only together. A key from a table that is not
/// among them forbids it, and CASCADE would empty that table too.
fn truncate(connection: &mut Connection, tables: &[(ObjectId, &Table)]) -> Result<(), Error> {
    if tables.is_empty() {
        return Ok(());
    }
    let names = Vec::from_iter(
        tables
            .iter()
            .map(|(_, table)| format!("ONLY {}", table.sql_name)),
    );
    // Only a trigger would run a user's code here, and not as that user.
    let sql = format!(
        "SELECT to_json(EXISTS (SELECT FROM pg_trigger WHERE tgenabled IN ('A', 'R') \
         AND tgfoid <> 'twinlog.fence_rows'::regproc AND tgrelid = ANY (ARRAY[{}]::regclass[])))",
        Vec::from_iter(tables.iter().map(|(_, table)| literal(&table.sql_name))).join(", ")
    );
    let truncate = |connection: &mut Connection| match connection.json(&sql)? {
        true => Ok(false),
        false => connection
            .run(&format!("TRUNCATE {}", names.join(", ")))
            .map(|_| true),
    };
    match connection.attempt(truncate) {
        Ok(true) => return Ok(()),
        Err(error) if error.is_transient() || !matches!(error, Error::Server { .. }) => {
            return Err(error);
        }
        _ => {}
    }
    tables
        .iter()
        .zip(&names)
        .try_for_each(|(&(id, table), name)| {
            owner::write(
                connection,
                table,
                &format!("DELETE FROM {name}"),
                Vec::new(),
            )
            .map(drop)
            .map_err(blame(id, table))
        })
}

impl Worker {
    pub(super) fn open(setup: &Arc<Setup>) -> Result<Self, Error> {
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
    pub(super) fn catch_up(
        &mut self,
        id: ObjectId,
        mut changes: Vec<Spilled>,
    ) -> Result<(), Error> {
        let group = self.setup.group_literal();
        // The reader waits for this, and may have an open cycle that holds the lock.
        let done: Option<(u64, u64)> = self.connection.json(&format!(
            "BEGIN; SET LOCAL lock_timeout = '5s'; \
             SELECT json_build_array(stamp - '0/0', place) FROM twinlog.drained WHERE (group_name, object) = ({group}, {id})"
        ))?;
        changes.retain(|change| {
            Some(change.key) > done.map(|(commit, index)| SpillKey { commit, index })
        });
        self.apply_all(changes.iter().map(|change| (id, &*change.payload)))?;
        let record = changes.last().map(|Spilled { key, .. }| {
            format!(
                "INSERT INTO twinlog.drained VALUES ({group}, {id}, '{}', {}) \
                 ON CONFLICT (group_name, object) DO UPDATE SET stamp = excluded.stamp, place = excluded.place;",
                lsn(Stamp(key.commit)),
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
        let (catalog, setup) = (
            Arc::clone(&self.setup.view.lock().catalog),
            Arc::clone(&self.setup),
        );
        if !Arc::ptr_eq(
            &std::mem::replace(&mut self.catalog, Arc::clone(&catalog)),
            &catalog,
        ) {
            self.calls.clear();
        }
        let (mut nets, mut sequences, mut truncated) =
            (BTreeMap::new(), BTreeMap::new(), Vec::new());
        let rejected = |error: Error| {
            error.on_rejection(|reason| {
                Error::Mismatch(format!("the backup rejects a change ({reason})"))
            })
        };
        for (id, payload) in items {
            let unknown = || Error::Mismatch("a change does not fit the backup's schema".into());
            let (change, table) = (decode(payload).ok_or_else(unknown)?, || {
                catalog.tables.get(&id).ok_or_else(unknown)
            });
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
                    refresh(&mut self.connection, &catalog, id, with_data).map_err(rejected)?;
                }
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
        self.setup.settings.inlet.halt.check()?;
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
