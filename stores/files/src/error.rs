//! What can go wrong with a tree.

use std::io;
use std::path::{Path, PathBuf};

use twinlog_journal::Sequence;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot {action} {}: {cause}",
        twinlog_replicator::printable_path(path)
    )]
    Io {
        action: &'static str,
        path: PathBuf,
        cause: io::Error,
    },
    #[error(transparent)]
    State(#[from] twinlog_replicator::state_file::Error),
    #[error(
        "cannot mount on {}: {cause}. twinlog needs access to FUSE: run it as root, or as a user \
         who may write /dev/fuse and run fusermount3 (package fuse3)",
        path.display()
    )]
    Mount { path: PathBuf, cause: io::Error },
    #[error("someone removed the read-only mount from {}; it is back, and the files are checked", .0.display())]
    Unfenced(PathBuf),
    #[error(
        "{} is no longer the directory that this node replicates: a disk was mounted over it, or it \
         was moved or replaced. Undo that. If the new one is right, stop the daemon, and see \
         \"Refused starts\" in docs/operating.md",
        .0.display()
    )]
    Displaced(PathBuf),

    #[error(
        "the disk of {} has failed a sync ({cause}), so it may have lost data that only a backup \
         still has. Switch over, and check the disk",
        path.display()
    )]
    DiskFailed { path: PathBuf, cause: io::Error },

    #[error("entry {0} does not fit this backup's catalog")]
    Misfit(Sequence),
    #[error("this node's journal cannot be written")]
    JournalStuck,
    /// A set-up that cannot work. The message says how to change it.
    #[error("{0}")]
    Unsuitable(String),
}

impl From<Error> for twinlog_replicator::Error {
    fn from(error: Error) -> Self {
        match &error {
            Error::Unsuitable(reason) => Self::Unsuitable(reason.clone()),
            Error::Misfit(_) => Self::Drifted(error.to_string()),
            Error::Io { cause, .. } if is_drift(cause) => Self::Drifted(error.to_string()),
            _ => Self::Store(Box::new(error)),
        }
    }
}

/// Whether the names on the disk are not what the catalog says.
pub(crate) fn is_drift(error: &io::Error) -> bool {
    use io::ErrorKind::{
        AlreadyExists, DirectoryNotEmpty, IsADirectory, NotADirectory, NotFound,
        StaleNetworkFileHandle,
    };
    matches!(
        error.kind(),
        AlreadyExists
            | DirectoryNotEmpty
            | IsADirectory
            | NotADirectory
            | NotFound
            | StaleNetworkFileHandle
    )
}

/// Adds the action and the path to an I/O error.
pub(crate) trait Context<T>: Sized {
    fn with_path(self, action: &'static str, path: impl FnOnce() -> PathBuf) -> Result<T, Error>;

    fn context(self, action: &'static str, path: &Path) -> Result<T, Error> {
        self.with_path(action, || path.to_owned())
    }
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn with_path(self, action: &'static str, path: impl FnOnce() -> PathBuf) -> Result<T, Error> {
        self.map_err(|cause| Error::Io {
            action,
            path: path(),
            cause: cause.into(),
        })
    }
}
