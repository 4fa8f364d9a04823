//! Builds new copies from what the primary sends and what the old ones already have.
//!
//! Old copies are only read, so a copy that fails has changed nothing. A fault of one object fails just that.

use std::collections::HashMap;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use twinlog_journal::{ObjectId, Sequence};
use twinlog_replicator::{Channel, CopySpan, Error};

use crate::apply::disk_space::{DiskSpace, is_full};
use crate::change::{Description, Kind};
use crate::dialogue::blocks::{Blocks, Fault, Holes};
use crate::dialogue::{Piece, Round, Want, receive_pieces};
use crate::disk::{Handle, Stat};

/// A large file goes to the disk in pieces of this size, while the rest is still arriving.
const WRITEBACK_BYTES: u64 = 16 << 20;

/// A new copy that has no place in the tree yet.
pub(super) struct Draft {
    pub(super) description: Description,
    /// Of a regular file.
    pub(super) file: Option<Handle>,
    pub(super) is_steady: bool,
}

impl Draft {
    fn begin(id: ObjectId, description: Description, sink: &impl DraftSink) -> io::Result<Self> {
        let file = match description.kind {
            Kind::File => Some(sink.create_file(id, description.mode)?),
            _ => None,
        };
        Ok(Self {
            description,
            file,
            is_steady: false,
        })
    }
}

/// Where drafts are made, and what becomes of them.
pub(super) trait DraftSink {
    /// Fails if the object was not asked for, or is of another kind.
    fn expect(&self, _id: ObjectId, _kind: Kind) -> Result<(), Error> {
        Ok(())
    }

    fn create_file(&self, id: ObjectId, mode: u32) -> io::Result<Handle>;

    /// What ends the copy when the disk stays full.
    fn out_of_space(&self) -> Error;

    fn count(&mut self, bytes: usize) -> Result<(), Error>;

    /// The error says why this one object cannot be copied.
    fn take(&mut self, id: ObjectId, draft: Result<Draft, String>) -> Result<(), Error>;
}

pub(super) struct Drafter {
    space: Arc<DiskSpace>,
    /// How long it waits for disk space.
    timeout: Duration,
    /// The old copies that this round goes on from.
    bases: HashMap<ObjectId, Arc<Handle>>,
}

impl Drafter {
    pub(super) fn new(space: &Arc<DiskSpace>, timeout: Duration) -> Self {
        Self {
            space: Arc::clone(space),
            timeout,
            bases: HashMap::new(),
        }
    }
    /// An old copy that cannot be read is done without.
    pub(super) fn want(
        &mut self,
        id: ObjectId,
        version: Sequence,
        base: Option<Arc<Handle>>,
        channel: &Channel,
    ) -> Result<Want, Error> {
        let mut blocks = None;
        if let Some(base) = base
            && let Ok(Stat {
                size: size @ 1.., ..
            }) = base.stat()
        {
            match Blocks::read(&base, size, Holes::Distinct, |_| channel.require_open()) {
                Err(Fault::Dialogue(error)) => return Err(error),
                read => blocks = read.ok(),
            }
            self.bases.insert(id, base);
        }
        Ok(Want {
            id,
            version,
            blocks,
        })
    }

    pub(super) fn run(
        &mut self,
        round: &Round,
        channel: &mut Channel,
        sink: &mut impl DraftSink,
    ) -> Result<CopySpan, Error> {
        round.send(channel)?;
        // The object whose pieces are arriving. After a fault of its own, the rest of them are skipped.
        let mut current: Option<(ObjectId, io::Result<Draft>)> = None;
        let span = receive_pieces(channel, |piece| {
            match (piece, current.take()) {
                (Piece::Begin(id, description), None) => {
                    sink.expect(id, description.kind)?;
                    current = Some((id, Draft::begin(id, description, sink)));
                }
                (Piece::Failed(id, reason), _) => sink.take(id, Err(reason))?,
                (Piece::End { size, steady }, Some((id, draft))) => {
                    let draft = draft.and_then(|draft| self.end(draft, size, steady));
                    let explain = |error| format!("it cannot be written here ({error})");
                    sink.take(id, self.judge(draft, sink)?.map_err(explain))?;
                }
                (piece, Some((id, draft))) => {
                    if let Piece::Data { data, .. } = &piece {
                        sink.count(data.len())?;
                    }
                    let draft =
                        draft.and_then(|draft| self.fill(id, &draft, &piece).map(|()| draft));
                    current = Some((id, self.judge(draft, sink)?));
                }
                _ => return Err(Channel::unexpected()),
            }
            Ok(())
        })?;
        self.bases.clear();
        if current.is_some() {
            return Err(Channel::unexpected());
        }
        Ok(span)
    }

    /// A fault of one object stays in the inner result. A fault of the whole disk ends the copy.
    fn judge<T>(
        &self,
        outcome: io::Result<T>,
        sink: &impl DraftSink,
    ) -> Result<io::Result<T>, Error> {
        match &outcome {
            _ if is_full(&outcome) && !self.space.has_space() => {
                self.space.cancel.check()?;
                Err(sink.out_of_space())
            }
            Err(error) if !self.space.is_objects_fault(error) => {
                Err(Error::Unavailable(format!("cannot write a copy: {error}")))
            }
            _ => Ok(outcome),
        }
    }

    fn fill(&self, id: ObjectId, draft: &Draft, piece: &Piece) -> io::Result<()> {
        self.space.wait_at_most(self.timeout, || {
            match (piece, &draft.file, self.bases.get(&id)) {
                (Piece::Data { offset, data }, Some(file), _) => {
                    file.writer()?.write_all_at(data, *offset)?;
                    let end = offset + data.len() as u64;
                    if offset / WRITEBACK_BYTES != end / WRITEBACK_BYTES {
                        file.begin_writeback()?;
                    }
                    Ok(())
                }
                (Piece::Same(range), Some(file), Some(base)) => file.copy_from(base, range.clone()),
                _ => Err(io::ErrorKind::InvalidData.into()),
            }
        })
    }

    fn end(&self, draft: Draft, size: u64, is_steady: bool) -> io::Result<Draft> {
        if let Some(file) = &draft.file {
            self.space.wait_for(|| {
                if file.stat()?.size != size {
                    file.writer()?.set_len(size)?;
                }
                file.set_description(&draft.description)
            })?;
        }
        Ok(Draft { is_steady, ..draft })
    }
}
