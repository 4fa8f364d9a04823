//! An object of a clone while replay changes it. Nobody sees it yet, so only its last mode and time matter.

use std::io;

use crate::apply::content::edit_but_for_mtime;
use crate::change::{ContentChange, Description, Kind, Owner, Time};
use crate::disk::Handle;

const SET_ID_BITS: u32 = 0o6000;

pub(super) struct Edited {
    handle: Handle,
    /// What it has, if that is known.
    mode: Option<u32>,
    /// Known only while it has no extended attribute, since any change of owner takes a capability away.
    owner: Option<Owner>,
    /// What it is yet to be given.
    mtime: Option<Time>,
}

/// A write or a new owner can take the set-id bits away.
fn lasting(mode: u32) -> Option<u32> {
    (mode & SET_ID_BITS == 0).then_some(mode)
}

impl Edited {
    pub(super) fn reopened(handle: Handle) -> Self {
        Self {
            handle,
            mode: None,
            owner: None,
            mtime: None,
        }
    }

    /// For one that has just been made.
    pub(super) fn described(handle: Handle, mut description: Description) -> io::Result<Self> {
        let mtime = std::mem::replace(&mut description.mtime, Time::UNCHANGED);
        handle.set_description(&description)?;
        Ok(Self {
            handle,
            mode: lasting(description.mode),
            owner: description.xattrs.is_empty().then_some(description.owner),
            mtime: Some(mtime),
        })
    }

    pub(super) fn edit(&mut self, kind: Kind, change: &ContentChange<'_>) -> io::Result<()> {
        self.mtime = change.mtime().or(self.mtime);
        match *change {
            ContentChange::Attributes { owner, mode, .. } if self.mode == Some(mode) => {
                let owner = owner.filter(|it| Some(*it) != self.owner);
                self.owner.take_if(|_| owner.is_some());
                return owner.map_or(Ok(()), |it| {
                    self.handle.set_owner(Some(it.uid), Some(it.gid))
                });
            }
            ContentChange::Attributes { mode, .. } | ContentChange::Xattr { mode, .. } => {
                self.mode = lasting(mode);
                self.owner = None;
            }
            _ => {}
        }
        edit_but_for_mtime(&self.handle, kind, change)
    }

    pub(super) fn close(self) -> io::Result<()> {
        self.mtime
            .map_or(Ok(()), |mtime| self.handle.set_mtime(mtime))
    }
}
