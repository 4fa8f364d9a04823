//! Going back in time: clones, exports and rehearsals, judged against notes that were taken from outside.

mod crashes;
mod exports;
mod instants;
mod refusals;
mod rehearsals;
mod shapes;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use rig::ledger::PATHS;
use rig::pair::Node;
use rig::postgres::{Databases, Server};
use rig::process::{Outcome, sh};
use rig::tree::Tree;

const WINDOW: &str = "restore_window = '1h'";

/// A pair with files, tables and a window.
fn pair(settings: &str, schema: &str) -> Databases {
    Databases::running(&format!("{PATHS}\n{WINDOW}\n{settings}"), schema)
}

/// By this machine's clock, as `--at` takes it.
fn now() -> String {
    sh(Path::new("/"), "date -u +%FT%T.%NZ").trim().to_owned()
}

/// What the application had at one instant.
struct Note {
    tree: Tree,
    dump: BTreeSet<String>,
}

/// On a replicated database, twinlog has given each table with no key this identity.
fn plain_dump(server: &Server, database: &str) -> BTreeSet<String> {
    let plain = |entry: String| {
        let lines = entry
            .lines()
            .filter(|line| !line.is_empty() && !line.ends_with("REPLICA IDENTITY FULL;"));
        Vec::from_iter(lines).join("\n")
    };
    server.dump_of(database).into_iter().map(plain).collect()
}

impl Note {
    /// The application must be at rest.
    fn take(pair: &Databases) -> Self {
        Self {
            tree: pair.a.beneath(Tree::read).without_holes(),
            dump: plain_dump(&pair.primary, "shop"),
        }
    }

    #[track_caller]
    fn assert_is(&self, copy: &Copy<'_>, what: &str) {
        let differences = self
            .tree
            .differences(&Tree::read(&copy.path).without_holes());
        assert!(differences.is_empty(), "{what}: {differences:#?}");
        let dump = plain_dump(copy.server, copy.database);
        let short = |entry: &String| String::from_iter(entry.chars().take(600));
        let differing = Vec::from_iter(self.dump.symmetric_difference(&dump).take(6).map(short));
        assert!(differing.is_empty(), "{what}: {differing:#?}");
    }
}

/// A place for a clone, beside one node. It is cleared when dropped.
struct Copy<'a> {
    node: &'a Node,
    server: &'a Server,
    path: PathBuf,
    database: &'static str,
}

impl<'a> Copy<'a> {
    fn on_backup(pair: &'a Databases) -> Self {
        Self::on(&pair.b, &pair.backup)
    }

    fn on(node: &'a Node, server: &'a Server) -> Self {
        Self {
            node,
            server,
            path: node.home.join("copy"),
            database: "copy",
        }
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = self
            .node
            .command(format!("clone --json {arguments}").trim_end());
        command
            .arg("--path")
            .arg(&self.path)
            .arg("--postgres")
            .arg(self.server.url_of(self.database));
        command
    }

    fn make(&self, arguments: &str) -> Outcome {
        Outcome::of(&mut self.command(arguments))
    }

    fn sql(&self, sql: &str) -> String {
        self.server.sql_in(self.database, sql)
    }

    fn clear(&self) {
        let _ = std::fs::remove_dir_all(&self.path);
        self.server
            .admin(&format!("DROP DATABASE IF EXISTS {}", self.database));
    }

    #[track_caller]
    fn assert_gives(&self, arguments: &str, note: &Note) {
        self.make(arguments).exits(0);
        note.assert_is(self, arguments);
        self.clear();
    }

    /// It must leave nothing behind.
    #[track_caller]
    fn assert_refused(&self, arguments: &str, saying: &str) {
        self.make(arguments).exits(5).says(saying);
        assert!(!self.path.exists());
        assert_no_clone_is_left(self.node, self.server);
    }
}

#[track_caller]
fn assert_no_clone_is_left(node: &Node, server: &Server) {
    assert_eq!(
        sh(
            &node.home,
            "find . -name '.twinlog-unfinished-*' -ignore_readdir_race 2>/dev/null || true"
        ),
        ""
    );
    assert_eq!(
        server.admin(
            "SELECT datname FROM pg_database WHERE datname LIKE 'twinlog%' OR datname = 'copy'"
        ),
        ""
    );
}

#[track_caller]
fn assert_nothing_of_twinlog(server: &Server, database: &str) {
    let traces = "SELECT relname FROM pg_class WHERE relname LIKE 'twinlog%' OR relreplident = 'f'
        UNION ALL SELECT nspname FROM pg_namespace WHERE nspname LIKE 'twinlog%'
        UNION ALL SELECT tgname FROM pg_trigger WHERE tgname LIKE 'twinlog%'
        UNION ALL SELECT evtname FROM pg_event_trigger UNION ALL SELECT pubname FROM pg_publication
        UNION ALL SELECT provider FROM pg_seclabel UNION ALL SELECT proname FROM pg_proc WHERE proname = 'lo_create' AND proacl IS NOT NULL
        UNION ALL SELECT 'read-only' WHERE current_setting('transaction_read_only')::boolean";
    assert_eq!(server.sql_in(database, traces), "");
    server.sql_in(
        database,
        "CREATE TABLE public.writable AS SELECT 1; DROP TABLE public.writable",
    );
}
