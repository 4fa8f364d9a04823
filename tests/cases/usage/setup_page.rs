//! Runs the commands of docs/setup.md as they stand, on two hosts that are namespaces.
//!
//! Only `apt`, `ssh`, `scp` and `systemctl` are stood in for, by the scripts in `shims.sh`.

use std::fs;
use std::path::Path;

use super::{names_in, schema};
use rig::disk::memory_disk;
use rig::postgres::Server;
use rig::process::{Outcome, Running, binary, command, sh};
use rig::sandbox::Sandbox;
use rig::tree::Tree;
use rig::until_true;

const PAGE: &str = include_str!("../../../docs/setup.md");

/// The shell commands under a heading, as one script.
fn commands_under(heading: &str) -> String {
    let (_, rest) = PAGE.split_once(&format!("\n## {heading}\n")).unwrap();
    let blocks = rest.split("\n## ").next().unwrap().split("```sh\n").skip(1);
    blocks
        .map(|block| block.split("```").next().unwrap())
        .collect()
}

/// Returns the process that keeps its namespaces, and the one that waits to become its daemon.
fn boot(top: &Path, name: &str, server: &Server) -> [Running; 2] {
    let start = |role| {
        let mut shim = command("bash");
        shim.args(["shims.sh", role, name])
            .arg(server.home.join(format!(".s.PGSQL.{}", server.port)));
        Running::start(shim.current_dir(top))
    };
    let mut host = start("host");
    until_true("the host is up", || {
        assert_eq!(
            host.exited(),
            None,
            "this test needs unshare, nsenter and overlayfs"
        );
        top.join(name).join("host.pid").exists()
    });
    [host, start("unit")]
}

#[test]
fn the_set_up_page_leads_to_a_working_pair_and_back_to_how_it_was() {
    let sandbox = Sandbox::enter();
    let top = sandbox.top();
    let [primary, backup] =
        [5432, 5433].map(|port| Server::create(&sandbox, port, "wal_level = logical"));
    primary.admin("CREATE DATABASE shop");
    primary.sql("CREATE TABLE orders (id serial PRIMARY KEY); CREATE TABLE visits (page text); INSERT INTO visits VALUES ('/')");
    // Or else the one's daemon would seem to have the other's /srv/shop open.
    for name in ["alpha", "beta"] {
        memory_disk(&sandbox.directory(&format!("{name}/srv")), 16);
    }
    let [here, there] =
        ["alpha", "beta"].map(|name| sandbox.directory(&format!("{name}/srv/shop")));
    sh(
        &here,
        "mkdir uploads; echo x >uploads/a; ln uploads/a b; chown -R postgres uploads",
    );
    let before = (Tree::read(&here), schema(&primary));

    fs::write(top.join("shims.sh"), include_str!("shims.sh")).unwrap();
    sh(
        top,
        "ip address add 192.0.2.1 dev lo; ip address add 192.0.2.2 dev lo",
    );
    sh(
        top,
        &format!("bash shims.sh install {}", binary().display()),
    );
    let _hosts = [boot(top, "alpha", &primary), boot(top, "beta", &backup)];
    let on_alpha = |script: &str| {
        let mut ssh = command("timeout");
        ssh.arg(rig::patience().as_secs().to_string())
            .arg(top.join("bin/ssh"));
        Outcome::of(ssh.args(["alpha", &format!("set -ex\n{script}")])).exits(0)
    };

    on_alpha(&commands_under("A first pair"))
        .says("is not started yet")
        .says("ok: alpha is the primary");
    primary.sql("UPDATE visits SET page = '/new'");
    on_alpha("twinlog wait; ssh beta twinlog check; ssh beta '! touch /srv/shop/new'");
    assert_eq!(backup.sql("TABLE visits"), "/new");

    on_alpha(&commands_under("Removing twinlog")).says("stop and disable twinlog.service");
    for (name, tree, server) in [("alpha", &here, &primary), ("beta", &there, &backup)] {
        Tree::read(tree).assert_same(&before.0);
        assert_eq!(schema(server), before.1);
        on_alpha(&format!(
            "ssh {name} 'test ! -e /var/lib/twinlog && ! mountpoint -q /srv/shop && touch /srv/shop/new'"
        ));
        assert!(!names_in(&top.join(name)).contains(&"enabled".into()));
        server.sql("INSERT INTO orders DEFAULT VALUES");
    }
}
