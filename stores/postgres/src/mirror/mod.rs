//! A backup's side: keeps a database equal to the primary's, and read-only to everyone else.
//!
//! Apply runs as a replica, so triggers and foreign keys do not fire again.

mod database;
mod fetch;
mod guard;
mod net;
mod procedures;
mod rows;
mod session;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use twinlog_journal::{ObjectId, Sequence, Stamp};
use twinlog_replicator::state_file::decode;
use twinlog_replicator::{
    Alarm, Channel, Code, CycleStore, Halt, Level, Problems, Record, Route, Session, SessionId,
};

use self::net::key_of;
pub use self::procedures::Procedures;
use self::session::Worker;
use crate::catalog::{Catalog, Table};
use crate::change::{Cell, TableChange};
use crate::client::{Connection, Interrupt, Purpose};
use crate::error::code;
use crate::{Error, Target};

/// The advisory lock that every session which writes holds a share of.
const WRITERS_LOCK: u32 = 0x7477_696e;

pub struct MirrorSettings {
    pub target: Target,
    pub group: String,
    /// The group's own directory.
    pub state_directory: PathBuf,
    pub copy_streams: usize,
    /// By `SCHEMA.NAME`.
    pub procedures: BTreeMap<String, Procedures>,
}

struct Setup {
    settings: MirrorSettings,
    token: String,
    halt: Halt,
    interrupt: Interrupt,
}

impl Setup {
    fn connect(&self) -> Result<Connection, Error> {
        Connection::open(&self.settings.target, Purpose::Queries, &self.interrupt)
    }

    fn connect_if_exists(&self) -> Result<Option<Connection>, Error> {
        match self.connect() {
            Err(error) if error.has_code(code::NO_SUCH_DATABASE) => Ok(None),
            other => other.map(Some),
        }
    }

    fn connect_for_writing(&self) -> Result<Connection, Error> {
        let mut connection = self.connect()?;
        connection.run(&format!("SELECT pg_advisory_lock_shared({WRITERS_LOCK})"))?;
        Ok(connection)
    }
}

/// A session of a killed daemon may still be about to commit. This one then counts as a writer.
fn end_earlier_sessions(connection: &mut Connection) -> Result<(), Error> {
    connection.run(&format!(
        "SELECT pg_terminate_backend(pid) FROM pg_locks \
         WHERE (locktype, classid, objid) = ('advisory', 0, {WRITERS_LOCK}) AND pid <> pg_backend_pid() \
             AND database = (SELECT oid FROM pg_database WHERE datname = current_database()); \
         SELECT pg_advisory_xact_lock({WRITERS_LOCK}); SELECT pg_advisory_lock_shared({WRITERS_LOCK})"
    ))?;
    Ok(())
}

pub struct Mirror {
    setup: Arc<Setup>,
    catalog: Arc<Catalog>,
    /// Open since the last recovery, so that it fails if the server has restarted.
    control: Option<Connection>,
    trusts_schema: bool,
    blocked: Alarm,
}

impl Mirror {
    /// Refuses a database that has tables of its own. Also returns its records, unless it is down.
    pub fn open(
        settings: MirrorSettings,
        halt: &Halt,
        problems: &Problems,
    ) -> Result<(Self, Vec<Record>), Error> {
        let watched = halt.clone();
        let setup = Setup {
            token: guard::token(&settings.state_directory)?,
            interrupt: Arc::new(move || watched.check().is_err()),
            halt: halt.clone(),
            settings,
        };
        let mut mirror = Self {
            setup: Arc::new(setup),
            catalog: Arc::default(),
            control: None,
            trusts_schema: true,
            blocked: problems.alarm(Code::ApplyBlocked),
        };
        match mirror.read_state() {
            Err(error) if error.is_transient() => Ok((mirror, Vec::new())),
            records => Ok((mirror, records?)),
        }
    }

    fn read_state(&mut self) -> Result<Vec<Record>, Error> {
        self.control = None;
        let Some(mut connection) = self.setup.connect_if_exists()? else {
            return Ok(Vec::new());
        };
        if guard::require_own_database(&self.setup, &mut connection)?.is_none() {
            return Ok(Vec::new());
        }
        end_earlier_sessions(&mut connection)?;
        let catalog: Option<Catalog> = connection.json("SELECT catalog FROM twinlog.node")?;
        self.catalog = Arc::new(catalog.unwrap_or_default());
        let rows: Vec<(u32, u32, Stamp, Stamp, Sequence, Sequence)> = connection.json(
            "SELECT coalesce(json_agg(json_build_array(worker, workers, share - '0/0', level - '0/0', needed_after, entry)), '[]') \
             FROM twinlog.applied",
        )?;
        self.control = Some(connection);
        let record = |(worker, workers, share, stamp, needed_after, position)| Record {
            worker,
            workers,
            share,
            level: Level {
                stamp,
                needed_after,
                position,
            },
        };
        Ok(rows.into_iter().map(record).collect())
    }

    /// A typing error there would have the table's changes applied plainly, and nobody would know.
    fn require_procedure_tables(&self) -> Result<(), Error> {
        let is_known = |name: &&String| {
            self.catalog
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
                "`procedures` names {name:?}, which is not a replicated table; for a partitioned table, name each partition"
            ))),
            None => Ok(()),
        }
    }
}

/// Rows of one table are independent only if nothing but their keys can make them collide.
fn route_row(id: ObjectId, table: &Table, old: &[Cell<'_>], new: &[Cell<'_>]) -> Route {
    let of_table = crc32c::crc32c(&id.0.to_le_bytes());
    if table.has_other_unique || !table.key().all(|(_, column)| column.is_plain) {
        return Route::Hashed(of_table);
    }
    let (old, new) = (key_of(table, old), key_of(table, new));
    if old
        .iter()
        .zip(&new)
        .any(|(old, new)| old != new && *new != Cell::Unchanged)
    {
        return Route::Ordered;
    }
    let texts = old.iter().filter_map(|cell| cell.text());
    Route::Hashed(texts.fold(of_table, crc32c::crc32c_append))
}

impl CycleStore for Mirror {
    fn recover(&mut self) -> Result<Vec<Record>, twinlog_replicator::Error> {
        let records = self.read_state()?;
        if !records.is_empty() {
            self.require_procedure_tables()?;
        }
        Ok(records)
    }

    fn session(&self) -> Result<Box<dyn Session>, twinlog_replicator::Error> {
        let connection = self.setup.connect_for_writing()?;
        Ok(Box::new(Worker::new(
            connection,
            Arc::clone(&self.setup),
            Arc::clone(&self.catalog),
        )))
    }

    fn route(&self, id: ObjectId, payload: &[u8]) -> Route {
        let tables = &self.catalog.tables;
        match (decode(payload), tables.get(&id)) {
            (Some(TableChange::Sequence(_)), _) => Route::Hashed(id.0 as u32),
            (Some(TableChange::Refresh { .. }), _) => Route::Exclusive,
            (Some(TableChange::Truncate(all)), _)
                if all.iter().all(|id| tables.contains_key(id)) =>
            {
                Route::Exclusive
            }
            (Some(TableChange::Truncate(_) | TableChange::Schema) | None, _) | (_, None) => {
                Route::Copy
            }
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

    fn blockers(
        &mut self,
        waiting: &[SessionId],
    ) -> Result<Vec<SessionId>, twinlog_replicator::Error> {
        let pids = Vec::from_iter(waiting.iter().map(|id| id.0.to_string())).join(",");
        let query = include_str!("../sql/blockers.sql")
            .replace("$1", &format!("'{{{pids}}}'"))
            .replace("$2", &WRITERS_LOCK.to_string());
        let (blockers, strangers): (Vec<i64>, Option<String>) = self
            .control
            .as_mut()
            .ok_or(Error::Interrupted)?
            .json(&query)?;
        match strangers.map(|text| text.replace(char::is_control, " ")) {
            Some(strangers) => self.blocked.raise(format!("apply waits for a lock that is held on the backup by {strangers}; end that transaction")),
            None => self.blocked.clear(),
        }
        Ok(blockers.into_iter().map(SessionId).collect())
    }

    fn fetch(
        &mut self,
        channel: &mut Channel,
        progress: &Alarm,
    ) -> Result<(), twinlog_replicator::Error> {
        self.control = None;
        fetch::fetch(&self.setup, &mut self.trusts_schema, channel, progress)
    }
}
