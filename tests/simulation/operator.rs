//! Gives real commands, at any moment. It keeps to the manual, and forces a failover only behind a power switch.

use std::time::Duration;

use fastrand::Rng;
use twinlog_cluster::{Phase, Role};
use twinlog_problems::Exit;

use super::application::Client;
use super::cluster::{Cluster, Part};
use super::ledger::Waiver;
use super::network::Link;
use super::tables::TABLES;
use super::{GROUPS, NODES, kernel, world};

const TIMEOUT: Duration = Duration::from_secs(4);
/// For the last steps, when nothing else goes wrong.
const LONG_TIMEOUT: Duration = Duration::from_secs(30);
const CONVERGENCE: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug)]
pub(super) enum Order {
    Switchover,
    Failover,
    Rejoin,
    Spill,
    Activate,
    Resync,
    Audit,
    Move,
    Pause,
}

impl Order {
    pub(super) const ALL: [Self; 11] = {
        use Order::*;
        [
            Switchover, Switchover, Failover, Rejoin, Spill, Activate, Activate, Resync, Audit,
            Move, Pause,
        ]
    };

    pub(super) fn give(self, cluster: &'static Cluster, random: &mut Rng) {
        let machines = cluster.setup.machines;
        let primary = world::look(|world| world.ledger.primary());
        let any = random.usize(..machines);
        let backup = (primary + random.usize(1..machines)) % machines;
        let chosen = random.usize(..TABLES);
        let table = format!("table:public.t{chosen}");
        let run = |machine, command: &str| {
            cluster.run(machine, command, TIMEOUT);
            if command.starts_with("rejoin") {
                world::look(|world| world.ledger.forget_claims(machine));
            }
        };
        let is_deposed = cluster
            .role(backup)
            .is_some_and(|role| role.phase == Phase::Deposed);
        match self {
            _ if is_deposed && random.u8(..4) > 0 => run(backup, "rejoin --yes"),
            Self::Switchover => run(any, &format!("switchover --yes --to {}", NODES[backup])),
            Self::Failover => {
                let moment = random.choice(Moment::ALL).unwrap();
                moment.fail_over(cluster, backup, random.u8(..3) == 0, random);
            }
            Self::Rejoin => run(backup, "rejoin --yes"),
            Self::Spill if random.u8(..4) == 0 => {
                world::look(|world| {
                    (0..machines).for_each(|it| world.ledger.note_damage(it, chosen))
                });
                run(any, &format!("spill --yes --discard {table}"))
            }
            Self::Spill => run(any, &format!("spill --yes {table}")),
            Self::Activate => run(any, "activate --yes table:*"),
            Self::Resync => run(any, &format!("resync --yes {table}")),
            Self::Audit => run(any, "audit --all --repair"),
            Self::Move => run(
                any,
                &format!(
                    "journal move {table} --group {}",
                    GROUPS[random.usize(..cluster.setup.groups)]
                ),
            ),
            Self::Pause => {
                run(backup, "pause");
                std::thread::sleep(super::milliseconds(random, 3000));
                run(backup, "resume");
            }
        }
    }
}

/// When a primary is lost. Most are those in which the most can be lost.
#[derive(Clone, Copy, Debug)]
pub(super) enum Moment {
    Any,
    CutLink,
    StalledCapture,
    Restart,
    Rewrite,
    Reader,
}

impl Moment {
    pub(super) const ALL: [Self; 6] = {
        use Moment::*;
        [Any, CutLink, StalledCapture, Restart, Rewrite, Reader]
    };

    pub(super) fn fail_over(
        self,
        cluster: &'static Cluster,
        backup: usize,
        accepts_incomplete: bool,
        random: &mut Rng,
    ) {
        let primary = world::look(|world| world.ledger.primary());
        let longest = [600, 2000][random.usize(..2)];
        let delay = super::milliseconds(random, longest);
        let cut = |by: fn(&mut Link)| cluster.network.change(primary, backup, by);
        let mut client = Client {
            random: random.fork(),
            padding_bytes: 0,
        };
        match self {
            Self::Any => {}
            Self::CutLink => cut(|link| link.cuts += 1),
            Self::StalledCapture => {
                world::look(|world| world.servers[primary].busy_until = kernel::now() + delay * 2)
            }
            Self::Restart => {
                drop(cluster.take_down(primary, Part::Daemon));
                // The usual client may still be waiting for the last daemon.
                std::thread::sleep(Duration::from_millis(300));
                if cluster.setup.has_files {
                    std::thread::spawn(move || client.file_away());
                }
            }
            Self::Rewrite => drop(std::thread::spawn(move || client.rewrite_table())),
            Self::Reader => {
                world::look(|world| world.servers[backup].begin_reader(random.usize(..TABLES)))
            }
        }
        std::thread::sleep(delay);
        if matches!(self, Self::CutLink) {
            cut(|link| link.cuts -= 1);
        }
        fail_over(cluster, backup, accepts_incomplete, random);
        world::change(backup, |world| world.servers[backup].end_readers());
    }
}

fn fail_over(
    cluster: &'static Cluster,
    candidate: usize,
    accepts_incomplete: bool,
    random: &mut Rng,
) {
    let Some(before) = cluster
        .role(candidate)
        .filter(|role| role.phase == Phase::Backup)
    else {
        return;
    };
    let is_far_ahead = |role: Role| role.epoch.number.0 > before.epoch.number.0 + 1;
    if (0..cluster.setup.machines)
        .filter_map(|other| cluster.role(other))
        .any(is_far_ahead)
    {
        return;
    }
    let is_forced = random.u8(..4) > 0;
    let others = (0..cluster.setup.machines).filter(|&other| other != candidate);
    let mut outages = Vec::new();
    for other in others {
        let could_write = cluster
            .role(other)
            .is_none_or(|role| !role.is_backup() || role.offered.is_some());
        if could_write {
            // With only its server gone, a primary can consent.
            outages
                .push(cluster.take_down(other, if is_forced { Part::Power } else { Part::Server }));
        }
    }
    let waived = if accepts_incomplete {
        Waiver::Incomplete
    } else {
        Waiver::Failover
    };
    let earlier = world::look(|world| {
        let earlier = world.ledger.waived;
        world.ledger.waived = earlier.max(waived);
        world.ledger.is_failing_over = true;
        earlier
    });
    let flags = [
        (is_forced, " --force"),
        (accepts_incomplete, " --accept-incomplete"),
    ];
    let flags = String::from_iter(
        flags
            .into_iter()
            .filter_map(|(is_given, flag)| is_given.then_some(flag)),
    );
    if cluster.run(candidate, &format!("failover --yes{flags}"), TIMEOUT * 2) != Some(Exit::Fine) {
        // Or it might go on once the others are back.
        drop(cluster.take_down(candidate, Part::Daemon));
    }
    let is_undone = cluster
        .role(candidate)
        .is_some_and(|role| role.epoch == before.epoch);
    world::look(|world| {
        world.ledger.is_failing_over = false;
        if is_undone {
            world.ledger.waived = earlier;
        } else if world.servers[candidate].takes_writes {
            world.ledger.waived = Waiver::Nothing;
        }
    });
}

/// Ends what the operator has begun, and nothing else. Then all must be well.
pub(super) fn restore_order(cluster: &Cluster) {
    let machines = 0..cluster.setup.machines;
    let deadline = kernel::now() + CONVERGENCE;
    let run = |machine, command| cluster.run(machine, command, LONG_TIMEOUT) == Some(Exit::Fine);
    loop {
        assert!(
            kernel::now() < deadline,
            "the nodes have not converged, {CONVERGENCE:?} after the last fault"
        );
        std::thread::sleep(Duration::from_secs(1));
        let Some(primary) = world::look(|world| {
            machines
                .clone()
                .find(|&machine| world.servers[machine].takes_writes)
        }) else {
            continue;
        };
        let is_tampered = |machine: usize| {
            world::look(|world| !world.servers[machine].contents.tampered.is_empty())
        };
        let mut is_well = machines
            .clone()
            .filter(|&machine| machine != primary)
            .all(|backup| run(backup, "resume") | run(backup, "rejoin --yes"));
        is_well &= run(primary, "activate --yes table:*");
        is_well &= !machines.clone().any(is_tampered) || run(primary, "audit --all --repair");
        // A long transaction may outlast the storm, and commit after `wait` has returned.
        is_well &= world::look(|world| world.servers[primary].is_idle());
        // A disk may have failed just as a repair was to be recorded, and `status` then asks for an audit.
        let is_healthy =
            || run(primary, "status") || (run(primary, "audit --repair") && run(primary, "status"));
        if is_well && run(primary, "wait --timeout 10s") && is_healthy() {
            let rows = world::look(|world| {
                machines
                    .clone()
                    .map(|machine| world.servers[machine].contents.rows)
                    .collect::<Vec<_>>()
            });
            assert!(
                rows.iter().all(|own| *own == rows[primary]),
                "`wait` has returned, and the rows differ: {rows:?}"
            );
            let names = |machine: usize| world::look(|world| world.folders[machine].names.clone());
            for machine in machines.clone() {
                let odd = &names(machine) ^ &names(primary);
                assert!(
                    odd.is_empty(),
                    "`wait` has returned, and these files differ on {}: {odd:?}",
                    NODES[machine]
                );
            }
            assert!(
                !machines.clone().any(is_tampered),
                "a repair has left a row as it was"
            );
            return;
        }
    }
}
