//! What happens to the nodes while the application writes: a storm, or one thing that is known to be hard.

use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;

use super::cluster::{Cluster, Part};
use super::faults::Fault;
use super::kernel;
use super::operator::Order;
use super::setup::Setup;
use super::story::keep_at;
use crate::failure::Exit;

const SECOND: Duration = Duration::from_secs(1);

pub(super) struct Plot {
    pub(super) name: &'static str,
    pub(super) suits: fn(&Setup) -> bool,
    pub(super) act: fn(&'static Cluster, &mut Rng),
}

pub(super) const ALL: [&Plot; 3] = [&STORM, &HOLE_IN_A_CASCADE, &UNSURE_HANDOVER];

pub(super) const STORM: Plot = Plot {
    name: "storm",
    suits: |_| true,
    act: |cluster, random| {
        let (faults, orders) = (some_of(Fault::ALL, random), some_of(Order::ALL, random));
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

pub(super) const HOLE_IN_A_CASCADE: Plot = Plot {
    name: "hole",
    suits: |setup| setup.has_cascade,
    act: |_, _| {
        for rate in [1.0, 0.0] {
            sleep(2 * SECOND);
            kernel::disk(0, |disk, _| disk.failure_rate = rate);
        }
    },
};

pub(super) const UNSURE_HANDOVER: Plot = Plot {
    name: "unsure",
    suits: |_| true,
    act: |cluster, _| {
        cluster.run(0, "wait", 60 * SECOND);
        kernel::disk(0, |disk, _| disk.role_failure_rate = 1.0);
        assert_eq!(
            cluster.run(0, "switchover --yes --to beta", 60 * SECOND),
            Some(Exit::Failed)
        );
        let _deaf = cluster.take_down(1, Part::Daemon);
        sleep(2 * SECOND);
        kernel::disk(0, |disk, _| disk.role_failure_rate = 0.0);
        cluster.take_down(0, Part::Daemon);
    },
};

/// Each seed leaves some kinds out, so that the others get further.
fn some_of<T>(all: impl IntoIterator<Item = T>, random: &mut Rng) -> Vec<T> {
    all.into_iter().filter(|_| random.u8(..5) < 3).collect()
}
