//! Group commit: many writers add entries in memory, and one thread makes them durable.
//!
//! Appending never fails, and a dead disk holds writers up only briefly. Entries that cannot be
//! stored still use up their numbers, so their loss shows as a hole.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::frame::{Draft, MAX_PAYLOAD_BYTES};
use crate::{
    Body, Entry, EpochNumber, Error, Frame, Journal, Mark, Position, Sequence, StoreId, Timestamp,
};

/// Bounds the memory of entries that wait for the disk.
const BUFFER_BYTES: usize = 16 << 20;
const FRAME_TARGET_BYTES: usize = 512 << 10;
/// More than the encoding of any entry, apart from a change's payload.
const ENVELOPE_BYTES: usize = 64;
/// How long a disk that makes no progress may hold writers up before entries are given up.
const STALL: Duration = Duration::from_secs(5);
/// Keeps the journal's syncs from crowding out the application's own on a shared disk.
const SYNC_SPACING: Duration = Duration::from_millis(2);
const RETRY: Duration = Duration::from_millis(500);
/// Given back when the disk fills, so that the marks of a resync can still be written.
const BALLAST_BYTES: usize = 256 << 10;

struct Queue {
    drafts: Vec<Draft>,
    bytes: usize,
    written: Sequence,
    /// They go in before the next entry.
    heartbeats: BTreeMap<StoreId, Timestamp>,
    /// Why the latest entries were lost, until the journal is written again.
    failure: Option<String>,
    stalled: bool,
    /// How long after the last sync the next may be, while no one is waiting.
    leeway: Duration,
    closing: bool,
    closed: bool,
}

pub struct Appender {
    journal: Arc<Journal>,
    epoch: EpochNumber,
    queue: Mutex<Queue>,
    work: Condvar,
    progress: Condvar,
    hurry: Condvar,
}

impl Appender {
    /// Starts the writing thread. The first entry gets the position `first`.
    pub fn start(journal: Arc<Journal>, first: Position) -> Arc<Self> {
        let appender = Arc::new(Self {
            journal,
            epoch: first.epoch,
            queue: Mutex::new(Queue {
                drafts: Vec::new(),
                bytes: 0,
                written: first.sequence.previous(),
                heartbeats: BTreeMap::new(),
                failure: None,
                stalled: false,
                leeway: Duration::ZERO,
                closing: false,
                closed: false,
            }),
            work: Condvar::new(),
            progress: Condvar::new(),
            hurry: Condvar::new(),
        });
        let writer = Arc::clone(&appender);
        thread::spawn(move || writer.run());
        appender
    }

    /// Adds an entry, waiting while the buffer is full.
    pub fn append(&self, body: Body<'_>) -> Sequence {
        self.append_dated(body, None)
    }

    /// As `append`, for what is known to have happened by some earlier `time`.
    pub fn append_dated(&self, body: Body<'_>, time: Option<Timestamp>) -> Sequence {
        let mut queue = self.queue.lock();
        while queue.bytes >= BUFFER_BYTES && !queue.stalled {
            self.hurry(&mut queue);
            if self.progress.wait_for(&mut queue, STALL).timed_out() {
                queue.stalled = true;
            }
        }
        while let Some((store, as_of)) = queue.heartbeats.pop_first() {
            self.push(
                &mut queue,
                Body::Mark(Mark::Heartbeat { store, as_of }),
                None,
            );
        }
        self.push(&mut queue, body, time);
        queue.written
    }

    /// Has a heartbeat written with the next entry, so that an idle journal does not grow. Returns the last entry.
    pub fn note_heartbeat(&self, store: StoreId, as_of: Timestamp) -> Sequence {
        let mut queue = self.queue.lock();
        queue.heartbeats.insert(store, as_of);
        queue.written
    }

    /// Lets the next sync wait until `spacing` after the last. Larger frames cost less at every later step.
    pub fn take_time(&self, spacing: Duration) {
        self.queue.lock().leeway = spacing;
    }

    fn hurry(&self, queue: &mut Queue) {
        queue.leeway = Duration::ZERO;
        self.hurry.notify_one();
    }

    /// The last entry that was added, durable or not.
    pub fn written(&self) -> Sequence {
        self.queue.lock().written
    }

    pub fn journal(&self) -> &Journal {
        &self.journal
    }

    /// Why entries are being lost, if they are.
    pub fn failure(&self) -> Option<String> {
        self.queue.lock().failure.clone()
    }

    /// Whether the journal has got to `sequence` in time. Its number will then never be reused.
    pub fn wait_durable(&self, sequence: Sequence, timeout: Duration) -> bool {
        let waiting = |_: &mut Queue| self.journal.extent().durable < sequence;
        let mut queue = self.queue.lock();
        self.hurry(&mut queue);
        self.progress.wait_while_for(&mut queue, waiting, timeout);
        !waiting(&mut queue)
    }

    /// Writes what is waiting and ends the thread. Later entries are not stored.
    pub fn close(&self) {
        let mut queue = self.queue.lock();
        queue.closing = true;
        self.work.notify_one();
        self.progress
            .wait_while_for(&mut queue, |queue| !queue.closed, STALL);
    }

    fn push(&self, queue: &mut Queue, body: Body<'_>, happened: Option<Timestamp>) {
        queue.written = queue.written.next();
        let epoch = self.epoch;
        let sequence = queue.written;
        let time = Timestamp::now();
        let bytes = match body {
            Body::Change(change) => ENVELOPE_BYTES + change.payload.len(),
            Body::Holder { holder: text, .. }
            | Body::Start { detail: text, .. }
            | Body::Takeover { detail: text, .. } => ENVELOPE_BYTES + text.len(),
            Body::Label(name) => ENVELOPE_BYTES + name.len(),
            _ => ENVELOPE_BYTES,
        };
        self.work.notify_one();
        if queue.stalled {
            queue.failure = Some(format!("its disk has not answered for {STALL:?}"));
            return;
        }
        if bytes > MAX_PAYLOAD_BYTES {
            queue.failure = Some(format!("an entry of {bytes} bytes is too large for it"));
            return;
        }
        let takes = |draft: &Draft| {
            draft.next() == sequence && draft.payload_bytes() + bytes <= FRAME_TARGET_BYTES
        };
        if !queue.drafts.last().is_some_and(takes) {
            queue
                .drafts
                .push(Draft::new(Position { epoch, sequence }, time));
        }
        if let Some(draft) = queue.drafts.last_mut() {
            let time = happened.unwrap_or(time);
            draft.push(&Entry { time, body });
        }
        queue.bytes += bytes;
    }

    fn run(&self) {
        let mut compressor = zstd::bulk::Compressor::default();
        let _ = compressor.set_compression_level(1);
        let mut ballast = Ballast::lay(self.journal.directory().join("reserve"));
        let mut queue = self.queue.lock();
        loop {
            if queue.drafts.is_empty() {
                if queue.closing {
                    break;
                } else if queue.failure.is_none() {
                    self.work.wait(&mut queue);
                    continue;
                }
                queue.stalled = false;
                self.push(&mut queue, Body::Mark(Mark::Resumed), None);
            }
            let began = Instant::now();
            let drafts = std::mem::take(&mut queue.drafts);
            queue.bytes = 0;
            queue.stalled = false;
            let earlier_failure = queue.failure.clone();
            self.progress.notify_all();

            let stored = MutexGuard::unlocked(&mut queue, || {
                let sealed = drafts.into_iter().map(|draft| draft.seal(&mut compressor));
                self.store(&sealed.collect::<Vec<_>>(), &mut ballast)
            });
            let caught_up = self.journal.extent().durable == queue.written;
            self.progress.notify_all();
            match stored {
                Ok(()) => {
                    if earlier_failure.is_some() && (caught_up || !queue.drafts.is_empty()) {
                        queue.failure = None;
                    }
                    let rest = SYNC_SPACING.saturating_sub(began.elapsed());
                    MutexGuard::unlocked(&mut queue, || thread::sleep(rest));
                    let due = began + queue.leeway;
                    self.hurry
                        .wait_while_until(&mut queue, |queue| !queue.leeway.is_zero(), due);
                    queue.leeway = Duration::ZERO;
                }
                Err(error) => {
                    queue.failure = Some(error.to_string());
                    let idle = |queue: &mut Queue| queue.drafts.is_empty() && !queue.closing;
                    self.work.wait_while_for(&mut queue, idle, RETRY);
                }
            }
        }
        queue.closed = true;
        self.progress.notify_all();
    }

    fn store(&self, mut frames: &[Frame], ballast: &mut Ballast) -> Result<(), Error> {
        while !frames.is_empty() {
            match self.journal.append(frames) {
                Ok(count) => {
                    frames = &frames[count..];
                    self.progress.notify_all();
                }
                Err(Error::Full) if ballast.give_up() => {}
                Err(error) => return Err(error),
            }
        }
        if !ballast.laid && self.journal.extent().budget_bytes > 16 * BALLAST_BYTES as u64 {
            *ballast = Ballast::lay(ballast.path.clone());
        }
        Ok(())
    }
}

/// Disk space held back for when there is no other. The journal works without it.
struct Ballast {
    path: PathBuf,
    laid: bool,
}

impl Ballast {
    fn lay(path: PathBuf) -> Self {
        let file = File::create(&path);
        let laid = file.is_ok();
        let _ = file.and_then(|mut file| file.write_all(&[0xff; BALLAST_BYTES]));
        Self { path, laid }
    }

    fn give_up(&mut self) -> bool {
        std::mem::take(&mut self.laid) && fs::remove_file(&self.path).is_ok()
    }
}
