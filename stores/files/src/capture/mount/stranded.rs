//! Processes that still use a mount which has ended. Their files fail until they are restarted.

use std::collections::BTreeSet;
use std::path::Path;

use rustix::io::Errno;
use twinlog_journal::ObjectId;
use twinlog_replicator::{Alarm, Code, Error, Problems, first_few, state_file};

use crate::disk::mounts::MountTable;
use crate::pace::{Pace, STEADY, Stopwatch};
use crate::processes::{ObjectInUse, Process};

/// The device numbers of this node's last mounts. Once a mount is detached, nothing else tells it from any other.
pub(crate) const MOUNTS: &str = "mounts.state";
const MOST_MOUNTS: usize = 8;

/// Who uses a mount, and what.
#[derive(Default)]
pub(super) struct Users {
    pub(super) processes: Vec<String>,
    pub(super) objects: BTreeSet<ObjectId>,
    /// Those that one of them can write to.
    pub(super) written: BTreeSet<ObjectId>,
}

impl Users {
    pub(super) fn find(is_on_mount: impl Fn(&ObjectInUse) -> bool) -> Self {
        let mut users = Self::default();
        for process in Process::others() {
            let holds: Vec<_> = process.holds().filter(&is_on_mount).collect();
            if !holds.is_empty() {
                users.processes.push(process.to_string());
            }
            for hold in holds {
                users.objects.insert(ObjectId(hold.inode));
                if hold.is_writable {
                    users.written.insert(ObjectId(hold.inode));
                }
            }
        }
        users
    }

    /// `None` if there are none.
    pub(super) fn advice(&self, directory: &Path) -> Option<String> {
        (!self.processes.is_empty()).then(|| {
            format!(
                "the files that were open in {} fail since twinlog's mount ended, so restart {}",
                directory.display(),
                first_few(self.processes.iter().cloned())
            )
        })
    }
}

/// Nothing but advice depends on the list, so a damaged one is begun anew.
fn recorded(state_directory: &Path) -> Vec<u64> {
    let loaded = state_file::load(&state_directory.join(MOUNTS));
    loaded.ok().flatten().unwrap_or_default()
}

pub(super) fn record_mount(state_directory: &Path, device: u64) -> Result<(), Error> {
    let mut devices = recorded(state_directory);
    if !devices.contains(&device) {
        devices.insert(0, device);
        devices.truncate(MOST_MOUNTS);
        state_file::save(&state_directory.join(MOUNTS), &devices)?;
    }
    Ok(())
}

/// Names the processes to restart, if there are any. It needs no daemon. `state_directory` is a group's.
pub fn stranded_processes(directory: &Path, state_directory: &Path) -> Option<String> {
    let table = MountTable::own().ok()?;
    let mut devices = recorded(state_directory);
    // The kernel gives a number out again once its mount is gone.
    devices.retain(|&device| table.iter().all(|mount| mount.device != device));
    if devices.is_empty() {
        return None;
    }
    let is_stranded = |hold: &ObjectInUse| {
        let has_ended = |error| matches!(error, Errno::NOTCONN | Errno::CONNABORTED);
        devices.contains(&hold.device) && rustix::fs::statfs(&hold.link).is_err_and(has_ended)
    };
    Users::find(is_stranded).advice(directory)
}

/// Keeps them in `status` until the last is gone.
pub(super) struct StrandedNotice {
    alarm: Alarm,
    last: Option<Pace>,
    is_over: bool,
}

impl StrandedNotice {
    pub(super) fn new(problems: &Problems) -> Self {
        Self {
            alarm: problems.alarm(Code::RestartNeeded),
            last: None,
            is_over: false,
        }
    }

    pub(super) fn review(&mut self, directory: &Path, state_directory: &Path) {
        if self.is_over || self.last.is_some_and(|last| !last.has_rested(STEADY)) {
            return;
        }
        let stopwatch = Stopwatch::start();
        let advice = stranded_processes(directory, state_directory);
        self.last = Some(stopwatch.stop());
        self.is_over = advice.is_none();
        match advice {
            Some(advice) => self.alarm.raise(advice),
            None => self.alarm.clear(),
        }
    }
}
