//! What the tests and benchmarks are built from. None of it shares code with the product.

pub mod disk;
mod epilogue;
pub mod ledger;
pub mod mapping;
pub mod migrator;
pub mod mix;
pub mod pair;
pub mod postgres;
pub mod process;
pub mod receivers;
pub mod sandbox;
pub mod scribbler;
pub mod slow_disk;
pub mod systemd;
pub mod terminal;
pub mod tree;
pub mod versions;

use std::time::{Duration, Instant};

/// Far beyond what any step needs, so that only a hang reaches it.
pub fn patience() -> Duration {
    let seconds =
        std::env::var("TWINLOG_TEST_PATIENCE").map_or(120, |seconds| seconds.parse().unwrap());
    Duration::from_secs(seconds)
}

#[track_caller]
pub fn until<T>(what: &str, mut found: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(value) = found() {
            return value;
        }
        assert!(began.elapsed() < patience(), "gave up waiting until {what}");
        // Most looks start a process, which takes time from the other tests.
        std::thread::sleep(
            (began.elapsed() / 8).clamp(Duration::from_millis(10), Duration::from_millis(200)),
        );
    }
}

#[track_caller]
pub fn until_true(what: &str, mut holds: impl FnMut() -> bool) {
    until(what, || holds().then_some(()));
}

/// Whether to run the slow tests at their full size, and in both commit modes.
pub fn is_thorough() -> bool {
    std::env::var_os("TWINLOG_TEST_THOROUGH").is_some()
}

pub fn sized<T>(quick: T, thorough: T) -> T {
    if is_thorough() { thorough } else { quick }
}

/// The same choices at every run, unless `TWINLOG_TEST_SEED` asks for others.
pub fn seeded() -> fastrand::Rng {
    let seed = std::env::var("TWINLOG_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    println!("TWINLOG_TEST_SEED={seed}");
    fastrand::Rng::with_seed(seed)
}

/// Bytes that do not compress.
pub fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::fill(&mut bytes);
    bytes
}
