//! Reads a journal's files without changing them, whether or not a daemon is writing them.

use std::path::{Path, PathBuf};

use crate::marks::Marks;
use crate::read_ahead::ReadAhead;
use crate::segment::{self, Scanner};
use crate::{Damage, Entry, Error, Fault, Frame, Position, ReadMethod, Sequence, recovery};

/// What has been read so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Summary {
    pub segments: u64,
    pub frames: u64,
    pub entries: u64,
    pub bytes: u64,
}

pub struct Inspector {
    directory: PathBuf,
    io: ReadAhead,
    scanner: Option<Scanner>,
    /// The first entry of the latest segment that was begun.
    begun: Sequence,
    /// Damage in that segment was reported, so its rest is passed over.
    abandoned: bool,
    marks_reported: bool,
    /// As last read. Entries up to here must be whole.
    marks: Marks,
    summary: Summary,
}

impl Inspector {
    pub fn new(directory: &Path) -> Self {
        Self {
            directory: directory.to_owned(),
            io: ReadAhead::new(ReadMethod::detect()),
            scanner: None,
            begun: Sequence::NONE,
            abandoned: false,
            marks_reported: false,
            marks: Marks::default(),
            summary: Summary::default(),
        }
    }

    pub fn summary(&self) -> Summary {
        self.summary
    }

    /// Hands the next frame's entries to `visit`. False at the present end of the journal.
    ///
    /// After [`Error::Damaged`], a further call goes on with what can still be read.
    pub fn next_entries(
        &mut self,
        mut visit: impl FnMut(Position, &Entry<'_>),
    ) -> Result<bool, Error> {
        let Some(frame) = self.next_frame()? else {
            return Ok(false);
        };
        let undecodable = |fault| {
            let end = self
                .scanner
                .as_ref()
                .map_or(0, |scanner| scanner.damage(fault).offset);
            Error::from(Damage {
                file: segment::path(&self.directory, self.begun),
                offset: end.saturating_sub(frame.bytes().len() as u64),
                fault,
                first_lost: frame.first(),
            })
        };
        let entries = frame.unpack().map_err(undecodable)?;
        for (position, entry) in entries.decode().map_err(undecodable)? {
            visit(position, &entry);
        }
        Ok(true)
    }

    pub(crate) fn next_frame(&mut self) -> Result<Option<Frame>, Error> {
        loop {
            if let Ok(frame) = self.read_frame() {
                return Ok(Some(frame));
            }
            // Learn what must be there, and only then look again: a writer may be at work.
            self.reload_marks()?;
            let later = segment::list(&self.directory)?;
            let later = later.into_iter().find(|&first| first > self.begun);
            let opened = later.map(|first| (first, Scanner::open(&self.directory, first)));
            let expected = match &opened {
                Some((_, Ok(next))) => next.header().previous,
                Some((_, Err(_))) => Sequence::NONE,
                None => self.marks.durable,
            };
            match self.read_frame() {
                Ok(frame) => return Ok(Some(frame)),
                Err(Error::Damaged(damage)) if self.matters(&damage, expected)? => {
                    self.scanner = None;
                    self.abandoned = true;
                    return Err(damage.into());
                }
                Err(Error::Damaged(_)) => {}
                Err(error) => return Err(error),
            }

            let Some((first, opened)) = opened else {
                return Ok(None);
            };
            self.reload_marks()?;
            match opened {
                Ok(scanner) => self.begin(first, Some(scanner)),
                Err(Error::Damaged(_)) if first <= self.marks.removed => self.begin(first, None),
                // A header that is still being written, or a torn one.
                Err(Error::Damaged(_)) if first > self.marks.durable => return Ok(None),
                Err(error) => {
                    if Scanner::open(&self.directory, first).is_err() {
                        self.begin(first, None);
                        return Err(error);
                    }
                }
            }
        }
    }

    /// Whether the place where reading stopped is short of entries that should be there.
    fn matters(&mut self, stopped: &Damage, expected: Sequence) -> Result<bool, Error> {
        self.reload_marks()?;
        let short = stopped.first_lost <= expected && expected > self.marks.removed;
        Ok(short && !self.abandoned)
    }

    fn begin(&mut self, first: Sequence, scanner: Option<Scanner>) {
        self.summary.segments += 1;
        self.begun = first;
        self.abandoned = scanner.is_none();
        self.scanner = scanner;
    }

    /// Fails at the end of the segment too.
    fn read_frame(&mut self) -> Result<Frame, Error> {
        let Some(scanner) = &mut self.scanner else {
            return Err(recovery::missing(&self.directory, self.marks.removed.next()).into());
        };
        let frame = scanner.next(scanner.file_bytes()?, &mut self.io)?;
        let frame = frame.ok_or_else(|| scanner.damage(Fault::Truncated))?;
        self.summary.frames += 1;
        self.summary.entries += frame.last().since(frame.first()) + 1;
        self.summary.bytes += frame.bytes().len() as u64;
        Ok(frame)
    }

    fn reload_marks(&mut self) -> Result<(), Error> {
        // A read can overlap the daemon's write; a second one that also fails did not.
        match Marks::load(&self.directory).or_else(|_| Marks::load(&self.directory)) {
            Ok(marks) => self.marks = marks.unwrap_or_default(),
            Err(Error::Damaged(_)) if self.marks_reported => {}
            Err(error) => {
                self.marks_reported = true;
                return Err(error);
            }
        }
        Ok(())
    }
}
