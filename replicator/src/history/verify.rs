//! Reads all of a line, for `twinlog journal verify`.

use std::path::PathBuf;

use twinlog_journal::{Error as JournalError, Sequence};

use super::Line;
use crate::{Error, StoreKind};

pub struct HistoryDamage {
    pub file: PathBuf,
    pub offset: u64,
    pub message: String,
}

#[derive(Default)]
pub struct HistorySummary {
    pub bases: u64,
    pub segments: u64,
    pub damage: Vec<HistoryDamage>,
}

impl HistorySummary {
    /// Passes on any error but a finding of damage.
    fn note<T>(
        &mut self,
        file: PathBuf,
        offset: u64,
        outcome: Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        match outcome {
            Err(Error::Damaged(message)) => self.damage.push(HistoryDamage {
                file,
                offset,
                message,
            }),
            // It has been dropped meanwhile.
            Err(Error::Refused(_)) => {}
            outcome => return outcome.map(Some),
        }
        Ok(None)
    }
}

impl Line {
    /// Adds what it finds to `summary`.
    pub fn verify(&self, summary: &mut HistorySummary) -> Result<(), Error> {
        let _kept = self.keep()?;
        summary.note(self.heard_file(), 0, self.heard())?;
        for store in StoreKind::ALL {
            summary.note(self.breaks_file(store), 0, self.breaks(store))?;
            for (directory, loaded) in self.load_bases(store)? {
                summary.bases += 1;
                let opened = loaded
                    .map_err(|error| self.explain(error.into()))
                    .and_then(|base| base.open());
                let Some(parts) = summary.note(directory.clone(), 0, opened)? else {
                    continue;
                };
                for number in parts.numbers() {
                    summary.note(
                        directory.join(number.to_string()),
                        0,
                        parts.read(number, || Ok(())),
                    )?;
                }
            }
        }
        let journal = self.journal()?;
        let starts = journal.segment_starts();
        summary.segments += starts.len() as u64;
        let mut reader = journal.reader(Sequence::NONE);
        loop {
            match reader.next_frame() {
                Ok(Some(_)) => {}
                Ok(None) => return Ok(()),
                Err(JournalError::Damaged(damage)) => {
                    let next = starts.iter().find(|&&first| first > damage.first_lost);
                    reader = journal.reader(next.copied().unwrap_or(Sequence::MAX));
                    let error = self.explain(JournalError::Damaged(damage.clone()).into());
                    summary.note::<()>(damage.file, damage.offset, Err(error))?;
                }
                Err(error) => return Err(error.into()),
            }
        }
    }
}
