//! The stores of a node whose daemon is gone.

use twinlog_journal::StoreKind;
use twinlog_replicator::Delivery;

use super::groups::{Store, stores};
use crate::config::LocalNode;
use crate::failure::Failure;

/// A store that fails does not keep the others waiting.
pub(crate) fn release(local: &LocalNode, takes_writes: bool) -> Result<(), Failure> {
    let each = |kind| {
        stores(local, kind, |group| {
            &local.config.groups[group][&local.name]
        })
    };
    let goes_on = |store: &Store<'_>| {
        takes_writes
            && store
                .groups
                .iter()
                .all(|member| member.config.delivery != Delivery::Synchronous { timeout: None })
    };
    let directories = each(StoreKind::Files)
        .filter_map(|store| Some((store.directory(local)?.release(goes_on(&store)), store)));
    let databases = each(StoreKind::Tables).filter(goes_on).filter_map(|store| {
        Some((
            store
                .database(local)
                .filter(|database| database.is_synchronous)?
                .release(),
            store,
        ))
    });
    let outcomes: Vec<_> = directories.chain(databases).collect();
    outcomes
        .into_iter()
        .try_for_each(|(outcome, store)| outcome.map_err(|error| store.failure(error)))
}
