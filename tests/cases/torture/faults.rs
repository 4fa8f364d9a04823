//! What is done to the pair. Each fault ends by itself, and does not wait for the pair to recover.

use std::process::Stdio;

use nix::sys::signal::Signal;
use rig::migrator;
use rig::process::{Running, sh};
use rig::until_true;

use super::Torture;
use crate::crashes::{crash_and_restart, let_run};

/// Its name, and what it does to one of the two machines.
pub(super) type Fault = (&'static str, fn(&mut Torture<'_>, usize));

pub(super) const FAULTS: &[Fault] = &[
    ("kill the daemon", |x, at| {
        crash_and_restart(x.machines[at].node, &mut x.rng)
    }),
    ("stop the daemon", stop_daemon),
    ("freeze the daemon", |x, at| {
        x.machines[at].node.daemon().signal(Signal::SIGSTOP);
        x.let_last();
        x.machines[at].node.daemon().signal(Signal::SIGCONT);
    }),
    ("stop or kill the server", |x, at| {
        let signal = if x.rng.bool() {
            Signal::SIGINT
        } else {
            Signal::SIGQUIT
        };
        x.machines[at].server.stop(signal);
        let_run(&mut x.rng, 500);
        x.machines[at].server.start();
    }),
    ("cut the power", |x, at| {
        x.cut_power(at);
        x.machines[at].boot();
    }),
    ("fill the disk", |x, at| {
        let home = &x.machines[at].node.home.clone();
        sh(
            home,
            "fallocate -l 1G filler || cat /dev/zero >>filler || true",
        );
        x.let_last();
        sh(home, "rm filler");
    }),
    ("cut the link", |x, _| {
        x.sandbox.set_link(false);
        x.let_last();
        x.sandbox.set_link(true);
    }),
    ("migrate", migrate),
    ("resync", |x, at| {
        let pattern = ["file:orders", "file:mix", "table:public.orders"][x.rng.usize(..3)];
        x.launch(at, &format!("resync {pattern} --force"));
    }),
    ("spill, kill the daemon, and activate", spill),
    ("audit", |x, at| x.launch(at, "audit --all")),
    ("switch over", |x, _| switch_over(x)),
    ("kill a daemon within a switchover", |x, at| {
        x.until_caught_up();
        let candidate = x.machines[1 - x.primary].node.name;
        x.launch(x.primary, &format!("switchover --yes --to {candidate}"));
        let_run(&mut x.rng, 800);
        crash_and_restart(x.machines[at].node, &mut x.rng);
        switch_over(x);
    }),
];

/// Only with synchronous delivery may that lose nothing.
pub(super) const FAILOVER: Fault = ("lose the primary, and fail over", |x, _| {
    let old = x.primary;
    let new = 1 - x.primary;
    until_true("the failover is done", || try_failover(x));
    x.primary = new;
    let claims = |x: &Torture<'_>| {
        x.machines[old]
            .node
            .log()
            .matches("is the primary, in epoch")
            .count()
    };
    let before = claims(x);
    x.machines[old].boot();
    assert_eq!(claims(x), before, "the old primary has come back as that");
    x.machines[old].node.run("rejoin --yes").exits(0);
});

/// A migration or a resync of an earlier fault may leave the backup not whole just as the power goes.
/// It must then refuse, and the primary must come back as that.
fn try_failover(x: &mut Torture<'_>) -> bool {
    x.until_caught_up();
    x.cut_power(x.primary);
    let candidate = &x.machines[1 - x.primary].node;
    let outcome = candidate.run("failover --force --yes");
    if outcome.code == Some(0) {
        return true;
    }
    print!("{}", outcome.stderr);
    outcome.exits(5).says("its copy is not whole");
    x.machines[x.primary].boot();
    x.until_orders_are_taken();
    false
}

fn stop_daemon(x: &mut Torture<'_>, at: usize) {
    x.mix = None;
    // An application that waits for its backup would not end.
    x.until_orders_are_taken();
    x.machines[at].close_shop();
    x.machines[at].node.stop();
    let_run(&mut x.rng, 500);
    x.machines[at].node.start();
}

fn spill(x: &mut Torture<'_>, at: usize) {
    let order = |x: &Torture<'_>, verb: &str| {
        for object in ["table:public.orders", "file:orders"] {
            until_true(&format!("`{verb} {object}` succeeds"), || {
                x.machines[1 - x.primary]
                    .node
                    .run(&format!("{verb} {object}"))
                    .code
                    == Some(0)
            });
        }
    };
    order(x, "spill");
    x.until_orders_are_taken();
    crash_and_restart(x.machines[at].node, &mut x.rng);
    // At full speed it would keep the backup from catching up.
    x.mix = None;
    order(x, "activate");
}

/// It goes on during the next faults.
fn migrate(x: &mut Torture<'_>, _: usize) {
    let file = x.sandbox.top().join(format!("{}.sql", x.rng.u64(..)));
    std::fs::write(&file, migrator::script(&mut x.rng, 60)).unwrap();
    let mut psql = x.machines[x.primary].server.program("psql");
    psql.arg("-Xqf")
        .arg(file)
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    x.commands.push(Running::start(&mut psql));
}

/// It is refused for as long as the backup is not whole.
fn switch_over(x: &mut Torture<'_>) {
    x.primary = 1 - x.primary;
    let candidate = &x.machines[x.primary].node;
    until_true("the switchover is done", || {
        let outcome = candidate.run(&format!("switchover --yes --to {}", candidate.name));
        print!("{}", outcome.stderr);
        // At full speed it would keep the backup from catching up.
        x.mix = None;
        outcome.code == Some(0)
    });
}
