//! One base: a directory of numbered *parts*, which only their store can read, with a checksum of each.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use twinlog_journal::{Sequence, Timestamp};

use super::checksum::checksum;
use super::room::Reserve;
use super::trash::discard;
use crate::state_file::{self, io_error};
use crate::{Error, printable_path};

/// The part in which a store says what the others are.
pub const INDEX: u64 = 0;
const INFO_FILE: &str = "base.state";
const SUMS_FILE: &str = "sums.state";
/// Its presence in a line has the daemon take new bases, which share nothing with the old.
pub(super) const DAMAGE_FILE: &str = "damaged";

/// Where a base stands in the journal. It is stored: add no fields.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct BaseSpan {
    /// Replay begins after this entry.
    pub replay_after: Sequence,
    /// The base may hold any change up to here, so replay must get at least this far.
    pub exact_from: Sequence,
    /// It has only some objects, which replace those of an earlier base at `exact_from`.
    pub is_partial: bool,
}

/// It is stored: add no fields.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct BaseInfo {
    pub(crate) span: BaseSpan,
    /// The journal's end by then. Every removal in the base has its consistency point before that.
    pub(crate) received: Sequence,
    /// The same moment, by the primary's clock.
    pub(crate) time: Timestamp,
    pub(crate) bytes: u64,
    /// What it does not share with the base before it.
    pub(crate) own_bytes: u64,
    /// It is part of a history. If not, it serves one clone, and has no checksums.
    is_kept: bool,
}

#[derive(Clone, Debug)]
pub struct Base {
    pub(crate) directory: PathBuf,
    pub(crate) number: u64,
    pub(crate) info: BaseInfo,
}

/// A base that is open for reading.
pub struct Parts {
    base: Base,
    /// Each part's number and checksum, in the order of the numbers.
    sums: Vec<(u64, u64)>,
}

/// A base while its store writes it. Dropping it removes what there is.
pub struct BaseDraft<'a> {
    directory: PathBuf,
    is_kept: bool,
    previous: Option<Parts>,
    sums: Vec<(u64, u64)>,
    bytes: u64,
    own_bytes: u64,
    accounted: Cell<u64>,
    /// Is told of all that is written, and can end the work.
    on_write: &'a dyn Fn(u64) -> Result<(), Error>,
}

/// The error for a file of the history that is not as it was written.
pub(crate) fn damaged(line: &Path, finding: impl std::fmt::Display) -> Error {
    // On a full disk, the next reader tells the daemon.
    let _ = fs::write(line.join(DAMAGE_FILE), finding.to_string());
    Error::Damaged(finding.to_string())
}

impl Base {
    pub(super) fn load(directory: PathBuf, number: u64) -> Result<Self, state_file::Error> {
        let file = directory.join(INFO_FILE);
        let info = state_file::load(&file)?.ok_or(state_file::Error::Damaged(file))?;
        Ok(Self {
            directory,
            number,
            info,
        })
    }

    pub fn span(&self) -> BaseSpan {
        self.info.span
    }

    fn damage(&self, file: &Path, fault: &str) -> Error {
        let line = self.directory.ancestors().nth(2).unwrap_or(&self.directory);
        damaged(line, format!("{} {fault}", printable_path(file)))
    }

    pub fn open(&self) -> Result<Parts, Error> {
        let file = self.directory.join(SUMS_FILE);
        match state_file::load(&file) {
            Ok(Some(sums)) => Ok(Parts {
                base: self.clone(),
                sums,
            }),
            Ok(None) | Err(state_file::Error::Damaged(_)) => {
                Err(self.damage(&file, "is missing, or fails its checksum"))
            }
            Err(error) => Err(error.into()),
        }
    }
}

impl Parts {
    pub fn directory(&self) -> &Path {
        &self.base.directory
    }

    /// Whether a part may be moved, rather than copied.
    pub fn is_disposable(&self) -> bool {
        !self.base.info.is_kept
    }

    pub(super) fn numbers(&self) -> impl Iterator<Item = u64> {
        self.sums.iter().map(|(number, _)| *number)
    }

    fn sum(&self, number: u64) -> Option<u64> {
        let place = self
            .sums
            .binary_search_by_key(&number, |(number, _)| *number);
        Some(self.sums[place.ok()?].1)
    }

    /// Opens a part, once it has proved to be as it was written. `check` can end the work.
    pub fn read(&self, number: u64, check: impl Fn() -> Result<(), Error>) -> Result<File, Error> {
        let path = self.directory().join(number.to_string());
        let mut file = match File::open(&path) {
            Err(cause) if cause.kind() == ErrorKind::NotFound && !self.directory().exists() => {
                return Err(Error::Refused(
                    "the history has given way meanwhile, for lack of room; try a later instant"
                        .into(),
                ));
            }
            Err(cause) if cause.kind() == ErrorKind::NotFound => {
                return Err(self.base.damage(&path, "is missing"));
            }
            opened => opened.map_err(|cause| io_error("open", &path, cause))?,
        };
        if self.base.info.is_kept {
            match checksum(&file, check)? {
                Ok(found) if Some(found) == self.sum(number) => {}
                Ok(_) => return Err(self.base.damage(&path, "fails its checksum")),
                Err(cause) => {
                    return Err(self
                        .base
                        .damage(&path, &format!("cannot be read ({cause})")));
                }
            }
            std::io::Seek::rewind(&mut file).map_err(|cause| io_error("read", &path, cause))?;
        }
        Ok(file)
    }
}

impl<'a> BaseDraft<'a> {
    /// `directory` is where it is to appear.
    pub(crate) fn begin(
        directory: &Path,
        is_kept: bool,
        previous: Option<Parts>,
        on_write: &'a dyn Fn(u64) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let directory = directory.with_extension("new");
        fs::create_dir(&directory).map_err(|cause| io_error("create", &directory, cause))?;
        Ok(Self {
            directory,
            is_kept,
            previous,
            sums: Vec::new(),
            bytes: 0,
            own_bytes: 0,
            accounted: Cell::new(0),
            on_write,
        })
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// The last base, if its parts may be shared.
    pub fn previous(&self) -> Option<&Parts> {
        self.previous.as_ref()
    }

    /// To be called before that much is written, and now and then in any case.
    pub fn account(&self, bytes: u64) -> Result<(), Error> {
        self.accounted.set(self.accounted.get() + bytes);
        (self.on_write)(bytes)?;
        let reserve = if self.is_kept {
            Reserve::NEW_BASE
        } else {
            Reserve::CLONE
        };
        reserve.require(&self.directory, bytes)
    }

    pub fn create(&self, number: u64) -> Result<File, Error> {
        let path = self.directory.join(number.to_string());
        let file = File::options()
            .read(true)
            .write(true)
            .create_new(true)
            .open(&path);
        Ok(file.map_err(|cause| io_error("create", &path, cause))?)
    }

    /// Follows the last write to a part.
    pub fn seal(&mut self, number: u64, file: &File) -> Result<(), Error> {
        let failed = |cause| io_error("read", &self.directory, cause);
        if self.is_kept {
            self.sums.push((
                number,
                checksum(file, || (self.on_write)(0))?.map_err(failed)?,
            ));
        }
        let bytes = file.metadata().map_err(failed)?.blocks() * 512;
        self.bytes += bytes;
        self.own_bytes += bytes;
        // Small files take whole blocks, and a reflink counts though it writes nothing.
        let unaccounted = self.own_bytes.saturating_sub(self.accounted.get());
        self.accounted.set(self.accounted.get() + unaccounted);
        (self.on_write)(unaccounted)
    }

    /// Shares a part with the last base. False if it must be written anew.
    pub fn share(&mut self, number: u64) -> bool {
        let link = |previous: &Parts| {
            let sum = previous.sum(number)?;
            let original = previous.directory().join(number.to_string());
            let bytes = original.metadata().ok()?.blocks() * 512;
            fs::hard_link(original, self.directory.join(number.to_string())).ok()?;
            Some((sum, bytes))
        };
        let Some((sum, bytes)) = self.previous.as_ref().and_then(link) else {
            return false;
        };
        self.sums.push((number, sum));
        self.bytes += bytes;
        true
    }

    /// A base that is kept is durable on return.
    pub(crate) fn commit(
        mut self,
        number: u64,
        span: BaseSpan,
        received: Sequence,
        time: Timestamp,
    ) -> Result<Base, Error> {
        let info = BaseInfo {
            span,
            received,
            time,
            bytes: self.bytes,
            own_bytes: self.own_bytes,
            is_kept: self.is_kept,
        };
        self.sums.sort_unstable();
        state_file::save(&self.directory.join(SUMS_FILE), &self.sums)?;
        state_file::save(&self.directory.join(INFO_FILE), &info)?;
        let directory = self.directory.with_extension("");
        let publish = || {
            let parent = File::open(directory.with_file_name("."))?;
            if self.is_kept {
                rustix::fs::syncfs(&parent)?;
            }
            fs::rename(&self.directory, &directory)?;
            parent.sync_all()
        };
        publish().map_err(|cause| io_error("write", &directory, cause))?;
        Ok(Base {
            directory,
            number,
            info,
        })
    }
}

impl Drop for BaseDraft<'_> {
    fn drop(&mut self) {
        // After a commit nothing has this name. What stays is removed at the next start.
        let _ = discard(&self.directory);
    }
}
