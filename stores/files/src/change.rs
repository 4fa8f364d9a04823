//! The payload of a file's journal entry. These types are stored and sent: add enum variants at
//! the end, and no fields.
//!
//! Every change states its result outright, never a difference, so replaying it does no harm.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use twinlog_journal::{Change, ObjectId, Scope, StoreId};
use twinlog_replicator::StoreKind;
use twinlog_replicator::state_file::decode;

/// What this store's entries name as theirs.
pub(crate) const STORE: StoreId = StoreKind::Files.id();

/// The tree's top directory.
pub(crate) const ROOT: ObjectId = ObjectId(1);

/// One step of a path. It cannot be `..` or hold a slash, so no entry can lead out of the tree.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "ByteBuf")]
pub(crate) struct Name(#[serde(with = "serde_bytes")] Box<[u8]>);

impl Name {
    pub(crate) fn new(bytes: &[u8]) -> Option<Self> {
        let special = matches!(bytes, b"" | b"." | b"..");
        (!special && !bytes.contains(&b'/') && !bytes.contains(&0)).then(|| Self(bytes.into()))
    }

    /// For a name that twinlog makes up.
    pub(crate) fn own(text: &str) -> Self {
        Self::new(text.as_bytes()).expect("our own names are valid")
    }

    /// A hidden name that nothing else has.
    pub(crate) fn passing() -> Self {
        Self::own(&format!(".twinlog-{:016x}", fastrand::u64(..)))
    }

    pub(crate) fn as_os_str(&self) -> &OsStr {
        OsStr::from_bytes(&self.0)
    }
}

impl TryFrom<ByteBuf> for Name {
    type Error = &'static str;

    fn try_from(bytes: ByteBuf) -> Result<Self, Self::Error> {
        Self::new(&bytes).ok_or("not a file name")
    }
}

/// One of an object's names.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Link {
    pub(crate) parent: ObjectId,
    pub(crate) name: Name,
}

impl Link {
    pub(crate) fn new(parent: ObjectId, name: &Name) -> Self {
        let name = name.clone();
        Self { parent, name }
    }
}

/// A name that came or went, and the mtime which that gave its directory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Place {
    pub(crate) link: Link,
    pub(crate) parent_mtime: Time,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Time {
    pub(crate) seconds: i64,
    pub(crate) nanos: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Kind {
    File,
    Directory,
    Symlink,
    Fifo,
    Socket,
    CharDevice,
    BlockDevice,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Owner {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
}

/// All of an object but its names and its content.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Description {
    pub(crate) kind: Kind,
    /// The permission bits.
    pub(crate) mode: u32,
    pub(crate) owner: Owner,
    pub(crate) mtime: Time,
    /// Of a device node.
    pub(crate) device: u64,
    /// Of a symbolic link.
    pub(crate) target: ByteBuf,
    /// ACLs among them.
    pub(crate) xattrs: Vec<(ByteBuf, ByteBuf)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum FileChange<'a> {
    Name(NameChange),
    Content(#[serde(borrow)] ContentChange<'a>),
}

/// An object goes when its last name does.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum NameChange {
    Create {
        place: Place,
        description: Description,
    },
    Link(Place),
    Unlink(Place),
    Rename {
        from: Place,
        to: Place,
        replaced: Option<ObjectId>,
    },
    /// `other` moves the opposite way.
    Exchange {
        from: Place,
        to: Place,
        other: ObjectId,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ContentChange<'a> {
    Write {
        offset: u64,
        #[serde(with = "serde_bytes")]
        data: &'a [u8],
        mtime: Time,
    },
    Truncate {
        size: u64,
        mtime: Time,
    },
    /// `flags` are those of Linux's `fallocate`.
    Allocate {
        flags: u32,
        offset: u64,
        length: u64,
        mtime: Time,
    },
    /// The owner is given only if it was set, because setting it also drops file capabilities.
    Attributes {
        owner: Option<Owner>,
        mode: u32,
        mtime: Time,
    },
    /// No value removes it. An ACL can change the mode.
    Xattr {
        #[serde(with = "serde_bytes")]
        name: &'a [u8],
        #[serde(with = "serde_bytes")]
        value: Option<&'a [u8]>,
        mode: u32,
    },
}

impl<'a> FileChange<'a> {
    pub(crate) fn of(change: &Change<'a>) -> Option<Self> {
        decode(change.payload).filter(|_| change.store == STORE)
    }

    /// Whether a path no longer leads to what it did.
    pub(crate) fn takes_a_name(&self) -> bool {
        matches!(
            self,
            Self::Name(
                NameChange::Unlink(_) | NameChange::Rename { .. } | NameChange::Exchange { .. }
            )
        )
    }

    pub(crate) fn scope(&self) -> Scope {
        match self {
            Self::Name(_) => Scope::Names,
            Self::Content(_) => Scope::Content,
        }
    }
}

impl NameChange {
    pub(crate) fn places(&self) -> impl Iterator<Item = &Place> {
        let (first, second) = match self {
            Self::Create { place, .. } | Self::Link(place) | Self::Unlink(place) => (place, None),
            Self::Rename { from, to, .. } | Self::Exchange { from, to, .. } => (from, Some(to)),
        };
        std::iter::once(first).chain(second)
    }

    /// The name that is given, or for an unlink the one that is taken.
    pub(crate) fn target(&self) -> &Place {
        self.places().last().expect("every change has a place")
    }

    /// The second object whose names change.
    pub(crate) fn other(&self) -> Option<ObjectId> {
        match *self {
            Self::Rename { replaced, .. } => replaced,
            Self::Exchange { other, .. } => Some(other),
            _ => None,
        }
    }
}

impl ContentChange<'_> {
    /// States the mode and the modification time, and leaves the owner alone.
    pub(crate) fn mode_and_time(mode: u32, mtime: Time) -> Self {
        let owner = None;
        Self::Attributes { owner, mode, mtime }
    }
    pub(crate) fn mtime(&self) -> Option<Time> {
        match *self {
            Self::Write { mtime, .. }
            | Self::Truncate { mtime, .. }
            | Self::Allocate { mtime, .. }
            | Self::Attributes { mtime, .. } => Some(mtime),
            Self::Xattr { .. } => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use twinlog_replicator::state_file::encode;

    use super::*;

    #[test]
    fn a_name_that_could_leave_its_directory_does_not_decode() {
        let decoded = |bytes: &[u8]| decode::<Name>(&encode(&ByteBuf::from(bytes)));
        for bad in [&b".."[..], b".", b"", b"a/b", b"/etc", b"a\0"] {
            assert_eq!(decoded(bad), None);
        }
        for good in [&b"..."[..], b"-rf", b"\xff\n"] {
            let name = decoded(good).unwrap();
            assert_eq!(decode(&encode(&name)), Some(name));
        }
    }
}
