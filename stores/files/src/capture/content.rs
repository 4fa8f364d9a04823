//! Changes to one object's bytes and attributes.
//!
//! A call that fails may still have had some effect, so what is journaled is what the disk then
//! shows, never what was asked for.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{FallocateFlags, OFlags, XattrFlags};
use twinlog_journal::{ObjectId, Scope, Sequence};
use twinlog_replicator::{GroupIndex, SyncAcks};

use super::caller::Caller;
use super::tree::CapturedTree;
use crate::catalog::membership::Groups;
use crate::change::{ContentChange, Time};
use crate::disk::{ACCESS_ACL, DEFAULT_ACL, Handle, Stat, is_portable_xattr};

const BUSY_SPACING: Duration = Duration::from_millis(10);

/// What `chmod`, `chown`, `truncate` or `utimes` asks for.
pub(super) struct NewAttributes {
    /// Present even with neither part given, which clears set-id bits.
    pub(super) owner: Option<(Option<u32>, Option<u32>)>,
    pub(super) mode: Option<u32>,
    pub(super) size: Option<u64>,
    /// The atime, then the mtime.
    pub(super) times: Option<(Time, Time)>,
}

/// Whether the caller asked for `fdatasync` or for `fsync`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SyncDepth {
    Data,
    All,
}

/// One object, locked for a change.
pub(super) struct Edit<'a> {
    pub(super) tree: &'a CapturedTree,
    pub(super) id: ObjectId,
    pub(super) handle: &'a Handle,
    caller: Caller,
}

impl CapturedTree {
    /// `names` is not held while the disk works. A rename would wait for that, and every lookup
    /// for the rename.
    pub(super) fn edit<T>(
        &self,
        id: ObjectId,
        caller: Caller,
        change: impl FnOnce(&Edit<'_>) -> io::Result<T>,
    ) -> io::Result<T> {
        caller.assume()?;
        let _change = self.begin_change(Scope::Content);
        // Taken before the fence is checked, so that whoever raises the fence waits for this edit.
        let _object = self.objects.lock(id);
        let handle = &{
            let _names = self.for_change(self.names.read())?;
            let handle = self.open_locked(id)?;
            self.check_before_change(id, &handle);
            handle
        };
        change(&Edit {
            tree: self,
            id,
            handle,
            caller,
        })
    }

    /// Linux reports a failed write once to each descriptor, and all callers share the daemon's. So each
    /// is told once here, for as long as the kernel knows the file.
    pub(super) fn sync(&self, id: ObjectId, depth: SyncDepth, caller: u32) -> io::Result<()> {
        let handle = self.open(id)?;
        let synced = self.sync_beneath(id, handle.reader()?, depth);
        let mut kernel = self.kernel.lock();
        if synced.is_err() {
            kernel.unsynced.insert(id, [caller].into());
        } else if let Some(told) = kernel.unsynced.get_mut(&id)
            && told.insert(caller)
        {
            return Err(io::Error::from_raw_os_error(libc::EIO));
        }
        synced
    }

    /// A rescan finds changes by ctime, so data must not become durable without it. The first
    /// sync of a file after each checkpoint is therefore a full one.
    fn sync_beneath(&self, id: ObjectId, file: &File, depth: SyncDepth) -> io::Result<()> {
        let data_only = depth == SyncDepth::Data;
        if data_only && self.kernel.lock().synced.contains(&id) {
            return file.sync_data();
        }
        file.sync_all()?;
        if data_only {
            self.kernel.lock().synced.insert(id);
        }
        Ok(())
    }

    /// Has the journals gather for longer, so that their syncs leave the disk and the cores to the writer.
    pub(super) fn expect_more_writes(&self) {
        for context in &self.journals.contexts {
            if context.sync_acks.is_none() {
                context.appender.take_time(BUSY_SPACING);
            }
        }
    }

    /// Calls `release` once a backup has every change so far, in each of `groups` that has
    /// synchronous delivery. It is told whether that has succeeded.
    pub(super) fn deliver(&self, groups: Groups, release: Box<dyn FnOnce(bool) + Send>) {
        let awaited = |group: GroupIndex| {
            let context = &self.journals.contexts[group.get()];
            Some((context.sync_acks.clone()?, context.appender.written()))
        };
        after_each(groups.iter().filter_map(awaited).collect(), release);
    }
}

fn after_each(mut awaited: Vec<(Arc<SyncAcks>, Sequence)>, release: Box<dyn FnOnce(bool) + Send>) {
    let Some((sync_acks, entry)) = awaited.pop() else {
        return release(true);
    };
    sync_acks.after(entry, move |is_held| {
        if is_held {
            after_each(awaited, release)
        } else {
            release(false)
        }
    });
}

impl Edit<'_> {
    /// An object with no name is not on the backup, so its changes are left out.
    fn journal<'a>(&self, change: impl FnOnce(&Stat) -> ContentChange<'a>) -> io::Result<Stat> {
        // The object may have been renamed, deleted or even journaled in full since the edit began.
        // The entry goes to the group that has it now, where repeating a change does no harm.
        let _names = self.tree.names.read();
        let stat = self.tree.or_gap(self.handle.stat())?;
        self.tree.commit_content(self.id, change(&stat), &stat);
        Ok(stat)
    }

    /// For a change that is not replicated. The next rescan would otherwise copy the object for it.
    pub(super) fn note_ctime(&self) -> io::Result<()> {
        let _names = self.tree.names.read();
        let stat = self.handle.stat()?;
        self.tree.state.lock().note_inodes(&[(self.id, stat)]);
        Ok(())
    }

    fn journal_attributes(&self) -> io::Result<Stat> {
        self.journal(|stat| ContentChange::mode_and_time(stat.mode, stat.mtime))
    }

    fn journal_size(&self) -> io::Result<Stat> {
        self.journal(|&Stat { size, mtime, .. }| ContentChange::Truncate { size, mtime })
    }

    /// How much was written, and the error that stopped it short.
    pub(super) fn write(&self, offset: u64, data: &[u8]) -> io::Result<(usize, io::Result<()>)> {
        let appender = self.appender()?;
        let (file, mut done) = match &appender {
            Some(file) => (file, self.already_appended(offset, data)?),
            None => (self.handle.writer()?, 0),
        };
        let mut outcome = Ok(());
        while done < data.len() && outcome.is_ok() {
            match file.write_at(&data[done..], offset + done as u64) {
                Ok(0) => outcome = Err(io::ErrorKind::WriteZero.into()),
                Ok(bytes) => done += bytes,
                Err(error) => outcome = Err(error),
            }
        }
        match &data[..done] {
            [] => self.journal_attributes()?,
            data => self.journal(|&Stat { mtime, .. }| ContentChange::Write {
                offset,
                data,
                mtime,
            })?,
        };
        Ok((done, outcome))
    }

    /// A file with the append-only flag opens only for appending. `None` for an ordinary file.
    fn appender(&self) -> io::Result<Option<File>> {
        match self.handle.writer() {
            Err(error) if error.raw_os_error() == Some(libc::EPERM) => {
                let appender = self.handle.reopen(OFlags::WRONLY | OFlags::APPEND)?;
                Ok(Some(appender))
            }
            other => other.map(|_| None),
        }
    }

    /// Refuses a write to an append-only file that is not at its end. But a write that is sent
    /// again after a restart may find its own bytes there. Returns how many those are.
    fn already_appended(&self, offset: u64, data: &[u8]) -> io::Result<usize> {
        let overlap = self.handle.stat()?.size.checked_sub(offset);
        match overlap.and_then(|length| data.get(..usize::try_from(length).ok()?)) {
            Some(start) if self.handle.read(offset, start.len())? == start => Ok(start.len()),
            _ => Err(io::Error::from_raw_os_error(libc::EPERM)),
        }
    }

    /// What the kernel does before an unprivileged write. The daemon's own privilege would skip it.
    pub(super) fn drop_set_id_bits(&self) -> io::Result<()> {
        let stat = self.handle.stat()?;
        let mut dropped = stat.mode & libc::S_ISUID;
        if stat.mode & libc::S_ISGID != 0
            && (stat.mode & libc::S_IXGRP != 0 || !self.caller.acts_for(stat.owner.gid))
        {
            dropped |= libc::S_ISGID;
        }
        if dropped != 0 {
            self.handle.set_mode(stat.mode & !dropped)?;
            self.journal_attributes()?;
        }
        Ok(())
    }

    pub(super) fn set_attributes(&self, new: &NewAttributes) -> io::Result<Stat> {
        if let Some(size) = new.size {
            let truncated = self.handle.writer()?.set_len(size);
            self.journal_size()?;
            truncated?;
        }
        if let Some((uid, gid)) = new.owner {
            self.handle.set_owner(uid, gid)?;
        }
        let set_times = |(atime, mtime)| self.handle.set_times(atime, mtime);
        let outcome = new.mode.map_or(Ok(()), |mode| self.handle.set_mode(mode));
        let outcome = outcome.and_then(|()| new.times.map_or(Ok(()), set_times));
        let stat = self.journal(|stat| ContentChange::Attributes {
            owner: new.owner.is_some().then_some(stat.owner),
            mode: stat.mode,
            mtime: stat.mtime,
        })?;
        outcome.map(|()| stat)
    }

    pub(super) fn allocate(&self, flags: u32, offset: u64, length: u64) -> io::Result<()> {
        let mode = FallocateFlags::from_bits_retain(flags);
        let zeroing = FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE;
        // The other modes move data, which could not be replayed twice.
        if !(zeroing | FallocateFlags::KEEP_SIZE).contains(mode) {
            return Err(io::Error::from_raw_os_error(libc::EOPNOTSUPP));
        }
        let outcome = match self.appender()? {
            Some(file) => rustix::fs::fallocate(file, mode, offset, length),
            None => rustix::fs::fallocate(self.handle.writer()?, mode, offset, length),
        };
        match outcome.map_err(|error| error.raw_os_error()) {
            Ok(()) => self.journal(|&Stat { mtime, .. }| ContentChange::Allocate {
                flags,
                offset,
                length,
                mtime,
            }),
            Err(libc::EOPNOTSUPP | libc::EINVAL | libc::EFBIG | libc::EPERM) => {
                self.journal_attributes()
            }
            Err(_) if !mode.intersects(zeroing) => self.journal_size(),
            // Any part of the range may have been zeroed.
            Err(error) => self.tree.or_gap(Err(io::Error::from_raw_os_error(error))),
        }?;
        Ok(outcome?)
    }

    pub(super) fn set_xattr(&self, name: &[u8], value: &[u8], flags: XattrFlags) -> io::Result<()> {
        self.handle.set_xattr(name, value, flags)?;
        if !is_portable_xattr(name) {
            return self.after_private_xattr(name);
        }
        let stat = self.journal_xattr(name, Some(value))?;
        if name == ACCESS_ACL
            && stat.mode & libc::S_ISGID != 0
            && !self.caller.acts_for(stat.owner.gid)
        {
            self.handle.set_mode(stat.mode & !libc::S_ISGID)?;
            self.journal_attributes()?;
        }
        Ok(())
    }

    pub(super) fn remove_xattr(&self, name: &[u8]) -> io::Result<()> {
        self.handle.remove_xattr(name)?;
        if !is_portable_xattr(name) {
            return self.after_private_xattr(name);
        }
        self.journal_xattr(name, None).map(drop)
    }

    /// An attribute that is private to the file system is not journaled, but an ACL that was
    /// changed through it is.
    fn after_private_xattr(&self, private: &[u8]) -> io::Result<()> {
        let Some(name) = acl_behind(private) else {
            return self.note_ctime();
        };
        let acl = match self.handle.xattr(name) {
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
                return self.note_ctime();
            }
            Err(error) if error.raw_os_error() == Some(libc::ENODATA) => None,
            found => Some(self.tree.or_gap(found)?),
        };
        let value = acl.as_deref();
        if let Some(acl) = value {
            // XFS has left the mode as it was. No backup can hold an ACL that disagrees with the
            // mode, so the ACL is set again in the usual way, which makes them agree.
            self.tree.or_gap(self.handle.ensure_xattr(name, acl))?;
        }
        self.journal_xattr(name, value).map(drop)
    }

    fn journal_xattr(&self, name: &[u8], value: Option<&[u8]>) -> io::Result<Stat> {
        self.journal(|&Stat { mode, .. }| ContentChange::Xattr { name, value, mode })
    }
}

/// The POSIX ACL that XFS stores under this name.
pub(super) fn acl_behind(name: &[u8]) -> Option<&'static [u8]> {
    match name {
        b"trusted.SGI_ACL_FILE" => Some(ACCESS_ACL),
        b"trusted.SGI_ACL_DEFAULT" => Some(DEFAULT_ACL),
        _ => None,
    }
}
