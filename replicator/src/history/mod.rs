//! What a node keeps so that it can go back in time: the journal, and now and then a *base* of each store.
//!
//! A base is a copy of what the backup held at one place in the journal. It never changes. It appears by one rename
//! and goes by another, so a crash leaves the whole of it or nothing. The history moves forward by taking a new base
//! and dropping an old one. A resync bypasses the journal, and so *breaks* the history until the next base.
//!
//! A [`Line`] is that layout on the disk, and a [`History`] looks after it in a daemon.

mod base;
mod checksum;
mod keeper;
mod line;
mod retention;
mod room;
mod store;
mod trash;
mod verify;
mod writer;

pub use self::base::{Base, BaseDraft, BaseSpan, INDEX, Parts};
pub(crate) use self::checksum::read_data;
pub(crate) use self::keeper::History;
pub use self::keeper::{HistoryStatus, Stretch};
pub(crate) use self::line::BreakKind;
pub use self::line::Line;
pub use self::room::require_room;
pub(crate) use self::store::{Due, StoreHistory};
pub use self::verify::{HistoryDamage, HistorySummary};
pub use self::writer::{BaseScope, BaseWriter};
