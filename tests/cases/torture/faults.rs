//! What is done to the pair. Each fault ends by itself, and does not wait for the pair to recover.

use std::process::Stdio;

use nix::sys::signal::Signal;
use rig::migrator;
use rig::process::{Running, sh};
use rig::until_true;

use super::Torture;
use super::failover::fail_over;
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
    ("read on the backup", |x, _| read_on_backup(x)),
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
    ("fail over", |x, _| fail_over(x, |_| ())),
    ("fail over after a restart", |x, _| {
        fail_over(x, |x| {
            if x.rng.bool() {
                crash_and_restart(x.machines[x.primary].node, &mut x.rng)
            } else {
                stop_daemon(x, x.primary)
            }
        })
    }),
    ("fail over after a rewrite", |x, _| {
        fail_over(x, |x| rewrite(x))
    }),
    ("fail over behind a cut link", |x, _| {
        fail_over(x, |x| {
            x.sandbox.set_link(false);
            let_run(&mut x.rng, 3000);
        })
    }),
    ("fail over while table capture is frozen", |x, _| {
        fail_over(x, |x| {
            let sender = x.machines[x.primary]
                .server
                .sql("SELECT active_pid FROM pg_replication_slots WHERE NOT temporary");
            // It may be between two connections.
            sh(x.sandbox.top(), &format!("kill -STOP {sender} || true"));
            let_run(&mut x.rng, 3000);
        })
    }),
    ("fail over past a reader", |x, _| {
        fail_over(x, |x| {
            read_on_backup(x);
            rewrite(x);
        })
    }),
];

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

/// It holds its locks during the next faults, and may be ended by one.
fn read_on_backup(x: &mut Torture<'_>) {
    let seconds = x.rng.u64(..=x.outage_millis) as f64 / 500.0;
    let mut psql = x.machines[1 - x.primary].server.program("psql");
    psql.arg("-Xqc")
        .arg(format!(
            "SELECT count(*) FROM orders; SELECT pg_sleep({seconds})"
        ))
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    x.commands.push(Running::start(&mut psql));
}

/// The backup cannot come to the same rows by itself.
fn rewrite(x: &Torture<'_>) {
    x.machines[x.primary]
        .server
        .sql("ALTER TABLE orders DROP IF EXISTS luck, ADD luck float DEFAULT random()");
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
