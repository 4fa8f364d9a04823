//! Tells what other processes do on a file system, through whatever mount, namespace or descriptor.
//!
//! It knows nothing of trees or catalogs. An event names inodes, and its listener picks those that it
//! cares about. The kernel merges events and reports them after the fact, so each says only where to look.
//!
//! The kernel sends no event for a store to a shared mapping, for asynchronous I/O, or for a loop device's
//! writes. What it does report of those is the open that comes before, and the last close.

mod fanotify;

use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::OFlags;
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};
use rustix::thread::CapabilitySet;
use twinlog_journal::Timestamp;

use self::fanotify::{FanotifyGroup, RawEvent};
use crate::change::Name;
use crate::disk::mounts::Mount;
use crate::disk::{Handle, InodeKey, file_time_now};

/// The kernel merges the events of a busy file meanwhile, so a database on the same file system costs
/// a few events for each pause rather than one for each write.
const PAUSE: Duration = Duration::from_millis(20);
/// How soon the thread of an idle watcher finds that it has been dropped.
const IDLE_POLL: Timespec = Timespec {
    tv_sec: 1,
    tv_nsec: 0,
};
const OPEN_TRIES: u32 = 1000;
const BUFFER_BYTES: usize = 64 << 10;
const REMEMBERED_HANDLES: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// What one process has done to one object, or to one name.
pub(crate) struct WatchEvent {
    /// Absent for a process outside the daemon's PID namespace.
    pub(crate) pid: Option<u32>,
    /// Absent if it is gone, and where only a name has changed.
    pub(crate) object: Option<InodeKey>,
    /// The directory, and the name in it that was used.
    pub(crate) place: Option<(InodeKey, Name)>,
    pub(crate) has_opened: bool,
    /// The last close of a file that was open for writing. That can fall to any process which had the descriptor.
    pub(crate) has_closed: bool,
    /// Its content or its attributes.
    pub(crate) has_changed: bool,
    /// The name was made, removed or moved.
    pub(crate) has_changed_name: bool,
}

pub(crate) trait Listener: Send + Sync {
    fn hear(&self, event: WatchEvent);

    /// Some events were lost, so anything may have changed after that file time.
    fn overflow(&self, since: Timestamp);
}

/// It watches until it is dropped.
pub(crate) struct Watcher(Arc<EventReader>);

struct EventReader {
    group: Arc<FanotifyGroup>,
    /// Held while events are taken and passed on, so that `catch_up` overtakes none.
    inodes: Mutex<HandleResolver>,
    listener: Arc<dyn Listener>,
}

/// Finds the inodes that handles stand for.
struct HandleResolver {
    root: Arc<Handle>,
    mount: File,
    /// A handle never comes to mean another inode. `None` for one that is gone.
    known: LruCache<Box<[u8]>, Option<InodeKey>>,
    /// When the last reading began. No event from before that can be lost any more.
    read_at: Timestamp,
}

impl Watcher {
    /// Watches the file system of `root`, which lies on `mount`. Keys are those of that tree.
    pub(crate) fn start(
        root: &Arc<Handle>,
        mount: &Mount,
        listener: Arc<dyn Listener>,
    ) -> io::Result<Self> {
        let needed = CapabilitySet::SYS_ADMIN | CapabilitySet::DAC_READ_SEARCH;
        let held = rustix::thread::capabilities(None)?.effective;
        if !held.contains(needed) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        let group = Arc::new(FanotifyGroup::new()?);
        match group.mark(root.as_fd()) {
            Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {
                group.mark(top_subvolume(mount)?.as_fd())?
            }
            other => other?,
        }
        let inodes = HandleResolver {
            root: Arc::clone(root),
            mount: root.reopen(OFlags::RDONLY | OFlags::DIRECTORY)?,
            known: LruCache::new(REMEMBERED_HANDLES),
            read_at: file_time_now(),
        };
        let reader = Arc::new(EventReader {
            group: Arc::clone(&group),
            inodes: Mutex::new(inodes),
            listener,
        });
        let weak = Arc::downgrade(&reader);
        // The thread has the last reference to the group, since closing that takes the kernel some time.
        std::thread::spawn(move || keep_reading(&group, &weak));
        Ok(Self(reader))
    }

    /// Returns once the listener has heard of every call that ended before this one began.
    pub(crate) fn catch_up(&self) {
        self.0.read_queued();
    }
}

/// btrfs takes a mark only by way of its top subvolume, which many distributions do not mount.
/// This mount of it appears nowhere.
fn top_subvolume(mount: &Mount) -> io::Result<OwnedFd> {
    let context = mount::fsopen(&*mount.file_system, FsOpenFlags::FSOPEN_CLOEXEC)?;
    mount::fsconfig_set_string(&context, "source", &mount.source)?;
    mount::fsconfig_set_string(&context, "subvol", "/")?;
    mount::fsconfig_create(&context)?;
    let flags = FsMountFlags::FSMOUNT_CLOEXEC;
    Ok(mount::fsmount(&context, flags, MountAttrFlags::empty())?)
}

fn keep_reading(group: &FanotifyGroup, reader: &Weak<EventReader>) {
    loop {
        let mut polled = [PollFd::new(group, PollFlags::IN)];
        let is_idle = rustix::event::poll(&mut polled, Some(&IDLE_POLL)) == Ok(0);
        let Some(reader) = reader.upgrade() else {
            return;
        };
        if !is_idle {
            reader.read_queued();
            drop(reader);
            std::thread::sleep(PAUSE);
        }
    }
}

impl EventReader {
    fn read_queued(&self) {
        let mut inodes = self.inodes.lock();
        let since = std::mem::replace(&mut inodes.read_at, file_time_now());
        if let Err(error) = self.pass_on(&mut inodes, since) {
            tracing::warn!("cannot follow the changes on a file system: {error}");
            self.listener.overflow(since);
        }
    }

    /// It stops at what was queued when it began, since a busy file system never lets the queue run dry.
    fn pass_on(&self, inodes: &mut HandleResolver, since: Timestamp) -> io::Result<()> {
        let mut left = self.group.queued_bytes()? as usize / fanotify::EVENT_HEAD_BYTES;
        let mut buffer = vec![0; if left > 0 { BUFFER_BYTES } else { 0 }];
        let own_pid = std::process::id();
        while left > 0 {
            let mut events = self.group.read(&mut buffer)?.peekable();
            if events.peek().is_none() {
                break;
            }
            for raw in events {
                left = left.saturating_sub(1);
                if raw.mask & fanotify::OVERFLOWED != 0 {
                    self.listener.overflow(since);
                } else if raw.pid != own_pid {
                    self.listener.hear(inodes.resolve(&raw)?);
                }
            }
        }
        Ok(())
    }
}

impl HandleResolver {
    fn resolve(&mut self, raw: &RawEvent<'_>) -> io::Result<WatchEvent> {
        let file = self.key(raw.file)?;
        let directory = self.key(raw.directory)?;
        let has = |actions| raw.mask & actions != 0;
        Ok(WatchEvent {
            pid: Some(raw.pid).filter(|&pid| pid != 0),
            object: if raw.name == b"." { directory } else { file },
            place: directory.zip(Name::new(raw.name)),
            has_opened: has(fanotify::OPENED),
            has_closed: has(fanotify::CLOSED_AFTER_WRITING),
            has_changed: has(fanotify::CHANGED),
            has_changed_name: has(fanotify::NAME_CHANGED),
        })
    }

    fn key(&mut self, handle: Option<&[u8]>) -> io::Result<Option<InodeKey>> {
        let Some(handle) = handle else {
            return Ok(None);
        };
        if let Some(&key) = self.known.get(handle) {
            return Ok(key);
        }
        let mut tries = 1..OPEN_TRIES;
        let opened = loop {
            match fanotify::open_handle(self.mount.as_fd(), handle) {
                // The kernel also says so while a new file is being made with that inode's number.
                Err(error)
                    if error.kind() == io::ErrorKind::OutOfMemory && tries.next().is_some() =>
                {
                    std::thread::sleep(Duration::from_millis(1));
                }
                opened => break opened,
            }
        };
        let key = match opened.and_then(|opened| self.root.adopt(opened).stat()) {
            Ok(stat) => Some(stat.key),
            Err(error) if crate::error::is_drift(&error) => None,
            Err(error) => return Err(error),
        };
        self.known.put(handle.into(), key);
        Ok(key)
    }
}
