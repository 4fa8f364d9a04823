//! Memory for one huge transaction, and apply's speed by `batch_size`. Run `benches/run`.

use std::time::{Duration, Instant};

use rig::postgres::{Databases, MODES};
use rig::process::Outcome;

const ROWS: u32 = 5_000_000;
const BATCH_SIZES: [u32; 4] = [100, 1000, 10_000, 100_000];
const ROUNDS: usize = 3;

fn main() {
    for (name, mode) in ["immediate", "delayed"].into_iter().zip(MODES) {
        let [primary, backup] = peak_mebibytes(mode);
        println!(
            "{ROWS} rows in one transaction, {name}: primary {primary} MiB, backup {backup} MiB at most"
        );
    }
    // Each round tries every size, so that a drift in the machine's speed touches all alike.
    let rounds = [(); ROUNDS].map(|()| BATCH_SIZES.map(catch_up));
    let medians: [Duration; BATCH_SIZES.len()] = std::array::from_fn(|index| {
        let mut times = rounds.map(|round| round[index]);
        times.sort();
        times[ROUNDS / 2]
    });
    for (size, time) in BATCH_SIZES.into_iter().zip(medians) {
        let ratio = medians[0].div_duration_f64(time);
        println!(
            "batch_size {size}: {time:.2?} for 24,000 pgbench transactions, {ratio:.1} times the first"
        );
    }
}

fn peak_mebibytes(mode: &str) -> [u64; 2] {
    let mut pair = Databases::running(mode, "CREATE TABLE items (id int PRIMARY KEY, note text)");
    pair.primary.sql(&format!(
        "INSERT INTO items SELECT n, md5(n::text) FROM generate_series(1, {ROWS}) AS n"
    ));
    pair.a.run("wait --timeout 1h").exits(0);
    let digest = "SELECT count(*), sum(hashtext(id || note)::bigint) FROM items";
    assert_eq!(pair.backup.sql(digest), pair.primary.sql(digest));
    [pair.a.peak_bytes() >> 20, pair.b.peak_bytes() >> 20]
}

/// From `resume` until `wait` returns, with all of it already in the backup's journal.
fn catch_up(batch_size: u32) -> Duration {
    let mut pair = Databases::configured(&format!("batch_size = {batch_size}"), "");
    pair.primary.fill_pgbench();
    pair.start();
    pair.b.run("pause").exits(0);
    let mut pgbench = pair.primary.program("pgbench");
    pgbench.env("PGOPTIONS", "-c synchronous_commit=off");
    Outcome::of(pgbench.args(["-n", "-c4", "-t6000", "-Mprepared"])).exits(0);
    pair.until_shipped();
    let began = Instant::now();
    pair.b.run("resume").exits(0);
    pair.a.wait();
    let took = began.elapsed();
    pair.assert_equal_by_journal();
    took
}
