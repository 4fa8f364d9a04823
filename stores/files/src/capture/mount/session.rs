//! The FUSE mount over the directory.
//!
//! The daemon never opens anything through its own mount. If it were killed while waiting for its
//! own answer, it could not die.

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;

use fuser::{Config, MountOption, Session, SessionACL};

use super::flags::MountFlags;
use crate::Error;
use crate::capture::caller;
use crate::capture::fuse::Passthrough;
use crate::capture::handoff::KeptMount;
use crate::capture::notification::{Notification, send_from_child};
use crate::capture::tree::CapturedTree;
use crate::disk::dir_lock::DirLock;
use crate::disk::mounts::{self, MountTable};
use crate::disk::{Handle, fd_store, fence, is_root_user};
use crate::error::Context;

/// Enough that several slow calls at once need no extra threads.
const FEWEST_THREADS: usize = 8;
const MOST_THREADS: usize = 32;

pub(super) struct Mounted {
    path: PathBuf,
    device: u64,
    /// The device, for as long as it is served.
    connection: Weak<OwnedFd>,
    flags: MountFlags,
    session: JoinHandle<std::io::Result<()>>,
}

fn threads() -> usize {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    cores.clamp(FEWEST_THREADS, MOST_THREADS)
}

fn config(dir_lock: &DirLock) -> Result<Config, Error> {
    let beneath = &dir_lock.mount;
    caller::check().context("take on other users' identities to serve", &dir_lock.path)?;
    let mut config = Config::default();
    config.n_threads = Some(threads());
    config.mount_options = vec![
        MountOption::FSName(dir_lock.source.clone()),
        MountOption::DefaultPermissions,
    ];
    // The directory allows neither more nor less than it did. `follow_flags` sets the other flags,
    // but these must hold from the first moment, and in every namespace that the mount spreads to.
    let options = &mut config.mount_options;
    if beneath.has_option("noexec") {
        options.push(MountOption::NoExec);
    }
    if is_root_user() {
        config.acl = SessionACL::All;
        if !beneath.has_option("nosuid") {
            options.push(MountOption::Suid);
        }
        if !beneath.has_option("nodev") {
            options.push(MountOption::Dev);
        }
    }

    Ok(config)
}

impl Mounted {
    /// `before_serving` runs once the directory is covered, while all calls to it wait.
    pub(super) fn over(
        tree: &Arc<CapturedTree>,
        before_serving: impl FnOnce(),
    ) -> Result<Self, Error> {
        let path = &tree.dir_lock.path;
        Self::serve(tree, |passthrough| {
            let session = Session::new(passthrough, path, &config(&tree.dir_lock)?);
            let session = session.map_err(|cause| Error::Mount {
                path: path.clone(),
                cause,
            })?;
            if let Some((handoff, &handshake)) = tree.handoff.as_ref().zip(tree.handshake.get()) {
                handoff.store_fds(handshake, tree.handles.root(), session.as_fd());
            }
            before_serving();
            Ok(session)
        })
    }

    /// Serves the mount that the last daemon has left.
    pub(super) fn resume(tree: &Arc<CapturedTree>, kept: KeptMount) -> Result<Self, Error> {
        let path = &tree.dir_lock.path;
        tree.inherit(kept.records, kept.nameless)?;
        // What the first daemon agreed on holds, whatever this one would ask for.
        tree.handshake.get_or_init(|| kept.handshake);
        Self::serve(tree, |passthrough| {
            let config = config(&tree.dir_lock)?;
            let session = kept.device.resume(passthrough, kept.handshake, config);
            let session = session.context("take over the mount on", path)?;
            fd_store::accept(path);
            tracing::info!("serving the mount that was kept on {}", path.display());
            Ok(session)
        })
    }

    fn serve(
        tree: &Arc<CapturedTree>,
        connect: impl FnOnce(Passthrough) -> Result<Session<Passthrough>, Error>,
    ) -> Result<Self, Error> {
        let passthrough = Passthrough::new(tree, threads());
        let busy_poll = Arc::clone(&passthrough.busy_poll);
        let notifier = Arc::clone(&passthrough.notifier);
        let session = connect(passthrough)?;
        busy_poll.begin(session.as_fd());
        notifier.get_or_init(|| session.notifier());
        let path = tree.dir_lock.path.clone();
        let connection = session.as_fd().try_clone_to_owned();
        let connection = Arc::new(connection.context("serve", &path)?);
        let device = MountTable::own()?
            .holding(&path)
            .map_or(0, |mount| mount.device);
        tree.mount_device.get_or_init(|| device);
        let mounted = Self {
            connection: Arc::downgrade(&connection),
            flags: MountFlags::new(tree.handles.root()),
            session: std::thread::spawn(move || {
                let _connection = connection;
                session.run()
            }),
            device,
            path,
        };
        mounted.follow_flags();
        Ok(mounted)
    }

    /// Gives the mount the flags of the one beneath, such as `ro` and `noexec`. To be called
    /// whenever the mount table changes. It does nothing unless those flags have changed.
    pub(super) fn follow_flags(&self) {
        // Only root may change a mount's flags.
        if is_root_user()
            && self.is_on_top()
            && let Err(error) = self.flags.follow(&self.path)
        {
            tracing::warn!("{error}");
        }
    }

    /// False if someone has unmounted or covered it.
    pub(super) fn is_in_place(&self) -> bool {
        !self.session.is_finished() && self.is_on_top()
    }

    fn is_on_top(&self) -> bool {
        mounts::device_at(&self.path) == Some(self.device)
    }

    /// Makes the kernel drop what these name. It may wait for the application's calls.
    pub(super) fn invalidate(&self, notifications: impl IntoIterator<Item = Notification>) {
        let notifications: Vec<_> = notifications.into_iter().collect();
        if let Some(connection) = self.connection.upgrade()
            && !notifications.is_empty()
            && let Err(error) = send_from_child(connection.as_fd(), &notifications)
        {
            let path = self.path.display();
            tracing::warn!(
                "{path} may show outdated files, since no process can be started: {error}"
            );
        }
    }

    /// Leaves a fence in its place.
    pub(super) fn give_way(&self, root: &Handle) -> Result<(), Error> {
        fd_store::withdraw(&self.path);
        if self.is_on_top() {
            fence::replace_mount(&self.path, Some(root))
        } else {
            fence::raise(&self.path).map(drop)
        }
    }

    /// Descriptors that are still open keep working until the daemon exits.
    pub(super) fn detach(&self) -> Result<(), Error> {
        fd_store::withdraw(&self.path);
        if self.is_on_top() {
            mounts::detach(&self.path)?;
        }
        Ok(())
    }
}
