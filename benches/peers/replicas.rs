//! PostgreSQL's own kinds of replication. Like twinlog's nodes, they use TLS on loopback.

use std::time::Duration;

use nix::sys::signal::Signal;
use rig::postgres::{Databases, Server};
use rig::process::{Outcome, sh};

use crate::table::{time, watch};

const LOGIN: &str = "host=127.0.0.1 port=5432 user=postgres password=bench sslmode=require";
const PGBENCH_TABLES: [&str; 4] = [
    "pgbench_accounts",
    "pgbench_branches",
    "pgbench_tellers",
    "pgbench_history",
];

/// To be called before the daemons start.
pub(crate) fn admit_peers(primary: &mut Server) {
    sh(
        &primary.home,
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=primary \
        -keyout data/server.key -out data/server.crt 2>&1; chown postgres: data/server.*",
    );
    primary.configure("ssl = on");
    primary.admin("ALTER ROLE postgres PASSWORD 'bench'");
    primary.stop(Signal::SIGINT);
    primary.start();
}

/// Returns once it has its first copy of the schema `public`.
pub(crate) fn subscriber(pair: &Databases) -> Server {
    let server = Server::create(&pair.sandbox, 5434, "");
    server.admin("CREATE DATABASE shop");
    server.script(
        &Outcome::of(pair.primary.program("pg_dump").args(["-s", "-tpublic.*"]))
            .exits(0)
            .stdout,
    );
    let tables = pair
        .primary
        .sql("SELECT string_agg(tablename, ', ') FROM pg_tables WHERE schemaname = 'public'");
    pair.primary
        .sql(&format!("CREATE PUBLICATION peer FOR TABLE {tables}"));
    server.script(&format!(
        "CREATE SUBSCRIPTION peer CONNECTION '{LOGIN} dbname=shop' PUBLICATION peer WITH (binary)"
    ));
    server.until_sql(
        "SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel",
        "t",
    );
    server
}

/// A physical standby of the primary, with a slot.
pub(crate) fn standby(pair: &Databases) -> Server {
    Server::create_by(&pair.sandbox, 5435, |server| {
        let arguments =
            "-D data --checkpoint=fast --write-recovery-conf --create-slot --slot=standby -d";
        Outcome::of(
            server
                .program("pg_basebackup")
                .args(arguments.split(' '))
                .arg(LOGIN),
        )
        .exits(0);
    })
}

/// pgbench's tables, and one for marks.
pub(crate) fn fill(primary: &Server, scale: u32) {
    Outcome::of(
        primary
            .program("pgbench")
            .arg("-iq")
            .arg(format!("-s{scale}")),
    )
    .exits(0);
    primary.sql("CREATE TABLE marks (id bigint PRIMARY KEY)");
}

/// Returns the mark that follows the transactions.
pub(crate) fn run_pgbench(primary: &Server, transactions: u32, options: &[&str]) -> u32 {
    let mut pgbench = primary.program("pgbench");
    pgbench
        .env("PGOPTIONS", "-c synchronous_commit=off")
        .args(["-n", "-c4", "-j2", "-Mprepared"])
        .args(options);
    Outcome::of(pgbench.arg(format!("-t{}", transactions / 4))).exits(0);
    let mark = fastrand::u32(..);
    primary.sql(&format!("INSERT INTO marks VALUES ({mark})"));
    // Autovacuum would take a core from whoever is measured first.
    primary.script("VACUUM ANALYZE; CHECKPOINT");
    mark
}

/// For a server that is stopped, from its start until it shows the mark. It is left running.
pub(crate) fn catch_up(server: &mut Server, mark: u32) -> Duration {
    time(|| {
        server.start();
        let mut session = server.session();
        watch(|| {
            session.run(&format!("SELECT count(*) FROM marks WHERE id = {mark}")) == "1" || nap()
        });
    })
}

fn nap() -> bool {
    std::thread::sleep(Duration::from_millis(5));
    false
}

pub(crate) fn digests(server: &Server) -> [String; 4] {
    PGBENCH_TABLES.map(|table| {
        server.sql(&format!(
            "SELECT count(*), sum(hashtextextended(t::text, 0)) FROM {table} AS t"
        ))
    })
}
