//! Moves journal frames between nodes, byte for byte.
//!
//! A backup's [`Uplink`] dials the primary, stores what arrives, and reports how far the backup has got.
//! It may also feed other backups. The primary's end is in `primary/`.

mod damage;
mod dial;
mod frames;
mod receiver;
mod relay;
mod sync_acks;
mod uplink;

pub(crate) use self::damage::DamageAlarm;
pub(crate) use self::frames::{FrameSender, Holes};
pub use self::sync_acks::SyncAcks;
use self::uplink::Link;
pub use self::uplink::Uplink;
