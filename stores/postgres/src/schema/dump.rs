//! Runs `pg_dump`, on either node. It holds no lock, so what changes meanwhile may come out wrong.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::Uid;

use super::definitions::Definitions;
use super::script::{self, bytes_of, raw_json};
use crate::client::quoted;
use crate::client::{Connection, Purpose};
use crate::error::{code, protocol};
use crate::threads::join;
use crate::{Error, Result, Target};

const SCHEMA_ONLY: [&str; 5] = [
    "--schema-only",
    // It gives each entry's oid.
    "--verbose",
    // No large objects. Its long name differs between versions.
    "-B",
    "--exclude-schema=twinlog",
    "--no-subscriptions",
];
const ACCEPT_POLL: Duration = Duration::from_millis(1);
/// A dump would wait for such a lock.
const LOCKED: &str = "FROM pg_locks JOIN pg_class AS c ON c.oid = relation \
    WHERE (database, mode) = (twinlog.this_database(), 'AccessExclusiveLock') AND relkind IN ('r', 'p', 'v', 'm', 'S') \
    AND relpersistence <> 't' AND relnamespace <> 'information_schema'::regnamespace";

/// It prefers the program of the server's own version. A bare name is looked for in `PATH`.
fn find_program(connection: &mut Connection) -> Result<PathBuf> {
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
    let mut directories = usual.into_iter().chain(named).map(PathBuf::from);
    let directory = directories.find(is_usable).unwrap_or_default();
    Ok(directory.join("pg_dump"))
}

/// The connection of the process `pid`, and of no other, since it is lent a superuser's session.
fn accept(
    listener: &UnixListener,
    pid: u32,
    is_over: &AtomicBool,
) -> io::Result<Option<UnixStream>> {
    listener.set_nonblocking(true)?;
    while !is_over.load(Ordering::Relaxed) {
        match listener.accept() {
            Ok((stream, _)) => {
                if getsockopt(&stream, sockopt::PeerCredentials)?.pid() == pid.cast_signed() {
                    return Ok(Some(stream));
                }
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => std::thread::sleep(ACCEPT_POLL),
            Err(error) => return Err(error),
        }
    }
    Ok(None)
}

/// Its output is in the database's own encoding.
fn run(
    target: &Target,
    connection: &mut Connection,
    arguments: &[impl AsRef<OsStr>],
) -> Result<Vec<u8>> {
    run_into(target, connection, arguments, Stdio::piped(), None)
}

/// Dumps all of a database that nobody else uses, in the custom format, as if it had the name `alias`.
pub(crate) fn write_archive(
    target: &Target,
    connection: &mut Connection,
    alias: &str,
    file: File,
) -> Result<()> {
    // A bare name could be taken for a connection string.
    let name = format!("--dbname=dbname={}", quoted(alias));
    run_into(
        target,
        connection,
        &["--format=custom", &name],
        file.into(),
        Some(alias),
    )
    .map(drop)
}

fn run_into(
    target: &Target,
    connection: &mut Connection,
    arguments: &[impl AsRef<OsStr>],
    output: Stdio,
    alias: Option<&str>,
) -> Result<Vec<u8>> {
    let mut lent = Connection::open(target, Purpose::Queries, &connection.interrupt)?;
    if alias.is_some() {
        // pg_dump does not record it, so a restore reads money as the server would write it.
        lent.run("RESET lc_monetary")?;
    }
    let host = format!("twinlog_dump_{:032x}", fastrand::u128(..));
    let listener = SocketAddr::from_abstract_name(format!("{host}/.s.PGSQL.1"))
        .and_then(|address| UnixListener::bind_addr(&address))
        .map_err(protocol)?;
    let mut command = Command::new(find_program(connection)?);
    command
        .args(arguments)
        .args([
            "--host",
            &format!("@{host}"),
            "--port=1",
            "--username=twinlog",
        ])
        .args(["--encoding", &connection.string("SHOW server_encoding")?])
        .env_clear()
        .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
        .stdin(Stdio::null())
        .stdout(output)
        .stderr(Stdio::piped());
    if let Some(user) = &connection.os_user {
        command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
    }
    let cannot_run = |cause| {
        Error::Unsuitable(format!(
            "cannot run pg_dump: {cause}; install PostgreSQL's client programs, as with \
             `apt install postgresql-client`"
        ))
    };
    let child = command.spawn().map_err(cannot_run)?;
    let pid = child.id();
    let is_over = &AtomicBool::new(false);
    let output = std::thread::scope(|scope| {
        let relaying = scope.spawn(move || {
            let program = accept(&listener, pid, is_over).map_err(protocol)?;
            program.map_or(Ok(()), |program| lent.relay(program, alias))
        });
        let output = child.wait_with_output();
        is_over.store(true, Ordering::Relaxed);
        join(relaying).and(output.map_err(cannot_run))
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

/// Whether a transaction has a relation to itself, as a migration has.
pub(crate) fn is_locked(connection: &mut Connection) -> Result<bool> {
    connection.exists(&format!("SELECT 1 {LOCKED} LIMIT 1"))
}

/// The schema as of the snapshot of `connection`, which must be in a repeatable read transaction. It leaves
/// out the relations that are locked. `None` if a lock was in its way all the same.
pub(crate) fn read_definitions(
    target: &Target,
    connection: &mut Connection,
) -> Result<Option<Definitions>> {
    twinlog_replicator::memory::give_back();
    let snapshot = connection.string("SELECT pg_export_snapshot()")?;
    let names = "format('%s.%I', relnamespace::regnamespace, relname)";
    let locked: Vec<String> = raw_json(
        connection,
        &format!("SELECT to_json(ARRAY(SELECT {names} {LOCKED}))"),
    )?;
    let mut arguments = SCHEMA_ONLY.map(OsString::from).to_vec();
    arguments.push(format!("--snapshot={snapshot}").into());
    let exclude = |name| OsString::from_vec(bytes_of(&format!("--exclude-table={name}")));
    arguments.extend(locked.iter().map(exclude));
    let dump = match run(target, connection, &arguments) {
        Err(error) if error.has_code(code::LOCK_NOT_AVAILABLE) => return Ok(None),
        dump => dump.map_err(|error| {
            error.on_rejection(|reason| Error::Failed(format!("pg_dump failed: {reason}")))
        })?,
    };
    Ok(Some(Definitions {
        entries: script::entries(connection, dump)?,
        version: connection.version,
        is_partial: !locked.is_empty(),
    }))
}

/// Whether the program is there, and is new enough.
pub(crate) fn require_dumper(target: &Target, connection: &mut Connection) -> Result<()> {
    run(target, connection, &["--schema-only", "--exclude-schema=*"]).map(drop)
}
