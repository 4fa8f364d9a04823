//! Timing, medians, and the table that is printed.

use std::time::{Duration, Instant};

const ROUNDS: usize = 3;
/// Far below what is measured by looking, and long enough to leave the cores to that.
const BETWEEN_LOOKS: Duration = Duration::from_micros(200);

#[derive(Clone, Copy)]
pub(crate) enum Target {
    /// At least this many times the other's speed.
    Speed(f64),
    AtMostLater(Duration),
    None,
}

/// Runs work that enters a sandbox, which lasts as long as its thread.
pub(crate) fn apart<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join().unwrap())
}

/// What earlier work has left unwritten is not charged to this.
pub(crate) fn time(work: impl FnOnce()) -> Duration {
    rustix::fs::sync();
    let began = Instant::now();
    work();
    began.elapsed()
}

/// As `rig::until_true`, for a condition that is cheap to look at.
pub(crate) fn watch(mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(
            began.elapsed() < rig::patience(),
            "the change never arrived"
        );
        std::thread::sleep(BETWEEN_LOOKS);
    }
}

pub(crate) fn percentile(mut times: Vec<Duration>, percent: usize) -> Duration {
    times.sort();
    times[times.len() * percent / 100]
}

/// The median of each of a round's results.
pub(crate) fn medians<const N: usize>(mut round: impl FnMut() -> [Duration; N]) -> [Duration; N] {
    let rounds = [(); ROUNDS].map(|()| round());
    std::array::from_fn(|index| percentile(rounds.map(|round| round[index]).into(), 50))
}

pub(crate) fn shown(time: Duration) -> String {
    match time.as_secs_f64() {
        seconds if seconds >= 1.0 => format!("{seconds:.2} s"),
        seconds => format!("{:.1} ms", seconds * 1000.0),
    }
}

fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "**missed**" }
}

pub(crate) fn print_heading() {
    println!("| Work | twinlog | Against | Its time | Speed | Target |\n|---|--:|---|--:|--:|---|");
}

pub(crate) fn compare(work: &str, ours: Duration, against: &str, theirs: Duration, target: Target) {
    let speed = theirs.div_duration_f64(ours);
    let target = match target {
        Target::Speed(least) => format!("{least}×: {}", verdict(speed >= least)),
        Target::AtMostLater(most) => format!("within {most:?}: {}", verdict(ours <= theirs + most)),
        Target::None => String::new(),
    };
    println!(
        "| {work} | {} | {against} | {} | {speed:.2}× | {target} |",
        shown(ours),
        shown(theirs)
    );
}

/// For a difference that is smaller than the machine's noise. Each round is our time and the other's, taken
/// one after the other. The speed is the median of the rounds' ratios, with their quartiles as its spread.
pub(crate) fn compare_rounds(work: &str, against: &str, rounds: &[[Duration; 2]], least: f64) {
    let median = |side: usize| percentile(rounds.iter().map(|round| round[side]).collect(), 50);
    let mut speeds: Vec<f64> = rounds
        .iter()
        .map(|[ours, theirs]| theirs.div_duration_f64(*ours))
        .collect();
    speeds.sort_by(f64::total_cmp);
    let [low, speed, high] = [25, 50, 75].map(|percent| speeds[speeds.len() * percent / 100]);
    println!(
        "| {work} | {} | {against} | {} | {speed:.3}× (quartiles {low:.3} to {high:.3}) | {least}×: {} |",
        shown(median(0)),
        shown(median(1)),
        verdict(speed >= least)
    );
}

pub(crate) fn state(work: &str, figure: String) {
    println!("| {work} | {figure} | | | | |");
}

pub(crate) fn bound(work: &str, value: f64, unit: &str, most: f64) {
    let digits = if value < 10.0 { 2 } else { 0 };
    println!(
        "| {work} | {value:.digits$} {unit} | | | | under {most}: {} |",
        verdict(value < most)
    );
}
