//! One node with its server and its application, on disks that can lose power.

use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;
use rig::disk::Disk;
use rig::ledger::{Ledger, Shop};
use rig::pair::Node;
use rig::postgres::Server;
use rig::process::sh;

pub(super) struct Machine<'a> {
    pub(super) node: &'a mut Node,
    pub(super) server: &'a mut Server,
    disks: [Disk; 2],
    shop: Option<Shop>,
    /// Of the shops that have been closed.
    pub(super) ledger: Ledger,
}

fn move_to_disk(folder: &Path, mebibytes: u64) -> Disk {
    sh(folder, "cp -a . \"$PWD.kept\"");
    let disk = Disk::new(folder, mebibytes);
    sh(
        folder,
        "cp -a \"$PWD.kept/.\" . && rm -r \"$PWD.kept\" && sync -f .",
    );
    disk
}

impl<'a> Machine<'a> {
    /// Its daemon must not have been started.
    pub(super) fn new(node: &'a mut Node, server: &'a mut Server) -> Self {
        server.stop(Signal::SIGINT);
        let disks = [
            move_to_disk(&node.home, 512),
            move_to_disk(&server.home, 4096),
        ];
        server.start();
        Self {
            node,
            server,
            disks,
            shop: None,
            ledger: Ledger::default(),
        }
    }

    pub(super) fn orders(&self) -> PathBuf {
        self.node.tree.join("orders")
    }

    pub(super) fn is_primary(&self) -> bool {
        self.node.status()["role"] == "primary"
    }

    /// The application tries to write whatever the node's role is. Returns it.
    pub(super) fn open_shop(&mut self) -> &Shop {
        let orders = self.orders();
        self.shop
            .get_or_insert_with(|| Shop::open_on(&[(&orders, self.server)]))
    }

    /// As systemd does before it stops the daemon.
    pub(super) fn close_shop(&mut self) {
        self.shop
            .take()
            .into_iter()
            .for_each(|shop| self.ledger.add(shop.close()));
    }

    pub(super) fn cut_power(&mut self) {
        self.node.kill();
        self.server.stop(Signal::SIGQUIT);
        self.disks.iter().for_each(Disk::cut_power);
        self.close_shop();
    }

    pub(super) fn boot(&mut self) {
        for disk in &self.disks {
            disk.unmount();
            disk.mount();
        }
        self.server.start();
        self.node.start();
    }
}
