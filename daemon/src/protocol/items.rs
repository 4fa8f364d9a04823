//! What jobs are given, and what they answer with.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use nix::unistd::{Gid, Group, Uid, User};
use serde::{Deserialize, Serialize};
use twinlog_auditor::Finding;
use twinlog_journal::{ObjectId, Timestamp};
use twinlog_problems::Failure;
use twinlog_replicator::{ObjectState, Skip, StoreKind};
use twinlog_state::Event;

/// A report in pieces, since it may have millions of findings.
#[derive(Serialize, Deserialize)]
pub enum Audited {
    Counts { audited: u64, skipped: u64 },
    Finding { group: String, finding: Finding },
    Failure(String),
    Refusal(String),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Known {
    pub store: StoreKind,
    pub id: ObjectId,
    /// Absent if a backup has only the object's id so far.
    pub name: Option<String>,
    pub group: Option<String>,
    pub state: ObjectState,
    pub reason: Option<String>,
    /// When, and whether it found a difference.
    pub last_audit: Option<(Timestamp, bool)>,
}

#[derive(Serialize, Deserialize)]
pub struct Happened {
    /// Absent for a change of role.
    pub group: Option<String>,
    pub event: Event,
}

/// An object that a journaling command was about. Its JSON fields are a promise to users' programs.
#[derive(Serialize, Deserialize)]
pub struct JournalingOutcome {
    pub object: String,
    pub group: Option<String>,
    pub changed: bool,
    /// Why it is not replicated all the same.
    pub reason: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum ObjectCommand {
    Spill { discard: bool },
    Activate { from: Option<Skip> },
    Resync { force: bool },
}

#[derive(Serialize, Deserialize)]
pub struct ObjectOutcome {
    pub object: String,
    pub group: String,
    pub state: ObjectState,
    pub reason: Option<String>,
    pub failure: Option<Failure>,
}

#[derive(Serialize, Deserialize)]
pub struct Marked {
    pub group: String,
    pub position: String,
    pub time: Timestamp,
    /// The backups that had not caught up.
    pub late: Vec<String>,
}

/// The numbers that files belong to.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Owners {
    pub users: BTreeSet<u32>,
    pub groups: BTreeSet<u32>,
}

/// Of those numbers that have one.
#[derive(Serialize, Deserialize)]
pub struct Names {
    pub users: BTreeMap<u32, String>,
    pub groups: BTreeMap<u32, String>,
}

#[derive(Serialize, Deserialize)]
pub struct Description {
    pub version: String,
    pub config_file: PathBuf,
    pub config_digest: [u8; 32],
    /// It is the primary, takes writes and has not failed, so its stores have what it has shipped.
    pub is_sound_primary: bool,
    /// The systemd unit of twinlog's that runs it.
    pub unit: Option<String>,
    pub names: Names,
    pub time: Timestamp,
}

impl Owners {
    /// On this machine.
    pub fn names(&self) -> Names {
        let user = |&id| Some((id, User::from_uid(Uid::from_raw(id)).ok()??.name));
        let group = |&id| Some((id, Group::from_gid(Gid::from_raw(id)).ok()??.name));
        Names {
            users: self.users.iter().filter_map(user).collect(),
            groups: self.groups.iter().filter_map(group).collect(),
        }
    }
}
