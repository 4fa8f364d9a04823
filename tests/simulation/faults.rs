//! What goes wrong. Each fault ends by itself.

use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;

use super::cluster::{Cluster, Part};
use super::kernel::{self, Disk};
use super::network::Link;
use super::tables::{ROWS, TABLES};
use super::{NODES, milliseconds, world};

#[derive(Clone, Copy, Debug)]
pub(super) enum Fault {
    Loss(Part),
    Stop,
    Freeze,
    FullDisk,
    FailingSyncs,
    /// A new role is in its file, but cannot be synced.
    UnsureRole,
    SlowDisk,
    CutLink,
    SlowLink,
    ResetLink,
    Tampering,
    Reader,
}

impl Fault {
    pub(super) const ALL: [Self; 16] = {
        use Fault::*;
        use Part::*;
        [
            Loss(Daemon),
            Loss(Daemon),
            Loss(Server),
            Loss(Power),
            Loss(Power),
            Stop,
            Freeze,
            FullDisk,
            FailingSyncs,
            UnsureRole,
            SlowDisk,
            CutLink,
            SlowLink,
            ResetLink,
            Tampering,
            Reader,
        ]
    };

    pub(super) fn strike(self, cluster: &'static Cluster, random: &mut Rng) {
        let machines = cluster.setup.machines;
        let machine = random.usize(..machines);
        let other = (machine + random.usize(1..machines)) % machines;
        // A link gives up after 8 s of silence.
        let longest = [300, 2000, 2000, 10_000][random.usize(..4)];
        let lasting = milliseconds(random, longest);
        tracing::info!("{self:?} on {}, for {lasting:?}", NODES[machine]);
        let on_disk = |change: &dyn Fn(&mut Disk), end: fn(&mut Disk)| {
            kernel::disk(machine, |disk, _| change(disk));
            sleep(lasting);
            kernel::disk(machine, |disk, _| end(disk));
        };
        let is_one_way = random.u8(..4) == 0;
        let on_link = |change: &dyn Fn(&mut Link), end: fn(&mut Link)| {
            let ways = &[(machine, other), (other, machine)][..if is_one_way { 1 } else { 2 }];
            ways.iter()
                .for_each(|&(from, to)| cluster.network.change(from, to, change));
            sleep(lasting);
            ways.iter()
                .for_each(|&(from, to)| cluster.network.change(from, to, end));
        };
        match self {
            Self::Loss(part) => {
                // In the midst of its work, rather than while it rests.
                let daemon = cluster.daemon(machine);
                daemon.inspect(|daemon| {
                    daemon.freeze_at_step(random.u32(1..100), Duration::from_secs(1))
                });
                let _outage = cluster.take_down(machine, part);
                daemon.inspect(|daemon| daemon.set_frozen(false));
                sleep(lasting);
            }
            Self::Stop => cluster.stop_daemon(machine),
            Self::Freeze => {
                let daemon = cluster
                    .daemon(machine)
                    .inspect(|daemon| daemon.set_frozen(true));
                sleep(lasting);
                daemon.inspect(|daemon| daemon.set_frozen(false));
            }
            Self::FullDisk => {
                let free_bytes = [0, random.u64(..4096), random.u64(..1 << 20)][random.usize(..3)];
                on_disk(&|disk| disk.free_bytes = Some(free_bytes), |disk| {
                    disk.free_bytes = None
                });
            }
            Self::FailingSyncs => {
                let rate = [0.02, 0.2, 1.0][random.usize(..3)];
                on_disk(&|disk| disk.failure_rate = rate, |disk| {
                    disk.failure_rate = 0.0
                });
            }
            Self::UnsureRole => on_disk(&|disk| disk.role_failure_rate = 0.5, |disk| {
                disk.role_failure_rate = 0.0
            }),
            Self::SlowDisk => on_disk(&|disk| disk.sync_time = lasting, |disk| {
                disk.sync_time = Disk::USUAL_SYNC_TIME
            }),
            Self::CutLink => on_link(&|link| link.cuts += 1, |link| link.cuts -= 1),
            Self::SlowLink => on_link(&|link| link.delay = lasting / 10, |link| {
                link.delay = Duration::ZERO
            }),
            Self::ResetLink => cluster
                .network
                .change(machine, other, |link| link.resets += 1),
            Self::Tampering if cluster.role(machine).is_some_and(|role| role.is_backup()) => {
                let row = (random.usize(..TABLES), random.usize(..ROWS));
                world::change(machine, |world| {
                    world.ledger.note_damage(machine, row.0);
                    world.servers[machine].store(true, |contents| contents.tampered.insert(row))
                });
            }
            Self::Tampering => {}
            Self::Reader => {
                world::look(|world| world.servers[machine].begin_reader(random.usize(..TABLES)));
                sleep(lasting);
                world::change(machine, |world| world.servers[machine].end_readers());
            }
        }
    }
}
