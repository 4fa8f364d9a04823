//! What a history costs a backup, and how fast it is replayed.

use std::fs;
use std::process::{Command, Stdio};
use std::time::Duration;

use rig::disk::{Disk, FileSystem};
use rig::pair::{Node, Pair};
use rig::postgres::Databases;
use rig::process::{Running, sh};

use crate::backlog::{Outage, SCALE, TRANSACTIONS, catch_up};
use crate::files::{FILES, pack, unpack};
use crate::replicas::{self, digests};
use crate::size::MOST_MEBIBYTES;
use crate::table::{Target, apart, bound, compare, compare_rounds, medians, time, watch};

const WINDOW: &str = "restore_window = '24h'";
const ROUNDS: usize = 9;
const BETWEEN_PROBES: Duration = Duration::from_millis(10);

fn outage(transactions: u32) -> Outage {
    Outage {
        transactions,
        ..Outage::default()
    }
}

fn catch_up_on_files(pair: &mut Pair, folder: &str) -> Duration {
    pair.b.stop();
    let folder = pair.a.tree.join(folder);
    fs::create_dir(&folder).unwrap();
    unpack(pair, &folder);
    time(|| {
        pair.b.launch("run");
        pair.b.wait();
    })
}

pub(crate) fn window() {
    let mut pair = Databases::configured("", "");
    replicas::fill(&pair.primary, SCALE);
    pair.start();
    let mut measure = |settings| {
        pair.configure(settings);
        pair.restart();
        catch_up(&mut pair, outage(TRANSACTIONS)).0
    };
    let rounds = [(); ROUNDS].map(|()| [WINDOW, ""].map(&mut measure));
    assert_eq!(digests(&pair.backup), digests(&pair.primary));
    compare_rounds(
        "Catching up on 60,000 pgbench transactions, with a window",
        "With none",
        &rounds,
        0.91,
    );
}

pub(crate) fn window_of_files() {
    let measure = |settings| {
        apart(|| {
            let mut pair = Pair::configured(settings);
            pack(&pair, FILES);
            pair.start();
            catch_up_on_files(&mut pair, "new")
        })
    };
    let rounds = [(); ROUNDS].map(|()| [WINDOW, ""].map(measure));
    compare_rounds(
        "Catching up on an untar of 20,000 files, with a window",
        "With none",
        &rounds,
        0.91,
    );
}

fn clone_of_tables(pair: &Databases, at: &str) -> Command {
    pair.backup.admin("DROP DATABASE IF EXISTS copy");
    pair.b.command(&format!(
        "clone --postgres {}{at}",
        pair.backup.url_of("copy")
    ))
}

/// The last one is moved aside, since ext4 is slow to make files where it has just deleted some.
fn clone_of_files(node: &Node, at: &str) -> Command {
    sh(&node.home, "test ! -e copy || mv copy $(mktemp -dp .)");
    node.command(&format!("clone --path {}/copy{at}", node.home.display()))
}

/// Calls `probe` until the command ends. Returns its time, and its peak memory in MiB.
fn run(mut command: Command, mut probe: impl FnMut()) -> (Duration, f64) {
    let mut peak = 0.0;
    let took = time(|| {
        let mut running = Running::start(command.stdout(Stdio::null()));
        while running.exited().is_none() {
            let status =
                fs::read_to_string(format!("/proc/{}/status", running.0.id())).unwrap_or_default();
            let kibibytes = status
                .split_once("VmHWM:")
                .and_then(|(_, rest)| rest.split_whitespace().next()?.parse::<f64>().ok());
            peak = kibibytes.map_or(peak, |it| it / 1024.0);
            probe();
            std::thread::sleep(BETWEEN_PROBES);
        }
        assert_eq!(running.finish(), Some(0));
    });
    (took, peak)
}

/// A replay's time is that of a clone from after the work, less that of one from before it.
pub(crate) fn replay() {
    let [ours, theirs] = medians(|| {
        apart(|| {
            let mut pair = Databases::configured(WINDOW, "");
            replicas::fill(&pair.primary, SCALE);
            pair.start();
            pair.a.run("mark before").exits(0);
            let (caught_up, _) = catch_up(&mut pair, outage(5 * TRANSACTIONS));
            pair.a.run("mark after").exits(0);
            let [before, after] = ["before", "after"]
                .map(|mark| run(clone_of_tables(&pair, &format!(" --at {mark}")), || ()).0);
            let sum = "SELECT sum(abalance::bigint * aid) FROM pgbench_accounts";
            assert_eq!(pair.backup.sql_in("copy", sum), pair.primary.sql(sum));
            [after - before, caught_up]
        })
    });
    compare(
        "Replaying 300,000 pgbench transactions into a clone",
        ours,
        "Catching up on them",
        theirs,
        Target::Speed(0.8),
    );
}

pub(crate) fn replay_of_files() {
    let rounds = [(); 5].map(|()| {
        apart(|| {
            let mut pair = Pair::configured(WINDOW);
            pack(&pair, FILES);
            pair.start();
            pair.a.run("mark before").exits(0);
            let caught_up = catch_up_on_files(&mut pair, "new");
            pair.a.run("mark after").exits(0);
            let [before, after] = ["before", "after"]
                .map(|mark| run(clone_of_files(&pair.b, &format!(" --at {mark}")), || ()).0);
            sh(&pair.b.home, "diff -r tree copy");
            [after - before, caught_up]
        })
    });
    compare_rounds(
        "Replaying an untar of 20,000 files into a clone",
        "Catching up on it",
        &rounds,
        0.8,
    );
}

/// `change` makes one, and returns once the backup shows it.
fn report_hold(work: &str, node: &mut Node, clone: Command, mut change: impl FnMut(u64)) {
    let mut longest = Duration::ZERO;
    let mut count = 0;
    let (took, peak) = run(clone, || {
        count += 1;
        let began = std::time::Instant::now();
        change(count);
        longest = longest.max(began.elapsed());
    });
    bound(
        &format!("Longest delay of a change during a clone of {work}, which takes {took:.1?}"),
        longest.as_secs_f64(),
        "s",
        1.0,
    );
    let peak = peak.max((node.peak_bytes() >> 20) as f64);
    bound(
        "The memory of the command or the daemon in that",
        peak,
        "MiB",
        MOST_MEBIBYTES,
    );
}

pub(crate) fn hold() {
    apart(|| {
        let mut pair = Databases::configured("", "");
        replicas::fill(&pair.primary, 100);
        pair.start();
        pair.primary.script("VACUUM ANALYZE; CHECKPOINT");
        let (mut writer, mut reader) = (pair.primary.session(), pair.backup.session());
        // Both servers share the disk with the clone, and only the backup's delay is of interest.
        writer.run("SET synchronous_commit = off");
        let clone = clone_of_tables(&pair, "");
        report_hold("pgbench's scale 100", &mut pair.b, clone, |id| {
            writer.run(&format!("INSERT INTO marks VALUES ({id})"));
            watch(|| {
                reader.run(&format!(
                    "SELECT count(*) FROM marks, pg_sleep(0.001) WHERE id = {id}"
                )) == "1"
            });
        });
    });
    for file_system in [FileSystem::Xfs, FileSystem::Btrfs] {
        apart(|| {
            let mut pair = Pair::configured("");
            let _disk = Disk::with(file_system, &pair.b.home, 16 << 10);
            pair.a.sh("head -c 1G /dev/urandom >0; for n in 1 2 3 4; do cp 0 $n; done; mkdir small; cat ? | split -a4 -b256K - small/");
            pair.start();
            let (tree, copy) = (pair.a.tree.clone(), pair.b.tree.clone());
            let clone = clone_of_files(&pair.b, "");
            report_hold(
                &format!("10 GiB in 20,000 files on {file_system:?}"),
                &mut pair.b,
                clone,
                |id| {
                    fs::create_dir(tree.join(format!("probe-{id}"))).unwrap();
                    watch(|| copy.join(format!("probe-{id}")).exists());
                },
            );
            sh(&pair.b.home, "diff -r -x 'probe-*' tree copy");
        });
    }
}
