//! Finds what has a hold on the real directory, beneath the primary's mount or the backup's fence.
//!
//! A watch sees their ordinary writes. It does not see their stores to mappings, their asynchronous I/O or
//! their locks.

use std::collections::HashSet;
use std::path::Path;

use rustix::fs::{AtFlags, StatVfsMountFlags};
use twinlog_replicator::printable_path;

use super::TreeInodes;
use super::loops::loop_devices;
use crate::disk::dir_lock::DirLock;
use crate::disk::mounts::{Mount, MountTable};
use crate::disk::{Handle, InodeKey, is_subvolume};
use crate::processes::{ObjectInUse, Process, Use};

#[derive(Default)]
pub(crate) struct Holders {
    /// Each process, mount or device that does not meet the others at the mount, in words.
    pub(crate) all: Vec<String>,
    /// Those among them that write by a mapping or a loop device.
    pub(crate) silent_writers: Vec<String>,
    /// The files that are open for writing. A change to one need not move its ctime.
    pub(crate) written: HashSet<InodeKey>,
    /// Those among them that are mapped, or attached to a loop device.
    pub(crate) written_silently: HashSet<InodeKey>,
    /// Some file is open for reading, and can be locked at any time.
    pub(super) has_readers: bool,
}

struct Search<'a> {
    dir_lock: &'a DirLock,
    root: &'a Handle,
    inodes: &'a dyn TreeInodes,
    found: Holders,
}

pub(crate) fn find_holders(dir_lock: &DirLock, root: &Handle, inodes: &dyn TreeInodes) -> Holders {
    let mut search = Search {
        dir_lock,
        root,
        inodes,
        found: Holders::default(),
    };
    let mut namespaces = HashSet::new();
    for process in std::iter::once(Process::own()).chain(Process::others()) {
        if process != Process::own() {
            search.look_at(process);
        }
        let namespace = process.mount_namespace();
        if namespace.is_some_and(|name| namespaces.insert(name)) {
            search.look_at_mounts_of(process);
        }
    }
    search.look_at_loop_devices();
    search.found
}

impl Search<'_> {
    /// Names one hold of each process, the one that matters most.
    fn look_at(&mut self, process: Process) {
        let mut named: Option<ObjectInUse> = None;
        for hold in process.holds() {
            let Some(key) = self.key_in_tree(&hold) else {
                continue;
            };
            // A child has copies of the daemon's own descriptors until it runs its program.
            if process.parent() == Some(Process::own()) {
                return;
            }
            let matters = match hold.kind {
                Use::Pipe => true,
                Use::PathOnly => false,
                Use::SharedMapping => hold.is_writable,
                Use::File => hold.is_writable || hold.has_lock(),
                Use::Directory if hold.has_lock() => true,
                Use::WorkingDirectory | Use::RootDirectory => self.can_write_by_path(&hold, key),
                // A watcher opens for a moment whatever others use, the daemon included.
                Use::Directory => self.can_write_by_path(&hold, key) && !process.is_watcher(),
            };
            self.found.has_readers |= !matters && hold.kind == Use::File;
            if hold.is_writable {
                self.found.written.insert(key);
            }
            if hold.is_writable && hold.kind == Use::SharedMapping {
                let words = format!("{process} has {hold}");
                self.found.silent_writers.push(words);
                self.found.written_silently.insert(key);
            }
            let is_graver = |named: &ObjectInUse| hold.is_writable && !named.is_writable;
            if matters && named.as_ref().is_none_or(is_graver) {
                named = Some(hold);
            }
        }
        let words = named.map(|hold| format!("{process} has {hold}"));
        self.found.all.extend(words);
    }

    /// It goes by the inode, since a hard link or a container has other paths.
    fn key_in_tree(&self, hold: &ObjectInUse) -> Option<InodeKey> {
        let is_on_disk = [self.root.device(), self.dir_lock.mount.device].contains(&hold.device);
        if !is_on_disk && !is_subvolume(hold.device) {
            return None;
        }
        let key = match InodeKey::behind_link(&hold.link, hold.inode, self.root.device()) {
            // Only root may follow the link of a mapping, and the link goes if the mapping is moved or split.
            Err(_) if hold.kind == Use::SharedMapping => {
                return self.inodes.with_number(hold.inode).pop();
            }
            other => other.ok()?,
        };
        // The catalog lacks what the first rescan has yet to reach.
        (self.inodes.contains(key) || self.has_its_path(hold, key)).then_some(key)
    }

    /// A directory under another path is most likely a backup program's. A fence keeps one read-only.
    fn can_write_by_path(&self, directory: &ObjectInUse, key: InodeKey) -> bool {
        self.has_its_path(directory, key) && is_on_writable_mount(&directory.link)
    }

    /// Whether the process knows the object by the path that it has in the tree.
    fn has_its_path(&self, hold: &ObjectInUse, key: InodeKey) -> bool {
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
        let is_there = |relative| {
            rustix::fs::statat(self.root, relative, flags).is_ok_and(|found| {
                let is_in_subvolume = found.st_dev != self.root.device();
                found.st_ino == key.number && is_in_subvolume == key.is_in_subvolume()
            })
        };
        hold.path()
            .strip_prefix(&self.dir_lock.path)
            .is_ok_and(is_there)
    }

    fn look_at_mounts_of(&mut self, process: Process) {
        let Some(table) = process.mounts() else {
            return;
        };
        for mount in table.iter() {
            if shows_beneath(mount, &table, self.dir_lock) {
                let mut words = format!("{} is a bind mount", printable_path(&mount.point));
                if process != Process::own() {
                    words += &format!(" of {process}");
                }
                self.found.all.push(words);
            }
        }
    }

    fn look_at_loop_devices(&mut self) {
        for device in loop_devices() {
            let is_in_subvolume = device.device != self.root.device();
            if is_in_subvolume && !is_subvolume(device.device) {
                continue;
            }
            let mut keys = self.inodes.with_number(device.inode);
            keys.retain(|key| key.is_in_subvolume() == is_in_subvolume);
            if !keys.is_empty() {
                let words = format!(
                    "the loop device {} has {} attached",
                    device.name.display(),
                    printable_path(&device.path)
                );
                self.found.silent_writers.push(words.clone());
                self.found.all.push(words);
                self.found.written.extend(&keys);
                self.found.written_silently.extend(keys);
            }
        }
    }
}

fn is_on_writable_mount(link: &Path) -> bool {
    rustix::fs::statvfs(link).is_ok_and(|mount| !mount.f_flag.contains(StatVfsMountFlags::RDONLY))
}

/// Whether `mount` shows part of the tree somewhere else, writable and not covered.
fn shows_beneath(mount: &Mount, table: &MountTable, dir_lock: &DirLock) -> bool {
    let within = |tree| mount.root.starts_with(tree);
    mount.device == dir_lock.mount.device
        && mount.point != dir_lock.path
        && !mount.has_option("ro")
        && dir_lock.mount.locate(&dir_lock.path).is_some_and(within)
        && table.holding(&mount.point) == Some(mount)
}
