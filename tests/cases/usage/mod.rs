//! What an administrator meets, from the set-up page to `uninstall`.

mod check;
mod init;
mod secrets;
mod setup_page;
mod status;
mod uninstall;

use std::fs;
use std::path::Path;

use rig::pair::Pair;
use rig::postgres::Server;
use rig::process::Outcome;

/// All of it, with twinlog's own objects, less the lines that differ between any two dumps.
#[track_caller]
fn schema(server: &Server) -> String {
    let dump = Outcome::of(server.program("pg_dump").arg("--schema-only"))
        .exits(0)
        .stdout;
    let is_random =
        |line: &&str| line.starts_with("\\restrict") || line.starts_with("\\unrestrict");
    Vec::from_iter(dump.lines().filter(|line| !is_random(line))).join("\n")
}

/// For a pair that has only a database.
fn add_directories(pair: &Pair) {
    pair.add_to_config("path = { alpha = 'alpha/tree', beta = 'beta/tree' }");
}

fn names_in(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten();
    let mut names =
        Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

/// Only a single word, such as a path, may be wider.
#[track_caller]
fn assert_fits(text: &str) {
    for line in text.lines() {
        assert!(
            line.chars().count() <= 80 || !line.trim().contains(' '),
            "too wide: {line}"
        );
    }
}
