//! The state directory's lock, and the role that is recorded in it.

use std::fs::{DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use twinlog_journal::Epoch;
use twinlog_replicator::state_file;

use crate::config::LocalNode;
use crate::failure::{Context, Failure};

/// How long a daemon that was just killed may take to let go of its lock.
const RELEASE: Duration = Duration::from_secs(2);

/// Stored in `node.state`.
#[derive(Serialize, Deserialize)]
struct Role {
    node: String,
    primary: String,
    epoch: Epoch,
}

pub(super) struct StateDir {
    role: Role,
    /// Where the role is still to be recorded, at the very first start.
    unsettled: Option<PathBuf>,
    _lock: File,
}

/// Journals hold the application's data, so they are closed to other users.
pub(super) fn create_private(directory: &Path) -> Result<(), Failure> {
    let create = || {
        directory.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(directory)?;
        File::open(directory.join(".."))?.sync_all()
    };
    create().map_err(|cause| {
        Failure::failed(format!(
            "cannot create {}: {cause}; run twinlog as root, or set state_dir",
            directory.display()
        ))
    })
}

impl StateDir {
    pub(super) async fn lock(local: &LocalNode) -> Result<Self, Failure> {
        let (directory, config) = (&local.state_dir, &local.config);
        if !directory.is_dir() {
            create_private(directory)?;
        }
        let _lock = take_lock(directory).await?;
        let file = directory.join("node.state");
        let stored: Option<Role> =
            state_file::load(&file).map_err(twinlog_replicator::Error::from)?;
        let unsettled = stored.is_none().then_some(file);
        let role = stored.unwrap_or_else(|| Role {
            node: local.name.clone(),
            primary: config.first_primary.clone(),
            epoch: Epoch::FIRST,
        });

        let (shown, Role { node, primary, .. }) = (directory.display(), &role);
        if *node != local.name {
            return Err(Failure::refused(format!(
                "{shown} holds the state of {node}, not of {}; correct --node, \
                 or give each node on this machine its own state_dir",
                local.name
            )));
        }
        if !config.nodes.contains_key(primary) {
            return Err(Failure::usage(format!(
                "the primary is {primary}, but {} has no such node; put it back",
                config.file.display()
            )));
        }
        if *primary != config.first_primary {
            tracing::warn!(
                "the primary stays {primary}: first_primary counts only at the first start"
            );
        }
        Ok(Self {
            role,
            unsettled,
            _lock,
        })
    }

    pub(super) fn primary(&self) -> &str {
        &self.role.primary
    }

    pub(super) fn epoch(&self) -> Epoch {
        self.role.epoch
    }

    pub(super) fn settle_role(&self) -> Result<(), Failure> {
        let saved = self
            .unsettled
            .iter()
            .try_for_each(|file| state_file::save(file, &self.role));
        Ok(saved.map_err(twinlog_replicator::Error::from)?)
    }
}

async fn take_lock(directory: &Path) -> Result<File, Failure> {
    let lock = File::open(directory).context("open", directory)?;
    let deadline = Instant::now() + RELEASE;
    loop {
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                tokio::time::sleep(RELEASE / 100).await;
            }
            Err(TryLockError::WouldBlock) => {
                return Err(Failure::refused(format!(
                    "another daemon is already running on the state directory {}; stop it \
                     first, or give each node on this machine its own state_dir",
                    directory.display()
                )));
            }
            other => return other.map(|()| lock).context("lock", directory),
        }
    }
}
