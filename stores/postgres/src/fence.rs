//! Keeps everyone but twinlog from writing to a database, and lets them again.
//!
//! Both need every table's lock, a few at a time, and neither may wait for an application. So whoever is in the way is
//! disconnected. A session is read-only or not as it began, so both also end the sessions from before.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use serde::Deserialize;
use twinlog_replicator::WayClearer;

use crate::client::{Connection, MOST_LOCKED, bind, literal};
use crate::installed::Installed;
use crate::threads::join;
use crate::{Error, Result, StoreResult};

pub(crate) const FENCE: &str = include_str!("sql/fence.sql");
/// To be run before a statement that may change the rights to a built-in function, and [`FENCE_CHANGES`] after it.
pub(crate) const OPEN_LARGE_OBJECTS: &str = "SELECT twinlog.fence_large_objects(false);";

/// What a backup's transaction must end with if it has changed the schema.
pub(crate) const FENCE_CHANGES: &str = "SELECT twinlog.fence_changed_tables();";

const POLL: Duration = Duration::from_millis(2);
/// A statement that ends within this time needs no second connection to clear its way.
const USUAL_TIME: Duration = Duration::from_millis(20);
/// Only a prepared transaction cannot be moved out of the way.
const TIMEOUT: Duration = Duration::from_secs(20);

const OTHERS: &str = "FROM pg_stat_activity WHERE datname = current_database() AND backend_type = \
                      'client backend' AND (usename, application_name) IS DISTINCT FROM \
                      (session_user, current_setting('application_name'))";

/// Opens another connection to the same database.
pub(crate) type Connect<'a> = &'a dyn Fn() -> Result<Connection>;

/// A session of its own, since the others are the ones that wait.
pub(crate) struct SessionEnder(pub(crate) Connection);

impl WayClearer for SessionEnder {
    fn clear(&mut self) -> StoreResult<Vec<String>> {
        let Self(connection) = self;
        let found: Vec<Option<String>> = connection.list(include_str!("sql/clear_way.sql"))?;
        let mut ended: Vec<String> = found.iter().flatten().cloned().collect();
        // On a backup they can only have read.
        if found.contains(&None)
            && Installed::read(connection)?.is_some_and(|it| it.role != "primary")
        {
            let prepared = "SELECT gid FROM pg_prepared_xacts WHERE database = current_database()";
            for name in connection.list::<String>(prepared)? {
                connection.run(&format!("ROLLBACK PREPARED {}", literal(&name)))?;
                ended.push(format!("the prepared transaction {name:?}"));
            }
        }
        Ok(ended
            .iter()
            .map(|it| it.replace(char::is_control, " "))
            .collect())
    }
}

#[derive(Deserialize)]
struct FenceState {
    is_begun: bool,
    is_complete: bool,
}

fn state(connection: &mut Connection) -> Result<FenceState> {
    connection.json(include_str!("sql/fence_state.sql"))
}

/// It ends the application's connections, unless the fence is there already. twinlog's schema must be.
pub(crate) fn raise(connection: &mut Connection, connect: Connect<'_>) -> Result<()> {
    // A transaction that was open may have made another table meanwhile.
    let some = format!("{FENCE} SELECT twinlog.fence_tables(NULL, {MOST_LOCKED})");
    while !state(connection)?.is_complete {
        // The application is at work, and each of its statements would queue behind this one.
        let side = connect()?;
        clearing_way(connection, &some, |_| Some(side))?;
        end_other_sessions(connection)?;
    }
    Ok(())
}

pub(crate) fn is_begun(connection: &mut Connection) -> Result<bool> {
    Ok(state(connection)?.is_begun)
}

pub(crate) fn lift(connection: &mut Connection, connect: Connect<'_>) -> Result<()> {
    if !is_begun(connection)? {
        return Ok(());
    }
    let some = bind(include_str!("sql/unfence.sql"), &[&MOST_LOCKED]);
    loop {
        insist(connection, connect, &some)?;
        if !connection.exists("SELECT 1 FROM pg_trigger WHERE tgname = 'twinlog_fence' LIMIT 1")? {
            break;
        }
    }
    // A session that is starting has this lock, and may have read its settings though it is not listed yet.
    let starting = "FROM pg_locks WHERE (classid, objid, mode) = \
                    ('pg_database'::regclass, twinlog.this_database(), 'RowExclusiveLock')";
    let (lifted, pids): (String, String) = connection.json(&format!(
        "SELECT json_build_array(clock_timestamp(), ARRAY(SELECT pid {starting})::text)"
    ))?;
    until_none(
        connection,
        &format!("SELECT 1 {starting} AND pid = ANY ('{pids}')"),
    )?;
    connection.run(&format!(
        "SELECT pg_terminate_backend(pid) {OTHERS} AND backend_start < '{lifted}'"
    ))
}

/// Returns when they have gone, with whatever they were committing.
fn end_other_sessions(connection: &mut Connection) -> Result<()> {
    let ended = connection.string(&format!(
        "SELECT coalesce(array_agg(pid), '{{}}'), count(pg_terminate_backend(pid)) {OTHERS}"
    ))?;

    until_none(
        connection,
        &format!("SELECT 1 {OTHERS} AND pid = ANY ('{ended}')"),
    )
}

/// Waits until a query for sessions finds none.
fn until_none(connection: &mut Connection, sessions: &str) -> Result<()> {
    let began = Instant::now();
    while connection.exists(sessions)? {
        if began.elapsed() > TIMEOUT {
            return Err(Error::Failed(
                "a session does not end when it is told to; see pg_stat_activity".into(),
            ));
        }
        std::thread::sleep(POLL);
    }
    Ok(())
}

/// Runs `sql` as one transaction, and ends each session that it waits for.
pub(crate) fn insist(connection: &mut Connection, connect: Connect<'_>, sql: &str) -> Result<()> {
    clearing_way(connection, sql, |goes_on| {
        let mut has_warned = false;
        while goes_on(USUAL_TIME) {
            match connect() {
                Ok(side) => return Some(side),
                Err(_) if has_warned => {}
                Err(error) => tracing::warn!(
                    "cannot end the sessions that are in the way, and keeps trying: {error}"
                ),
            }
            has_warned = true;
        }
        None
    })
}

/// `side` gives the connection that ends those sessions. It can ask whether `sql` goes on for some time.
fn clearing_way(
    connection: &mut Connection,
    sql: &str,
    side: impl FnOnce(&dyn Fn(Duration) -> bool) -> Option<Connection>,
) -> Result<()> {
    let clear_way = format!(
        "SELECT pg_terminate_backend(pid) FROM unnest(pg_blocking_pids({})) AS pid WHERE pid > 0",
        connection.pid
    );
    let sql = format!("SET LOCAL lock_timeout = {}; {sql}", TIMEOUT.as_millis());
    let (done, ended) = mpsc::channel::<()>();
    let goes_on = |time| ended.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
    std::thread::scope(|scope| {
        let running = scope.spawn(move || {
            let _until_it_ends = done;
            connection.run(&sql)
        });
        // If any of this fails, the statement waits until its timeout.
        if let Some(mut side) = side(&goes_on) {
            while side.run(&clear_way).is_ok() && goes_on(POLL) {}
        }
        join(running)
    })
}
