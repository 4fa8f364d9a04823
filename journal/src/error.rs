//! What can go wrong with a journal.

use std::io;
use std::path::{Path, PathBuf};

use crate::{FORMAT_VERSION, Sequence};

/// Why some bytes are not a frame or a segment header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("the file ends before its last entry")]
    Truncated,
    #[error("the file is missing")]
    Missing,
    #[error("a header fails its checksum")]
    HeaderChecksum,
    #[error("a frame fails its checksum")]
    PayloadChecksum,
    #[error("a frame is larger than the format allows")]
    Oversized,
    #[error("a frame is out of order")]
    OutOfOrder,
    #[error("a frame cannot be decoded")]
    Malformed,
    #[error(
        "it has format version {0}, and this release reads version {FORMAT_VERSION}; \
         upgrade twinlog on this node"
    )]
    UnknownFormat(u16),
}

/// Bytes that were once durable and are now wrong.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("journal file {} is damaged at offset {offset}: {fault}", file.display())]
pub struct Damage {
    pub file: PathBuf,
    /// Where the bad frame or header begins.
    pub offset: u64,
    pub fault: Fault,
    /// The first entry that cannot be read.
    pub first_lost: Sequence,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}: {cause}", path.display())]
    Io {
        action: &'static str,
        path: PathBuf,
        cause: io::Error,
    },
    #[error(transparent)]
    Damaged(Damage),
    #[error("cannot read {}: {}", file.display(), Fault::UnknownFormat(*version))]
    UnknownFormat { file: PathBuf, version: u16 },
    #[error("the journal has reached its limit, or its disk is full")]
    Full,
    #[error("entry {offered} does not follow the journal's last entry, {last}")]
    OutOfOrder { offered: Sequence, last: Sequence },
}

impl Error {
    pub(crate) fn is_disk_full(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        matches!(self, Self::Io { cause, .. } if matches!(cause.kind(), StorageFull | QuotaExceeded))
    }
}

impl From<Damage> for Error {
    /// A later release's data is not damage, and must not be cut away as such.
    fn from(damage: Damage) -> Self {
        match damage.fault {
            Fault::UnknownFormat(version) => Self::UnknownFormat {
                file: damage.file,
                version,
            },
            _ => Self::Damaged(damage),
        }
    }
}

/// Adds the action and the path to an I/O error.
pub(crate) trait Context<T> {
    fn context(self, action: &'static str, path: &Path) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: &'static str, path: &Path) -> Result<T, Error> {
        self.map_err(|cause| Error::Io {
            action,
            path: path.to_owned(),
            cause: cause.into(),
        })
    }
}
