//! Builds new copies from what the primary sends and what the old ones already have.

use std::collections::HashMap;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use twinlog_journal::{ObjectId, Sequence};
use twinlog_replicator::{Channel, CopySpan, Error};

use super::room::{Room, is_full};
use super::tree::Tree;
use crate::blocks::{Blocks, Holes};
use crate::change::{Description, Kind, Name};
use crate::copy::{Piece, Round, Want, receive_each};
use crate::disk::Handle;

/// A large file goes to the disk in pieces of this size, while the rest is still arriving.
const WRITEBACK_BYTES: u64 = 16 << 20;

/// An object that has arrived whole.
pub(super) struct Draft {
    pub(super) description: Description,
    /// Of a regular file.
    pub(super) file: Option<Handle>,
    pub(super) is_steady: bool,
}

/// Where drafts are made, and what becomes of them.
pub(super) trait Receiver {
    /// Fails if the object was not asked for, or is of another kind.
    fn create(
        &mut self,
        id: ObjectId,
        description: &Description,
    ) -> Result<io::Result<Option<Handle>>, Error>;

    fn count(&mut self, bytes: usize) -> Result<(), Error>;

    /// The error says why this one object cannot be copied.
    fn take(&mut self, id: ObjectId, draft: Result<Draft, String>) -> Result<(), Error>;
}

impl Tree {
    /// The regular file at a path, unless another group may be changing it.
    pub(super) fn file_at(&self, path: &Path) -> Option<Arc<Handle>> {
        use std::os::unix::ffi::OsStrExt;
        let step = |handle: Arc<Handle>, name: &std::ffi::OsStr| {
            handle
                .child(&Name::new(name.as_bytes())?)
                .ok()
                .map(Arc::new)
        };
        let found = path
            .iter()
            .try_fold(Arc::clone(self.handles.root()), step)?;
        found
            .stat()
            .is_ok_and(|stat| stat.kind == Kind::File && !self.is_neighbours(stat.key))
            .then_some(found)
    }
}

pub(super) struct Drafter {
    pub(super) room: Arc<Room>,
    /// How long it waits for room.
    pub(super) timeout: Duration,
    /// The old copies that this round goes on from.
    pub(super) bases: HashMap<ObjectId, Arc<Handle>>,
}

impl Drafter {
    /// An old copy that cannot be read is done without.
    pub(super) fn want(
        &mut self,
        id: ObjectId,
        version: Sequence,
        base: Option<Arc<Handle>>,
        channel: &Channel,
    ) -> Result<Want, Error> {
        let mut blocks = None;
        if let Some((size, base)) = base
            .and_then(|base| Some((base.stat().ok()?.size, base)))
            .filter(|(size, _)| *size > 0)
        {
            blocks = Blocks::read(&base, size, Holes::Distinct, |_| channel.require_open())?.ok();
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
        receiver: &mut impl Receiver,
    ) -> Result<CopySpan, Error> {
        channel.send(round)?;
        let mut current: Option<(ObjectId, io::Result<Draft>)> = None;
        receive_each(channel, |piece| {
            match (piece, current.take()) {
                (Piece::Begin(id, description), None) => {
                    let file = receiver.create(id, &description)?;
                    current = Some((
                        id,
                        file.map(|file| Draft {
                            description,
                            file,
                            is_steady: false,
                        }),
                    ));
                }
                (Piece::Failed(id, reason), _) => receiver.take(id, Err(reason))?,
                (Piece::End { size, steady }, Some((id, draft))) => {
                    let draft = draft.and_then(|draft| {
                        self.end(&draft, size).map(|()| Draft {
                            is_steady: steady,
                            ..draft
                        })
                    });
                    receiver.take(
                        id,
                        self.judge(draft)?
                            .map_err(|error| format!("it cannot be written here ({error})")),
                    )?;
                }
                (piece, Some((id, draft))) => {
                    if let Piece::Data { data, .. } = &piece {
                        receiver.count(data.len())?;
                    }
                    current = Some((
                        id,
                        self.judge(
                            draft.and_then(|draft| self.fill(id, &draft, &piece).map(|()| draft)),
                        )?,
                    ));
                }
                _ => return Err(Channel::unexpected()),
            }
            Ok(())
        })?;
        self.bases.clear();
        current.map_or_else(|| channel.receive(), |_| Err(Channel::unexpected()))
    }

    /// Passes on only the faults of one object.
    fn judge<T>(&self, outcome: io::Result<T>) -> Result<io::Result<T>, Error> {
        match &outcome {
            // The primary may have deleted what does not fit, so the copy begins again.
            _ if is_full(&outcome) && !self.room.has_room() => Err(Error::Cancelled),
            Err(error) if !self.room.is_objects_fault(error) => {
                Err(Error::Unavailable(format!("cannot write a copy: {error}")))
            }
            _ => Ok(outcome),
        }
    }

    fn fill(&self, id: ObjectId, draft: &Draft, piece: &Piece) -> io::Result<()> {
        self.room.wait_at_most(self.timeout, || {
            match (piece, &draft.file, self.bases.get(&id)) {
                (Piece::Data { offset, data }, Some(file), _) => {
                    file.writer()?.write_all_at(data, *offset)?;
                    if offset / WRITEBACK_BYTES == (offset + data.len() as u64) / WRITEBACK_BYTES {
                        Ok(())
                    } else {
                        file.begin_writeback()
                    }
                }
                (Piece::Same(range), Some(file), Some(base)) => file.copy_from(base, range.clone()),
                _ => Err(io::ErrorKind::InvalidData.into()),
            }
        })
    }

    fn end(&self, draft: &Draft, size: u64) -> io::Result<()> {
        draft.file.iter().try_for_each(|file| {
            self.room.wait_for(|| {
                if file.stat()?.size != size {
                    file.writer()?.set_len(size)?;
                }
                file.conform(&draft.description)
            })
        })
    }
}
