//! What a release has stored opens whole, and what a later one has is refused.
//!
//! `tests/fixtures/v1` holds a stopped pair. Catalogs name inodes, so each node is a whole ext4 image. The backup
//! is paused, and has changes left in its journal and in two spill queues.

use std::fs;
use std::path::{Path, PathBuf};

use redb::{ReadableDatabase, ReadableTable, TableDefinition, TableHandle};
use rig::disk::Disk;
use rig::ledger::PATHS;
use rig::pair::Node;
use rig::postgres::{Databases, Server, assert_same_dumps};
use rig::process::{Outcome, sh};
use rig::tree::Tree;
use rig::until_true;

const SPILLED: [&str; 2] = ["file:log", "table:public.items"];

/// These have no version, or are begun anew, since no data depends on them.
const EXPENDABLE: [&str; 5] = [
    "reserve",
    "occupied",
    "alerts.state",
    "events.state",
    "table-names.state",
];

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("fixtures")
        .join(name)
}

fn restore(server: &Server, dump: &Path) {
    server.script(&format!(
        "SET twinlog.unfenced = on; \\i {}\nSELECT",
        dump.display()
    ));
}

fn stored_pair() -> Databases {
    let pair = Databases::configured(PATHS, "");
    let top = pair.sandbox.top();
    Outcome::of(
        rig::process::command("cp")
            .arg("-r")
            .args([&fixture("v1/."), top]),
    )
    .exits(0);
    sh(top, "tar -xzf disks.tar.gz; chmod a+r *.sql");
    for node in [&pair.a, &pair.b] {
        Disk::existing(&node.home);
    }
    pair.backup.admin("CREATE DATABASE shop");
    restore(&pair.primary, &top.join("alpha.sql"));
    restore(&pair.backup, &top.join("beta.sql"));
    pair
}

#[test]
fn a_pair_of_format_version_1_goes_on_where_it_stopped() {
    let mut pair = stored_pair();
    for node in [&pair.a, &pair.b] {
        node.run("journal verify").exits(0);
        node.run("journal show")
            .exits(0)
            .says("file:log")
            .says("table:public.items");
    }
    let expected = Tree::read(&pair.a.tree);
    assert!(!expected.differences(&Tree::read(&pair.b.tree)).is_empty());
    assert_ne!(pair.primary.dump(), pair.backup.dump());

    // With no primary, nothing but what was stored can make the backup equal.
    pair.b.start();
    pair.b.until_problem("paused", "");
    pair.b.run("history").says("full audit");
    pair.b.run("alerts --json").says("2026-12-27T11:45");
    pair.b.run("resume").exits(0);
    for object in SPILLED {
        assert_eq!(pair.b.standing(object), "shop spilling");
        pair.b.run(&format!("activate {object}")).exits(0);
    }
    until_true("the backlog is applied", || {
        pair.b.figure("unapplied_entries") == 0
    });
    expected.assert_same(&Tree::read(&pair.b.tree));
    assert_same_dumps(&pair.primary, &pair.backup);

    // A dump is restored into another cluster, and the primary's record shows that.
    pair.a
        .failed_start()
        .exits(5)
        .says("is not the one that twinlog last replicated");
    pair.a.launch("run --accept-database");
    pair.a.until_up();
    pair.a.until_role("primary");
    assert_eq!(pair.a.standing("file:ended"), "shop not-journaled");
    pair.a.sh("echo more >>log");
    pair.primary.sql("INSERT INTO items VALUES (100, 'more')");
    pair.assert_equal();
    pair.pair.assert_equal();
}

/// Gives the record that begins a file version 2, and the checksum that goes with that.
fn restamp(bytes: &mut [u8], record_bytes: usize) {
    bytes[4] = 2;
    let (covered, checksum) = bytes[..record_bytes].split_last_chunk_mut().unwrap();
    *checksum = crc32c::crc32c(covered).to_le_bytes();
}

const LATER_ROWS: TableDefinition<u64, &[u8]> = TableDefinition::new("2");
const CATALOG_HEADER: TableDefinition<u16, &[u8]> = TableDefinition::new("header");

/// Returns a check that it is still as it was made.
fn as_a_later_release_would_write(file: &Path) -> Box<dyn Fn() -> bool + '_> {
    if file.extension().is_some_and(|kind| kind == "redb") {
        let database = redb::Database::open(file).unwrap();
        let transaction = database.begin_write().unwrap();
        let first = transaction.list_tables().unwrap().next().unwrap();
        if first.name() == "1" {
            transaction.rename_table(first, LATER_ROWS).unwrap();
        } else {
            transaction
                .open_table(CATALOG_HEADER)
                .unwrap()
                .insert(2, &[][..])
                .unwrap();
        }
        transaction.commit().unwrap();
        return Box::new(|| {
            let database = redb::Database::open(&*file).unwrap();
            let transaction = database.begin_read().unwrap();
            transaction.open_table(LATER_ROWS).is_ok()
                || transaction
                    .open_table(CATALOG_HEADER)
                    .is_ok_and(|header| header.get(2).unwrap().is_some())
        });
    }
    let mut bytes = fs::read(file).unwrap();
    let record_bytes = match &bytes[..4] {
        b"TWLV" => bytes.len(),
        b"TWLQ" => 10,
        _ => 34,
    };
    restamp(&mut bytes, record_bytes);
    fs::write(file, &bytes).unwrap();
    Box::new(move || fs::read(file).unwrap() == bytes)
}

#[track_caller]
fn assert_refused(node: &mut Node, what: &str) {
    let before = node.log().len();
    node.launch("run --accept-database");
    until_true(&format!("{what} is refused"), || {
        node.log()[before..].contains("upgrade twinlog on this node")
    });
    node.abandon();
}

#[test]
fn whatever_a_later_release_has_stored_is_refused_and_left_as_it_is() {
    let mut pair = stored_pair();
    let Databases {
        primary,
        backup,
        pair: nodes,
    } = &mut pair;
    for (node, server) in [(&mut nodes.a, primary), (&mut nodes.b, backup)] {
        let listed = sh(&node.state, "find . -type f");
        let files = Vec::from_iter(
            listed
                .lines()
                .filter(|file| !EXPENDABLE.iter().any(|name| file.ends_with(name))),
        );
        assert!(files.len() > 6, "{files:?}");
        sh(&node.home, "cp -a state kept");
        for name in files {
            let file = node.state.join(name);
            let is_left = as_a_later_release_would_write(&file);
            assert_refused(node, name);
            assert!(is_left(), "{name}");
            sh(&node.home, "rm -r state; cp -a kept state");
        }
        server.tamper(
            "ALTER TABLE twinlog.node RENAME TO earlier;
             CREATE VIEW twinlog.node AS SELECT 3 AS format, role, token, schema_digest FROM twinlog.earlier",
        );
        assert_refused(node, "the schema");
    }
}

/// A fixture is made once, by the release that brings its format, and is never made again.
#[test]
#[ignore = "it writes tests/fixtures/new"]
fn make_a_fixture() {
    let schema = "CREATE TABLE items (id int PRIMARY KEY, note text); INSERT INTO items VALUES (1, 'first'), (2, NULL);
        CREATE TABLE events (id serial, note text); CREATE MATERIALIZED VIEW total AS SELECT count(*) FROM events";
    let mut pair = Databases::configured(PATHS, schema);
    let disks = [&pair.a, &pair.b].map(|node| {
        let disk = Disk::new(&node.home, 96);
        sh(&node.home, "mkdir tree state");
        disk
    });
    pair.a
        .sh("mkdir docs; echo one >log; echo two >docs/old; echo three >ended; echo four >doomed");
    pair.start();
    pair.a.audit("--all", 0);
    pair.a.run("journal end file:ended").exits(0);
    pair.a.wait();
    for object in SPILLED {
        pair.a.run(&format!("spill {object}")).exits(0);
    }
    pair.a.sh("echo queued >>log");
    pair.primary.sql(
        "INSERT INTO items VALUES (3, 'queued'); UPDATE items SET note = 'changed' WHERE id = 1",
    );
    until_true("both have queues", || pair.b.spill_segments().len() == 2);
    pair.b.run("pause").exits(0);
    pair.a.sh(
        "echo journaled >>log; mv docs/old docs/new; ln docs/new link; ln -s docs/new soft; mkfifo pipe; rm doomed
        mkdir gone; rmdir gone; seq 9000 >long; truncate -s 20000 long; fallocate -p -o 4096 -l 4096 long
        chown 12:34 link; chmod 640 link; setfacl -m u:56:r link; touch -d 2001-02-03 link",
    );
    pair.primary.script(
        "DELETE FROM items WHERE id = 2; INSERT INTO events (note) VALUES ('gone'); TRUNCATE events;
        ALTER TABLE events ADD COLUMN size int DEFAULT 7; INSERT INTO events (note) VALUES ('kept'), (NULL);
        UPDATE events SET size = 8 WHERE note IS NULL; REFRESH MATERIALIZED VIEW total",
    );
    until_true("the sequence is journaled", || {
        pair.a.run("journal show").stdout.contains("sequence")
    });
    pair.until_shipped();
    pair.b.stop();
    pair.a.stop();

    let top = pair.sandbox.top();
    let folder = fixture("new");
    fs::create_dir_all(&folder).unwrap();
    for ((node, server), disk) in [(&pair.a, &pair.primary), (&pair.b, &pair.backup)]
        .into_iter()
        .zip(disks)
    {
        sh(&node.home, "sync -f .; fstrim .");
        disk.unmount();
        let dump = Outcome::of(&mut server.program("pg_dump")).exits(0).stdout;
        // An older psql would not know these.
        let lines = dump
            .split_inclusive('\n')
            .filter(|line| !line.starts_with("\\restrict") && !line.starts_with("\\unrestrict"));
        fs::write(
            folder.join(format!("{}.sql", node.name)),
            String::from_iter(lines),
        )
        .unwrap();
    }
    sh(top, "tar --sparse -czf disks.tar.gz alpha.image beta.image");
    fs::copy(top.join("disks.tar.gz"), folder.join("disks.tar.gz")).unwrap();
}
