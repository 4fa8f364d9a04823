//! Has the stores of a backup write their bases, for its history or for one clone. All of these calls block.

use std::cell::Cell;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use twinlog_journal::{Sequence, Timestamp};

use crate::history::{Base, BaseDraft, Due, History, Line, StoreHistory};
use crate::{BaseScope, BaseWriter, Code, Error, Pattern, StoreApplier, StoreKind};

const IDLE_EVERY: Duration = Duration::from_secs(1);
const DUE_EVERY: Duration = Duration::from_millis(50);
/// `wait` gives a base this long, so that what it has waited for can be gone back to.
const AWAITED_FOR: Duration = Duration::from_secs(20);
/// Between two bases the store is left alone for this many times as long as the first took.
const REST_PER_WORK: u32 = 4;
/// A shorter rest is not worth leaving the history broken for.
const SHORTEST_REST: Duration = Duration::from_secs(10);
const LONGEST_RETRY: Duration = Duration::from_secs(600);
/// A base that is put off for this long is reported.
const LONGEST_DELAY: Duration = Duration::from_secs(600);
/// How long a clone of the present waits for a backup that is not whole.
const PATIENCE: Duration = Duration::from_secs(15);

/// What a clone of the present asks of one group.
#[derive(Clone, Serialize, Deserialize)]
pub struct PresentOrder {
    /// A line that the command has made, on the journal's file system.
    pub line: PathBuf,
    pub stores: Vec<StoreKind>,
    pub patterns: Vec<Pattern>,
}

fn write(
    applier: &StoreApplier,
    writer: &dyn BaseWriter,
    mut draft: BaseDraft<'_>,
    number: u64,
    scope: &BaseScope<'_>,
) -> Result<Base, Error> {
    let span = writer.write(&mut draft, scope)?;
    let uplink = &applier.0.uplink;
    let received = uplink.received();
    let time = uplink.primarys_time().unwrap_or_else(Timestamp::now);
    draft.commit(number, span, received, time)
}

/// Takes each base that one store's history calls for, until the group stops.
pub(crate) fn keep_bases(
    history: &History,
    store: &StoreHistory,
    applier: &StoreApplier,
    writer: &dyn BaseWriter,
) {
    let uplink = &applier.0.uplink;
    let states = applier.states();
    let failed = uplink.problems.alarm(Code::HistoryFailed);
    let objects = store.kind.objects();
    let release_waiters = || {
        if store.is_awaited.swap(false, Ordering::SeqCst) {
            uplink.state_changes.send_replace(());
        }
    };
    let mut tries = 0;
    let mut retry = IDLE_EVERY;
    let mut due_since = None;
    while !applier.is_stopping() {
        if !history.is_due(store, applier.applied()) {
            due_since = None;
            states.wait(IDLE_EVERY);
            continue;
        }
        // Whatever keeps it from being whole has an alarm of its own.
        if !states.is_settled() || applier.awaits_copy() || !applier.is_consistent() {
            due_since = None;
            states.wait(DUE_EVERY);
            continue;
        }
        let due_since = *due_since.get_or_insert_with(Instant::now);
        let check = || {
            if due_since.elapsed() > AWAITED_FOR {
                release_waiters();
            }
            applier.require_running()
        };
        let began = Instant::now();
        let made = history.add_base(store, applier.applied(), &check, |draft, number, due| {
            let only = match due {
                Due::Objects(ids) => Some(ids),
                _ => None,
            };
            write(
                applier,
                writer,
                draft,
                number,
                &BaseScope {
                    patterns: &[],
                    only,
                    is_for_history: true,
                    tries,
                },
            )
        });
        uplink.state_changes.send_replace(());
        let mut rest = (began.elapsed() * REST_PER_WORK).saturating_sub(SHORTEST_REST);
        match made {
            Ok(()) => {
                tries = 0;
                retry = IDLE_EVERY;
                failed.clear();
            }
            Err(error)
                if matches!(error, Error::Cancelled) || applier.require_running().is_err() =>
            {
                rest = IDLE_EVERY
            }
            Err(Error::Busy(_)) if check().is_ok() && due_since.elapsed() < LONGEST_DELAY => {
                tries += 1;
                rest = rest.max((DUE_EVERY * tries).min(IDLE_EVERY));
            }
            Err(error) => {
                failed.raise(format!("the history cannot take a new base of the {objects}: {error}. Replication goes on"));
                release_waiters();
                rest = rest.max(retry);
                retry = LONGEST_RETRY.min(retry * 2);
            }
        }
        let rested = Instant::now() + rest;
        while !applier.is_stopping() && Instant::now() < rested {
            if rested - Instant::now() > AWAITED_FOR {
                release_waiters();
            }
            states.rest(IDLE_EVERY.min(rested - Instant::now()));
        }
    }
}

/// Fills the order's line with a base of each store, and with the journal beyond those. Returns the last entry.
/// `progress` is told of the bytes so far.
pub(crate) fn take_present(
    stores: &[(&StoreApplier, &dyn BaseWriter)],
    order: &PresentOrder,
    progress: &dyn Fn(StoreKind, u64) -> Result<(), Error>,
) -> Result<Sequence, Error> {
    let Some((first, _)) = stores.first() else {
        return Err(Error::Unsuitable(
            "the daemon was started without that store; restart it".into(),
        ));
    };
    let journal = &first.0.uplink.journal;
    let line = Line::at(order.line.clone());
    line.create(&order.stores)?;
    journal.start_archiving(&line.journal_directory())?;
    let taken = stores.iter().try_for_each(|&(applier, writer)| {
        let directory = line.bases_directory(applier.kind()).join("1");
        let began = Instant::now();
        let mut tries = 0;
        loop {
            let written = Cell::new(0);
            let on_write = |bytes| {
                written.set(written.get() + bytes);
                applier
                    .require_running()
                    .and_then(|()| progress(applier.kind(), written.get()))
            };
            let scope = BaseScope {
                patterns: &order.patterns,
                only: None,
                is_for_history: false,
                tries,
            };
            let draft = BaseDraft::begin(&directory, false, None, &on_write)?;
            match write(applier, writer, draft, 1, &scope) {
                Err(Error::Busy(_))
                    if tries <= BaseScope::YIELDING_TRIES || began.elapsed() < PATIENCE =>
                {
                    tries += 1
                }
                made => return made.map(drop),
            }
            on_write(0)?;
            applier.states().rest(DUE_EVERY * 2);
        }
    });
    let end = journal.extent().durable;
    journal.stop_archiving(&line.journal_directory());
    taken.map(|()| end)
}
