//! Faults of every kind in a seeded order, under files, rows and DDL. Run `tests/torture` for more of it.
//!
//! After each series of faults, both nodes must be equal and healthy with no operator's help, and must hold
//! all that the application was told is stored, but for what `status` said that a failover would lose. With
//! synchronous delivery there is no such exception. No row may be without its file.

mod failover;
mod faults;
mod machine;

use std::process::Stdio;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rig::ledger::{PATHS, SCHEMA};
use rig::migrator::FRESH_START;
use rig::mix::{CONTENT, Mix, RENAMES};
use rig::postgres::{Databases, MODES, assert_same_dumps};
use rig::process::Running;
use rig::sandbox::Sandbox;
use rig::tree::Tree;
use rig::{seeded, until_true};

use self::faults::{FAULTS, Fault};
use self::machine::Machine;
use crate::crashes::let_run;

/// Enough for a node to give its peer up.
const LONGEST_OUTAGE_MILLIS: u64 = 12_000;

struct Torture<'a> {
    mix: Option<Mix>,
    /// Commands and migrations, which a fault may cut short.
    commands: Vec<Running>,
    machines: [Machine<'a>; 2],
    primary: usize,
    sandbox: &'a Sandbox,
    outage_millis: u64,
    is_synchronous: bool,
    began: Instant,
    rng: Rng,
}

impl Drop for Torture<'_> {
    /// After a failure the application's calls may wait for ever, and so would the end of its threads.
    fn drop(&mut self) {
        self.machines
            .iter_mut()
            .for_each(|machine| machine.node.abandon());
    }
}

impl Torture<'_> {
    fn let_last(&mut self) {
        let_run(&mut self.rng, self.outage_millis);
    }

    fn launch(&mut self, at: usize, arguments: &str) {
        let mut command = self.machines[at].node.command(arguments);
        self.commands.push(Running::start(
            command.stdout(Stdio::null()).stderr(Stdio::null()),
        ));
    }

    fn cut_power(&mut self, at: usize) {
        self.machines[at].cut_power();
        // It would keep the disk from being unmounted.
        self.mix.take_if(|_| at == self.primary);
        self.sandbox.reboot();
    }

    fn until_orders_are_taken(&mut self) {
        self.machines[self.primary].open_shop().until_more(5);
    }

    fn until_caught_up(&mut self) {
        self.machines[self.primary].node.until_ready();
    }

    fn finish_commands(&mut self) {
        for command in self.commands.drain(..) {
            command.finish();
        }
    }

    fn suffer(&mut self, (name, fault): Fault) {
        self.machines[1 - self.primary].open_shop();
        self.until_orders_are_taken();
        let at = self.rng.usize(..2);
        let folder = self.machines[self.primary].node.tree.join("mix");
        let role = if at == self.primary {
            "primary"
        } else {
            "backup"
        };
        println!("{name}, at {}, the {role}", self.machines[at].node.name);
        self.mix = Some(Mix::start(&folder, &[RENAMES, CONTENT], &mut self.rng));
        let_run(&mut self.rng, 300);
        fault(self, at);
        self.mix = None;
    }

    /// Then it clears all away, so that a long run needs no more room than a short one.
    fn judge(&mut self) {
        self.until_orders_are_taken();
        self.finish_commands();
        self.machines.iter_mut().for_each(Machine::close_shop);
        let mut ledger = std::mem::take(&mut self.machines[0].ledger);
        ledger.add(std::mem::take(&mut self.machines[1].ledger));
        let [primary, backup] = [self.primary, 1 - self.primary].map(|at| &self.machines[at]);
        assert!(primary.is_primary() && !backup.is_primary());
        primary.node.wait();
        for machine in [primary, backup] {
            ledger.assert_kept(&machine.orders(), machine.server);
        }
        primary
            .node
            .beneath(Tree::read)
            .assert_same(&backup.node.beneath(Tree::read));
        assert_same_dumps(primary.server, backup.server);
        assert_eq!(backup.node.audit("--all", 0), [""; 0]);
        until_true("both are healthy", || {
            [primary, backup]
                .iter()
                .all(|machine| machine.node.run("status").code == Some(0))
        });
        println!(
            "{} rows and {} files are all there",
            ledger.rows.len(),
            ledger.files.len()
        );
        for node in [&primary.node, &backup.node] {
            let folders = node.run("saved --json").exits(0).json();
            for folder in folders.as_array().unwrap() {
                let name = folder["name"].as_str().unwrap();
                node.run(&format!("saved --discard --yes {name}")).exits(0);
            }
        }
        primary.node.sh("find orders mix -mindepth 1 -delete");
        primary.server.sql(&format!(
            "DELETE FROM lines; DELETE FROM orders; {FRESH_START}"
        ));
        // A resync would refuse to delete so much.
        primary.node.wait();
    }
}

/// A series is `length` different faults. More follow for as long as `TWINLOG_TEST_MINUTES` says.
fn torture(settings: &str, length: usize) {
    let minutes =
        std::env::var("TWINLOG_TEST_MINUTES").map_or(0, |minutes| minutes.parse().unwrap());
    let schema = format!("{SCHEMA}; CREATE ROLE clerk; {FRESH_START}");
    let mut pair = Databases::configured(
        &format!("{PATHS}\njournal_limit = '64MiB'\n{settings}"),
        &schema,
    );
    pair.a.sh("mkdir orders mix");
    let Databases {
        primary,
        backup,
        pair: nodes,
    } = &mut pair;
    let mut torture = Torture {
        machines: [
            Machine::new(&mut nodes.a, primary),
            Machine::new(&mut nodes.b, backup),
        ],
        primary: 0,
        mix: None,
        commands: Vec::new(),
        sandbox: &nodes.sandbox,
        outage_millis: if minutes == 0 {
            1000
        } else {
            LONGEST_OUTAGE_MILLIS
        },
        is_synchronous: settings.contains("'sync'"),
        began: Instant::now(),
        rng: seeded(),
    };
    torture
        .machines
        .iter_mut()
        .for_each(|machine| machine.node.start());
    torture.machines[0].node.wait();
    let mut faults = FAULTS.to_vec();
    loop {
        torture.rng.shuffle(&mut faults);
        faults[..length]
            .iter()
            .for_each(|&fault| torture.suffer(fault));
        torture.judge();
        if torture.began.elapsed() >= Duration::from_mins(minutes) {
            return;
        }
    }
}

#[test]
fn nothing_is_lost_in_immediate_mode_with_synchronous_delivery() {
    let settings = format!("{}\ndelivery = 'sync'\nsync_timeout = 'never'", MODES[0]);
    torture(&settings, 6);
}

#[test]
fn nothing_is_lost_in_delayed_mode() {
    torture(MODES[1], 6);
}
