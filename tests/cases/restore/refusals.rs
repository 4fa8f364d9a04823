//! A clone is exact or is refused, and the history gives way before replication does.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rig::disk::memory_disk;
use rig::pair::Pair;
use rig::process::{Outcome, sh};
use rig::receivers::Hook;
use rig::tree::Tree;
use rig::{noise, until_true};

use super::{Copy, Note, assert_no_clone_is_left, now, pair};

const SCHEMA: &str = "CREATE TABLE orders (id serial PRIMARY KEY, note text); INSERT INTO orders (note) SELECT md5(n::text) FROM generate_series(1, 999) AS n";

fn flip(file: &Path) {
    let file = fs::File::options()
        .read(true)
        .write(true)
        .open(file)
        .unwrap();
    let middle = file.metadata().unwrap().len() / 2;
    let mut byte = [0];
    file.read_exact_at(&mut byte, middle).unwrap();
    file.write_all_at(&[!byte[0]], middle).unwrap();
}

#[test]
fn a_wrong_destination_or_instant_changes_nothing() {
    let mut pair = pair("", SCHEMA);
    fs::write(pair.a.tree.join("large"), noise(3 << 20)).unwrap();
    pair.a.wait();
    let copy = Copy::on_backup(&pair);
    for (at, saying) in [
        ("2h", "outside the window"),
        ("30m", "outside the window"),
        ("2999-01-01", "future"),
        ("nameless", "no mark named"),
        ("1:99999999", "ends at"),
        ("7:5", ""),
    ] {
        copy.assert_refused(&format!("--at {at}"), saying);
    }
    pair.a.run("mark 10m").exits(2).says("would take that for");
    let from = pair.b.status()["groups"][0]["restorable_from"].take();
    copy.make(&format!("--at {}", from.as_str().unwrap()))
        .exits(0);
    copy.make("").exits(5).says("is not empty");
    fs::remove_dir_all(&copy.path).unwrap();
    copy.make("").exits(5).says("is not empty: it has the");
    assert_eq!(copy.sql("SELECT count(*) FROM orders"), "999");
    copy.clear();

    let home = &pair.b.home;
    sh(home, "ln -s tree link; echo >plain; mkdir small");
    for (path, saying) in [
        ("tree", "replicated"),
        ("link/new/deep", "replicated"),
        ("absent/../tree/x", "replicated"),
        ("plain", "not a directory"),
        ("state", "not empty"),
    ] {
        pair.b
            .run(&format!("clone --path {}/{path}", home.display()))
            .exits(5)
            .says(saying);
        pair.b
            .run(&format!("export {}/{path}", home.display()))
            .exits(5)
            .says(saying);
    }
    for (database, saying) in [("shop", "replicates"), ("postgres", "reserved")] {
        pair.b
            .run(&format!(
                "clone --postgres {}",
                pair.backup.url_of(database)
            ))
            .exits(5)
            .says(saying);
    }
    pair.b
        .run(&format!("clone --postgres {}", pair.primary.url()))
        .exits(5)
        .says("is not empty");

    let small = home.join("small");
    memory_disk(&small, 2);
    pair.a.run("mark full").exits(0);
    for command in ["clone --path", "clone --at full --path", "export"] {
        pair.b
            .run(&format!("{command} {}/new", small.display()))
            .exits(5)
            .says("too full");
        assert_eq!(sh(&small, "ls -A"), "");
    }
    assert_no_clone_is_left(&pair.b, &pair.backup);

    // An empty database and a bare mount point are filled.
    rig::disk::resize_memory_disk(&small, 64);
    pair.backup.admin("CREATE DATABASE copy");
    let mounted = Copy {
        path: small,
        ..Copy::on_backup(&pair)
    };
    mounted.make("").exits(0);
    let mut note = Note::take(&pair);
    note.assert_is(&mounted, "on a mount point");
    mounted.clear();

    pair.a.stop();
    pair.a.sh("echo 1 >unseen");
    let during_downtime = now();
    pair.a.start();
    pair.a.wait();
    note = Note::take(&pair);
    let copy = Copy::on_backup(&pair);
    copy.assert_refused(&format!("--at {during_downtime}"), "not heard from");
    copy.assert_gives(&format!("--at {}", now()), &note);
    assert_eq!(
        pair.b.status()["groups"][0]["unrestorable"]
            .as_array()
            .unwrap()
            .len(),
        1
    );
    pair.b.run("spill table:public.orders").exits(0);
    copy.assert_gives("", &note);
}

#[test]
fn damage_anywhere_in_the_history_is_found_and_never_cloned() {
    let mut pair = rig::postgres::Databases::configured(
        &format!(
            "{}\n{}\njournal_limit = '1MiB'",
            rig::ledger::PATHS,
            super::WINDOW
        ),
        SCHEMA,
    );
    fs::write(pair.a.tree.join("old"), noise(50_000)).unwrap();
    pair.start();
    for number in 0..4 {
        fs::write(pair.a.tree.join(format!("new-{number}")), noise(150_000)).unwrap();
        pair.a.wait();
    }
    let note = Note::take(&pair);
    pair.a.run("mark then").exits(0);
    pair.a.wait();
    pair.a.stop();
    pair.b.stop();
    let copy = Copy::on_backup(&pair);
    let history = pair.b.state.join("groups/shop/history/current");
    let files = sh(
        &history,
        "find files tables -type f; ls journal/* | tail -n3",
    );
    assert!(files.lines().count() >= 11, "{files}");
    for file in files.lines().map(|name| history.join(name)) {
        flip(&file);
        pair.b.run("journal verify").exits(3).says("in the history");
        copy.assert_refused("--at then", "damaged");
        flip(&file);
    }
    pair.b.run("journal verify").exits(0);
    copy.assert_gives("--at then", &note);

    // The next base must not inherit it.
    flip(&history.join(sh(&history, "ls -S files/*/* | head -n1").trim()));
    pair.start();
    pair.b.run("journal verify").exits(3);
    pair.b.until_logged("A new base is taken");
    pair.a.run("mark later").exits(0);
    Copy::on_backup(&pair).assert_gives("--at later", &note);
}

fn history_bytes(pair: &Pair) -> u64 {
    let script = "find groups/shop/history -type f -printf '%i %s\\n' -ignore_readdir_race 2>/dev/null | sort -u || true";
    sh(&pair.b.state, script)
        .lines()
        .map(|line| line.split_once(' ').unwrap().1.parse::<u64>().unwrap())
        .sum()
}

fn clone_files(pair: &Pair, at: &str) -> Outcome {
    let copy = pair.sandbox.top().join("copy");
    let _ = fs::remove_dir_all(&copy);
    pair.b
        .run(&format!("clone --at {at} --path {}", copy.display()))
}

/// Returns once the present can be gone back to.
fn assert_goes_on(pair: &Pair) {
    let tree = pair.assert_equal_by_journal().without_holes();
    // The mark may be given up too: a segment counts against the limit only once the journal has let go of it.
    until_true("the present can be gone back to", || {
        pair.a.run("mark last");
        let cloned = clone_files(pair, "last");
        let is_made = cloned.code == Some(0);
        cloned.exits(if is_made { 0 } else { 5 });
        is_made
    });

    tree.assert_same(&Tree::read(&pair.sandbox.top().join("copy")).without_holes());
}

#[test]
fn at_its_limit_or_on_a_full_disk_the_window_shrinks_with_an_alert() {
    for (limit, saying) in [
        ("restore_limit = '8MiB'", "restore_limit"),
        ("restore_limit = '1GiB'", "nearly full"),
    ] {
        let mut pair = Pair::configured(&format!(
            "{}\n{limit}\njournal_limit = '4MiB'",
            super::WINDOW
        ));
        memory_disk(&pair.b.state, 32);
        let hook = Hook::add(&pair);
        pair.start();
        pair.a.run("mark first").exits(0);
        for _ in 0..40 {
            fs::write(pair.a.tree.join("file"), noise(1 << 20)).unwrap();
            pair.a.wait();
        }
        assert!(
            hook.until(&pair.b, "restore-limit raised")["message"]
                .as_str()
                .unwrap()
                .contains(saying)
        );
        if saying == "restore_limit" {
            until_true("it is within its limit, and the journal's", || {
                history_bytes(&pair) < 12 << 20
            });
        }
        clone_files(&pair, "first").exits(5);
        assert_goes_on(&pair);
        pair.a.until_ready();
    }
}

#[test]
fn the_base_moves_on_by_itself_and_what_is_too_old_goes() {
    let mut pair = Pair::configured("restore_window = '2s'\njournal_limit = '1MiB'");
    let secret = "what was deleted long ago";
    pair.a.sh(&format!("echo {secret} >old; echo 1 >stays"));
    pair.start();
    let began = now();
    pair.a.sh("rm old");
    until_true("the first base has gone", || {
        fs::write(pair.a.tree.join("file"), noise(100_000)).unwrap();
        sh(
            &pair.b.state,
            &format!("grep -rlsa '{secret}' groups/shop/history || true"),
        )
        .is_empty()
    });
    clone_files(&pair, &began)
        .exits(5)
        .says("outside the window");
    assert_goes_on(&pair);

    // A window after it has taken over, a node keeps none.
    pair.a.run("switchover --yes").exits(0);
    until_true("it has gone", || {
        !pair.b.state.join("groups/shop/history").exists()
    });
    pair.b.run("status").exits(0);
}
