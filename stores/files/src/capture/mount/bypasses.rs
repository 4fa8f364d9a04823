//! What the primary does about the ways around its mount: it names them, and has the tree rescanned.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use twinlog_replicator::{Alarm, Code, first_few, printable_path};

use super::session::Mounted;
use crate::bypass::{BypassMonitor, Changes, Culprit, Effort, LastScan, TreeInodes};
use crate::capture::notification::Notification;
use crate::capture::tree::CapturedTree;
use crate::catalog::Object;
use crate::change::{Kind, Link};
use crate::disk::{Handle, InodeKey};
use crate::processes::Process;

pub(super) const WHOLE_TREE: Option<&str> = Some("file:.");

/// Each rescan costs the backups a resync, which the next rescan would cut short. So while changes keep
/// coming, the pause between rescans doubles up to the longest. It ends early once they have ceased.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const QUIET: Duration = Duration::from_secs(2);

impl TreeInodes for Weak<CapturedTree> {
    fn contains(&self, key: InodeKey) -> bool {
        self.upgrade().is_some_and(|tree| tree.state.contains(key))
    }

    fn with_number(&self, number: u64) -> Vec<InodeKey> {
        let numbered = |tree: Arc<CapturedTree>| tree.state.with_number(number);
        self.upgrade().map(numbered).unwrap_or_default()
    }
}

struct Schedule {
    /// Of the last change that no rescan covers yet.
    changed_at: Option<Instant>,
    /// When the last rescan for such changes ended.
    rescanned_at: Option<Instant>,
    pause: Duration,
    last_scan: LastScan,
}

pub(in crate::capture) struct Bypasses {
    tree: Arc<CapturedTree>,
    pub(super) monitor: Arc<BypassMonitor>,
    /// Held for each look, so that no caller finds the tree protected while another has news of it.
    schedule: Mutex<Schedule>,
    held: Alarm,
    changed: Alarm,
}

impl Bypasses {
    /// To be called before the first rescan reads anything.
    pub(in crate::capture) fn watch(tree: &Arc<CapturedTree>) -> Self {
        let problems = tree.journals.problems();
        let inodes = Box::new(Arc::downgrade(tree));
        let schedule = Schedule {
            changed_at: None,
            rescanned_at: None,
            pause: FIRST_PAUSE,
            last_scan: LastScan::default(),
        };
        Self {
            monitor: Arc::new(BypassMonitor::start(
                &tree.dir_lock,
                tree.handles.root(),
                inodes,
                problems,
            )),
            tree: Arc::clone(tree),
            schedule: Mutex::new(schedule),
            held: problems.alarm(Code::Unprotected),
            changed: problems.alarm(Code::Unprotected),
        }
    }

    /// For a start that needs no rescan. Nothing was watching while the role or the daemon changed.
    pub(in crate::capture) fn owe_scan(&self) {
        self.monitor.owe_scan();
        self.tree.state.lock().may_have_missed = true;
    }

    /// Leaves the tree unprotected if anything has gone around the mount.
    pub(super) fn look(&self, mounted: &Mounted, effort: Effort, is_stopping: impl Fn() -> bool) {
        let mut schedule = self.schedule.lock();
        let is_protected = || self.tree.state.lock().is_protected();
        let mut changes = self.monitor.take_changes();
        if is_protected() && self.monitor.is_search_due(effort) {
            self.find_holders();
            changes.add(self.monitor.take_changes());
        }
        self.distrust(changes, mounted, &mut schedule);
        if is_protected() {
            let scan = || self.tree.scan(&is_stopping);
            let last = &mut schedule.last_scan;
            if let Err(id) = self.monitor.scan_if_due(last, effort, scan) {
                let name = self.tree.state.lock().catalog.name(id);
                self.raise(&format!("{name} was changed"), &mut schedule);
            }
        }
        let may_have_missed = self.monitor.may_have_missed(&schedule.last_scan);
        self.tree.state.lock().may_have_missed = may_have_missed;
        self.clear_if_covered(&mut schedule);
    }

    /// As `look`, for just what the watch has seen.
    pub(super) fn take_changes(&self, mounted: &Mounted) {
        let mut schedule = self.schedule.lock();
        self.distrust(self.monitor.take_changes(), mounted, &mut schedule);
    }

    /// As `take_changes`, for a time in which the directory was plain, so that they are no fault to report.
    /// True if there may have been any.
    pub(super) fn has_seen_changes(&self) -> bool {
        let changes = self.monitor.take_changes();
        let has_any = !changes.is_empty();
        self.tree.state.lock().doubt(changes.objects);
        has_any
    }

    fn distrust(&self, changes: Changes, mounted: &Mounted, schedule: &mut Schedule) {
        if let Some(since) = changes.lost_since {
            // From here on each change looks first, until the scan has ended.
            self.tree.state.lock().may_have_missed = true;
            let tree = &self.tree;
            tree.between_changes(|| tree.state.lock().doubt_changed_since(since));
        }
        if changes.culprits.is_empty() {
            return;
        }
        let mut state = self.tree.state.lock();
        state.doubt(changes.objects);
        let describe = |culprit: &Culprit| {
            let id = state.id_of(culprit.object);
            culprit.describe(id.map(|id| state.catalog.path(id)).unwrap_or_default())
        };
        let changed_by = first_few(changes.culprits.iter().map(describe));
        let names: Vec<_> = (changes.names.into_iter())
            .filter_map(|(directory, name)| Some(Link::new(state.id_of(directory)?, &name)))
            .collect();
        drop(state);
        self.raise(&changed_by, schedule);
        // The kernel remembers what each name leads to, and which names do not exist.
        mounted.invalidate(names.iter().map(Notification::drop_name));
    }

    fn raise(&self, changed_by: &str, schedule: &mut Schedule) {
        self.tree.state.lock().distrust();
        schedule.changed_at = Some(Instant::now());
        self.changed.raise_about(
            WHOLE_TREE,
            format!(
                "{changed_by}, around twinlog's mount on {}. The backups are resynced. Have that \
                 process use the mount: restart it, or its container",
                self.tree.dir_lock.path.display()
            ),
        );
    }

    /// For a tree that is not protected. Holders that change nothing get no rescan until they are gone.
    pub(super) fn is_rescan_due(&self) -> bool {
        let schedule = self.schedule.lock();
        match schedule.changed_at {
            Some(changed_at) => {
                changed_at.elapsed() >= QUIET
                    || (schedule.rescanned_at).is_none_or(|at| at.elapsed() >= schedule.pause)
            }
            None => self.monitor.may_search_again() && !self.find_holders(),
        }
    }

    pub(super) fn begin_rescan(&self) {
        let mut schedule = self.schedule.lock();
        if let Some(changed_at) = schedule.changed_at.take() {
            let since_last = |at: Instant| changed_at.saturating_duration_since(at);
            let is_stream = changed_at.elapsed() < QUIET
                && (schedule.rescanned_at)
                    .is_some_and(|at| since_last(at) < schedule.pause + QUIET);
            schedule.pause = if is_stream {
                LONGEST_PAUSE.min(schedule.pause * 2)
            } else {
                FIRST_PAUSE
            };
        }
        self.tree.state.lock().begin_rescan();
    }

    pub(super) fn end_rescan(&self) {
        let mut schedule = self.schedule.lock();
        schedule.rescanned_at = Some(Instant::now());
        self.clear_if_covered(&mut schedule);
    }

    /// A rescan that began for another reason covers the changes too.
    fn clear_if_covered(&self, schedule: &mut Schedule) {
        let state = self.tree.state.lock();
        if state.is_protected() {
            schedule.changed_at = None;
        }
        if schedule.changed_at.is_none() && !state.is_rescanning() {
            self.changed.mark_mended();
        }
    }

    /// True if there are any. The tree is then not protected until a rescan has followed their end.
    pub(super) fn find_holders(&self) -> bool {
        let found = self.monitor.search(&self.tree.dir_lock);
        self.tree.state.lock().doubt(found.written);
        let holders = [found.all, self.bound_sockets()].concat();
        if holders.is_empty() {
            self.held.clear();
            return false;
        }
        self.tree.state.lock().distrust();
        self.held.raise_about(
            WHOLE_TREE,
            format!(
                "{} is in use by a way around twinlog's mount: {}. Restart or remove that (in a \
                 shell, `cd \"$PWD\"` will do). Until then its locks, pipes and appends do not \
                 meet those of other processes, and not all that it changes is copied",
                self.tree.dir_lock.path.display(),
                first_few(holders)
            ),
        );
        true
    }

    /// A socket that was bound before the mount takes no connection through it.
    fn bound_sockets(&self) -> Vec<String> {
        let is_socket = |_, object: &Object| object.kind == Kind::Socket;
        let sockets = self.tree.state.lock().catalog.ids_where(is_socket);
        let words = |id| {
            let path = self.tree.path(id);
            let name = path.file_name().unwrap_or_default();
            let owner = Process::others().find(|process| process.has_socket_named(name));
            let owner = owner.map_or("a process".into(), |process| process.to_string());
            format!("{owner} listens on {}", printable_path(&path))
        };
        let is_in_use = |&id: &_| self.tree.open(id).is_ok_and(|socket| is_bound(&socket));
        sockets.into_iter().filter(is_in_use).map(words).collect()
    }
}

/// Connecting a datagram socket disturbs no listener. It is refused only if there is none of any type.
fn is_bound(socket: &Handle) -> bool {
    let connect = || {
        let flags = SocketFlags::CLOEXEC;
        let probe = rustix::net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None)?;
        rustix::net::connect(probe, &SocketAddrUnix::new(socket.proc_path())?)
    };
    matches!(connect(), Ok(()) | Err(Errno::PROTOTYPE))
}
