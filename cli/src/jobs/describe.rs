//! What a daemon tells `twinlog check` and `twinlog uninstall` of itself and its machine.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use nix::unistd::{Gid, Group, Uid, User};
use serde::{Deserialize, Serialize};
use twinlog_journal::Timestamp;

use crate::daemon::Daemon;
use crate::status::Status;

/// The numbers that files belong to.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Owners {
    pub(crate) users: BTreeSet<u32>,
    pub(crate) groups: BTreeSet<u32>,
}

/// Of those numbers that have one.
#[derive(Serialize, Deserialize)]
pub(crate) struct Names {
    pub(crate) users: BTreeMap<u32, String>,
    pub(crate) groups: BTreeMap<u32, String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Description {
    pub(crate) version: String,
    pub(crate) config_file: PathBuf,
    pub(crate) config_digest: [u8; 32],
    /// It is the primary, takes writes and has not failed, so its stores have what it has shipped.
    pub(crate) is_sound_primary: bool,
    /// The systemd unit of twinlog's that runs it.
    pub(crate) unit: Option<String>,
    pub(crate) names: Names,
    pub(crate) time: Timestamp,
}

impl Owners {
    /// On this machine.
    pub(crate) fn names(&self) -> Names {
        let user = |&id| Some((id, User::from_uid(Uid::from_raw(id)).ok()??.name));
        let group = |&id| Some((id, Group::from_gid(Gid::from_raw(id)).ok()??.name));
        Names {
            users: self.users.iter().filter_map(user).collect(),
            groups: self.groups.iter().filter_map(group).collect(),
        }
    }
}

impl Description {
    pub(super) fn of(daemon: &Daemon, owners: &Owners) -> Self {
        let config = &daemon.local.config;
        let status = Status::of(daemon);

        Self {
            version: env!("CARGO_PKG_VERSION").into(),
            config_file: config.file.clone(),
            config_digest: config.digest,
            is_sound_primary: status.takes_writes() && !status.has_failed(),
            unit: std::env::var("TWINLOG_UNIT").ok(),
            names: owners.names(),
            time: Timestamp::now(),
        }
    }
}
