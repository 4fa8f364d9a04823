//! Runs seeds, each in a process of its own. `tests/simulate` chooses which.

use std::ops::Range;
use std::process::Command;
use std::sync::Mutex;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;

use super::plots::{self, Plot};
use super::tally::EVENTS;

const QUICK_SEEDS: Range<u64> = 0..64;
/// Tells the test program that it is one seed's process.
const OWN_SEED: &str = "TWINLOG_SIMULATED_SEED";
const PROCESSOR_SECONDS: u64 = 20;

struct Run {
    is_passed: bool,
    log: String,
}

fn cores() -> Vec<usize> {
    let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap();
    (0..CpuSet::count())
        .filter(|&core| allowed.is_set(core).unwrap())
        .collect()
}

/// On one core, a switch between threads costs the least.
fn run(plot: &Plot, seed: u64, core: usize) -> Run {
    let mut only = CpuSet::new();
    only.set(core).unwrap();
    sched_setaffinity(Pid::from_raw(0), &only).unwrap();

    let directory = tempfile::tempdir_in("/dev/shm").expect("the simulation needs /dev/shm");
    // Locks and hash tables go by addresses, so those must not be random.
    let output = Command::new("setarch")
        .arg("--addr-no-randomize")
        .arg(std::env::current_exe().unwrap())
        .env_clear()
        .envs([
            (OWN_SEED, &*format!("{} {seed:020}", plot.name)),
            ("MALLOC_ARENA_MAX", "1"),
            ("TZ", "UTC"),
        ])
        .current_dir(&directory)
        .output()
        .expect("the simulation needs setarch, from util-linux");
    let mut log = String::from_utf8_lossy(&output.stdout).into_owned();
    if !output.status.success() && !log.contains("FAILED: ") {
        log += &format!(
            "FAILED: {}: {}\n",
            output.status,
            String::from_utf8_lossy(&output.stderr)
        );
    }
    Run {
        is_passed: output.status.success(),
        log,
    }
}

/// A seed's process never gets to `main`. The test harness's own thread would move its allocations about.
#[used]
#[expect(unsafe_code, reason = "nothing else runs before the harness")]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = tell_own_seed;

extern "C" fn tell_own_seed() {
    let Ok(seed) = std::env::var(OWN_SEED) else {
        return;
    };
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files).unwrap();
    setrlimit(Resource::RLIMIT_CPU, PROCESSOR_SECONDS, PROCESSOR_SECONDS).unwrap();
    // The start of a Rust program would have seen to that.
    SigSet::from(Signal::SIGPIPE).thread_block().unwrap();
    let (name, seed) = seed.split_once(' ').unwrap();
    let plot = plots::ALL.into_iter().find(|plot| plot.name == name);
    super::story::tell(plot.unwrap(), seed.parse().unwrap());
}

#[test]
fn one_seed_gives_one_run() {
    let cores = cores();
    let logs = [1, 2, 3].map(|seed| {
        [cores[0], cores[cores.len() - 1]].map(|core| run(&plots::STORM, seed, core).log)
    });
    for [first, second] in &logs {
        assert_eq!(
            first
                .lines()
                .zip(second.lines())
                .find(|(one, other)| one != other),
            None
        );
        assert_eq!(first.len(), second.len());
    }
    assert_ne!(logs[0][0], logs[1][0]);
}

#[test]
fn nothing_is_lost_and_the_nodes_converge() {
    let number = |name| {
        std::env::var(name)
            .ok()
            .map(|text| text.parse::<u64>().expect("a number"))
    };
    let chosen = number("TWINLOG_TEST_FIRST_SEED").zip(number("TWINLOG_TEST_SEEDS"));
    let seeds = chosen.map_or(QUICK_SEEDS, |(first, count)| first..first + count);
    let count = seeds.end - seeds.start;
    let seeds = Mutex::new(seeds);
    let failed = Mutex::new(Vec::new());
    let totals = Mutex::new([0; EVENTS.len()]);
    let work = |core| {
        for seed in std::iter::from_fn(|| seeds.lock().unwrap().next()) {
            let Run { is_passed, log } = run(&plots::STORM, seed, core);
            if count == 1 {
                print!("{log}");
            }
            if is_passed {
                let counts: Vec<u64> = serde_json::from_str(log.lines().last().unwrap()).unwrap();
                totals
                    .lock()
                    .unwrap()
                    .iter_mut()
                    .zip(counts)
                    .for_each(|(total, count)| *total += count);
            } else {
                let (_, reason) = log.rsplit_once("FAILED: ").unwrap();
                println!("seed {seed}: {}", reason.trim().replace('\n', " "));
                failed.lock().unwrap().push(seed);
            }
        }
    };
    std::thread::scope(|scope| {
        cores()
            .into_iter()
            .for_each(|core| _ = scope.spawn(move || work(core)))
    });
    let failed = failed.into_inner().unwrap();
    let totals = EVENTS.into_iter().zip(totals.into_inner().unwrap());
    println!("{count} seeds: {:?}", totals.clone().collect::<Vec<_>>());
    assert!(
        failed.is_empty(),
        "{} seeds have failed; replay one with `tests/simulate 1 {}`",
        failed.len(),
        failed[0]
    );
    for (event, total) in totals.filter(|_| count >= QUICK_SEEDS.end) {
        assert!(total > 0, "no seed has got as far as a {event:?}");
    }
}

fn assert_survived(plot: &Plot) {
    for (seed, core) in (0..4).zip(cores().into_iter().cycle()) {
        let Run { is_passed, log } = run(plot, seed, core);
        assert!(is_passed, "{log}");
    }
}

#[test]
fn a_follower_goes_around_its_feeder_at_a_hole_in_the_primarys_journal() {
    assert_survived(&plots::HOLE_IN_A_CASCADE);
}

#[test]
fn a_handover_that_may_or_may_not_be_on_the_disk_loses_nothing() {
    assert_survived(&plots::UNSURE_HANDOVER);
}

#[test]
fn a_first_start_that_loses_power_is_made_again() {
    assert_survived(&plots::FIRST_START);
}

#[test]
fn of_two_failovers_that_do_not_know_of_each_other_the_later_stands() {
    assert_survived(&plots::TWO_FAILOVERS);
}

#[test]
fn the_loss_figure_counts_what_a_table_lacked_when_it_left_its_group() {
    assert_survived(&plots::MOVED_WITH_A_QUEUE);
}

#[test]
fn a_moved_table_waits_for_its_old_group_across_a_switchover() {
    assert_survived(&plots::MOVED_BEFORE_A_SWITCH);
}

#[test]
fn a_rejoin_that_a_failover_has_overtaken_begins_again() {
    assert_survived(&plots::FAILOVER_AMID_A_REJOIN);
}

#[test]
fn an_audit_goes_by_no_entry_that_a_crash_of_the_primary_can_take_back() {
    assert_survived(&plots::NUMBERS_GIVEN_TWICE);
}

#[test]
fn an_open_transaction_does_not_reach_a_table_that_has_been_spilled_since() {
    assert_survived(&plots::SPILL_AMID_A_TRANSACTION);
}

#[test]
fn a_copy_holds_no_commit_that_a_failover_can_lose_unnoticed() {
    assert_survived(&plots::COPY_AHEAD_OF_THE_JOURNAL);
}

#[test]
fn synchronous_commits_wait_for_all_of_a_new_backups_copy() {
    assert_survived(&plots::WAITING_FOR_A_COPY);
}

#[test]
fn synchronous_commits_go_on_after_a_new_backup_has_lost_its_first_entry() {
    assert_survived(&plots::FIRST_ENTRY_LOST);
}

#[test]
fn no_capture_outlives_a_switchover_that_fails_to_end_it() {
    assert_survived(&plots::FAILED_SEAL);
}

#[test]
fn spill_queues_outlive_a_power_cut() {
    assert_survived(&plots::QUEUES_WITHOUT_POWER);
}

#[test]
fn a_failover_behind_stalled_capture_loses_no_more_than_was_said_and_no_rows_file() {
    assert_survived(&plots::LAST_MOMENTS);
}

#[test]
fn a_failover_straight_after_a_restart_or_a_rewrite_keeps_synchronous_writes() {
    assert_survived(&plots::LAST_SYNCHRONOUS_MOMENTS);
}
