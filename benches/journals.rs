//! Journals for the benchmarks to read.

use std::hint::black_box;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use twinlog_journal::{
    Appender, Body, Change, EpochNumber, Journal, ObjectId, Position, Scope, Sequence, StoreId,
};

pub(crate) const ENTRY_BYTES: usize = 4096;

pub(crate) fn open(directory: &Path) -> Arc<Journal> {
    Journal::open(directory, 10 << 30).unwrap().0
}

/// Returns when all of `content` is durable, as entries of [`ENTRY_BYTES`].
pub(crate) fn append(journal: &Arc<Journal>, content: &[u8]) {
    let appender = Appender::start(
        Arc::clone(journal),
        Position {
            epoch: EpochNumber::FIRST,
            sequence: journal.first_unused(None),
        },
    );
    for payload in content.chunks(ENTRY_BYTES) {
        appender.append(Body::Change(Change {
            store: StoreId(0),
            object: ObjectId(2),
            scope: Scope::Content,
            cycle: None,
            payload,
        }));
    }
    assert!(appender.wait_durable(appender.written(), Duration::from_secs(600)));
    appender.close();
}

/// Checks and decodes every frame, and returns how many entries there were.
pub(crate) fn read(journal: &Arc<Journal>) -> usize {
    let mut reader = journal.reader(Sequence(1));
    let mut count = 0;
    while let Some(frame) = reader.next_frame().unwrap() {
        count += black_box(frame.unpack().unwrap().decode().unwrap()).len();
    }
    count
}
