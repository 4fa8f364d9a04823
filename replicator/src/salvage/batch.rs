//! What is saved on one occasion. It is built in a hidden folder, and appears whole and durable or not
//! at all.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::folders::create_private;
use super::{Cause, Salvage, SalvageSettings};
use crate::Error;
use crate::state_file::io_error;

/// Disks allot room in blocks of about this size, to a directory too.
const BLOCK_BYTES: u64 = 4096;
/// A file of unknown size has its room reserved in steps of this size.
const STEP_BYTES: u64 = 16 * BLOCK_BYTES;
/// Ordinary tools cannot reach a longer path than 4,096 bytes, and this leaves room for the folder's own.
const LONGEST_PATH_BYTES: usize = 3000;
/// A name has at most 255 bytes, and this leaves room for a number.
const LONGEST_NUMBERED_STEM_BYTES: usize = 200;

fn unfinished_directory(settings: &SalvageSettings) -> PathBuf {
    settings.directory.join(".unfinished").join(&settings.group)
}

/// Their originals are untouched, since they were never committed.
pub(super) fn remove_unfinished(settings: &SalvageSettings) {
    remove_hidden(settings, &unfinished_directory(settings));
}

/// Also removes the hidden folders above it that this leaves empty. What stays goes at the next start.
fn remove_hidden(settings: &SalvageSettings, directory: &Path) {
    let _ = fs::remove_dir_all(directory);
    let _alone = settings.folders_lock.lock();
    for above in directory.ancestors().skip(1).take(2) {
        if above.iter().any(|name| name == ".unfinished") {
            let _ = fs::remove_dir(above);
        }
    }
}

/// Dropping it takes back all that is not committed.
pub struct Batch {
    salvage: Arc<Salvage>,
    cause: Cause,
    directory: PathBuf,
    reserved_bytes: u64,
    is_empty: bool,
}

impl Batch {
    pub(super) fn new(salvage: Arc<Salvage>, cause: Cause) -> Self {
        let name = format!("{:016x}", fastrand::u64(..));
        Self {
            directory: unfinished_directory(&salvage.settings).join(name),
            reserved_bytes: 0,
            is_empty: true,
            salvage,
            cause,
        }
    }

    /// Fails with [`Error::Guarded`] unless that much more would fit. It spares work that would be in vain.
    pub fn require_room(&self, bytes: u64) -> Result<(), Error> {
        self.salvage.reserve(bytes)?;
        self.salvage.usage.lock().reserved_bytes -= bytes;
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.is_empty
    }

    pub fn limit_bytes(&self) -> u64 {
        self.salvage.settings.limit_bytes
    }

    fn reserve(&mut self, bytes: u64) -> Result<(), Error> {
        self.salvage.reserve(bytes)?;
        self.reserved_bytes += bytes;
        Ok(())
    }

    /// Has `write` make one object of about `bytes`, at the free path that it is given. `name` is its
    /// place in the group's folder, such as `files/logs/today`.
    pub fn save<T>(
        &mut self,
        name: &Path,
        bytes: u64,
        write: impl FnOnce(&Path) -> io::Result<T>,
    ) -> Result<T, Error> {
        self.reserve(bytes.max(1).next_multiple_of(BLOCK_BYTES))?;
        let path = self.free_place(name)?;
        let written = write(&path).map_err(|cause| {
            let _ = fs::remove_file(&path);
            failure(&path, cause)
        })?;
        self.is_empty = false;
        Ok(written)
    }

    /// For a file whose size is not known beforehand.
    pub fn create(&mut self, name: &Path) -> Result<SavedFile<'_>, Error> {
        let create = |path: &Path| Ok((File::create_new(path)?, path.to_owned()));
        let is_first = self.is_empty;
        let (file, path) = self.save(name, BLOCK_BYTES, create)?;
        Ok(SavedFile {
            batch: self,
            is_first,
            reserved_bytes: BLOCK_BYTES,
            file: BufWriter::new(file),
            room_bytes: BLOCK_BYTES,
            path,
        })
    }

    /// Makes the directories on the way.
    fn free_place(&mut self, name: &Path) -> Result<PathBuf, Error> {
        let mut parent = self.directory.join(name.parent().unwrap_or(name));
        let is_too_deep = name.as_os_str().len() > LONGEST_PATH_BYTES;
        if is_too_deep {
            let digest = crc_fast::crc32_iscsi(parent.as_os_str().as_bytes());
            parent = self.directory.join(format!("too-deep/{digest:08x}"));
        }
        // A saved link must not lead what follows out of the folder.
        let is_in_the_way = |above: &Path| above.symlink_metadata().is_ok_and(|it| !it.is_dir());
        let within = parent.ancestors().take_while(|&it| it != self.directory);
        if let Some(other) = within.filter(|above| is_in_the_way(above)).last() {
            fs::rename(other, free_name(other)).map_err(|cause| failure(other, cause))?;
        }
        let missing = parent.ancestors().take_while(|above| !above.exists());
        self.reserve(missing.count() as u64 * BLOCK_BYTES)?;
        let prepare = || {
            let _alone = self.salvage.settings.folders_lock.lock();
            create_private(&parent)?;
            if is_too_deep {
                let original = name.parent().unwrap_or(name).as_os_str().as_bytes();
                fs::write(parent.with_extension("path"), [original, b"\n"].concat())?;
            }
            Ok(())
        };
        prepare().map_err(|cause| failure(&parent, cause))?;
        Ok(free_name(
            &parent.join(name.file_name().unwrap_or_default()),
        ))
    }

    /// Once this returns, the originals may go. It gives the group's folder, unless nothing was saved.
    pub fn commit(self) -> Result<Option<PathBuf>, Error> {
        if self.is_empty {
            return Ok(None);
        }
        let settings = &self.salvage.settings;
        let name = self.cause.folder_name(jiff::Timestamp::now());
        let occasion = settings.directory.join(name);
        let folder = occasion.join(&settings.group);
        let publish = || {
            let disk = File::open(&self.directory)?;
            // First the content, so that a power cut leaves no half file under a name that is listed.
            rustix::fs::syncfs(&disk)?;
            let alone = settings.folders_lock.lock();
            create_private(&occasion)?;
            merge(&self.directory, &folder)?;
            drop(alone);
            Ok(rustix::fs::syncfs(&disk)?)
        };
        publish().map_err(|cause| failure(&folder, cause))?;
        tracing::warn!(
            "group {}: what is about to be replaced or removed is saved in {}",
            settings.group,
            folder.display()
        );
        self.salvage.usage.lock().folders.remove(&folder);
        self.salvage.take_stock();
        Ok(Some(folder))
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        if self.reserved_bytes > 0 {
            self.salvage.usage.lock().reserved_bytes -= self.reserved_bytes;
            remove_hidden(&self.salvage.settings, &self.directory);
        }
    }
}

/// A file in a batch. It must be finished or discarded before that is committed.
pub struct SavedFile<'a> {
    batch: &'a mut Batch,
    file: BufWriter<File>,
    /// The batch holds nothing else.
    is_first: bool,
    reserved_bytes: u64,
    /// Reserved, and not yet written.
    room_bytes: u64,
    path: PathBuf,
}

impl SavedFile<'_> {
    pub fn write(&mut self, data: &[u8]) -> Result<(), Error> {
        let bytes = data.len() as u64;
        if bytes > self.room_bytes {
            let more = bytes.next_multiple_of(STEP_BYTES);
            self.batch.reserve(more)?;
            self.reserved_bytes += more;
            self.room_bytes += more;
        }
        self.room_bytes -= bytes;
        let written = self.file.write_all(data);
        written.map_err(|cause| failure(&self.path, cause))
    }

    pub fn finish(mut self) -> Result<(), Error> {
        let flushed = self.file.flush();
        flushed.map_err(|cause| failure(&self.path, cause))
    }

    /// Takes back a file that does not fit, so that the rest of the batch can still be committed.
    pub fn discard(self) -> Result<(), Error> {
        fs::remove_file(&self.path).map_err(|cause| failure(&self.path, cause))?;
        self.batch.is_empty = self.is_first;
        self.batch.reserved_bytes -= self.reserved_bytes;
        self.batch.salvage.usage.lock().reserved_bytes -= self.reserved_bytes;
        Ok(())
    }
}

fn failure(path: &Path, cause: io::Error) -> Error {
    io_error("save this node's own data in", path, cause).into()
}

/// `path`, or else the first of `name.2.extension`, `name.3.extension` and so on that is free.
fn free_name(path: &Path) -> PathBuf {
    let numbered = (2_u64..).map(|number| {
        let stem = path.file_stem().unwrap_or_default().as_bytes();
        let stem = &stem[..stem.len().min(LONGEST_NUMBERED_STEM_BYTES)];
        let mut name = OsString::from(std::ffi::OsStr::from_bytes(stem));
        name.push(format!(".{number}"));
        if let Some(extension) = path.extension().filter(|extension| extension.len() < 20) {
            name.push(".");
            name.push(extension);
        }
        path.with_file_name(name)
    });
    std::iter::once(path.to_owned())
        .chain(numbered)
        .find(|candidate| candidate.symlink_metadata().is_err())
        .expect("the numbers do not end")
}

/// Moves `from` to `to`, and replaces nothing that is there.
pub(super) fn merge(from: &Path, to: &Path) -> io::Result<()> {
    let is_directory = |path: &Path| path.symlink_metadata().is_ok_and(|found| found.is_dir());
    if !(is_directory(from) && is_directory(to)) {
        return fs::rename(from, free_name(to));
    }
    for entry in fs::read_dir(from)? {
        let name = entry?.file_name();
        merge(&from.join(&name), &to.join(&name))?;
    }
    fs::remove_dir(from)
}
