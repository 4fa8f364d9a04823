//! The machines, each with a server and a daemon that come back unless they are held down.

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::time::Duration;

use clap::Parser;
use tokio::sync::Notify;
use twinlog::{Args, DATABASE_SYNTAX};
use twinlog_cluster::Role;
use twinlog_config::{Config, LocalNode};
use twinlog_daemon::status::Status;
use twinlog_daemon::{Client, StartOptions};
use twinlog_problems::{Exit, Failure};
use twinlog_replicator::{BackupStatus, Key};

use super::application::HUGE_BYTES;
use super::kernel::{self, Process};
use super::ledger::Ledger;
use super::network::Network;
use super::setup::{BUSY_TIME, Setup};
use super::tables::ModelStores;
use super::tally::{self, Event};
use super::{NODES, world};

/// By this name, it is the same in every run.
const CONFIG: &str = "/proc/self/cwd/twinlog.toml";
const MONITOR_EVERY: Duration = Duration::from_millis(400);
const RESTART: Duration = Duration::from_millis(200);
/// A journal's buffer, and the one that is being written.
const BYTES_PER_GROUP: usize = HUGE_BYTES / 2;
const OTHER_BYTES: usize = HUGE_BYTES / 4;

#[derive(Clone, Copy, Debug)]
pub(super) enum Part {
    Daemon,
    Server,
    Power,
}

#[derive(Default)]
struct Machine {
    daemon: Option<(&'static Process, Arc<Notify>)>,
    commands: Vec<&'static Process>,
    /// For each part, how many hold it down.
    outages: [u32; 3],
}

pub(super) struct Cluster {
    pub(super) setup: Setup,
    pub(super) network: Network,
    nodes: Vec<LocalNode>,
    key: Key,
    machines: [Mutex<Machine>; NODES.len()],
}

/// The part comes back after this is dropped.
pub(super) struct Outage(&'static Cluster, usize, Part);

/// Runs `main` as the whole of a process. What it returns is sent when it is done.
fn spawn<F: Future<Output = Result<Exit, Failure>>>(
    name: &str,
    machine: usize,
    main: impl FnOnce() -> F + Send + 'static,
    done: impl FnOnce(Exit) + Send + 'static,
) -> &'static Process {
    Process::spawn(name, machine, move || {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(2)
            .enable_all()
            .build()
            .unwrap();
        let outcome = runtime
            .block_on(main())
            .inspect_err(|failure| tracing::warn!("{}", failure.message));
        std::mem::forget(runtime);
        done(outcome.unwrap_or_else(|failure| failure.exit));
    })
}

fn note_claims(status: &Status, by: usize, asked_at: Duration, ledger: &mut Ledger) {
    for (backup, name) in NODES.iter().enumerate() {
        let groups = status.backups().filter(|(_, it)| it.node == *name);
        let safe_before = |(_, it): (_, &BackupStatus)| {
            asked_at.checked_sub(Duration::from_secs_f64(it.failover_loss_seconds?))
        };
        ledger.note_claim(by, backup, groups.map(safe_before).min().flatten());
    }
}

/// The usual kind of signature varies in length, by randomness that the processor adds.
fn key() -> String {
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap();
    let mut subject = rcgen::CertificateParams::new(["twinlog".to_owned()]).unwrap();
    subject.serial_number = Some(1.into());
    subject.self_signed(&key).unwrap().pem() + &key.serialize_pem()
}

impl Cluster {
    pub(super) fn start(setup: Setup) -> &'static Self {
        std::fs::write(CONFIG, &setup.config).unwrap();
        let key = key();
        let mut options = std::fs::File::options();
        let key_file = options
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open("twinlog.key");
        key_file.unwrap().write_all(key.as_bytes()).unwrap();
        let node = |name: &&str| {
            std::fs::create_dir(name).unwrap();
            Config::load(CONFIG.as_ref(), DATABASE_SYNTAX)
                .and_then(|config| config.into_local(Some(name)))
                .unwrap()
        };
        let nodes = NODES[..setup.machines].iter().map(node).collect();
        let cluster = &*Box::leak(Box::new(Self {
            network: Network::start(),
            machines: Default::default(),
            key: Key::parse(key.as_bytes()).unwrap(),
            nodes,
            setup,
        }));
        std::thread::spawn(|| {
            loop {
                (0..cluster.setup.machines).for_each(|machine| cluster.bring_back(machine));
                std::thread::sleep(RESTART);
            }
        });
        cluster
    }

    fn machine(&self, machine: usize) -> MutexGuard<'_, Machine> {
        self.machines[machine]
            .try_lock()
            .expect("no thread is switched away from while it has a machine")
    }

    fn bring_back(&'static self, index: usize) {
        let mut machine = self.machine(index);
        let is_held =
            |part: Part| machine.outages[part as usize] + machine.outages[Part::Power as usize] > 0;
        if !is_held(Part::Server) {
            world::look(|world| world.servers[index].is_up = true);
        }
        if let Some((daemon, _)) = machine.daemon {
            assert!(
                daemon.peak_bytes() < OTHER_BYTES + self.setup.groups * BYTES_PER_GROUP,
                "{} has taken {} MiB",
                daemon.name,
                daemon.peak_bytes() >> 20
            );
        } else if !is_held(Part::Daemon) {
            let setup = twinlog_daemon::Setup {
                local: self.nodes[index].clone(),
                key: self.key.clone(),
                stores: Arc::new(ModelStores),
            };
            let stop = Arc::new(Notify::new());
            let stopped = Arc::clone(&stop);
            let main = async move || {
                twinlog_daemon::serve(setup, StartOptions::default(), stopped.notified())
                    .await
                    .map(|()| Exit::Fine)
            };
            let (exit, exited) = mpsc::channel();
            let daemon = spawn(NODES[index], index, main, move |code| _ = exit.send(code));
            machine.daemon = Some((daemon, stop));
            std::thread::spawn(move || {
                tracing::info!("{} has exited: {:?}", daemon.name, exited.recv());
                self.machine(index)
                    .daemon
                    .take_if(|(current, _)| std::ptr::eq(*current, daemon));
                daemon.kill();
            });
        }
    }

    pub(super) fn daemon(&self, machine: usize) -> Option<&'static Process> {
        self.machine(machine)
            .daemon
            .as_ref()
            .map(|(daemon, _)| *daemon)
    }

    /// As SIGTERM.
    pub(super) fn stop_daemon(&self, machine: usize) {
        let stop = self
            .machine(machine)
            .daemon
            .as_ref()
            .map(|(_, stop)| Arc::clone(stop));
        stop.inspect(|stop| stop.notify_one());
    }

    pub(super) fn take_down(&'static self, index: usize, part: Part) -> Outage {
        tracing::info!("{} loses its {part:?}", NODES[index]);
        let mut machine = self.machine(index);
        let mut doomed = Vec::new();
        machine.outages[part as usize] += 1;
        if let Part::Daemon | Part::Power = part {
            doomed.extend(machine.daemon.take().map(|(daemon, _)| daemon));
            tally::count(Event::Kill);
        }
        if let Part::Power = part {
            doomed.append(&mut machine.commands);
        }
        drop(machine);
        doomed.into_iter().for_each(Process::kill);
        if let Part::Server | Part::Power = part {
            world::change(index, |world| {
                world.servers[index].crash(&mut kernel::random())
            });
        }
        if let Part::Power = part {
            kernel::disk(index, |disk, random| disk.cut_power(random));
            tally::count(Event::PowerCut);
            (0..NODES.len())
                .for_each(|other| self.network.change(index, other, |link| link.cuts += 1));
        }
        Outage(self, index, part)
    }

    /// As it is on the disk.
    pub(super) fn role(&self, machine: usize) -> Option<Role> {
        twinlog_daemon::read_role(&self.nodes[machine]).unwrap()
    }

    /// As a monitor does. The ledger holds a failover to what each node has last said.
    pub(super) fn keep_asking_for_the_loss(&'static self, machine: usize) {
        let ask = async move || {
            while kernel::now() < BUSY_TIME {
                let asked_at = kernel::now();
                let moves = world::look(|world| world.ledger.moves);
                if let Ok(status) = Client(&self.nodes[machine]).status().await {
                    world::look(|world| {
                        if moves == world.ledger.moves
                            && status.primary == NODES[world.ledger.primary()]
                        {
                            note_claims(&status, machine, asked_at, &mut world.ledger);
                        }
                    });
                }
                tokio::time::sleep(MONITOR_EVERY).await;
            }
            Ok(Exit::Fine)
        };
        spawn("monitor", machine, ask, drop);
    }

    /// Runs `twinlog` on a machine. `None` if that is off, or the command has had to be killed.
    pub(super) fn run(&self, machine: usize, command: &str, timeout: Duration) -> Option<Exit> {
        if self.machine(machine).outages[Part::Power as usize] > 0 {
            return None;
        }
        tracing::info!("{}$ twinlog {command}", NODES[machine]);
        let words = ["twinlog", "--config", CONFIG, "--node", NODES[machine]]
            .into_iter()
            .chain(command.split(' '));
        let args = Args::try_parse_from(words).unwrap();
        let (exit, exited) = mpsc::channel();
        let process = spawn(
            "command",
            machine,
            || twinlog::dispatch(args, Arc::new(ModelStores)),
            move |code| _ = exit.send(code),
        );
        self.machine(machine).commands.push(process);
        let exit = exited.recv_timeout(timeout).ok();
        process.kill();
        tracing::info!("`{command}` has ended: {exit:?}");
        exit
    }
}

impl Drop for Outage {
    fn drop(&mut self) {
        let &mut Self(cluster, index, part) = self;
        tracing::info!("{} gets its {part:?} back", NODES[index]);
        cluster.machine(index).outages[part as usize] -= 1;
        if let Part::Power = part {
            (0..NODES.len())
                .for_each(|other| cluster.network.change(index, other, |link| link.cuts -= 1));
        }
    }
}
