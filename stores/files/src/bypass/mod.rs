//! Finds the changes to a tree that are not the daemon's, in both roles.
//!
//! | A way around | Is found by |
//! |---|---|
//! | An ordinary call, from any namespace | Its event |
//! | A mapping, asynchronous I/O or a loop device | A search for holders, at the start and after each foreign open |
//! | Any, where there is no mark or events were lost | A scan of change times, which each role does its own way |
//! | A mapping of a process that `/proc` does not show | A slow scan, and the event of its last close |

mod holders;
mod loops;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use twinlog_journal::Timestamp;
use twinlog_replicator::{Alarm, Code, ObjectName, Problems};

pub(crate) use self::holders::{Holders, find_holders};
use crate::change::Name;
use crate::disk::dir_lock::DirLock;
use crate::disk::{Handle, InodeKey};
use crate::pace::{IDLE, PROMPT, Pace, STEADY, Stopwatch};
use crate::processes::Process;
use crate::watch::{Listener, WatchEvent, Watcher};

/// Beyond these, a scan costs less memory than a list.
const MOST_NAMES: usize = 10_000;
const MOST_CULPRITS: usize = 4;

/// The inodes of a tree.
pub(crate) trait TreeInodes: Send + Sync {
    fn contains(&self, key: InodeKey) -> bool;

    /// It reads them all. Only btrfs subvolumes can give it more than one.
    fn with_number(&self, number: u64) -> Vec<InodeKey>;
}

/// Who has made a change, and one example of it.
#[derive(Clone)]
pub(crate) struct Culprit {
    pid: Option<u32>,
    /// In words, since the process may be gone by the time that anyone asks.
    pub(crate) process: String,
    pub(crate) object: InodeKey,
    /// If the change is to a name in that directory.
    pub(crate) name: Option<Name>,
}

impl Culprit {
    /// `path` is that of its object.
    pub(crate) fn describe(&self, mut path: PathBuf) -> String {
        path.extend(self.name.iter().map(Name::as_os_str));
        format!("{} was changed by {}", ObjectName::File(path), self.process)
    }
}

/// What others have changed.
#[derive(Clone, Default)]
pub(crate) struct Changes {
    pub(crate) objects: HashSet<InodeKey>,
    /// Each with its directory.
    pub(crate) names: HashSet<(InodeKey, Name)>,
    /// The first few. There is none if nothing has changed.
    pub(crate) culprits: Vec<Culprit>,
    /// Events were lost after this file time. A scan finds their changes, unless the daemon has changed the
    /// same object since.
    pub(crate) lost_since: Option<Timestamp>,
}

impl Changes {
    pub(crate) fn is_empty(&self) -> bool {
        self.culprits.is_empty() && self.lost_since.is_none()
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.lost_since = self.lost_since.into_iter().chain(other.lost_since).min();
        self.objects.extend(other.objects);
        self.names.extend(other.names);
        self.culprits.extend(other.culprits);
        self.culprits.truncate(MOST_CULPRITS);
    }
}

/// How long a look may take.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Effort {
    /// Costly work is done only now and then.
    Paced,
    /// Someone relies on the answer.
    Complete,
}

#[derive(Default)]
struct Heard {
    changes: Changes,
    /// Files that others have opened since the last search for holders began.
    opened: HashSet<InodeKey>,
    /// Those that they had opened before it, or that it found open for writing.
    searched: HashSet<InodeKey>,
    has_readers: bool,
    has_writers: bool,
    /// How often something may have changed with no event.
    blind_spells: u64,
    last_search: Pace,
}

/// The last scan of one catalog. Groups that share a backup's directory have one each.
#[derive(Default)]
pub(crate) struct LastScan {
    pace: Pace,
    /// How many had been before it began.
    blind_spells: u64,
}

struct Inbox {
    inodes: Box<dyn TreeInodes>,
    heard: Mutex<Heard>,
}

pub(crate) struct BypassMonitor {
    watcher: Option<Watcher>,
    inbox: Arc<Inbox>,
    root: Arc<Handle>,
    sees_all_processes: bool,
    _unwatched: Alarm,
}

impl BypassMonitor {
    /// What changed before this call is left to the caller.
    pub(crate) fn start(
        dir_lock: &DirLock,
        root: &Arc<Handle>,
        inodes: Box<dyn TreeInodes>,
        problems: &Problems,
    ) -> Self {
        let heard = Mutex::default();
        let inbox = Arc::new(Inbox { inodes, heard });
        let unwatched = problems.alarm(Code::Unwatched);
        let watcher = Watcher::start(root, &dir_lock.mount, Arc::clone(&inbox) as _);
        if let Err(error) = &watcher {
            unwatched.raise(format!(
                "fanotify cannot watch the file system of {} ({error}), so changes that go around \
                 twinlog are found by scans, later and without their process. Run the daemon as \
                 root, on a local file system",
                dir_lock.path.display()
            ));
        }
        Self {
            watcher: watcher.ok(),
            inbox,
            root: Arc::clone(root),
            sees_all_processes: Process::are_all_visible(),
            _unwatched: unwatched,
        }
    }

    pub(crate) fn catch_up(&self) {
        if let Some(watcher) = &self.watcher {
            watcher.catch_up();
        }
    }

    /// All that the watch has seen since the last call, up to the present.
    pub(crate) fn take_changes(&self) -> Changes {
        self.catch_up();
        std::mem::take(&mut self.inbox.heard.lock().changes)
    }

    /// Whether `take_changes` would give anything, as of a moment ago. It asks the kernel nothing.
    pub(crate) fn has_changes(&self) -> bool {
        !self.inbox.heard.lock().changes.is_empty()
    }

    /// Whether anything may have changed up to the present that `take_changes` has not given yet.
    pub(crate) fn may_have_changes(&self) -> bool {
        self.catch_up();
        self.watcher.is_none() || self.has_changes()
    }

    /// Whether there may be holders that the last search did not find.
    pub(crate) fn is_search_due(&self, effort: Effort) -> bool {
        let heard = self.inbox.heard.lock();
        let last = heard.last_search;
        if !heard.opened.is_empty() {
            return effort == Effort::Complete || last.has_rested(PROMPT);
        }
        if self.watcher.is_none() || heard.has_writers {
            return effort == Effort::Complete || last.has_rested(STEADY);
        }
        heard.has_readers && last.has_rested(IDLE)
    }

    /// Whether a search that repeats the last one would cost little.
    pub(crate) fn may_search_again(&self) -> bool {
        self.inbox.heard.lock().last_search.has_rested(PROMPT)
    }

    pub(crate) fn search(&self, dir_lock: &DirLock) -> Holders {
        let stopwatch = Stopwatch::start();
        self.catch_up();
        let opened = {
            let heard = &mut *self.inbox.heard.lock();
            heard.searched.extend(&heard.opened);
            std::mem::take(&mut heard.opened)
        };
        let holders = find_holders(dir_lock, &self.root, &*self.inbox.inodes);
        // A file that was closed during the search must still count as opened when that is heard of.
        self.catch_up();
        let mut heard = self.inbox.heard.lock();
        heard.searched = opened.union(&holders.written).copied().collect();
        heard.has_readers = holders.has_readers;
        heard.has_writers = !holders.written.is_empty();
        heard.last_search = stopwatch.stop();
        holders
    }

    /// For a time in which nothing was watching.
    pub(crate) fn owe_scan(&self) {
        self.inbox.heard.lock().blind_spells += 1;
    }

    /// Whether a change may have come with no event. The daemon's own change to the same object would
    /// hide it from a scan, so it has to look at the change time first.
    pub(crate) fn may_have_missed(&self, last: &LastScan) -> bool {
        self.watcher.is_none() || self.inbox.heard.lock().blind_spells > last.blind_spells
    }

    /// Runs `scan` if it is due.
    pub(crate) fn scan_if_due<E>(
        &self,
        last: &mut LastScan,
        effort: Effort,
        scan: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let heard = self.inbox.heard.lock();
        let blind_spells = heard.blind_spells;
        let is_due = if blind_spells > last.blind_spells {
            effort == Effort::Complete || last.pace.has_rested(PROMPT)
        } else if self.watcher.is_none() || heard.has_writers {
            effort == Effort::Complete || last.pace.has_rested(STEADY)
        } else {
            !self.sees_all_processes && last.pace.has_rested(IDLE)
        };
        drop(heard);
        if is_due {
            let stopwatch = Stopwatch::start();
            let scanned = scan();
            last.pace = stopwatch.stop();
            scanned?;
            last.blind_spells = blind_spells;
        }
        Ok(())
    }
}

impl Listener for Inbox {
    fn hear(&self, event: WatchEvent) {
        // The tree's lock is taken before ours, and never within it.
        let place = event.place.filter(|(key, _)| self.inodes.contains(*key));
        // A file that the daemon has only just made is known by its directory.
        let object = (event.object).filter(|&key| place.is_some() || self.inodes.contains(key));
        let mut heard = self.heard.lock();
        if let Some(key) = object {
            if event.has_opened {
                heard.opened.insert(key);
            }
            // Otherwise it is the daemon's own descriptor, which a child has happened to close last.
            let is_foreign =
                event.pid.is_none() || heard.opened.contains(&key) || heard.searched.contains(&key);
            if event.has_changed || (event.has_closed && is_foreign) {
                heard.changes.objects.insert(key);
                heard.changes.blame(event.pid, key, None);
            }
        }
        if event.has_changed_name
            && let Some((directory, name)) = place
        {
            heard.changes.blame(event.pid, directory, Some(&name));
            if heard.changes.names.len() < MOST_NAMES {
                heard.changes.names.insert((directory, name));
            } else {
                heard.blind_spells += 1;
            }
        }
    }

    fn overflow(&self, since: Timestamp) {
        let mut heard = self.heard.lock();
        heard.blind_spells += 1;
        heard.changes.lost_since.get_or_insert(since);
    }
}

impl Changes {
    fn blame(&mut self, pid: Option<u32>, object: InodeKey, name: Option<&Name>) {
        let is_known = self.culprits.iter().any(|culprit| culprit.pid == pid);
        if !is_known && self.culprits.len() < MOST_CULPRITS {
            let process = match pid {
                Some(pid) => Process(pid).to_string(),
                None => "a process outside this container".into(),
            };
            self.culprits.push(Culprit {
                pid,
                process,
                object,
                name: name.cloned(),
            });
        }
    }
}
