//! One worker's connection, and the transaction on it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use twinlog_journal::ObjectId;
use twinlog_replicator::state_file::decode;
use twinlog_replicator::{Item, Record, Session, SessionId};

use super::Setup;
use super::net::Net;
use super::procedures::{Call, Operation, as_user_expects};
use super::rows::Writer;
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
}

pub(super) fn misshapen(table: &Table) -> Error {
    Error::Mismatch(format!(
        "a change does not have the shape of the backup's table:{}",
        table.name.escape_debug()
    ))
}

/// The statement that stores a record.
pub(super) fn store_record(
    Record {
        worker,
        workers,
        share,
        level,
    }: &Record,
) -> String {
    format!(
        "INSERT INTO twinlog.applied VALUES ({worker}, {workers}, '{}', '{}', {}, {}, clock_timestamp()) \
         ON CONFLICT (worker) DO UPDATE SET (workers, share, level, needed_after, entry, updated_at) = \
         (excluded.workers, excluded.share, excluded.level, excluded.needed_after, excluded.entry, excluded.updated_at);",
        lsn(*share),
        lsn(level.stamp),
        level.needed_after,
        level.position
    )
}

/// A sequence that the catalog lacks is newer than the copy, and comes with the next one.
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
        Some(format!(
            "SELECT setval({}, '{last_value}', {is_called});",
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

/// A foreign key from a partitioned table, or from one of the backup's own, forbids TRUNCATE here.
/// CASCADE would empty that table too.
fn truncate(connection: &mut Connection, tables: &[String]) -> Result<(), Error> {
    match connection
        .attempt(|connection| connection.run(&format!("TRUNCATE {}", tables.join(", "))))
    {
        Err(error) if error.has_code(code::FEATURE_NOT_SUPPORTED) => connection.run(
            &String::from_iter(tables.iter().map(|table| format!("DELETE FROM {table};"))),
        ),
        other => other,
    }
    .map(drop)
}

impl Worker {
    pub(super) fn new(connection: Connection, setup: Arc<Setup>, catalog: Arc<Catalog>) -> Self {
        Self {
            connection,
            setup,
            catalog,
            calls: HashMap::new(),
            in_transaction: false,
        }
    }

    fn apply_all(&mut self, items: &[Item]) -> Result<(), Error> {
        if !std::mem::replace(&mut self.in_transaction, true) {
            self.connection.run("BEGIN")?;
        }
        let (catalog, setup) = (Arc::clone(&self.catalog), Arc::clone(&self.setup));
        let (mut nets, mut sequences) = (BTreeMap::new(), BTreeMap::new());
        let rejected = |error: Error| {
            error.on_rejection(|reason| {
                Error::Mismatch(format!("the backup rejects a change ({reason})"))
            })
        };
        for Item {
            object, payload, ..
        } in items
        {
            let unknown = || Error::Mismatch("a change does not fit the backup's schema".into());
            let table = |id: &ObjectId| catalog.tables.get(id).ok_or_else(unknown);
            match decode(payload).ok_or_else(unknown)? {
                TableChange::Schema => return Err(unknown()),
                TableChange::Sequence(state) => drop(sequences.insert(*object, state)),
                TableChange::Refresh { with_data } => {
                    self.write(&catalog, &mut nets)?;
                    refresh(&mut self.connection, &catalog, *object, with_data)
                        .map_err(rejected)?;
                }
                TableChange::Truncate(ids) => {
                    self.write(&catalog, &mut nets)?;
                    let names = ids
                        .iter()
                        .map(|id| Ok(format!("ONLY {}", table(id)?.sql_name)));
                    let names = names.collect::<Result<Vec<_>, Error>>()?;
                    truncate(&mut self.connection, &names).map_err(rejected)?;
                }
                change => {
                    let table = table(object)?;
                    let procedures = setup.settings.procedures.get(&table.name);
                    match procedures.and_then(|procedures| procedures.get(Operation::of(&change))) {
                        Some(name) => {
                            self.write(&catalog, &mut nets)?;
                            self.call(*object, table, name, change)?;
                        }
                        None => {
                            let net = nets.entry(*object).or_insert_with(|| Net::new(table));
                            net.add(change).ok_or_else(|| misshapen(table))?;
                        }
                    }
                }
            }
        }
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
            .write(net.plan())?;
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
        self.setup.halt.check()?;
        Ok(self.apply_all(items)?)
    }

    fn commit(&mut self, record: &Record, durable: bool) -> Result<(), twinlog_replicator::Error> {
        let begin = if std::mem::take(&mut self.in_transaction) {
            ""
        } else {
            "BEGIN;"
        };
        let wait = if durable { "local" } else { "off" };
        self.connection.run(&format!(
            "{begin} SET LOCAL synchronous_commit = {wait}; {} COMMIT",
            store_record(record)
        ))?;
        Ok(())
    }
}
