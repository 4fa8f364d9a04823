//! A node's groups, for as long as it has one role under one primary. A change of either ends
//! the duty, and begins another.

mod backups;
mod conversion;
mod groups;
mod primaries;
mod release;

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use twinlog_auditor::Auditor;
#[cfg(not(test))]
use twinlog_postgres as tables;
use twinlog_replicator::{
    Backup, Code, Error, Group, Key, Node, Peer, Primary, StoreCondition, Term,
};

pub(crate) use self::conversion::{Promotion, Reservations};
pub(crate) use self::groups::require_outside;
pub(crate) use self::release::release;
use crate::config::LocalNode;
use crate::failure::Failure;
#[cfg(test)]
use crate::simulation::tables;

/// How long the threads of a duty that has ended may take to close their files.
const WINDING_UP: Duration = Duration::from_secs(60);

/// What the operator has said may have been replaced on a primary.
#[derive(Clone, Copy, Default)]
pub(crate) struct Accepted {
    pub(crate) directory: bool,
    pub(crate) database: bool,
}

/// How a duty begins.
#[derive(Default)]
pub(crate) struct Start {
    pub(crate) accepted: Accepted,
    pub(crate) is_fenced: bool,
    pub(crate) promotion: Option<Promotion>,
    /// While the node rejoins, the name of the saved folder that takes its own changes.
    pub(crate) rejoin_folder: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Writes {
    Taken,
    Fenced,
    /// A store has failed to follow.
    InDoubt,
    /// Fenced, and capture has ended.
    Sealed,
}

pub(crate) struct Duty {
    pub(crate) local: LocalNode,
    pub(crate) groups: Vec<Group>,
    /// One for each store of each group, on a backup.
    pub(crate) auditors: Vec<Arc<Auditor>>,
    writes: Mutex<Writes>,
    pub(crate) node: Arc<Node>,
}

fn peer(local: &LocalNode, name: &str) -> Peer {
    Peer {
        name: name.to_owned(),
        address: local.config.nodes[name].address.clone(),
    }
}

impl Duty {
    /// No group is open yet.
    pub(crate) fn new(local: &LocalNode, key: &Key, term: &Term) -> Self {
        let node = Node::new(
            local.name.clone(),
            key.clone(),
            term.clone(),
            peer(local, &term.primary),
            local.config.digest,
        );
        Self {
            local: LocalNode {
                under: Some(term.primary.clone()),
                ..local.clone()
            },
            groups: Vec::new(),
            auditors: Vec::new(),
            writes: Mutex::new(Writes::Fenced),
            node: Arc::new(node),
        }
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

    pub(crate) fn writes(&self) -> Writes {
        *self.writes.lock()
    }

    /// As far as is known without asking the stores.
    pub(crate) fn takes_writes(&self) -> bool {
        let mut problems = self.primaries().flat_map(|primary| primary.own_problems());
        self.writes() == Writes::Taken && !problems.any(|problem| problem.is(Code::StoreDown))
    }

    pub(crate) fn has_working_stores(&self) -> bool {
        self.worst_store() == StoreCondition::Working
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
            let sources = self.primaries().flat_map(|primary| {
                primary
                    .sources()
                    .iter()
                    .map(|source| (primary.name(), source))
            });
            let threads: Vec<_> = sources
                .map(|(group, source)| (group, scope.spawn(move || source.set_fenced(is_fenced))))
                .collect();
            threads.into_iter().try_for_each(|(group, thread)| {
                thread
                    .join()
                    .unwrap_or(Err(Error::Halted))
                    .map_err(|error| Failure::from(error).in_group(group))
            })
        })?;
        *self.writes.lock() = wanted;
        Ok(())
    }

    /// Ends capture on a primary that is fenced. Returns each group's last entry.
    pub(crate) fn seal(&self) -> Result<Ends, Failure> {
        *self.writes.lock() = Writes::Sealed;
        let seal = |primary: &Arc<Primary>| {
            Ok((
                primary.name().to_owned(),
                primary
                    .seal()
                    .map_err(|error| Failure::from(error).in_group(primary.name()))?,
            ))
        };
        // Whatever fails, since a stop passes over a duty that is sealed.
        let sealed: Vec<_> = self.primaries().map(seal).collect();
        sealed.into_iter().collect()
    }

    /// Stops every group, whatever fails. A store that is fenced stays so.
    pub(crate) fn stop(&self) -> Result<(), Failure> {
        let mut outcome = Ok(());
        for group in self
            .groups
            .iter()
            .filter(|_| self.writes() != Writes::Sealed)
        {
            let stopped = Handle::current().block_on(group.stop());
            outcome =
                outcome.and(stopped.map_err(|error| Failure::from(error).in_group(group.name())));
        }
        self.node.end();
        outcome
    }

    /// After a stop. Returns once the groups can be opened again.
    pub(crate) fn wind_up(duty: Arc<Self>) {
        let node = Arc::downgrade(&duty.node);
        let began = Instant::now();
        drop(duty);
        while node.strong_count() > 0 {
            // A crash is recovered from, and two owners of one journal are not.
            assert!(
                began.elapsed() < WINDING_UP,
                "the work of the last role does not end"
            );
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// An entry of each group.
pub(crate) type Ends = std::collections::BTreeMap<String, twinlog_journal::Sequence>;
