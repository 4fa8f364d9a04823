//! The primary's half of the store contract. Each call blocks.

use std::sync::Arc;

use twinlog_journal::Appender;

use crate::{
    Channel, CopySpan, Error, Heartbeats, JournalingCommand, Listed, Order, Pattern, Problems,
    StoreCondition, StoreKind, SyncAcks,
};

/// What a source is given of its group.
#[derive(Clone)]
pub struct CaptureContext {
    pub appender: Arc<Appender>,
    pub heartbeats: Arc<Heartbeats>,
    pub order: Arc<Order>,
    pub problems: Problems,
    /// Present with synchronous delivery.
    pub sync_acks: Option<Arc<SyncAcks>>,
}

/// Captures a store's changes into the journal, through the appender that it was started with.
///
/// Whenever it may have missed a change, it appends a gap mark. For as long as it misses none, it gives
/// heartbeats.
pub trait Source: Send + Sync {
    fn kind(&self) -> StoreKind;

    /// Gets every change made so far into the journal, or behind a gap mark. False if it cannot yet.
    fn settle(&self) -> bool;

    /// Answers [`Replica::fetch`](crate::Replica::fetch).
    fn serve_copy(&self, channel: &mut Channel) -> Result<CopySpan, Error>;

    /// Answers a backup that audits or copies single objects.
    fn serve_comparison(&self, channel: &mut Channel) -> Result<(), Error>;

    /// The objects of the whole store, whatever their groups. Each name of one is listed.
    fn objects(&self, pattern: Option<&Pattern>) -> Result<Vec<Listed>, Error>;

    /// Durable on return. It gives the objects that it changed, as they stood before.
    fn execute(&self, order: &JournalingCommand) -> Result<Vec<Listed>, Error>;

    fn condition(&self) -> StoreCondition;

    /// Once this has fenced the store, no change is under way, and none succeeds, also through what was
    /// opened before. After a failure it goes on trying.
    fn set_fenced(&self, is_fenced: bool) -> Result<(), Error>;

    /// Says that another daemon follows this one at once. `stop` then leaves in place what makes the
    /// application wait for that.
    fn expect_restart(&self);

    /// Ends capture. A store that is not fenced is left as it would be without twinlog.
    fn stop(&self) -> Result<(), Error>;
}
