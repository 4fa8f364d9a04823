//! Tests what a daemon would need of a database, and changes nothing.

use serde::Deserialize;
use twinlog_replicator::printable;

use super::Installation;
use crate::apply::ownership::{require_own_database, stored_token};
use crate::capture::setup::{no_such_database, read_server, require_fit, require_no_backup};
use crate::capture::standby;
use crate::client::{Connection, never};
use crate::schema::dump::require_dumper;
use crate::{Error, Result, Target};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Requirement {
    /// The server answers, is new enough, takes writes, and lets a superuser in.
    Server,
    /// The database is one that the node may use in its role.
    Database,
    /// Only a primary needs this.
    Decoding,
    Programs,
    /// What else the server runs is not in the way. Replication works all the same.
    Neighbours,
}

#[derive(Clone, Copy)]
pub struct Usage {
    /// `None` for a node that is changing its role, whose database may be either's.
    pub is_primary: Option<bool>,
    /// Not all of its groups take snapshots.
    pub streams: bool,
    pub is_synchronous: bool,
}

/// A setting that limits decoding, and how much of it others have taken.
#[derive(Deserialize)]
struct Limit {
    setting: String,
    limit: u32,
    taken: u32,
}

const UNBOUNDED: &str = "SELECT 1 FROM pg_replication_slots WHERE NOT temporary \
    AND NOT starts_with(slot_name, 'twinlog_') AND current_setting('max_slot_wal_keep_size') = '-1'";

/// The user's replication slots and subscriptions, which belong to this server.
pub(crate) fn left_behind(connection: &mut Connection) -> Result<Vec<String>> {
    let all: Vec<String> = connection.json(include_str!("../sql/left_behind.sql"))?;
    Ok(all.iter().map(|one| printable(one.as_bytes())).collect())
}

impl Installation {
    /// For each requirement that can be tested, what was found or how to meet it.
    pub fn test(&self, usage: Usage) -> Vec<(Requirement, Result<String>)> {
        let (target, mut connection, exists) = match self.reach() {
            Ok(reached) => reached,
            Err(error) => return vec![(Requirement::Server, Err(error))],
        };
        let major = connection.version / 10_000;
        let server = target.server();
        let user = target.user();
        let found = format!("PostgreSQL {major} at {server}, as the superuser {user}");
        let database = self.test_database(exists.then_some(&mut connection), usage);
        let mut results = vec![
            (Requirement::Server, Ok(found)),
            (Requirement::Database, database),
        ];
        if usage.streams {
            let tested = self.test_decoding(&mut connection, usage);
            results.push((Requirement::Decoding, tested));
        }
        let tested = require_dumper(&target, &mut connection);
        let found = "pg_dump works";
        results.push((Requirement::Programs, tested.map(|()| found.into())));
        let errors = match self.obstacles(&mut connection, usage) {
            Ok(findings) => findings.into_iter().map(Error::Unsuitable).collect(),
            Err(error) => vec![error],
        };
        for error in errors {
            results.push((Requirement::Neighbours, Err(error)));
        }
        results
    }

    /// What else the server runs that is in the way.
    fn obstacles(&self, connection: &mut Connection, usage: Usage) -> Result<Vec<String>> {
        let mut findings = Vec::new();
        let left = left_behind(connection)?.join(", ");
        if !left.is_empty() {
            findings.push(format!(
                "no takeover brings along {left}; make each anew afterwards"
            ));
        }
        if connection.exists(UNBOUNDED)? {
            findings.push(
                "the server has a slot that is not twinlog's, so twinlog sets no max_slot_wal_keep_size, and \
                 a daemon that stays down can fill the disk with WAL; set a bound that suits all slots"
                    .into(),
            );
        }
        let cron = connection.text(
            "SELECT current_setting('cron.database_name', true) WHERE current_setting('shared_preload_libraries') ~ 'pg_cron'",
        )?;
        if usage.is_primary == Some(false) && cron == Some(self.target.database()) {
            findings.push(
                "pg_cron runs its jobs in this database, where the fence stops it every second. Once the first \
                 copy is made, run: ALTER SYSTEM SET cron.database_name = 'postgres'; and restart PostgreSQL. \
                 Set it back when this node has taken over"
                    .into(),
            );
        }
        Ok(findings)
    }

    /// Connects to the database, or to another on its server if it does not exist, and says whether it does.
    fn reach(&self) -> Result<(Target, Connection, bool)> {
        let own = Connection::open_if_exists(&self.target, &never())?;
        let exists = own.is_some();
        let (target, mut connection) = match own {
            Some(connection) => (self.target.clone(), connection),
            None => Connection::open_beside(&self.target, &never())?,
        };
        read_server(&mut connection)?.require_writable(&self.target)?;
        Ok((target, connection, exists))
    }

    fn test_database(&self, connection: Option<&mut Connection>, usage: Usage) -> Result<String> {
        let target = &self.target;
        let name = self.target.database();
        match (connection, usage.is_primary) {
            (None, Some(true)) => return Err(no_such_database(target)),
            (None, _) => return Ok(format!("{name} is made by the first copy")),
            (Some(connection), Some(true)) => require_no_backup(connection, target)?,
            (Some(connection), Some(false)) => {
                let token = stored_token(&self.node_directory)?;
                require_own_database(target, token.as_deref(), connection)?;
            }
            (Some(_), None) => {}
        }
        Ok(format!("{name} can be used"))
    }

    fn test_decoding(&self, connection: &mut Connection, usage: Usage) -> Result<String> {
        require_fit(connection, &self.target, self.groups.len())?;
        if usage.is_synchronous {
            standby::require_free(connection)?;
        }
        // One more than the groups, for while a copy begins, and a sender for the valve.
        let needs = |setting: &str| {
            self.groups.len() as u32
                + 1
                + u32::from(usage.is_synchronous && setting == "max_wal_senders")
        };
        let limits: Vec<Limit> = connection.json(include_str!("../sql/room.sql"))?;
        match limits
            .iter()
            .find(|one| one.taken + needs(&one.setting) > one.limit)
        {
            Some(Limit {
                setting,
                limit,
                taken,
            }) => Err(Error::Unsuitable(format!(
                "{setting} is {limit}, others use {taken}, and twinlog needs {}. \
                 Run: ALTER SYSTEM SET {setting} = {}; and then restart PostgreSQL",
                needs(setting),
                (taken + needs(setting)) * 2
            ))),
            None => Ok("wal_level is logical, and slots and senders are free".into()),
        }
    }
}
