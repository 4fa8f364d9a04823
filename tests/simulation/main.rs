//! Runs whole daemons and commands in virtual time, among faults that follow from one seed.
//!
//! All of their code is the product's, but for the stores: `tables` stands in for PostgreSQL, `files` for a
//! directory, and `kernel` for Linux. Each seed has a process of its own, which is this test program run again.

mod application;
mod cluster;
mod faults;
mod files;
mod kernel;
mod ledger;
mod network;
mod operator;
mod plots;
mod setup;
mod story;
mod tables;
mod tally;
mod tests;
mod world;

use std::time::Duration;

const NODES: [&str; 3] = ["alpha", "beta", "gamma"];
const GROUPS: [&str; 2] = ["shop", "reports"];

/// Up to that many.
fn milliseconds(random: &mut fastrand::Rng, most: u64) -> Duration {
    Duration::from_micros(random.u64(..=most * 1000))
}
