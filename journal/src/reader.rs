//! Follows a live journal, frame by frame.

use std::sync::Arc;

use crate::read_ahead::ReadAhead;
use crate::segment::Scanner;
use crate::{Error, Fault, Frame, Journal, Sequence};

pub struct Reader {
    journal: Arc<Journal>,
    wanted: Sequence,
    scanner: Option<Scanner>,
    io: ReadAhead,
}

impl Reader {
    pub(crate) fn new(journal: Arc<Journal>, from: Sequence) -> Self {
        Self {
            io: ReadAhead::new(journal.read_method()),
            journal,
            wanted: from,
            scanner: None,
        }
    }

    /// The next durable frame, or `None` until [`Journal::subscribe`] shows more.
    ///
    /// After a hole, the frame begins later than the one before it ended.
    pub fn next_frame(&mut self) -> Result<Option<Frame>, Error> {
        loop {
            let Some((first, end)) = self.journal.locate(self.wanted) else {
                return Ok(None);
            };
            match self.scan(first, end) {
                Ok(frame) if frame.last() < self.wanted => {}
                Ok(frame) => {
                    self.wanted = frame.last().next();
                    return Ok(Some(frame));
                }
                Err(error) => {
                    self.scanner = None;
                    // A segment that retention removed under this reader is a hole, not damage.
                    let now = self.journal.locate(self.wanted);
                    if now.is_some_and(|(found, _)| found == first) {
                        return Err(error);
                    }
                }
            }
        }
    }

    fn scan(&mut self, first: Sequence, end: u64) -> Result<Frame, Error> {
        let scanner = match &mut self.scanner {
            Some(scanner) if scanner.header().first == first => scanner,
            other => other.insert(Scanner::open(self.journal.directory(), first)?),
        };
        let frame = scanner.next(end, &mut self.io)?;
        frame.ok_or_else(|| scanner.damage(Fault::Truncated).into())
    }
}
