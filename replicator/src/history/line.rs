//! A history's files. They can be read with no daemon.
//!
//! A *line* has one unbroken run of entry numbers. A node that rejoins may hear the same numbers again from another
//! primary, so it sets its line aside and begins a new one.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use twinlog_journal::{Journal, Sequence, Timestamp, archived_segments};

use super::base::{Base, damaged};
use crate::state_file::{self, io_error};
use crate::{Error, StoreKind, journal_directory, printable_path};

pub(super) const HISTORY: &str = "history";
const CURRENT: &str = "current";
const HEARD_FILE: &str = "heard.state";
const MOST_HEARD: usize = 1000;

#[derive(Clone, Debug)]
pub struct Line {
    pub(super) directory: PathBuf,
    /// The journal that still adds to it.
    source: Option<PathBuf>,
}

/// It is stored: add variants at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum BreakKind {
    /// Something was copied. A replay meets the cause by itself, if the journal has one.
    Resync,
    /// The definitions have turned out wrong, after statements that seemed to replay.
    WrongDefinitions,
    /// A new base is wanted, though the old ones are as good as they were.
    Harmless,
}

/// Where replay from the bases so far no longer gives what the backup has. It is stored: add no fields.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Break {
    pub(crate) kind: BreakKind,
    pub(crate) after: Sequence,
    pub(crate) time: Timestamp,
    /// The newest base that it concerns, which may have been a draft.
    pub(crate) last_base: u64,
}

/// The journal had no change after this entry until that time. An idle journal cannot say so itself.
pub(crate) type Heard = (Sequence, Timestamp);

/// A base's directory, and what reading it has given.
type LoadedBase = (PathBuf, Result<Base, state_file::Error>);

/// The entries of a directory whose names are numbers, in their order.
fn numbered(directory: &Path) -> Result<Vec<(u64, PathBuf)>, Error> {
    let mut found = Vec::new();
    let listing = match fs::read_dir(directory) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(found),
        listing => listing.and_then(Iterator::collect::<Result<Vec<_>, _>>),
    };
    for entry in listing.map_err(|cause| io_error("list", directory, cause))? {
        let number = entry.file_name().to_string_lossy().parse().ok();
        found.extend(number.map(|number| (number, entry.path())));
    }
    found.sort();
    Ok(found)
}

impl Line {
    /// One that is no part of a group's history, and that nothing adds to.
    pub fn at(directory: PathBuf) -> Self {
        Self {
            directory,
            source: None,
        }
    }

    pub(super) fn current(group_directory: &Path) -> Self {
        Self {
            directory: group_directory.join(HISTORY).join(CURRENT),
            source: Some(journal_directory(group_directory)),
        }
    }

    /// Oldest first, each with the time at which it was set aside.
    pub(super) fn former(group_directory: &Path) -> Result<Vec<(Timestamp, Self)>, Error> {
        let all = numbered(&group_directory.join(HISTORY))?.into_iter();
        Ok(all
            .map(|(nanos, directory)| (Timestamp(nanos.cast_signed()), Self::at(directory)))
            .collect())
    }

    /// A group's lines, newest first.
    pub fn all(group_directory: &Path) -> Result<Vec<Self>, Error> {
        let former = Self::former(group_directory)?
            .into_iter()
            .map(|(_, line)| line);
        let mut all: Vec<_> = former
            .chain([Self::current(group_directory)])
            .rev()
            .collect();
        all.retain(|line| line.journal_directory().is_dir());
        Ok(all)
    }

    pub(super) fn set_aside(&self) -> Result<(), Error> {
        let name = self
            .directory
            .with_file_name(Timestamp::now().0.to_string());
        Ok(fs::rename(&self.directory, name)
            .map_err(|cause| io_error("rename", &self.directory, cause))?)
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    pub fn journal_directory(&self) -> PathBuf {
        journal_directory(&self.directory)
    }

    pub fn bases_directory(&self, store: StoreKind) -> PathBuf {
        self.directory.join(store.objects())
    }

    pub(crate) fn create(&self, stores: &[StoreKind]) -> Result<(), Error> {
        let of_stores = stores.iter().map(|&store| self.bases_directory(store));
        for directory in of_stores.chain([self.journal_directory()]) {
            let create = || {
                fs::create_dir_all(&directory)?;
                directory
                    .ancestors()
                    .take(4)
                    .try_for_each(|it| File::open(it)?.sync_all())
            };
            create().map_err(|cause| io_error("create", &directory, cause))?;
        }
        Ok(())
    }

    /// While this is open, nothing goes for its age.
    pub fn keep(&self) -> Result<File, Error> {
        let lock = File::open(&self.directory).and_then(|it| it.lock_shared().map(|()| it));
        Ok(lock.map_err(|cause| io_error("lock", &self.directory, cause))?)
    }

    /// `None` while a clone reads it.
    pub(super) fn try_alone(&self) -> Option<File> {
        File::open(&self.directory)
            .ok()
            .filter(|it| it.try_lock().is_ok())
    }

    pub(crate) fn journal(&self) -> Result<Arc<Journal>, Error> {
        Journal::open_archive(&self.journal_directory(), self.source.as_deref())
            .map_err(|error| self.explain(error.into()))
    }

    /// Rewords damage, which no daemon can fetch anew, and leaves other errors as they are.
    pub(crate) fn explain(&self, error: Error) -> Error {
        match error {
            Error::Journal(twinlog_journal::Error::Damaged(damage)) => {
                damaged(&self.directory, damage)
            }
            Error::State(state_file::Error::Damaged(file)) => damaged(
                &self.directory,
                format!(
                    "{} is missing, or fails its checksum",
                    printable_path(&file)
                ),
            ),
            error => error,
        }
    }

    /// Oldest first.
    pub(super) fn load_bases(&self, store: StoreKind) -> Result<Vec<LoadedBase>, Error> {
        let all = numbered(&self.bases_directory(store))?.into_iter();
        Ok(all
            .map(|(number, directory)| (directory.clone(), Base::load(directory, number)))
            .collect())
    }

    /// Oldest first. One that cannot be read is passed over, unless that leaves none.
    pub fn bases(&self, store: StoreKind) -> Result<Vec<Base>, Error> {
        let mut bases = Vec::new();
        let mut failure = None;
        for (_, loaded) in self.load_bases(store)? {
            match loaded {
                Ok(base) => bases.push(base),
                Err(error) => failure = Some(self.explain(error.into())),
            }
        }
        failure.filter(|_| bases.is_empty()).map_or(Ok(bases), Err)
    }

    pub(super) fn breaks_file(&self, store: StoreKind) -> PathBuf {
        self.directory
            .join(format!("{}-breaks.state", store.objects()))
    }

    pub(crate) fn breaks(&self, store: StoreKind) -> Result<Vec<Break>, Error> {
        let loaded = state_file::load(&self.breaks_file(store));
        Ok(loaded
            .map_err(|error| self.explain(error.into()))?
            .unwrap_or_default())
    }

    pub(super) fn heard_file(&self) -> PathBuf {
        self.directory.join(HEARD_FILE)
    }

    pub(crate) fn heard(&self) -> Result<Vec<Heard>, Error> {
        let loaded = state_file::load(&self.heard_file());
        Ok(loaded
            .map_err(|error| self.explain(error.into()))?
            .unwrap_or_default())
    }

    /// All that a copy of this line needs, if it is to have just those bases and entries.
    pub(crate) fn files(
        &self,
        bases: &[Base],
        entries: &RangeInclusive<Sequence>,
    ) -> Result<Vec<PathBuf>, Error> {
        let mut files = StoreKind::ALL.map(|store| self.breaks_file(store)).to_vec();
        files.push(self.heard_file());
        files.retain(|file| file.exists());
        for base in bases {
            let list = || {
                fs::read_dir(&base.directory)?
                    .map(|it| Ok(it?.path()))
                    .collect::<std::io::Result<Vec<_>>>()
            };
            files.extend(list().map_err(|cause| io_error("list", &base.directory, cause))?);
        }
        let mut segments = archived_segments(&self.journal_directory())?;
        // One more, since a replay looks a little past its end.
        segments.truncate(segments.partition_point(|it| it.first <= *entries.end()) + 1);
        let begun = segments.partition_point(|it| it.first <= *entries.start());
        files.extend(segments.drain(begun.saturating_sub(1)..).map(|it| it.path));
        Ok(files)
    }

    pub(super) fn note_heard(&self, heard: Heard) -> Result<(), Error> {
        let mut all = self.heard().unwrap_or_default();
        all.retain(|(entry, _)| *entry != heard.0);
        all.drain(..all.len().saturating_sub(MOST_HEARD));
        all.push(heard);
        Ok(state_file::save(&self.heard_file(), &all)?)
    }
}
