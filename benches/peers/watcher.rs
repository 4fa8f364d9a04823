//! What the daemons' fanotify marks cost a PostgreSQL that shares a file system with their directories.
//!
//! A mark covers a whole file system, so the kernel looks at each of PostgreSQL's writes on twinlog's behalf.
//! The same server and an idle pair run on both sides of the comparison. Only the pair's directories move.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::signal::Signal;
use rig::disk::{Disk, FileSystem};
use rig::pair::{Node, Pair};
use rig::postgres::Server;
use rig::process::{Outcome, sh};
use rig::sandbox::Sandbox;
use rustix::fs::{major, minor};

use crate::backlog::SCALE;
use crate::replicas;
use crate::table::{apart, compare_rounds, state};

const ROUNDS: usize = 25;
const LEAST_SPEED: f64 = 0.97;
/// Waiting for a disk would hide the cost of a write, so nothing is synced. Checkpoints and autovacuum
/// would slow whichever side they fell on.
const SETTINGS: &str = "fsync = off\nautovacuum = off\ncheckpoint_timeout = 1h\nmax_wal_size = 4GB";
/// Each row's name, and its `synchronous_commit`. With that on, each commit writes to the WAL.
const LOADS: [(&str, &str); 2] = [
    (
        "10,000 pgbench transactions on the watched file system",
        "on",
    ),
    ("The same with `synchronous_commit = off`", "off"),
];

/// One side of one round.
struct Turn {
    /// For each of `LOADS`.
    times: [Duration; 2],
    /// How many marks the daemons had on PostgreSQL's file system.
    marks: usize,
}

pub(crate) fn beside_postgres() {
    let sandbox = Sandbox::enter();
    let [shared, separate] = ["shared", "separate"].map(|name| ext4(&sandbox, name));
    let server = server_on(&sandbox, &shared);
    // The first run also fills the caches.
    pgbench(&server, "off");

    let take_turn = |disk: &Path| apart(|| turn(&server, disk));
    let rounds: Vec<[Turn; 2]> = (0..ROUNDS)
        .map(|round| {
            // The tables grow from turn to turn, so neither side may always be the first.
            if round % 2 == 0 {
                [take_turn(&shared), take_turn(&separate)]
            } else {
                let unwatched = take_turn(&separate);
                [take_turn(&shared), unwatched]
            }
        })
        .collect();
    assert!(rounds.iter().all(|[_, unwatched]| unwatched.marks == 0));

    for (load, (name, _)) in LOADS.into_iter().enumerate() {
        let times: Vec<[Duration; 2]> = rounds
            .iter()
            .map(|sides| sides.each_ref().map(|side| side.times[load]))
            .collect();
        compare_rounds(name, "The pair on another file system", &times, LEAST_SPEED);
    }
    // With no mark, the rows above show only the machine's noise.
    let marks = rounds.iter().map(|[watched, _]| watched.marks).min();
    state(
        "The daemons' marks on that file system",
        marks.unwrap().to_string(),
    );
}

/// Returns where the new file system is mounted. The sandbox unmounts it.
fn ext4(sandbox: &Sandbox, name: &str) -> PathBuf {
    let at = sandbox.directory(name);
    Disk::in_memory(FileSystem::Ext4, &at, 4096);
    at
}

/// A server that twinlog does not replicate, with pgbench's tables.
fn server_on(sandbox: &Sandbox, disk: &Path) -> Server {
    let mut server = Server::create(sandbox, 5432, SETTINGS);
    server.stop(Signal::SIGINT);
    let disk = disk.display();
    sh(&server.home, &format!("mv data {disk}; ln -s {disk}/data"));
    server.start();
    server.admin("CREATE DATABASE shop");
    replicas::fill(&server, SCALE);
    server.admin("CHECKPOINT");
    server
}

/// Runs each load beside a new pair whose directories are on `disk`.
fn turn(server: &Server, disk: &Path) -> Turn {
    let mut pair = Pair::configured("");
    let folder = disk.join(fastrand::u64(..).to_string());
    for name in ["alpha", "beta"] {
        let tree = folder.join(name);
        fs::create_dir_all(&tree).unwrap();
        pair.edit_config(&format!("{name}/tree"), tree.to_str().unwrap());
    }
    pair.start();
    let times = LOADS.map(|(_, synchronous_commit)| pgbench(server, synchronous_commit));
    pair.a.run("status").exits(0);
    let data = server.home.join("data");
    let marks = marks_on(&data, &mut pair.a) + marks_on(&data, &mut pair.b);
    Turn { times, marks }
}

/// Runs for a second, and returns the time that 10,000 transactions take at that rate.
fn pgbench(server: &Server, synchronous_commit: &str) -> Duration {
    let mut pgbench = server.program("pgbench");
    pgbench
        .env(
            "PGOPTIONS",
            format!("-c synchronous_commit={synchronous_commit}"),
        )
        .args(["-n", "-c4", "-j2", "-Mprepared", "-T1"]);
    let report = Outcome::of(&mut pgbench).exits(0).stdout;
    let (_, rest) = report.split_once("tps = ").expect(&report);
    let per_second: f64 = rest.split(' ').next().unwrap().parse().unwrap();
    Duration::from_secs_f64(10_000.0 / per_second)
}

/// Counts the daemon's fanotify marks on the whole file system that holds `path`.
fn marks_on(path: &Path, node: &mut Node) -> usize {
    let device = fs::metadata(path).unwrap().dev();
    // `fdinfo` has the kernel's own form of a device number.
    let mark = format!("fanotify sdev:{:x} ", major(device) << 20 | minor(device));
    fs::read_dir(format!("/proc/{}/fdinfo", node.daemon().0.id()))
        .unwrap()
        // A descriptor may have been closed since it was listed.
        .filter_map(|entry| fs::read_to_string(entry.ok()?.path()).ok())
        .filter(|info| info.contains(&mark))
        .count()
}
