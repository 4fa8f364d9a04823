//! The database in which a clone is built. It gets the destination's name only once it is complete.

use std::path::PathBuf;

use twinlog_replicator::require_room;

use crate::apply::clone_roles::drop_stand_ins;
use crate::client::{Connection, Interrupt, Target, identifier, literal, never};
use crate::error::{Error, Result, StoreResult, code};

const PREFIX: &str = "twinlog_clone_";
/// The first half of the key of the lock that a command has for as long as it lives.
const OWNER_LOCK: u32 = 0x7477_636c;
/// PostgreSQL cuts a longer name short.
const LONGEST_NAME_BYTES: usize = 63;

/// It is dropped with this value. After a kill, the next one on its server drops it.
pub struct ScratchDatabase {
    target: Target,
    /// To another database of the server.
    session: Connection,
}

fn refused(target: &Target, finding: &str) -> Error {
    Error::Refused(format!(
        "the database {target:?} {finding}, and is left as it is; name one that is absent or empty"
    ))
}

/// A connection to the server that an idle timeout or a signal does not end.
fn connect_beside(target: &Target) -> Result<Connection> {
    Connection::open_beside(target, &never()).map(|(_, connection)| connection)
}

/// False if it does not exist.
fn require_empty(target: &Target) -> Result<bool> {
    let Some(mut connection) = Connection::open_if_exists(target, &never())? else {
        return Ok(false);
    };
    match connection.text(include_str!("../sql/first_object.sql"))? {
        Some(object) => Err(refused(
            target,
            &format!("is not empty: it has the {}", object.escape_debug()),
        )),
        None => Ok(true),
    }
}

/// What tells the server from all others, whatever its address.
fn server_identity(connection: &mut Connection) -> Result<String> {
    connection.string("SELECT system_identifier FROM pg_control_system()")
}

pub(super) fn identity_of(target: &Target) -> Result<String> {
    server_identity(&mut connect_beside(target)?)
}

impl ScratchDatabase {
    /// Fails unless a clone may take that name. `replicated` are this node's databases.
    pub fn require_free(destination: &Target, replicated: &[Target]) -> StoreResult<()> {
        let name = destination.database();
        if name.len() > LONGEST_NAME_BYTES {
            return Err(Error::Unsuitable(format!(
                "a database's name has at most {LONGEST_NAME_BYTES} bytes; choose a shorter one"
            ))
            .into());
        } else if ["postgres", "template0", "template1"].contains(&&*name)
            || name.starts_with(PREFIX)
        {
            return Err(refused(destination, "has a name that is reserved").into());
        }
        let server = identity_of(destination)?;
        if replicated
            .iter()
            .any(|it| it.database() == name && identity_of(it).is_ok_and(|it| it == server))
        {
            return Err(refused(destination, "is the one that twinlog replicates").into());
        }
        Ok(require_empty(destination).map(drop)?)
    }

    /// Drops what killed commands have left on that server.
    pub fn sweep(beside: &Target) -> StoreResult<()> {
        Self::reserve(beside).map(drop)
    }

    /// On the server of `beside`. It does not exist until `create`.
    pub fn reserve(beside: &Target) -> StoreResult<Self> {
        let mut session = connect_beside(beside)?;
        let id = fastrand::u32(..1 << 31);
        session.run(&format!("SELECT pg_advisory_lock({OWNER_LOCK}, {id})"))?;
        let abandoned = format!(
            "SELECT datname FROM pg_database WHERE datname ~ '^{PREFIX}[0-9]+$' AND datname NOT IN \
             (SELECT '{PREFIX}' || objid FROM pg_locks WHERE (locktype, classid) = ('advisory', {OWNER_LOCK}))"
        );
        for name in session.list::<String>(&abandoned)? {
            session.run(&format!("DROP DATABASE IF EXISTS {name} WITH (FORCE)"))?;
        }
        Ok(Self {
            target: beside.with_database(&format!("{PREFIX}{id}")),
            session,
        })
    }

    pub fn target(&self) -> &Target {
        &self.target
    }

    pub(super) fn identity(&mut self) -> Result<String> {
        server_identity(&mut self.session)
    }

    /// Where the server keeps its tables and its WAL, if that is on this machine.
    pub(super) fn directories(&mut self) -> Result<Vec<PathBuf>> {
        let (data, started): (PathBuf, i64) = self.session.json(
            "SELECT json_build_array(current_setting('data_directory'), floor(extract(epoch FROM pg_postmaster_start_time())))",
        )?;
        let notes = std::fs::read_to_string(data.join("postmaster.pid")).unwrap_or_default();
        let noted_start = notes
            .lines()
            .nth(2)
            .and_then(|line| line.parse::<i64>().ok());
        // The file is written as the server starts, and the start is timed once that has its memory.
        let is_local = noted_start.is_some_and(|noted| (0..60).contains(&(started - noted)));
        Ok(if is_local {
            vec![data.join("base"), data.join("pg_wal")]
        } else {
            Vec::new()
        })
    }

    /// `bytes` is about what it is to hold.
    pub(super) fn create(
        &mut self,
        locale: &str,
        bytes: u64,
        interrupt: &Interrupt,
    ) -> Result<Connection> {
        if let Some(tables) = self.directories()?.first() {
            require_room(tables, bytes)?;
        }
        let created = self.session.run(&format!(
            "CREATE DATABASE {} TEMPLATE template0 CONNECTION LIMIT 0 {locale}",
            self.target.database()
        ));
        created.map_err(|error| {
            error.on_rejection(|reason| Error::Unsuitable(format!("cannot create a database with {locale} ({reason}); install that locale for the server at {}", self.target.server())))
        })?;
        Connection::open(&self.target, crate::client::Purpose::Queries, interrupt)
    }

    /// Gives it the destination's name, in place of any empty database of that name.
    pub fn publish(mut self, destination: &Target) -> StoreResult<()> {
        let own = self.target.database();
        let name = identifier(&destination.database());
        let mut sql = format!("ALTER DATABASE {own} RENAME TO {name};");
        if require_empty(destination)? {
            // The empty one is then dropped in its place.
            sql = format!(
                "ALTER DATABASE {name} RENAME TO {own}_; {sql} ALTER DATABASE {own}_ RENAME TO {own}"
            );
        }
        self.session.run(&format!(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = {}",
            literal(&own)
        ))?;
        match self.session.run(&sql) {
            Err(error) if error.has_code(code::OBJECT_IN_USE) => {
                Err(refused(destination, "is in use").into())
            }
            renamed => Ok(renamed?),
        }
    }
}

impl Drop for ScratchDatabase {
    fn drop(&mut self) {
        let sql = format!(
            "DROP DATABASE IF EXISTS {} WITH (FORCE)",
            self.target.database()
        );
        let remove = |connection: &mut Connection| {
            connection
                .run(&sql)
                .and_then(|()| drop_stand_ins(connection))
        };
        // The server may have been restarted meanwhile. If it is still down, the next clone does this.
        let _ = remove(&mut self.session).or_else(|_| remove(&mut connect_beside(&self.target)?));
    }
}
