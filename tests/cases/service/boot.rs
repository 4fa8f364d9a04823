//! A node is fenced from early in its boot, and its application runs only while it takes writes.

use std::fs;

use nix::sys::signal::Signal;
use rig::ledger::{PATHS, SCHEMA};
use rig::pair::Pair;
use rig::postgres::Databases;
use rig::process::sh;
use rig::systemd::Systemd;
use rig::until_true;

use super::UNIT;
use crate::switching::{add_hooks, assert_fenced, hooks_run};

/// Installs `shop.service` as the manual says. It notes whether it could write as it started and as it stopped.
fn install_application(systemd: &Systemd, pair: &Pair) {
    let top = pair.sandbox.top().display();
    let unit = format!(
        "[Unit]\nBindsTo=twinlog-primary.target\nAfter=twinlog-primary.target\n\
         [Service]\nType=oneshot\nRemainAfterExit=yes\n\
         ExecStart=/bin/sh -c 'echo started >>{top}/alpha/tree/shop'\n\
         ExecStop=/bin/sh -c 'echo stopped >>{top}/alpha/tree/shop'\n\
         [Install]\nWantedBy=twinlog-primary.target\n"
    );
    fs::write(pair.sandbox.top().join("shop.service"), unit).unwrap();
    systemd.sh("cp shop.service /etc/systemd/system; systemctl enable shop");
}

#[test]
fn the_application_runs_where_writes_are_taken_through_restarts_switchovers_and_a_reboot() {
    let mut pair = Pair::configured("");
    add_hooks(&pair, &["start"], "1m");
    let mut systemd = Systemd::boot(&pair.sandbox);
    install_application(&systemd, &pair);
    systemd.start(UNIT, &pair.a);
    pair.b.start();
    systemd.until_state("shop", "active");
    systemd.until_replaced(UNIT, &systemd.signal(UNIT, "KILL"));
    systemd.sh("systemctl restart twinlog");
    pair.a.until_ready();
    assert_eq!(pair.a.sh("cat shop"), "started\n");

    // What the operator has stopped stays so.
    systemd.sh("systemctl stop shop; systemctl restart twinlog");
    pair.a.until_ready();
    assert_eq!(pair.a.sh("cat shop; rm shop"), "started\nstopped\n");
    systemd.sh("systemctl start shop");

    pair.a.run("switchover --yes").exits(0);
    assert_eq!(systemd.property("shop", "ActiveState"), "inactive");
    assert_eq!(pair.b.sh("cat shop"), "started\nstopped\n");
    assert_ne!(systemd.try_sh("systemctl start shop").code, Some(0));
    pair.b.run("switchover --yes").exits(0);
    systemd.until_state("shop", "active");
    pair.a.wait();
    hooks_run(&pair);

    pair.b.stop();
    systemd.power_off(&pair.sandbox, &pair.a);
    systemd.power_on();
    pair.a.until_problem("fenced", "failover --force");
    assert_eq!(systemd.property("shop", "ActiveState"), "inactive");
    pair.b.start();
    systemd.until_state("shop", "active");
    pair.a.until_ready();
    until_true("the start hook has run", || {
        fs::read_to_string(pair.sandbox.top().join("hooks")).unwrap() == "start alpha alpha alpha\n"
    });
    pair.assert_equal();
    assert_eq!(
        pair.b.sh("cat shop"),
        "started\nstopped\nstarted\nstarted\n"
    );
}

#[test]
fn a_deposed_primary_that_boots_without_its_address_is_fenced_throughout_and_joins_later() {
    let mut pair = Databases::configured(PATHS, SCHEMA);
    let top = pair.sandbox.top().to_owned();
    pair.edit_config(Pair::PRIMARY_ADDRESS, "192.0.2.1:7450");
    sh(&top, "ip address add 192.0.2.1/32 dev lo");
    let mut systemd = Systemd::boot(&pair.sandbox);
    install_application(&systemd, &pair);
    systemd.start(UNIT, &pair.a);
    pair.b.start();
    systemd.until_state("shop", "active");
    pair.a.wait();
    // An ordinary service that knows nothing of twinlog, and a network that takes its time.
    systemd.sh(&format!(
        "cd /etc/systemd/system; mkdir -p multi-user.target.wants
        printf '[Service]\\nType=oneshot\\nRemainAfterExit=yes\\nExecStart=-/bin/touch {0}/alpha/tree/early\\n' >early.service
        printf '[Service]\\nType=oneshot\\nExecStart=/bin/sh -c \"until [ -e {0}/online ]; do sleep 0.1; done\"\\n' >network.service
        printf '[Unit]\\nAfter=network.service\\nRequires=network.service\\n' >network-online.target
        ln -s ../early.service multi-user.target.wants",
        top.display()
    ));

    systemd.power_off(&pair.sandbox, &pair.a);
    pair.primary.stop(Signal::SIGQUIT);
    sh(&top, "ip address del 192.0.2.1/32 dev lo");
    pair.b.run("failover --force --yes").exits(0);
    systemd.power_on();
    systemd.until_state("early", "active");
    assert!(!pair.a.tree.join("early").exists());
    pair.primary.start();
    pair.primary
        .until_sql("SHOW default_transaction_read_only", "on");
    assert_fenced(&pair.a, &pair.primary);
    assert_eq!(systemd.property(UNIT, "MainPID"), "0");

    sh(&top, "touch online");
    systemd.until_state(UNIT, "active");
    pair.a.until_problem("not-listening", "192.0.2.1");
    assert_fenced(&pair.a, &pair.primary);
    assert_eq!(systemd.property("shop", "ActiveState"), "inactive");
    sh(&top, "ip address add 192.0.2.1/32 dev lo");
    pair.a.run("rejoin --yes").exits(0);
    pair.a.until_ready();
    assert_eq!(systemd.property(UNIT, "NRestarts"), "0");
    pair.assert_equal();
}

#[test]
fn a_switchover_is_undone_if_the_application_does_not_stop_in_time() {
    let mut pair = Pair::configured("");
    add_hooks(&pair, &[], "1s");
    let systemd = Systemd::boot(&pair.sandbox);
    install_application(&systemd, &pair);
    systemd.amend("shop", "ExecStop=/bin/sleep 3");
    systemd.start(UNIT, &pair.a);
    pair.b.start();
    systemd.until_state("shop", "active");
    pair.a.until_ready();
    let undone = pair.a.run("switchover --yes").says("systemctl stop");
    assert_ne!(undone.code, Some(0));
    until_true("it has started again", || {
        pair.a.sh("cat shop") == "started\nstopped\nstarted\n"
    });
    assert_eq!(pair.a.status()["takes_writes"], true);
}
