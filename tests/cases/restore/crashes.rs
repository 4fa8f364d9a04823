//! No kill and no power cut loses history, or leaves something that looks complete.

use std::fs;
use std::process::Stdio;
use std::time::Instant;

use rig::disk::Disk;
use rig::ledger::PATHS;
use rig::postgres::Databases;
use rig::process::Running;
use rig::tree::{Tree, write_small_files};
use rig::{noise, until_true};

use super::{Copy, Note, WINDOW, assert_no_clone_is_left, pair};

const SCHEMA: &str = "CREATE TABLE orders (id serial PRIMARY KEY, note text); INSERT INTO orders (note) SELECT md5(n::text) FROM generate_series(1, 20000) AS n";

#[test]
fn a_clone_that_is_killed_at_any_step_is_whole_or_absent_and_the_next_clears_up() {
    let mut pair = pair("", SCHEMA);
    write_small_files(&pair.a.tree, 500);
    pair.a.run("mark then").exits(0);
    let note = Note::take(&pair);
    let began = Instant::now();
    Copy::on_backup(&pair).assert_gives("", &note);
    let steps = rig::sized(9, 60);
    let step = began.elapsed() / steps;
    for number in 0..steps {
        let mut command = Copy::on_backup(&pair).command(["", "--at then"][number as usize % 2]);
        let running = Running::start(command.stdout(Stdio::null()).stderr(Stdio::null()));
        std::thread::sleep(step * number);
        if number % 3 == 2 {
            pair.b.kill();
            pair.b.start();
        }
        drop(running);
        let copy = Copy::on_backup(&pair);
        if copy.path.exists() {
            note.assert_is(&copy, "what has appeared");
        } else if !pair
            .backup
            .admin("SELECT 1 FROM pg_database WHERE datname = 'copy'")
            .is_empty()
        {
            assert_eq!(super::plain_dump(&pair.backup, "copy"), note.dump);
        }
        copy.clear();
    }
    pair.a.wait();
    Copy::on_backup(&pair).assert_gives("--at then", &note);
    assert_no_clone_is_left(&pair.b, &pair.backup);
    pair.assert_equal();
}

#[test]
fn a_kill_or_a_power_cut_while_a_base_is_taken_or_a_clone_is_made_loses_no_instant() {
    let mut rng = rig::seeded();
    let mut pair = Databases::configured(
        &format!("{PATHS}\n{WINDOW}\njournal_limit = '1MiB'"),
        SCHEMA,
    );
    let disk = Disk::in_memory(rig::disk::FileSystem::Ext4, &pair.b.home, 512);
    fs::create_dir(&pair.b.state).unwrap();
    write_small_files(&pair.a.tree, 300);
    pair.start();
    let mut notes = Vec::new();
    for round in 0..rig::sized(6, 40) {
        fs::write(
            pair.a.tree.join(format!("file-{}", round % 3)),
            noise(300_000),
        )
        .unwrap();
        pair.primary
            .sql("INSERT INTO orders (note) VALUES ('more')");
        pair.a.run(&format!("mark round-{round}")).exits(0);
        pair.a.wait();
        notes.push(Note::take(&pair));

        let path = pair.b.home.join("cut");
        let mut clone = pair.b.command(&format!(
            "clone --at round-{round} --path {}",
            path.display()
        ));
        let clone = Running::start(clone.stdout(Stdio::null()).stderr(Stdio::null()));
        let history = pair.b.state.join("groups/shop/history/current");
        let store = ["files", "tables"][round % 2];
        let names = || {
            Vec::from_iter(
                fs::read_dir(history.join(store))
                    .unwrap()
                    .map(|it| it.unwrap().file_name()),
            )
        };
        let before = names();
        // This has it take new bases.
        fs::write(history.join("damaged"), "a test says so").unwrap();
        until_true("a base is begun", || names() != before);
        std::thread::sleep(std::time::Duration::from_millis(rng.u64(..80)));
        pair.b.kill();
        drop(clone);
        if round % 3 != 2 {
            disk.cut_power();
            disk.unmount();
            disk.mount();
            pair.sandbox.reboot();
        }
        if path.exists() {
            notes[round]
                .tree
                .assert_same(&Tree::read(&path).without_holes());
            fs::remove_dir_all(path).unwrap();
        }
        pair.b.start();
        pair.a.wait();
        pair.b.run("journal verify").exits(0);
    }
    let copy = Copy::on_backup(&pair);
    for (round, note) in notes.iter().enumerate() {
        copy.assert_gives(&format!("--at round-{round}"), note);
    }
    assert_no_clone_is_left(&pair.b, &pair.backup);
}
