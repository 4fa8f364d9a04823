//! Takes twinlog out of a database, and leaves its data and every other database's twinlog alone.
//!
//! Each step stands by itself, and the schema that records the others goes last. So a removal that is
//! cut short is finished by the next. No step keeps the application waiting for more than a moment.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use twinlog_journal::Sequence;

use super::Installation;
use crate::apply::ownership::stored_token;
use crate::apply::state::WRITERS_LOCK;
use crate::capture::publish::thin_out;
use crate::capture::{standby, wal_bound};
use crate::catalog::{database_oid, own_name};
use crate::client::{Connection, identifier, literal, never, text_array};
use crate::error::code;
use crate::installed::Installed;
use crate::{Error, Result, fence};

/// While a step waits for a lock, the application's own statements queue behind it.
const LOCK_WAIT: Duration = Duration::from_millis(200);
const LOCK_TIMEOUT: Duration = Duration::from_secs(20);
/// For the server to notice that a daemon's sessions have ended.
const SESSION_TIMEOUT: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(20);
const WAL_SETTING: &str = "max_slot_wal_keep_size";

pub struct Removal<'a> {
    installation: &'a Installation,
    connection: Connection,
    installed: Option<Installed>,
}

enum Undo {
    StandDown,
    LiftFence,
    DropPublication(String),
    Run(String),
    UnboundWal,
    /// The databases that still rely on the bound.
    HandOverBound(Vec<String>),
}

impl Installation {
    /// `None` if the database does not exist.
    pub fn removal(&self) -> Result<Option<Removal<'_>>> {
        let Some(mut connection) = Connection::open_if_exists(&self.target, &never())? else {
            return Ok(None);
        };
        let installed = Installed::read(&mut connection)?;
        Ok(Some(Removal {
            installation: self,
            connection,
            installed,
        }))
    }
}

impl Removal<'_> {
    fn refusal(&self, finding: &str) -> Error {
        Error::Refused(format!(
            "the database {:?} {finding}",
            self.installation.target
        ))
    }

    /// A wrong `postgres` must not take another node's twinlog away. `is_primary` is this node's role.
    pub fn require_own(&self, is_primary: bool) -> Result<()> {
        let Some(Installed { role, token, .. }) = &self.installed else {
            return Ok(());
        };
        let is_own = if is_primary {
            role == "primary"
        } else {
            role == "backup" && *token == stored_token(&self.installation.node_directory)?
        };
        if is_own {
            return Ok(());
        }
        let finding = format!("is another node's twinlog {role}; correct `postgres`");
        Err(self.refusal(&finding))
    }

    /// For when this node's daemon does not run.
    pub fn require_unused(&mut self) -> Result<()> {
        let in_use = format!(
            "SELECT 1 FROM pg_replication_slots WHERE active AND slot_name = ANY ({}) \
             UNION SELECT 1 FROM pg_locks JOIN pg_database AS d ON d.oid = database \
             WHERE (locktype, classid, objsubid, datname) = ('advisory', {}, 2, current_database())",
            self.slots()?,
            WRITERS_LOCK
        );
        let began = Instant::now();
        while self.connection.exists(&in_use)? {
            if began.elapsed() > SESSION_TIMEOUT {
                let finding =
                    "is in use by another twinlog daemon; stop that one, or correct `postgres`";
                return Err(self.refusal(finding));
            }
            std::thread::sleep(POLL);
        }
        Ok(())
    }

    /// On a backup, the entry up to which a group has no more use for its journal.
    pub fn applied(&mut self, group: &str) -> Result<Option<Sequence>> {
        if self.installed.is_none() {
            return Ok(None);
        }
        let group = literal(group);
        self.connection.json(&format!(
            "SELECT max(needed_after) FROM twinlog.applied WHERE group_name = {group}"
        ))
    }

    /// What `run` would do.
    pub fn plan(&mut self) -> Result<Vec<String>> {
        Ok(self.steps()?.into_iter().map(|(words, _)| words).collect())
    }

    /// `announce` is given each step as it begins.
    pub fn run(mut self, announce: &mut dyn FnMut(String)) -> Result<()> {
        let steps = self.steps()?;
        if self.installed.is_some() {
            Installed::update(&mut self.connection)?;
        }
        let connect = || Connection::open_plain(&self.installation.target);
        for (words, action) in steps {
            announce(words);
            match action {
                Undo::StandDown => standby::stand_down(&mut self.connection)?,
                Undo::LiftFence => fence::lift(&mut self.connection, &connect)?,
                Undo::DropPublication(name) => {
                    while let Some(some) = thin_out(&mut self.connection, &name)? {
                        self.run_politely(&some)?;
                    }
                    self.run_politely(&format!("DROP PUBLICATION {}", identifier(&name)))?
                }
                Undo::Run(sql) => self.run_politely(&sql)?,
                Undo::UnboundWal => wal_bound::unbound(&mut self.connection)?,
                Undo::HandOverBound(others) => {
                    for other in others {
                        // Failing that, the bound stays, which is safe.
                        let _ = self.hand_over(&other);
                    }
                }
            }
        }
        Ok(())
    }

    fn steps(&mut self) -> Result<Vec<(String, Undo)>> {
        let mut steps = Vec::new();
        if standby::is_set(&mut self.connection)? {
            steps.push(("clear synchronous_standby_names".into(), Undo::StandDown));
        }
        // A slot outlasts a schema that was dropped by hand.
        let slots = self.slots()?;
        for slot in self.list(&format!(
            "SELECT slot_name FROM pg_replication_slots WHERE slot_name = ANY ({slots})"
        ))? {
            let sql = format!("SELECT pg_drop_replication_slot({})", literal(&slot));
            let words = format!("drop the replication slot {slot}");
            steps.push((words, Undo::Run(sql)));
        }
        // Before the identities go, or the application's updates would fail.
        let publications = text_array(self.publications()?);
        for name in self.list(&format!(
            "SELECT pubname FROM pg_publication WHERE pubname = ANY ({publications})"
        ))? {
            let words = format!("drop the publication {name}");
            steps.push((words, Undo::DropPublication(name)));
        }
        if self.installed.is_some() {
            self.require_no_dependents()?;
            steps.extend(self.wal_step()?);
            steps.extend(self.schema_steps()?);
        }
        Ok(steps)
    }

    fn schema_steps(&mut self) -> Result<Vec<(String, Undo)>> {
        let mut steps = Vec::new();
        let triggers = self.list(
            "SELECT evtname FROM pg_event_trigger JOIN pg_proc AS p ON p.oid = evtfoid \
             WHERE pronamespace = 'twinlog'::regnamespace AND evtname <> 'twinlog_fence'",
        )?;
        if !triggers.is_empty() {
            let drop =
                |name: &String| format!("SELECT twinlog.drop_event_trigger({});", literal(name));
            let sql = triggers.iter().map(drop).collect();
            steps.push(("drop twinlog's event triggers".into(), Undo::Run(sql)));
        }
        let identities: Vec<(String, String)> = self
            .connection
            .json(include_str!("../sql/original_identities.sql"))?;
        for (table, identity) in identities {
            let words = format!("set the replica identity of {table} back to {identity}");
            let sql = format!("ALTER TABLE ONLY {table} REPLICA IDENTITY {identity}");
            steps.push((words, Undo::Run(sql)));
        }
        if fence::is_begun(&mut self.connection)? {
            let words = "lift the fence, so that it takes writes";
            steps.push((words.into(), Undo::LiftFence));
        }
        let drop = Undo::Run(include_str!("../sql/drop_schema.sql").into());
        steps.push(("drop the schema twinlog".into(), drop));
        Ok(steps)
    }

    /// None if twinlog did not set the bound, or an administrator has since set another.
    fn wal_step(&mut self) -> Result<Option<(String, Undo)>> {
        if !wal_bound::is_ours(&mut self.connection)? {
            return Ok(None);
        }
        let others = self.list(
            "SELECT DISTINCT database FROM pg_replication_slots \
             WHERE slot_name LIKE 'twinlog\\_%' AND database <> current_database()",
        )?;
        if others.is_empty() {
            return Ok(Some((format!("reset {WAL_SETTING}"), Undo::UnboundWal)));
        }
        let words = format!(
            "leave {WAL_SETTING} to the twinlog of {}",
            others.join(", ")
        );
        Ok(Some((words, Undo::HandOverBound(others))))
    }

    /// So that the last twinlog on the server resets it.
    fn hand_over(&self, database: &str) -> Result<()> {
        let mut other = Connection::open_plain(&self.installation.target.with_database(database))?;
        // The table could be anyone's, with triggers that would run as the superuser.
        if Installed::read(&mut other)?.is_some() {
            other.run(wal_bound::NOTE_WAL_BOUND)?;
        }
        Ok(())
    }

    fn require_no_dependents(&mut self) -> Result<()> {
        let (mut foreign, tables): (Vec<String>, Vec<String>) = self
            .connection
            .json(include_str!("../sql/dependents.sql"))?;
        let installed = self.installed.as_ref();
        let is_own = |table| installed.is_some_and(|own| own.has_table(table));
        let added = tables.iter().filter(|table| !is_own(table));
        foreign.extend(added.map(|table| format!("table twinlog.{table}")));
        if foreign.is_empty() {
            return Ok(());
        }
        Err(self.refusal(&format!(
            "would lose this with the schema twinlog: {}. Move or drop it first",
            foreign.join(", ")
        )))
    }

    /// Of the groups that are configured, and of those that were.
    fn publications(&mut self) -> Result<BTreeSet<String>> {
        let groups = self.installation.groups.iter();
        let mut names: BTreeSet<_> = groups.map(|group| own_name(group)).collect();
        if self.installed.is_some() {
            names.extend(self.list("SELECT publication FROM twinlog.groups")?);
        }
        Ok(names)
    }

    /// The names that they would have, as an array in SQL.
    fn slots(&mut self) -> Result<String> {
        let oid = database_oid(&mut self.connection)?;
        let names = self.publications()?.into_iter();
        Ok(text_array(names.map(|name| format!("{name}_{oid}"))))
    }

    fn list(&mut self, query: &str) -> Result<Vec<String>> {
        self.connection.list(&format!("{query} ORDER BY 1"))
    }

    fn run_politely(&mut self, sql: &str) -> Result<()> {
        let sql = format!("SET LOCAL lock_timeout = {}; {sql}", LOCK_WAIT.as_millis());
        let began = Instant::now();
        loop {
            match self.connection.run(&sql) {
                Err(error) if error.has_code(code::LOCK_NOT_AVAILABLE) => {
                    std::thread::sleep(LOCK_WAIT)
                }
                done => return done,
            }
            if began.elapsed() > LOCK_TIMEOUT {
                return Err(Error::Failed(
                    "an open transaction is in the way; end it, as pg_stat_activity shows it"
                        .into(),
                ));
            }
        }
    }
}
