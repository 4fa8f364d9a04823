//! PostgreSQL's own regression SQL, through a live pair. `tests/regression` fetches it and runs this.
//!
//! The files run in the order of their schedule, in one database, and each is judged before its own clean-up and
//! at its end. A third server runs them with no twinlog, which shows the errors that are the files' own.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use rig::postgres::{Databases, Server};
use rig::process::{Running, sh};
use rig::versions::Version;

/// The first dials the machine's own server. The second stores rows that PostgreSQL cannot read back in any
/// form, which costs a gap, and its errors depend on which plans stay cached.
const SKIPPED: [&str; 2] = ["subscription", "rowtypes_alter"];
const MARK: &str = "twinlog-has-run-this-far";
/// How the lines of a clean-up begin.
const TIDYING: [&str; 6] = ["drop ", "reset ", "revoke ", "set ", "--", "\\"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Unequal,
    CopiesAll,
    StopsThePair,
    SilentlyWrong,
    GivesErrors,
}

/// The part before the statements that end it by dropping things, and those.
fn split_at_clean_up(sql: &[u8]) -> [&[u8]; 2] {
    let is_tidying = |line: &&[u8]| {
        let line = String::from_utf8_lossy(line).to_lowercase();
        line.trim().is_empty() || TIDYING.iter().any(|words| line.starts_with(words))
    };
    let lines = sql.split_inclusive(|&byte| byte == b'\n').rev();
    let tail: Vec<_> = lines.take_while(is_tidying).collect();
    let first_drop =
        (tail.iter()).rposition(|line| line.to_ascii_lowercase().starts_with(b"drop "));
    let length: usize = tail[..first_drop.map_or(0, |place| place + 1)]
        .iter()
        .map(|line| line.len())
        .sum();
    let (body, clean_up) = sql.split_at(sql.len() - length);
    [body, clean_up]
}

/// One session that runs a file, part by part.
struct Psql {
    process: Running,
    errors: PathBuf,
}

impl Psql {
    fn start(server: &Server, suite: &Path, errors: PathBuf) -> Self {
        let mut psql = server.program("psql");
        psql.args(["-Xq", "-v", "ON_ERROR_STOP=off"])
            .envs([
                ("PG_ABS_SRCDIR", suite),
                ("PG_ABS_BUILDDIR", suite),
                ("PG_LIBDIR", suite),
            ])
            .envs([
                ("PG_DLSUFFIX", ".so"),
                ("PGDATESTYLE", "Postgres, MDY"),
                ("PGTZ", "PST8PDT"),
            ])
            .current_dir(suite)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(&errors).unwrap());
        let process = Running::start(&mut psql);
        Self { process, errors }
    }

    fn run(&mut self, sql: &[u8]) {
        let mut input = self.process.0.stdin.as_ref().unwrap();
        let output = BufReader::new(self.process.0.stdout.as_mut().unwrap());
        std::thread::scope(|scope| {
            // A file may quit early, and psql takes all up to the next `\.` for the rows of a failed COPY.
            scope.spawn(move || {
                input.write_all(&[sql, b"\n\\.\n\\echo ", MARK.as_bytes(), b"\n"].concat())
            });
            output
                .split(b'\n')
                .any(|line| line.unwrap().ends_with(MARK.as_bytes()))
        });
    }

    /// With no numbers, since oids and pids differ.
    fn errors(self) -> BTreeSet<String> {
        let text = String::from_utf8_lossy(&fs::read(&self.errors).unwrap()).into_owned();
        let errors = text
            .lines()
            .filter(|line| line.contains("ERROR:") || line.contains("FATAL:"));
        errors
            .map(|line| line.replace(|c: char| c.is_ascii_digit(), ""))
            .collect()
    }
}

struct Judge {
    pair: Databases,
    /// What an earlier file has left different is counted only there.
    blamed: BTreeSet<String>,
}

impl Judge {
    /// The headings of the dumps' entries that differ, but for those of objects that are named as unprotected.
    fn differences(&self) -> BTreeSet<String> {
        let [ours, theirs] = std::thread::scope(|scope| {
            let servers = [&self.pair.primary, &self.pair.backup];
            servers
                .map(|server| scope.spawn(|| server.dump()))
                .map(|dump| dump.join().unwrap())
        });
        let status = self.pair.a.status();
        let problems = status["problems"].as_array().unwrap().iter();
        let problems = problems.filter(|problem| problem["code"] == "unprotected");
        let mut named: String = problems
            .map(|problem| problem["message"].to_string())
            .collect();
        let objects = self.pair.a.run("objects").stdout;
        named.extend(objects.lines().filter(|line| line.contains("unprotected")));
        let is_named = |heading: &String| {
            let field = |label| {
                heading
                    .split_once(label)
                    .map_or("", |(_, rest)| rest.split(';').next().unwrap())
            };
            let name = field("Name: ").split('(').next().unwrap();
            let is_large_object =
                field("Type: ").starts_with("BLOB") || name.starts_with("LARGE OBJECT");
            let object = format!("{}.{name}", field("Schema: "));
            named.contains(if is_large_object {
                "pg_largeobject"
            } else {
                &object
            }) || (heading.contains("Tablespace: ") && named.contains(field("Tablespace: ")))
        };
        let headings = ours.symmetric_difference(&theirs);
        let headings = headings.map(|entry| entry.lines().next().unwrap().to_owned());
        headings.filter(|heading| !is_named(heading)).collect()
    }

    fn look(&mut self, faults: &mut BTreeMap<Fault, String>) {
        let waited = self.pair.a.run("wait --timeout 60s");
        let has_settled = waited.code == Some(0);
        if !has_settled {
            faults.insert(Fault::StopsThePair, self.pair.a.run("status").stdout);
        }
        let differences = self.differences();
        let new: Vec<_> = differences.difference(&self.blamed).cloned().collect();
        if !new.is_empty() {
            faults.insert(Fault::Unequal, new.join("\n"));
            faults.extend(has_settled.then(|| (Fault::SilentlyWrong, String::new())));
        }
        self.blamed = differences;
    }
}

#[test]
#[ignore = "tests/regression runs it"]
fn every_file_ends_equal_with_no_copy_of_everything_and_no_error() {
    let source = std::env::var("TWINLOG_TEST_REGRESSION").expect("run tests/regression");
    let wanted = std::env::var("TWINLOG_TEST_REGRESSION_FILES").unwrap_or_default();
    let pair = Databases::running_on(Version::V15, "", "");
    let plain = Server::create_on(Version::V15, &pair.sandbox, 5434, "wal_level = logical");
    plain.admin("CREATE DATABASE shop");
    // The servers read the data files, and write beside them.
    let suite = &pair.a.state.with_file_name("suite");
    sh(
        Path::new(&source),
        &format!(
            "cp -r . '{0}'; mkdir -p '{0}/results'; chmod -R a+rwX '{0}'",
            suite.display()
        ),
    );
    let schedule = fs::read_to_string(suite.join("parallel_schedule")).unwrap();
    let lines = schedule
        .lines()
        .filter_map(|line| line.strip_prefix("test:"));
    let is_wanted = |name: &&str| wanted.is_empty() || wanted.split(' ').any(|it| it == *name);
    let names: Vec<_> = (lines.flat_map(str::split_whitespace))
        .filter(|name| !SKIPPED.contains(name) && is_wanted(name))
        .collect();

    let mut judge = Judge {
        pair,
        blamed: BTreeSet::new(),
    };
    let mut counts = BTreeMap::<_, usize>::new();
    for name in &names {
        let sql = fs::read(suite.join(format!("sql/{name}.sql"))).unwrap();
        let mut reference = Psql::start(&plain, suite, suite.join("plain.errors"));
        reference.run(&sql);
        let mut faults = BTreeMap::new();
        let copies = judge.pair.b.copies();
        let logged = judge.pair.b.log().len();
        let mut session = Psql::start(&judge.pair.primary, suite, suite.join("errors"));
        let [body, clean_up] = split_at_clean_up(&sql);
        session.run(body);
        if !clean_up.is_empty() {
            judge.look(&mut faults);
            session.run(clean_up);
        }
        let errors: Vec<_> = session
            .errors()
            .difference(&reference.errors())
            .cloned()
            .collect();
        judge.look(&mut faults);
        faults.extend((!errors.is_empty()).then(|| (Fault::GivesErrors, errors.join("\n"))));
        faults.extend((judge.pair.b.copies() > copies).then(|| (Fault::CopiesAll, String::new())));
        let log = judge.pair.b.log().split_off(logged);
        println!("{name}: done");
        for (fault, detail) in &faults {
            println!("{name}: {fault:?}\n{detail}");
            *counts.entry(*fault).or_default() += 1;
        }
        if !faults.is_empty() {
            println!("{log}");
        }
    }
    let equal = names.len() - counts.get(&Fault::Unequal).unwrap_or(&0);
    println!(
        "{equal} of {} files end equal. Faults: {counts:?}",
        names.len()
    );
    assert!(counts.is_empty() && equal > 0);
}
