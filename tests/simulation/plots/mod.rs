//! What happens to the nodes while the application writes: a storm, or one thing that is known to be hard.

mod delivery;
mod roles;

use std::time::Duration;

use fastrand::Rng;

pub(super) use self::delivery::*;
pub(super) use self::roles::*;
use super::cluster::Cluster;
use super::faults::Fault;
use super::operator::Order;
use super::setup::Setup;
use super::story::keep_at;

const SECOND: Duration = Duration::from_secs(1);

pub(super) struct Plot {
    pub(super) name: &'static str,
    pub(super) suits: fn(&Setup) -> bool,
    pub(super) act: fn(&'static Cluster, &mut Rng),
}

pub(super) const ALL: [&Plot; 17] = [
    &STORM,
    &LAST_MOMENTS,
    &LAST_SYNCHRONOUS_MOMENTS,
    &HOLE_IN_A_CASCADE,
    &UNSURE_HANDOVER,
    &FIRST_START,
    &TWO_FAILOVERS,
    &FAILOVER_AMID_A_REJOIN,
    &QUEUES_WITHOUT_POWER,
    &NUMBERS_GIVEN_TWICE,
    &SPILL_AMID_A_TRANSACTION,
    &COPY_AHEAD_OF_THE_JOURNAL,
    &WAITING_FOR_A_COPY,
    &FIRST_ENTRY_LOST,
    &FAILED_SEAL,
    &MOVED_WITH_A_QUEUE,
    &MOVED_BEFORE_A_SWITCH,
];

pub(super) const STORM: Plot = Plot {
    name: "storm",
    suits: |_| true,
    act: |cluster, random| {
        let faults = some_of(Fault::ALL, random);
        let orders = some_of(Order::ALL, random);
        let saboteur = |faults: Vec<Fault>| {
            keep_at(5000, move |random| {
                _ = random
                    .choice(&faults)
                    .map(|fault| fault.strike(cluster, random))
            })
        };
        let operator = keep_at(1500, move |random| {
            _ = random
                .choice(&orders)
                .map(|order| order.give(cluster, random))
        });
        for thread in [saboteur(faults.clone()), saboteur(faults), operator] {
            thread.join().unwrap();
        }
    },
};

/// Each seed leaves some kinds out, so that the others get further.
fn some_of<T>(all: impl IntoIterator<Item = T>, random: &mut Rng) -> Vec<T> {
    all.into_iter().filter(|_| random.u8(..5) < 3).collect()
}
