//! A group's journal and history as its node changes role. The group must not be open.
//!
//! Each step leaves what it has read in place, so it can be cut short and done again.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use twinlog_journal::{EpochNumber, Journal, Sequence};

use super::{Timeline, TimelineHistory};
use crate::lookahead::{LOOKAHEAD_FILE, held_back};
use crate::{Error, StoreKind, journal_directory, state_file};

pub(crate) const PRIMARY_FILE: &str = "history.state";
pub(crate) const BACKUP_FILE: &str = "backup.state";

/// A group's own directory.
pub struct GroupDir(pub PathBuf);

/// What a backup remembers across restarts. It is stored: add no fields.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct BackupState {
    /// The primary's, as last heard.
    pub(crate) history: TimelineHistory,
    pub(crate) paused: bool,
}

impl GroupDir {
    fn as_primary(&self) -> Result<TimelineHistory, Error> {
        Ok(state_file::load(&self.0.join(PRIMARY_FILE))?.unwrap_or_default())
    }

    fn as_backup(&self) -> Result<TimelineHistory, Error> {
        Ok(state_file::load::<BackupState>(&self.0.join(BACKUP_FILE))?
            .unwrap_or_default()
            .history)
    }

    /// That of its later role. It may be read while the group is open.
    pub fn history(&self) -> Result<TimelineHistory, Error> {
        Ok(std::cmp::max_by_key(
            self.as_primary()?,
            self.as_backup()?,
            TimelineHistory::last_epoch,
        ))
    }

    /// For a backup, whether it has never heard from a primary.
    pub fn is_blank(&self) -> bool {
        self.as_backup()
            .is_ok_and(|history| history.last_epoch().is_none())
    }

    pub fn last_entry(&self) -> Result<Sequence, Error> {
        Ok(Journal::open(&journal_directory(&self.0), u64::MAX)?
            .0
            .extent()
            .durable)
    }

    /// The last entry that this node, which has got to `last`, shares with the primary.
    pub fn fork(&self, last: Sequence, primarys: &TimelineHistory) -> Result<Sequence, Error> {
        Ok(self.history()?.fork(last, primarys))
    }

    /// A copy that is not complete begins a history of its own. Every other node has then
    /// diverged, and so keeps what it has until its operator has it rejoin.
    pub fn promote(&self, epoch: EpochNumber, is_complete: bool) -> Result<(), Error> {
        if self.as_primary()?.last_epoch() == Some(epoch) {
            return Ok(());
        }
        let mut history = if is_complete {
            self.as_backup()?
        } else {
            TimelineHistory::default()
        };
        let last = self.last_entry()?;
        if let Some(discard) = held_back(&self.0, last)? {
            history.discard(discard.files_after, last);
        }
        history.begin(Timeline {
            epoch,
            id: fastrand::u64(..),
            first: last.next(),
        });
        Ok(state_file::save(&self.0.join(PRIMARY_FILE), &history)?)
    }

    /// Returns the last entry, which the stores must take as applied.
    pub fn demote(&self) -> Result<Sequence, Error> {
        self.forget_backup()?;
        state_file::save(
            &self.0.join(BACKUP_FILE),
            &BackupState {
                history: self.as_primary()?,
                paused: false,
            },
        )?;
        self.last_entry()
    }

    pub fn forget_primary(&self) -> Result<(), Error> {
        Ok(state_file::remove(&self.0, [PRIMARY_FILE])?)
    }

    pub fn forget_backup(&self) -> Result<(), Error> {
        let of_stores = StoreKind::ALL.into_iter().flat_map(StoreKind::state_files);
        Ok(state_file::remove(
            &self.0,
            of_stores.chain([BACKUP_FILE, LOOKAHEAD_FILE].map(String::from)),
        )?)
    }

    /// Leaves a backup that has received nothing.
    pub fn forget_all(&self) -> Result<(), Error> {
        self.forget_primary()?;
        self.forget_backup()?;
        Ok(state_file::remove(&self.0, [journal_directory(&self.0)])?)
    }
}
