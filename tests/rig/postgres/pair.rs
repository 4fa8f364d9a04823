//! A pair of nodes that replicates a database, with its two servers.

use std::fs::{self};
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;

use serde_json::Value;

use crate::pair::Pair;
use crate::process::Outcome;
use crate::versions::Version;
use crate::{until, until_true};

use super::{Server, assert_same_dumps, programs};

/// A pair whose group is the database `shop`, which at first exists only on the primary.
pub struct Databases {
    pub primary: Server,
    pub backup: Server,
    /// Dropped last, with the scratch folder.
    pub pair: Pair,
}

impl Deref for Databases {
    type Target = Pair;

    fn deref(&self) -> &Pair {
        &self.pair
    }
}

impl DerefMut for Databases {
    fn deref_mut(&mut self) -> &mut Pair {
        &mut self.pair
    }
}

impl Databases {
    /// `settings` are lines for the group. The daemons are not started.
    pub fn configured(settings: &str, schema: &str) -> Self {
        Self::from_programs(programs(), programs(), settings, schema)
    }

    /// As `configured`, with the oldest version on the primary and the newest on the backup.
    pub fn across_versions(settings: &str, schema: &str) -> Self {
        Self::from_programs(
            Version::V15.programs(),
            Version::V18.programs(),
            settings,
            schema,
        )
    }

    /// As `configured`, with both servers of that version.
    pub fn configured_on(version: Version, settings: &str, schema: &str) -> Self {
        Self::from_programs(version.programs(), version.programs(), settings, schema)
    }

    pub fn running_on(version: Version, settings: &str, schema: &str) -> Self {
        let mut databases = Self::configured_on(version, settings, schema);
        databases.start();
        databases
    }

    fn from_programs(
        primarys_programs: PathBuf,
        backups_programs: PathBuf,
        settings: &str,
        schema: &str,
    ) -> Self {
        let pair = Pair::configured("");
        let primary = Server::create_from(
            primarys_programs,
            &pair.sandbox,
            5432,
            "wal_level = logical",
            Server::initialise,
        );
        let backup = Server::create_from(
            backups_programs,
            &pair.sandbox,
            5433,
            "wal_level = logical",
            Server::initialise,
        );
        primary.admin("CREATE DATABASE shop");
        primary.script(schema);
        let databases = Self {
            primary,
            backup,
            pair,
        };
        databases.configure(settings);
        databases
    }

    pub fn running(settings: &str, schema: &str) -> Self {
        let mut databases = Self::configured(settings, schema);
        databases.start();
        databases
    }

    pub fn configure(&self, settings: &str) {
        self.connect_by(&self.primary.url(), &self.backup.url(), settings);
    }

    pub fn connect_by(&self, primary: &str, backup: &str, settings: &str) {
        let text = fs::read_to_string(&self.a.config).unwrap();
        let (nodes, _) = text.split_once("[groups.shop]").unwrap();
        let group = format!(
            "[groups.shop]\npostgres = {{ alpha = '{primary}', beta = '{backup}' }}\n{settings}\n"
        );
        fs::write(&self.a.config, nodes.to_owned() + &group).unwrap();
    }

    #[track_caller]
    pub fn assert_equal(&self) {
        self.a.wait();
        assert_same_dumps(&self.primary, &self.backup);
    }

    /// As `assert_equal`, with no copy but the first: one could hide a fault in capture or apply.
    #[track_caller]
    pub fn assert_equal_by_journal(&self) {
        self.assert_equal();
        self.b.assert_never_mended("tables");
        self.a.run("status").exits(0);
    }

    /// As `assert_equal_by_journal`, but only what `change` does must need no copy and no repair.
    #[track_caller]
    pub fn assert_carried_by_journal(&self, change: impl FnOnce()) {
        let before = self.b.mendings().len();
        change();
        self.assert_equal();
        assert_eq!(self.b.mendings()[before..], [""; 0]);
        self.a.run("status").exits(0);
    }

    /// Both servers must give the same answer, now. Returns it.
    #[track_caller]
    pub fn same_answer(&self, query: &str) -> String {
        let expected = self.primary.sql(query);
        assert_eq!(self.backup.sql(query), expected, "{query}");
        expected
    }

    /// Gives twinlog no command meanwhile.
    #[track_caller]
    pub fn until_same_answer(&self, query: &str) {
        self.backup.until_sql(query, &self.primary.sql(query));
    }

    /// Runs a switchover, and then `trade_places`.
    #[track_caller]
    pub fn switch_over(&mut self) -> Outcome {
        let command = format!("switchover --to {} --yes", self.b.name);
        let outcome = self.a.run(&command).exits(0);
        self.trade_places();
        outcome
    }

    /// After a change of roles, makes `a` and `primary` stand for the new primary. `configure` must
    /// not be called while they stand for beta.
    pub fn trade_places(&mut self) {
        std::mem::swap(&mut self.primary, &mut self.backup);
        std::mem::swap(&mut self.pair.a, &mut self.pair.b);
    }

    /// Returns the first open cycle in the primary's `status` that fits.
    #[track_caller]
    pub fn until_cycle(&self, fits: impl Fn(&Value) -> bool) -> Value {
        until("such a cycle is shown", || {
            let cycles = self.a.status()["groups"][0]["open_cycles"].take();
            cycles.as_array()?.iter().find(|cycle| fits(cycle)).cloned()
        })
    }

    /// Returns once all that the primary has written is in the backup's journal.
    #[track_caller]
    pub fn until_shipped(&self) {
        self.until_captured();
        until_true("all is shipped", || self.a.figure("unshipped_entries") == 0);
    }

    /// The same, for the primary's own journal.
    #[track_caller]
    pub fn until_captured(&self) {
        // The commit flushes the WAL of open transactions too.
        let end = self
            .primary
            .admin("SELECT pg_logical_emit_message(true, 'test', '')");
        self.primary.until_sql(
            &format!(
                "SELECT sent_lsn >= '{end}' AND flush_lsn >= '{end}' FROM pg_stat_replication WHERE client_addr IS NULL"
            ),
            "t");
    }

    /// A client that was killed may have a commit under way.
    #[track_caller]
    pub fn until_quiet(&self) {
        self.primary.until_sql(
            "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench'",
            "0",
        );
    }
}
