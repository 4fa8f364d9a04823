//! A durable queue of entries, in segment files of checksummed frames.
//!
//! A [`Reader`] returns only frames that are durable and whole. Damage is an error that names
//! its file and offset. Sequence numbers may jump, where entries were dropped or lost; whoever
//! applies the journal must treat such a *hole* as a call for a resync.
//!
//! A primary writes through an [`Appender`]. A backup stores the same frames, byte for byte,
//! with [`Journal::receive`].

mod appender;
mod archive;
mod entry;
mod epoch;
mod error;
mod frame;
mod inspect;
mod log;
mod marks;
mod position;
mod read_ahead;
mod reader;
mod record;
mod recovery;
mod retention;
mod segment;
mod stored;

pub use appender::Appender;
pub use archive::{ArchivedSegment, archived_segments};
pub use entry::{
    Body, Change, CommitLsn, Cycle, CycleId, Discard, Entry, Mark, ObjectId, Scope, StoreId,
};
pub use epoch::Epoch;
pub use error::{Damage, Error, Fault};
pub use frame::{Entries, Frame, MAX_FRAME_BYTES};
pub use inspect::{Inspector, Summary};
pub use log::{Extent, Intake, Journal};
pub use position::{EpochNumber, Position, Sequence, Timestamp};
pub use read_ahead::ReadMethod;
pub use reader::Reader;

/// The version of frames, segments and the marks file.
const FORMAT_VERSION: u16 = 1;
