//! A node's groups, for as long as it has one role under one primary. A change of either ends this, and
//! begins another.

mod conversion;
mod groups;

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use twinlog_auditor::Auditor;
use twinlog_cluster::Ends;
use twinlog_config::LocalNode;
use twinlog_journal::Epoch;
use twinlog_problems::{Code, Failure, Problem, StoreCondition};
use twinlog_replicator::{Backup, Error, Group, Key, Node, Peer, Primary, StoreApplier};

use crate::stores::{self, SharedStore, Stores};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Writes {
    Taken,
    Fenced,
    /// A store has failed to follow.
    InDoubt,
    /// Fenced, and capture has ended.
    Sealed,
}

pub(crate) struct ActiveRole {
    /// With only the groups that the primary carries too.
    pub(crate) local: LocalNode,
    pub(crate) groups: Vec<Group>,
    /// One for each store of each group, on a backup.
    pub(crate) auditors: Vec<Arc<Auditor>>,
    writes: Mutex<Writes>,
    stores: Arc<dyn Stores>,
    saved_folders_lock: Arc<Mutex<()>>,
    pub(crate) node: Arc<Node>,
}

pub(crate) fn peer(local: &LocalNode, name: &str) -> Peer {
    Peer {
        name: name.to_owned(),
        address: local.config.nodes[name].address.clone(),
    }
}

impl ActiveRole {
    /// No group is open yet.
    pub(crate) fn new(
        local: &LocalNode,
        key: &Key,
        stores: &Arc<dyn Stores>,
        epoch: &Epoch,
    ) -> Self {
        let primary = peer(local, &epoch.primary);
        let node = Node::new(
            local.name.clone(),
            key.clone(),
            epoch.clone(),
            primary,
            local.config.digest,
        );
        Self {
            local: local.under(Some(&epoch.primary)),
            groups: Vec::new(),
            auditors: Vec::new(),
            writes: Mutex::new(Writes::Fenced),
            stores: Arc::clone(stores),
            saved_folders_lock: Arc::default(),
            node: Arc::new(node),
        }
    }

    pub(crate) fn stores(&self) -> Vec<SharedStore> {
        stores::make_all(&*self.stores, &self.local, &self.node.primary.name)
    }

    pub(crate) fn is_primary(&self) -> bool {
        self.node.name == self.node.primary.name
    }

    pub(crate) fn primaries(&self) -> impl Iterator<Item = &Arc<Primary>> {
        self.groups.iter().filter_map(|group| match group {
            Group::Primary(primary) => Some(primary),
            Group::Backup(_) => None,
        })
    }

    pub(crate) fn backups(&self) -> impl Iterator<Item = &Arc<Backup>> {
        self.groups.iter().filter_map(|group| match group {
            Group::Backup(backup) => Some(backup),
            Group::Primary(_) => None,
        })
    }

    pub(crate) fn appliers(&self) -> impl Iterator<Item = &StoreApplier> {
        self.backups().flat_map(|backup| backup.appliers())
    }

    /// Those of this node alone.
    pub(crate) fn problems(&self) -> Vec<Problem> {
        self.groups
            .iter()
            .flat_map(|group| group.problems().list())
            .collect()
    }

    pub(crate) fn is_in_touch(&self) -> bool {
        self.groups.iter().all(Group::is_in_touch)
    }

    pub(crate) fn has_followed(&self) -> bool {
        self.groups.iter().any(Group::has_followed)
    }

    /// All groups, or just the one that is wanted.
    pub(crate) fn choose(&self, wanted: Option<&str>) -> Result<Vec<&Group>, Failure> {
        let is_wanted = |group: &&Group| wanted.is_none_or(|name| name == group.name());
        let chosen: Vec<_> = self.groups.iter().filter(is_wanted).collect();
        match wanted.filter(|_| chosen.is_empty()) {
            Some(name) => Err(Failure::usage(format!(
                "the daemon was started without the group {name}; restart it"
            ))),
            None => Ok(chosen),
        }
    }

    pub(crate) fn writes(&self) -> Writes {
        *self.writes.lock()
    }

    /// As far as is known without asking the stores.
    pub(crate) fn takes_writes(&self) -> bool {
        self.writes() == Writes::Taken && !self.problems().iter().any(|it| it.is(Code::StoreDown))
    }

    pub(crate) fn worst_store(&self) -> StoreCondition {
        let sources = self.primaries().flat_map(|primary| primary.sources());
        sources
            .map(|source| source.condition())
            .max()
            .unwrap_or(StoreCondition::Working)
    }

    /// All stores at once, so that one which is stuck holds no other up.
    pub(crate) fn set_fenced(&self, is_fenced: bool) -> Result<(), Failure> {
        let wanted = if is_fenced {
            Writes::Fenced
        } else {
            Writes::Taken
        };
        if [wanted, Writes::Sealed].contains(&self.writes()) {
            return Ok(());
        }
        *self.writes.lock() = Writes::InDoubt;
        std::thread::scope(|scope| {
            let mut threads = Vec::new();
            for primary in self.primaries() {
                for source in primary.sources() {
                    threads.push(scope.spawn(move || {
                        source
                            .set_fenced(is_fenced)
                            .map_err(in_group(primary.name()))
                    }));
                }
            }
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().expect("a panic ends the daemon"))
        })?;
        *self.writes.lock() = wanted;
        Ok(())
    }

    /// Ends capture on a primary that is fenced. Returns each group's last entry.
    pub(crate) fn seal(&self) -> Result<Ends, Failure> {
        *self.writes.lock() = Writes::Sealed;
        let seal = |primary: &Arc<Primary>| {
            let last = primary.seal().map_err(in_group(primary.name()))?;
            Ok((primary.name().to_owned(), last))
        };
        // Whatever fails, since a stop passes over a role that is sealed.
        let sealed: Vec<_> = self.primaries().map(seal).collect();
        sealed.into_iter().collect()
    }

    /// Stops every group, whatever fails. A store that is fenced stays so.
    pub(crate) fn stop(&self) -> Result<(), Failure> {
        let mut outcome = Ok(());
        if self.writes() != Writes::Sealed {
            for group in &self.groups {
                let stopped = Handle::current().block_on(group.stop());
                outcome = outcome.and(stopped.map_err(in_group(group.name())));
            }
        }
        self.node.end();
        outcome
    }

    /// Follows a stop. Returns once the groups can be opened again.
    pub(crate) fn join(self: Arc<Self>) {
        let node = Arc::clone(&self.node);
        drop(self);
        node.join();
    }
}

pub(crate) fn in_group(group: &str) -> impl Fn(Error) -> Failure {
    move |error| Failure::from(error).in_group(group)
}
