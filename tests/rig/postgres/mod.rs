//! Real PostgreSQL servers, and the judge of whether two databases are equal.

mod pair;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{ChildStdout, Command, Stdio};

use nix::sys::signal::Signal;

pub use self::pair::Databases;
use crate::process::{Outcome, Running, command, command_as, from_runner, sh, tool};
use crate::sandbox::Sandbox;
use crate::until_true;
use crate::versions::Version;

pub const MODES: [&str; 2] = [
    "commit_mode = 'immediate'\nworkers = 2",
    "commit_mode = 'delayed'",
];
/// For a test that is not about the modes themselves: one of them by its name, or both if thorough.
pub fn some_modes() -> Vec<&'static str> {
    let name = std::thread::current().name().unwrap().len();
    if crate::is_thorough() {
        MODES.into()
    } else {
        vec![MODES[name % 2]]
    }
}

const OWNER: &[&str] = &["--reuid=postgres", "--regid=postgres", "--init-groups"];
/// So that a dump does not depend on the server's own settings.
const DUMP_SETTINGS: &str = "-c TimeZone=UTC -c bytea_output=hex -c lc_monetary=C \
    -c quote_all_identifiers=off -c standard_conforming_strings=on";

pub fn programs() -> PathBuf {
    from_runner("TWINLOG_TEST_POSTGRES")
}

/// Set up as Debian does it: owned by `postgres`, with peer authentication on its socket.
pub struct Server {
    pub home: PathBuf,
    pub port: u16,
    programs: PathBuf,
    process: Option<Running>,
}

/// The way to a server, for another thread.
#[derive(Clone)]
pub struct Client {
    home: PathBuf,
    port: u16,
    programs: PathBuf,
}

impl Client {
    pub fn program(&self, name: &str) -> Command {
        let mut program = command_as(OWNER, self.programs.join(name));
        program
            .current_dir(&self.home)
            .env("PGHOST", &self.home)
            .env("PGPORT", self.port.to_string());
        program
            .env("PGDATABASE", "shop")
            .env("PGCLIENTENCODING", "UTF8");
        program
    }
}

impl Server {
    pub fn create(sandbox: &Sandbox, port: u16, settings: &str) -> Self {
        Self::create_from(programs(), sandbox, port, settings, Self::initialise)
    }

    pub fn create_on(version: Version, sandbox: &Sandbox, port: u16, settings: &str) -> Self {
        Self::create_from(
            version.programs(),
            sandbox,
            port,
            settings,
            Self::initialise,
        )
    }

    /// `fill` makes the folder `data` in its home.
    pub fn create_by(sandbox: &Sandbox, port: u16, fill: impl FnOnce(&Self)) -> Self {
        Self::create_from(programs(), sandbox, port, "", fill)
    }

    fn create_from(
        programs: PathBuf,
        sandbox: &Sandbox,
        port: u16,
        settings: &str,
        fill: impl FnOnce(&Self),
    ) -> Self {
        let home = sandbox.directory(&format!("postgres-{port}"));
        // No test cuts a server's power, and their disk traffic would slow every other test.
        if std::env::var_os("TWINLOG_TEST_SERVERS_IN_MEMORY").is_some() {
            crate::disk::memory_disk(&home, 4096);
        }
        sh(&home, "chown postgres: .");
        let mut server = Self {
            home,
            port,
            programs,
            process: None,
        };
        fill(&server);
        let home = server.home.display();
        server.configure(&format!(
            "port = {port}\nunix_socket_directories = '{home}'\ndynamic_shared_memory_type = mmap\n{settings}"
        ));
        server.start();
        server
    }

    /// `initdb` would be most of a test's time, so its result is kept beside the test programs.
    fn initialise(&self) {
        let version = Outcome::of(self.program("postgres").arg("-V"))
            .exits(0)
            .stdout;
        let version = version.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        let kept = tool(&format!("{version}{}.tar", self.port));
        let tar = |flag: &str, file: &Path| {
            Outcome::of(
                command("tar")
                    .current_dir(&self.home)
                    .arg(flag)
                    .arg(file)
                    .arg("data"),
            )
            .exits(0);
        };
        if kept.exists() {
            return tar("-xf", &kept);
        }
        let arguments = "-D data --no-sync -E UTF8 --locale C.UTF-8 --auth-local peer --auth-host scram-sha-256";
        Outcome::of(self.program("initdb").args(arguments.split(' '))).exits(0);
        let draft = tempfile::NamedTempFile::new_in(tool("")).unwrap();
        tar("-cf", draft.path());
        draft.persist(kept).unwrap();
    }

    /// It takes effect at the next start.
    pub fn configure(&self, settings: &str) {
        let file = File::options()
            .append(true)
            .open(self.home.join("data/postgresql.conf"));
        writeln!(file.unwrap(), "{settings}").unwrap();
    }

    pub fn url(&self) -> String {
        self.url_of("shop")
    }

    pub fn url_of(&self, database: &str) -> String {
        format!(
            "postgresql:///{database}?host={}&port={}&user=postgres",
            self.home.display(),
            self.port
        )
    }

    pub fn program(&self, name: &str) -> Command {
        self.client().program(name)
    }

    /// Logs in over TCP as an ordinary role, whose password must be `secret`.
    pub fn program_as(&self, role: &str, name: &str) -> Command {
        let mut program = self.program(name);
        program
            .env("PGHOST", "127.0.0.1")
            .env("PGUSER", role)
            .env("PGPASSWORD", "secret");
        program
    }

    pub fn client(&self) -> Client {
        Client {
            home: self.home.clone(),
            port: self.port,
            programs: self.programs.clone(),
        }
    }

    pub fn start(&mut self) {
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.home.join("log"));
        let mut postgres = self.program("postgres");
        self.process = Some(Running::start(
            postgres
                .args(["-D", "data"])
                .stdout(Stdio::null())
                .stderr(log.unwrap()),
        ));
        until_true("PostgreSQL is up", || {
            assert_eq!(
                self.process.as_mut().unwrap().exited(),
                None,
                "{}",
                self.log()
            );
            Outcome::of(self.program("pg_isready").arg("-dpostgres")).code == Some(0)
        });
    }

    /// SIGINT is a fast stop, and SIGQUIT an immediate one.
    pub fn stop(&mut self, signal: Signal) {
        if let Some(process) = self.process.take() {
            process.signal(signal);
            process.finish();
        }
    }

    pub fn restart_with(&mut self, settings: &str) {
        self.configure(settings);
        self.stop(Signal::SIGINT);
        self.start();
    }

    /// For a caller that stops it in its own way.
    pub fn take_process(&mut self) -> Running {
        self.process.take().unwrap()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.home.join("log")).unwrap()).into()
    }

    fn psql(&self) -> Command {
        let mut psql = self.program("psql");
        psql.args(["-XqAt", "-vON_ERROR_STOP=1"])
            .env("PGOPTIONS", "-c client_min_messages=error");
        psql
    }

    /// The statements are one transaction, unless they say otherwise.
    pub fn try_sql(&self, sql: &str) -> Outcome {
        Outcome::of(self.psql().args(["-c", sql]))
    }

    #[track_caller]
    pub fn sql(&self, sql: &str) -> String {
        self.try_sql(sql).exits(0).stdout.trim_end().to_owned()
    }

    /// As `try_sql`, in a session that has never been a superuser's.
    pub fn try_sql_as(&self, role: &str, sql: &str) -> Outcome {
        Outcome::of(self.program_as(role, "psql").args(["-XqAt", "-c", sql]))
    }

    #[track_caller]
    pub fn sql_as(&self, role: &str, sql: &str) -> String {
        let outcome = self.try_sql_as(role, sql).exits(0);
        outcome.stdout.trim_end().to_owned()
    }

    /// On a backup, behind the daemon's back.
    #[track_caller]
    pub fn tamper(&self, sql: &str) {
        self.sql(&format!(
            "SET twinlog.unfenced = on; SET transaction_read_only = off; {sql}"
        ));
    }

    /// A digest of a table's rows.
    #[track_caller]
    pub fn digest(&self, table: &str) -> String {
        self.sql(&format!("SELECT count(*), sum(('x' || left(md5(t::text), 12))::bit(48)::bigint) FROM {table} AS t"))
    }

    /// From the database `postgres`.
    #[track_caller]
    pub fn admin(&self, sql: &str) -> String {
        self.sql_in("postgres", sql)
    }

    #[track_caller]
    pub fn sql_in(&self, database: &str, sql: &str) -> String {
        Outcome::of(self.psql().args(["-d", database, "-c", sql]))
            .exits(0)
            .stdout
            .trim_end()
            .to_owned()
    }

    /// Each statement by itself.
    #[track_caller]
    pub fn script(&self, sql: &str) {
        self.session().run(sql);
    }

    #[track_caller]
    pub fn until_sql(&self, sql: &str, expected: &str) {
        until_true(&format!("`{sql}` gives {expected}"), || {
            self.try_sql(sql).stdout.trim_end() == expected
        });
    }

    pub fn offers_extension(&self, name: &str) -> bool {
        self.admin(&format!(
            "SELECT count(*) FROM pg_available_extensions WHERE name = '{name}'"
        )) == "1"
    }

    pub fn session(&self) -> Session {
        let mut psql = self.psql();
        let errors = File::options()
            .create(true)
            .append(true)
            .open(self.home.join("log"));
        psql.env("PGAPPNAME", "import")
            .stderr(errors.unwrap())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut process = Running::start(&mut psql);
        Session {
            answers: BufReader::new(process.0.stdout.take().unwrap()),
            process,
        }
    }

    pub fn fill_pgbench(&self) {
        Outcome::of(self.program("pgbench").args(["-iq", "-s2"])).exits(0);
    }

    /// The same tables, with half the accounts, and no filler.
    pub fn fill_small_pgbench(&self) {
        Outcome::of(self.program("pgbench").args(["-iq", "-Idt"])).exits(0);
        self.sql(
            "INSERT INTO pgbench_branches VALUES (1, 0);
            INSERT INTO pgbench_tellers SELECT n, 1, 0 FROM generate_series(1, 10) AS n;
            INSERT INTO pgbench_accounts SELECT n, 1, 0 FROM generate_series(1, 100000) AS n",
        );
        Outcome::of(self.program("pgbench").args(["-iq", "-Ip"])).exits(0);
    }

    /// Eight clients, until it is dropped. At full speed they would starve the other tests.
    pub fn pgbench(&self) -> Running {
        let mut pgbench = self.program("pgbench");
        Running::start(
            pgbench
                .args(["-n", "-c8", "-R300", "-Mprepared", "-T3600"])
                .stdout(Stdio::null())
                .stderr(Stdio::null()),
        )
    }

    /// Schema and rows, less twinlog's own objects, and with each table's rows in order.
    pub fn dump(&self) -> BTreeSet<String> {
        self.dump_of("shop")
    }

    pub fn dump_of(&self, database: &str) -> BTreeSet<String> {
        let mut pg_dump = self.program("pg_dump");
        pg_dump.env("PGDATABASE", database);
        let text = Outcome::of(pg_dump.env("PGOPTIONS", DUMP_SETTINGS).arg("-Ntwinlog"))
            .exits(0)
            .stdout;
        let text = text
            .split("\n--\n-- PostgreSQL database dump complete")
            .next()
            .unwrap();
        let entries = text.split("\n--\n-- ").skip(1);
        let ours = entries.filter(|entry| !entry.lines().next().unwrap().contains("twinlog"));
        let in_order = |entry: &str| {
            let mut lines = Vec::from_iter(entry.trim_end().lines());
            if entry.starts_with("Data for") {
                lines[1..].sort_unstable();
            }
            lines.join("\n")
        };
        pool_partitions(ours)
            .iter()
            .map(|entry| in_order(entry))
            .collect()
    }
}

/// The hash of an enum's value differs between servers, and so does the partition that holds a row.
/// pg_dump marks such partitions, and their rows are judged as one entry for each root.
fn pool_partitions<'a>(entries: impl Iterator<Item = &'a str>) -> Vec<String> {
    let mut others = Vec::new();
    let mut pools = BTreeMap::new();
    for entry in entries {
        let Some((_, marked)) = entry.split_once("\n-- load via partition root ") else {
            others.push(entry.to_owned());
            continue;
        };
        let (root, rows) = marked.split_once('\n').unwrap();
        let pool = pools
            .entry(root)
            .or_insert_with(|| format!("Data for {root}"));
        pool.push('\n');
        pool.push_str(rows.trim());
    }
    others.extend(pools.into_values());
    others
}

impl Drop for Server {
    fn drop(&mut self) {
        if std::thread::panicking() {
            // Its disk may have lost power, and a second panic would end all tests with no clean-up.
            let log = fs::read(self.home.join("log"))
                .unwrap_or_else(|error| error.to_string().into_bytes());
            let log = String::from_utf8_lossy(&log);
            println!("---- the end of the log on port {}", self.port);
            for line in log.lines().skip(log.lines().count().saturating_sub(12)) {
                println!("{line:.600}");
            }
        }
        self.stop(Signal::SIGQUIT);
    }
}

#[track_caller]
pub fn assert_same_dumps(primary: &Server, backup: &Server) {
    let ours = primary.dump();
    let theirs = backup.dump();
    assert!(ours.iter().any(|entry| entry.starts_with("Data for")));
    let lines = |dump: &BTreeSet<String>, other| {
        let differing = dump
            .difference(other)
            .flat_map(|entry: &String| entry.lines());
        BTreeSet::from_iter(differing.map(|line| String::from_iter(line.chars().take(300))))
    };
    let left = lines(&ours, &theirs);
    let right = lines(&theirs, &ours);
    let shown = [(&left, &right), (&right, &left)]
        .map(|(one, other)| Vec::from_iter(one.difference(other).take(8)));
    assert!(
        ours == theirs,
        "on the primary only, then on the backup only: {shown:#?}"
    );
}

/// A connection that stays open.
pub struct Session {
    process: Running,
    answers: BufReader<ChildStdout>,
}

impl Session {
    /// Returns what the statements printed, once they are done.
    #[track_caller]
    pub fn run(&mut self, sql: &str) -> String {
        writeln!(
            self.process.0.stdin.as_ref().unwrap(),
            "{sql};\n\\echo done"
        )
        .unwrap();
        let mut printed = String::new();
        while !printed.ends_with("done\n") {
            assert!(
                self.answers.read_line(&mut printed).unwrap() > 0,
                "failed: {sql}"
            );
        }
        printed.trim_end_matches("done\n").trim_end().to_owned()
    }
}
