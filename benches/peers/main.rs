//! Measures release daemons beside their peers, and prints a table. Run `benches/run`.
//!
//! The two sides of a row take turns within each round, so that a drift in the machine's speed touches both.

mod backlog;
mod files;
mod first_copy;
mod journal;
#[path = "../journals.rs"]
mod journals;
mod latency;
mod mount;
mod replicas;
mod restore;
mod rsync;
mod size;
mod switch;
mod table;
mod unreplayable;
mod watcher;

const COMPARISONS: &[(&str, fn())] = &[
    ("backlog", backlog::against_peers),
    ("release", backlog::against_last_release),
    ("workers", backlog::by_settings),
    ("large-commit", latency::large_commit),
    ("steady-commits", latency::steady_commits),
    ("close", files::close),
    ("untar", files::untar),
    ("small-write", files::small_write),
    ("copies", files::copies_and_audits),
    ("mount", mount::against_the_bare_directory),
    ("watcher", watcher::beside_postgres),
    ("journal", journal::reading),
    ("switchover", switch::gap),
    ("failover", switch::failover),
    ("many-files", size::files),
    ("many-transactions", size::transactions),
    ("many-tables", size::tables),
    ("first-copy", first_copy::against_a_dump),
    ("ten-thousand-tables", first_copy::ten_thousand_tables),
    ("unreplayable", unreplayable::delays_of_other_tables),
    ("million", size::million_files),
    ("idle", size::idle),
    ("window", restore::window),
    ("window-of-files", restore::window_of_files),
    ("replay", restore::replay),
    ("replay-of-files", restore::replay_of_files),
    ("clone", restore::hold),
];

fn main() {
    let wanted = Vec::from_iter(
        std::env::args()
            .skip(1)
            .filter(|word| !word.starts_with('-')),
    );
    let names = Vec::from_iter(COMPARISONS.iter().map(|(name, _)| *name));
    if let Some(unknown) = wanted.iter().find(|word| !names.contains(&word.as_str())) {
        eprintln!(
            "there is no comparison named {unknown}; there are: {}",
            names.join(", ")
        );
        std::process::exit(2);
    }
    table::print_heading();
    for (name, compare) in COMPARISONS {
        if wanted.is_empty() || wanted.iter().any(|word| word == name) {
            table::apart(compare);
        }
    }
}
