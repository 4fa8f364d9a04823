//! Keeps twinlog's slots from filling the server's disk, and leaves everyone else's alone.
//!
//! Only `max_slot_wal_keep_size` works while the daemon is down, but it holds for every slot. So twinlog
//! sets it just while the server has no other slot. Otherwise the daemon drops a slot that keeps too much.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::Result;
use crate::client::{Connection, bind, literal};

pub(super) const WAL_BOUND: &str = "10GB";
/// By how much a slot that is past the bound must grow before the daemon drops it.
const GROWTH_BYTES: u64 = 1 << 30;
pub(crate) const NOTE_WAL_BOUND: &str =
    "SELECT twinlog.note('setting', 'max_slot_wal_keep_size', '\"-1\"')";

#[derive(Deserialize)]
struct WalFacts {
    is_unlimited: bool,
    /// twinlog has set the bound.
    is_noted: bool,
    has_other_slots: bool,
    /// This database's slots that keep more than the bound, with how many bytes that is.
    overgrown: BTreeMap<String, u64>,
}

/// What earlier reviews have seen and done.
#[derive(Default)]
pub(crate) struct EarlierReviews {
    /// The least that each slot has kept since it passed the bound. One that is being worked off may stay.
    least_kept: BTreeMap<String, u64>,
    /// The note in the database cannot say this, since a crash may come between it and the setting.
    has_tried_bound: bool,
}

/// False if an administrator has since set another bound.
pub(crate) fn is_ours(connection: &mut Connection) -> Result<bool> {
    let query = format!(
        "SELECT 1 FROM twinlog.altered JOIN pg_file_settings USING (name) WHERE (what, name, setting) = \
         ('setting', 'max_slot_wal_keep_size', '{WAL_BOUND}') AND sourcefile LIKE '%/postgresql.auto.conf'"
    );
    connection.exists(&query)
}

pub(crate) fn unbound(connection: &mut Connection) -> Result<()> {
    connection.run("ALTER SYSTEM RESET max_slot_wal_keep_size")?;
    connection.run("SELECT pg_reload_conf()")
}

pub(super) fn review(connection: &mut Connection, earlier: &mut EarlierReviews) -> Result<()> {
    let query = bind(include_str!("../sql/wal_bound.sql"), &[&literal(WAL_BOUND)]);
    let found: WalFacts = connection.json(&query)?;
    if found.has_other_slots && found.is_noted {
        if is_ours(connection)? {
            unbound(connection)?;
            tracing::info!(
                "max_slot_wal_keep_size is unlimited again, because the server has a slot that is \
                 not twinlog's"
            );
        }
        connection.run("SELECT twinlog.note('setting', 'max_slot_wal_keep_size', NULL)")?;
        earlier.has_tried_bound = false;
    } else if found.is_unlimited && !found.has_other_slots && !earlier.has_tried_bound {
        bound(connection)?;
        earlier.has_tried_bound = true;
    }
    earlier
        .least_kept
        .retain(|slot, _| found.overgrown.contains_key(slot));
    if !found.is_unlimited {
        return Ok(());
    }
    for (slot, &bytes) in &found.overgrown {
        let least = earlier.least_kept.entry(slot.clone()).or_insert(bytes);
        *least = bytes.min(*least);
        if bytes - *least < GROWTH_BYTES {
            continue;
        }
        tracing::warn!(
            "the slot {slot} keeps over {WAL_BOUND} of WAL and still grows, so it is dropped"
        );
        connection.run(&format!(
            "SELECT pg_terminate_backend(active_pid, 1000) FROM pg_replication_slots WHERE slot_name = '{slot}'; \
             SELECT pg_drop_replication_slot('{slot}')"
        ))?;
    }
    Ok(())
}

fn bound(connection: &mut Connection) -> Result<()> {
    connection.run(NOTE_WAL_BOUND)?;
    let bounded = connection.run(&format!(
        "ALTER SYSTEM SET max_slot_wal_keep_size = '{WAL_BOUND}'"
    ));
    match bounded.and_then(|_| connection.run("SELECT pg_reload_conf()")) {
        Ok(_) => tracing::info!("max_slot_wal_keep_size was unlimited, and is now {WAL_BOUND}"),
        Err(error) => {
            tracing::warn!("cannot bound max_slot_wal_keep_size, so set it by hand: {error}")
        }
    }
    Ok(())
}
