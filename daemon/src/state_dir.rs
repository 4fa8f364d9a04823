//! The state directory's lock, and the role that is recorded in it.

use std::fs::{DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tokio::task::block_in_place;
use twinlog_cluster::{Role, RoleV1};
use twinlog_config::LocalNode;
use twinlog_journal::{Epoch, EpochNumber};
use twinlog_problems::{Context, Failure};
use twinlog_replicator::{Error, adopt_set_aside};
use twinlog_state::state_file;

/// How long a daemon that was just killed may take to let go of its lock.
const RELEASE: Duration = Duration::from_secs(2);

const ROLE_FILE: &str = "node.state";

pub(crate) struct StateDir {
    role_file: PathBuf,
    _lock: File,
    /// While this is held, whoever wants the lock waits for it, and is not refused.
    turn: Option<File>,
}

/// Journals hold the application's data, so they are closed to other users.
pub(crate) fn create_private(directory: &Path) -> Result<(), Failure> {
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
    /// There is no role before the very first start.
    pub(crate) async fn lock(local: &LocalNode) -> Result<(Self, Option<Role>), Failure> {
        let (mut locked, role) = Self::borrow(local).await?;
        locked.turn = None;
        Ok((locked, role))
    }

    /// As `lock`, for a short task that must not keep a daemon from starting.
    pub(crate) async fn borrow(local: &LocalNode) -> Result<(Self, Option<Role>), Failure> {
        let directory = &local.state_dir;
        if !directory.is_dir() {
            create_private(directory)?;
        }
        let groups = directory.join("groups");
        let turn = File::open(&groups).ok();
        block_in_place(|| turn.iter().try_for_each(File::lock)).context("lock", &groups)?;
        let _lock = take_lock(directory).await?;
        let role_file = directory.join(ROLE_FILE);
        let stored = read_role(local)?;
        // The files are as safe where they are, so this is no reason not to replicate.
        if let Err(error) = adopt_set_aside(directory) {
            tracing::warn!("{error}");
        }
        let first = stored
            .as_ref()
            .map(|role| &role.epoch)
            .filter(|epoch| epoch.number == EpochNumber::FIRST);
        if let Some(Epoch { primary, .. }) =
            first.filter(|epoch| epoch.primary != local.config.first_primary)
        {
            tracing::warn!(
                "the primary stays {primary}: first_primary counts only at the first start"
            );
        }
        Ok((
            Self {
                role_file,
                _lock,
                turn,
            },
            stored,
        ))
    }

    pub(crate) fn store(&self, role: &Role) -> Result<(), Failure> {
        Ok(state_file::save(&self.role_file, role).map_err(Error::from)?)
    }
}

/// It needs no lock. Refuses the state of another node.
pub fn read_role(local: &LocalNode) -> Result<Option<Role>, Failure> {
    let directory = &local.state_dir;
    let file = directory.join(ROLE_FILE);
    let migrated = || Ok(state_file::load::<RoleV1>(&file)?.map(Role::from));
    let stored = state_file::load(&file)
        .or_else(|_| migrated())
        .map_err(|error: state_file::Error| Error::from(error))?;
    if let Some(Role { node, .. }) = stored.as_ref().filter(|role| role.node != local.name) {
        return Err(Failure::refused(format!(
            "{} holds the state of {node}, not of {}; correct --node, \
                 or give each node on this machine its own state_dir",
            directory.display(),
            local.name
        )));
    }
    Ok(stored)
}

pub async fn take_lock(directory: &Path) -> Result<File, Failure> {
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
