//! Runs `pg_dump`, on either node.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::unistd::{Uid, User};

use super::definitions::Definitions;
use super::script::{self, DumpEntry, SeenObjects};
use crate::client::Connection;
use crate::threads::watched;
use crate::{Error, Result, Target};

/// What a dump's wording depends on, whatever the server, the database or the role has.
const SETTINGS: &str = "-c role=none -c standard_conforming_strings=on -c quote_all_identifiers=off \
    -c TimeZone=UTC -c bytea_output=hex -c lc_monetary=C -c lc_messages=C -c jit=off";
const SCHEMA_ONLY: [&str; 6] = [
    "--schema-only",
    // It gives each entry's oid.
    "--verbose",
    // No large objects. Its long name differs between versions.
    "-B",
    "--exclude-schema=twinlog",
    "--no-subscriptions",
    // Under the usual deadlock_timeout, so that a migration is never the one to fail.
    "--lock-wait-timeout=500",
];
const WATCH_EVERY: Duration = Duration::from_millis(20);
/// A dump would wait for such a lock.
const LOCKED: &str = "SELECT 1 FROM pg_locks JOIN pg_class AS c ON c.oid = relation \
    WHERE (database, mode) = (twinlog.this_database(), 'AccessExclusiveLock') AND relkind IN ('r', 'p', 'v', 'm', 'S') \
    AND relpersistence <> 't' LIMIT 1";

pub(crate) struct Dumper<'a> {
    target: &'a Target,
    os_user: Option<User>,
    /// Empty, it is looked for in `PATH`.
    programs: PathBuf,
    /// Its session's `application_name`.
    name: String,
    /// The database's own.
    encoding: String,
}

impl<'a> Dumper<'a> {
    /// It prefers the program of the server's own version.
    pub(crate) fn new(target: &'a Target, connection: &mut Connection) -> Result<Self> {
        let major = connection.version / 10_000;
        let usual = [
            format!("/usr/lib/postgresql/{major}/bin"),
            format!("/usr/pgsql-{major}/bin"),
        ];
        let named = connection.text("SELECT setting FROM pg_config WHERE name = 'BINDIR'")?;
        // The server must not be able to choose what root runs.
        let is_trusted = |path: &Path| {
            let is_ours = |uid| uid == 0 || uid == Uid::effective().as_raw();
            path.metadata()
                .is_ok_and(|found| is_ours(found.uid()) && found.mode() & 0o002 == 0)
        };
        let is_usable = |directory: &PathBuf| match &connection.os_user {
            Some(user) if !user.uid.is_root() => directory.join("pg_dump").exists(),
            _ => is_trusted(directory) && is_trusted(&directory.join("pg_dump")),
        };
        let programs = usual
            .into_iter()
            .chain(named)
            .map(PathBuf::from)
            .find(is_usable);
        Ok(Self {
            programs: programs.unwrap_or_default(),
            os_user: connection.os_user.clone(),
            name: format!("twinlog_dump_{}", connection.pid),
            encoding: connection.string("SHOW server_encoding")?,
            target,
        })
    }

    /// `section` is `pre-data` or `post-data`. `connection` has exported the snapshot.
    pub(crate) fn section(
        &self,
        connection: &mut Connection,
        section: &str,
        snapshot: &str,
        named: &mut SeenObjects,
    ) -> Result<Vec<DumpEntry>> {
        let section = format!("--section={section}");
        let snapshot = format!("--snapshot={snapshot}");
        let dump = self.run(&[&SCHEMA_ONLY[..], &[&section, &snapshot]].concat())?;
        script::entries(connection, &dump, named)
    }

    /// Its output is in the database's own encoding.
    fn run(&self, arguments: &[&str]) -> Result<Vec<u8>> {
        let environment = self.target.environment();
        let options = environment.iter().find(|(name, _)| *name == "PGOPTIONS");
        let options = format!("{} {SETTINGS}", options.map_or("", |(_, given)| given));
        let mut command = Command::new(self.programs.join("pg_dump"));
        command
            .args(arguments)
            .args(["--no-password", "--encoding", &self.encoding])
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .envs(environment)
            .env("PGOPTIONS", options)
            .env("PGAPPNAME", &self.name)
            .stdin(Stdio::null());
        if let Some(user) = &self.os_user {
            command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
        }
        let output = command.output().map_err(|cause| {
            Error::Unsuitable(format!(
                "cannot run pg_dump: {cause}; install PostgreSQL's client programs, as with \
                 `apt install postgresql-client`"
            ))
        })?;
        if output.status.success() {
            return Ok(output.stdout);
        }
        let stderr = String::from_utf8_lossy(&output.stderr);
        let complaint = &stderr[stderr.find("pg_dump: error").unwrap_or(0)..];
        Err(Error::Failed(format!(
            "pg_dump failed: {}",
            complaint.trim().replace(char::is_control, " ")
        )))
    }
}

/// Whether a transaction has a relation to itself, as a migration has.
pub(crate) fn is_locked(connection: &mut Connection) -> Result<bool> {
    connection.exists(LOCKED)
}

/// The schema as it is now. `None` if the dump has waited for a lock, or has given way to a statement
/// that waited for one of its own. It must not be called within a transaction.
pub(crate) fn read_definitions(
    target: &Target,
    connection: &mut Connection,
) -> Result<Option<Definitions>> {
    if is_locked(connection)? {
        return Ok(None);
    }
    let dumper = Dumper::new(target, connection)?;
    let give_way = format!(
        "SELECT pg_terminate_backend(dump.pid) FROM pg_stat_activity AS dump WHERE application_name = '{}' \
         AND (EXISTS (SELECT FROM pg_locks WHERE NOT granted AND dump.pid = ANY (pg_blocking_pids(pid))) \
             OR wait_event_type = 'Lock')",
        dumper.name
    );
    let mut has_given_way = false;
    let watch = || {
        has_given_way |= connection.exists(&give_way)?;
        Ok(())
    };
    // If it has given way, its failure is no error.
    let dump = watched(WATCH_EVERY, watch, || Ok(dumper.run(&SCHEMA_ONLY)))?;
    if has_given_way {
        return Ok(None);
    }
    Ok(Some(Definitions {
        entries: script::entries(connection, &dump?, &mut SeenObjects::default())?,
        version: connection.version,
    }))
}

/// Whether the program is there, is new enough and is let in.
pub(crate) fn require_dumper(target: &Target, connection: &mut Connection) -> Result<()> {
    Dumper::new(target, connection)?
        .run(&["--schema-only", "--exclude-schema=*"])
        .map(drop)
}

/// For people to read.
pub(crate) fn dump_schema(target: &Target, connection: &mut Connection) -> Result<Vec<u8>> {
    Dumper::new(target, connection)?.run(&["--schema-only", "--exclude-schema=twinlog"])
}
