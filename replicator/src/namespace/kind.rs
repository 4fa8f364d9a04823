//! The kinds of store that a group can have. The replicator, the auditor and the daemon tell them apart
//! only by this table, and by how their objects are named.

use serde::{Deserialize, Serialize};
use twinlog_journal::StoreId;

/// Its number is stored in each entry. A store that is cheaper to ask comes earlier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum StoreKind {
    Files = 0,
    Tables = 1,
}

pub struct KindFacts {
    /// Its objects, in a message or a file's name.
    pub objects: &'static str,
    /// The pattern that matches all of them.
    pub everything: &'static str,
    /// What the delete guard counts, and the least loss that it refuses. Below that, ordinary use
    /// would trip it.
    pub guarded: (&'static str, u64),
    /// It has definitions besides its objects, which are compared before a switchover.
    pub has_definitions: bool,
    /// A backup can tell what someone else has changed in it, and does so before it takes over.
    pub is_watched: bool,
    /// Each primary has ids of its own for the objects.
    pub is_renumbered: bool,
    /// A copy of it may have to wait for open commits, so those cannot always wait for the copy.
    pub copy_awaits_commits: bool,
    /// Its fence is stored in it, and so outlasts a reboot.
    pub keeps_fence: bool,
    /// A base of it can have just the objects that were resynced. If not, one shares all others with the last.
    pub has_partial_bases: bool,
}

impl StoreKind {
    pub const ALL: [Self; 2] = [Self::Files, Self::Tables];

    pub const fn id(self) -> StoreId {
        StoreId(self as u8)
    }

    pub fn of(id: StoreId) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.id() == id)
    }

    pub fn objects(self) -> &'static str {
        self.facts().objects
    }

    /// A backup's sync states, flags, pending resync and spill queues, within its group's directory.
    pub(crate) fn state_files(self) -> [String; 4] {
        let store = self.objects();
        [
            format!("{store}-states.redb"),
            format!("{store}-flags.redb"),
            format!("{store}-resync.state"),
            format!("spill/{store}"),
        ]
    }

    pub fn facts(self) -> KindFacts {
        match self {
            Self::Files => KindFacts {
                objects: "files",
                everything: "file:.",
                guarded: ("files and directories", 10),
                has_definitions: false,
                is_watched: true,
                is_renumbered: false,
                copy_awaits_commits: false,
                keeps_fence: false,
                has_partial_bases: false,
            },
            Self::Tables => KindFacts {
                objects: "tables",
                everything: "table:*",
                guarded: ("rows", 50),
                has_definitions: true,
                is_watched: false,
                is_renumbered: true,
                copy_awaits_commits: true,
                keeps_fence: true,
                has_partial_bases: true,
            },
        }
    }
}
