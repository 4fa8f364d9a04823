//! What a daemon's fanotify mark costs a PostgreSQL that shares a file system with its directory.
//!
//! A mark covers a whole file system, so the kernel looks at each of PostgreSQL's writes on twinlog's behalf.
//! The same server and an idle pair run on both sides of the comparison. They differ only in whether the
//! primary may watch. The backup's directory is elsewhere, as it would be on another machine.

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

/// One round varies by several times the cost that is looked for.
const ROUNDS: usize = 120;
const LEAST_SPEED: f64 = 0.97;
/// Waiting for a disk would hide the cost of a write, so nothing is synced. Checkpoints and autovacuum
/// would slow whichever side they fell on.
const SETTINGS: &str = "fsync = off\nautovacuum = off\ncheckpoint_timeout = 1h\nmax_wal_size = 4GB";

/// The command that starts the primary's daemon.
type Wrapper = &'static [&'static str];
const WATCHED: Wrapper = &[];
/// A daemon that cannot open file handles sets no mark. Its first scan comes after the turn has ended.
const UNWATCHED: Wrapper = &["setpriv", "--bounding-set=-dac_read_search"];

/// One side of one round.
struct Turn {
    time: Duration,
    /// How many marks the daemons had on PostgreSQL's file system.
    marks: usize,
}

pub(crate) fn beside_postgres() {
    let sandbox = Sandbox::enter();
    let shared = ext4(&sandbox, "shared");
    let server = server_on(&sandbox, &shared);
    // The first run also fills the caches.
    pgbench(&server);

    let take_turn = |wrapper| apart(|| turn(&server, &shared, wrapper));
    let rounds: Vec<[Turn; 2]> = (0..ROUNDS)
        .map(|round| {
            // The tables grow from turn to turn, so neither side may always be the first.
            if round % 2 == 0 {
                [take_turn(WATCHED), take_turn(UNWATCHED)]
            } else {
                let unwatched = take_turn(UNWATCHED);
                [take_turn(WATCHED), unwatched]
            }
        })
        .collect();
    assert!(rounds.iter().all(|[_, unwatched]| unwatched.marks == 0));

    let times: Vec<[Duration; 2]> = rounds
        .iter()
        .map(|sides| sides.each_ref().map(|side| side.time))
        .collect();
    compare_rounds(
        "10,000 pgbench transactions on the watched file system",
        "The same daemon with no mark",
        &times,
        LEAST_SPEED,
    );
    // With no mark, the row above shows only the machine's noise.
    let marks = rounds.iter().map(|[watched, _]| watched.marks).min();
    state("Marks on that file system", marks.unwrap().to_string());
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

/// Runs pgbench beside a new pair whose primary has its directory on `disk`.
fn turn(server: &Server, disk: &Path, wrapper: Wrapper) -> Turn {
    let mut pair = Pair::configured("");
    let tree = disk.join(fastrand::u64(..).to_string());
    fs::create_dir(&tree).unwrap();
    pair.edit_config("alpha/tree", tree.to_str().unwrap());
    pair.a.wrapper = wrapper;
    pair.start();
    let time = pgbench(server);
    pair.a.run("status").exits(0);
    let data = server.home.join("data");
    let marks = marks_on(&data, &mut pair.a) + marks_on(&data, &mut pair.b);
    Turn { time, marks }
}

/// Runs for a second, and returns the time that 10,000 transactions take at that rate.
fn pgbench(server: &Server) -> Duration {
    let mut pgbench = server.program("pgbench");
    pgbench.args(["-n", "-c4", "-j2", "-Mprepared", "-T1"]);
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
