//! Keeps a group's history within its window and its limit, and says when a new base is due.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use twinlog_journal::{ArchivedSegment, Journal, Sequence, Timestamp, archived_segments};

use super::base::{Base, BaseDraft, DAMAGE_FILE};
use super::line::{BreakKind, HISTORY, Line};
use super::retention;
use super::room::Reserve;
use super::store::{Due, StoreHistory};
use super::trash::{self, discard, sweep};
use crate::state_file::{self, io_error};
use crate::{Alarm, Code, Error, GroupSettings, HistorySettings, Problems, StoreKind};

const REVIEW_EVERY: Duration = Duration::from_millis(500);
/// A draft has the limit looked at after each so many bytes.
const REVIEW_BYTES: u64 = 1 << 20;
/// When the node became the primary.
const PROMOTION_FILE: &str = "promoted.state";
/// Bounds `status`.
const MOST_SHOWN: usize = 20;

/// A time in which some store may not be restorable. It has no end while that lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stretch {
    pub from: Timestamp,
    pub to: Option<Timestamp>,
}

#[derive(Clone, Debug, Default)]
pub struct HistoryStatus {
    pub restorable_from: Option<Timestamp>,
    pub unrestorable: Vec<Stretch>,
    pub bytes: u64,
}

/// What the last review has found.
#[derive(Default)]
struct Usage {
    /// Those that the journal itself no longer has.
    segments: Vec<ArchivedSegment>,
    /// The journal's first entry when those were listed.
    listed_at: Option<Sequence>,
    /// Each line that was set aside, with when that was and its size.
    former: Vec<(Timestamp, Line, u64)>,
    limit_bytes: u64,
    shortened_at: Option<Instant>,
    /// A node that has been the primary for a whole window has no more history.
    has_ended: bool,
}

pub(crate) struct History {
    settings: HistorySettings,
    group_directory: PathBuf,
    line: Line,
    journal: Arc<Journal>,
    pub(crate) stores: Vec<Arc<StoreHistory>>,
    promoted_at: Option<Timestamp>,
    /// It is taken before a store's own lock.
    usage: Mutex<Usage>,
    /// What `status` shows, which must not wait while a large base is being removed.
    shown_bytes: Mutex<u64>,
    shortened: Alarm,
    damaged: Alarm,
}

fn disk_usage(line: &Line) -> u64 {
    let segments = archived_segments(&line.journal_directory()).unwrap_or_default();
    let bases =
        StoreKind::ALL.map(|store| retention::bytes(&line.bases(store).unwrap_or_default()));
    segments.iter().map(|it| it.bytes).chain(bases).sum()
}

impl History {
    /// To be called before the journal is written. A primary only goes on with the history that it has.
    ///
    /// Replication does not depend on it, so a failure is only reported.
    pub(crate) fn open(
        settings: &GroupSettings,
        journal: &Arc<Journal>,
        is_primary: bool,
        problems: &Problems,
    ) -> Option<Arc<Self>> {
        Self::try_open(settings, journal, is_primary, problems).unwrap_or_else(|error| {
            problems.alarm(Code::HistoryFailed).raise(format!(
                "no history is kept: {error}. Mend that, and restart the daemon"
            ));
            None
        })
    }

    fn try_open(
        group: &GroupSettings,
        journal: &Arc<Journal>,
        is_primary: bool,
        problems: &Problems,
    ) -> Result<Option<Arc<Self>>, Error> {
        let top = group.directory.join(HISTORY);
        let line = Line::current(&group.directory);
        let Some(settings) = group.history.filter(|_| !is_primary || top.exists()) else {
            if top.exists() {
                state_file::remove(&group.directory, [HISTORY])?;
            }
            return Ok(None);
        };
        sweep(&top);
        let has_entries =
            archived_segments(&line.journal_directory()).is_ok_and(|it| !it.is_empty());
        if has_entries && journal.extent().durable == Sequence::NONE {
            line.set_aside()?;
        }
        line.create(&group.stores)?;
        let open = |&kind| StoreHistory::open(&line, kind).map(Arc::new);
        let stores = group
            .stores
            .iter()
            .map(open)
            .collect::<Result<Vec<_>, _>>()?;

        let promotion = line.directory.join(PROMOTION_FILE);
        let mut promoted_at = state_file::load(&promotion).unwrap_or_default();
        if is_primary && promoted_at.is_none() {
            state_file::save(&promotion, promoted_at.insert(Timestamp::now()))?;
        } else if !is_primary && promotion.exists() {
            // A primary takes no bases, so nothing has mended the breaks of that time.
            stores
                .iter()
                .for_each(|store| store.note_break(BreakKind::Harmless, None));
            state_file::remove(&line.directory, [PROMOTION_FILE])?;
            promoted_at = None;
        }
        let measure = |(time, line)| (time, Line::clone(&line), disk_usage(&line));
        let former = Line::former(&group.directory)?
            .into_iter()
            .map(measure)
            .collect();
        journal.start_archiving(&line.journal_directory())?;
        Ok(Some(Arc::new(Self {
            settings,
            group_directory: group.directory.clone(),
            journal: Arc::clone(journal),
            usage: Mutex::new(Usage {
                former,
                ..Usage::default()
            }),
            shown_bytes: Mutex::default(),
            shortened: problems.alarm(Code::RestoreLimit),
            damaged: problems.alarm(Code::HistoryFailed),
            line,
            stores,
            promoted_at,
        })))
    }

    pub(crate) fn store(&self, kind: StoreKind) -> Option<&Arc<StoreHistory>> {
        self.stores.iter().find(|store| store.kind == kind)
    }

    pub(crate) fn is_awaited(&self) -> bool {
        self.stores
            .iter()
            .any(|store| store.is_awaited.load(Ordering::SeqCst))
    }

    fn window_start(&self) -> Timestamp {
        Timestamp::now().before(self.settings.window)
    }

    pub(crate) fn note_heard(&self, entry: Sequence, until: Timestamp) {
        if let Err(error) = self.line.note_heard((entry, until)) {
            tracing::warn!("{error}");
        }
    }

    /// The time of the oldest base that every store has reached.
    fn start(&self) -> Option<Timestamp> {
        let oldest =
            |store: &Arc<StoreHistory>| Some(retention::oldest(&store.lock().bases)?.info.time);
        self.stores
            .iter()
            .map(oldest)
            .collect::<Option<Vec<_>>>()?
            .into_iter()
            .max()
    }

    pub(crate) fn status(&self) -> HistoryStatus {
        let restorable_from = self.start().map(|start| start.max(self.window_start()));
        let mut stretches = Vec::new();
        for store in &self.stores {
            let inner = store.lock();
            for broken in inner
                .breaks
                .iter()
                .filter(|it| it.kind != BreakKind::Harmless)
            {
                let mended = inner
                    .bases
                    .iter()
                    .find(|base| base.number > broken.last_base);
                stretches.push(Stretch {
                    from: broken.time,
                    to: mended.map(|base| base.info.time),
                });
            }
        }
        stretches
            .retain(|it| restorable_from.is_some_and(|start| it.to.is_none_or(|to| to > start)));
        stretches.sort_by_key(|it| it.from);
        stretches.dedup_by(|later, earlier| {
            let overlaps = earlier.to.is_none_or(|to| to >= later.from);
            if overlaps {
                earlier.to = earlier.to.zip(later.to).map(|(one, other)| one.max(other));
            }
            overlaps
        });
        stretches.drain(..stretches.len().saturating_sub(MOST_SHOWN));
        HistoryStatus {
            restorable_from,
            unrestorable: stretches,
            bytes: *self.shown_bytes.lock(),
        }
    }

    /// Whether the store wants a new base. `applied` is where it stands.
    pub(crate) fn is_due(&self, store: &StoreHistory, applied: Sequence) -> bool {
        store.lock().due != Due::Nothing || self.is_old(store, applied)
    }

    /// Whether the newest whole base is half a window old, or the journal since has taken its share of the limit.
    fn is_old(&self, store: &StoreHistory, applied: Sequence) -> bool {
        let usage = self.usage.lock();
        let newest =
            |store: &StoreHistory| retention::newest(&store.lock().bases).map(|base| base.info);
        let Some(own) = newest(store) else {
            return true;
        };
        let bases_bytes: u64 = self
            .stores
            .iter()
            .filter_map(|it| Some(newest(it)?.bytes))
            .sum();
        let since = usage
            .segments
            .iter()
            .filter(|it| it.first > own.span.exact_from);
        let is_long = since.map(|it| it.bytes).sum::<u64>()
            > usage.limit_bytes.saturating_sub(bases_bytes) / 4;
        is_long
            || (applied > own.received
                && Timestamp::now().since(own.time) >= self.settings.window / 2)
    }

    /// Has `write` make the store's next base. It is given the objects that would do, if some would.
    pub(crate) fn add_base(
        &self,
        store: &StoreHistory,
        applied: Sequence,
        check: &dyn Fn() -> Result<(), Error>,
        write: impl FnOnce(BaseDraft<'_>, u64, &Due) -> Result<Base, Error>,
    ) -> Result<(), Error> {
        let is_old = self.is_old(store, applied);
        let usage = self.usage.lock();
        let (number, due) = store.begin_draft(self.journal.extent().first);
        drop(usage);
        let on_write = |bytes| {
            check()?;
            let mut inner = store.lock();
            let written = &mut inner.draft.get_or_insert_default().1;
            let has_passed_step = (*written + bytes) / REVIEW_BYTES > *written / REVIEW_BYTES;
            *written += bytes;
            drop(inner);
            if has_passed_step {
                self.make_room()
            } else {
                Ok(())
            }
        };
        let inner = store.lock();
        let previous = retention::newest(&inner.bases)
            .filter(|base| base.number > inner.last_doubted)
            .cloned();
        drop(inner);
        let directory = self
            .line
            .bases_directory(store.kind)
            .join(number.to_string());
        let made = BaseDraft::begin(
            &directory,
            true,
            previous.and_then(|base| base.open().ok()),
            &on_write,
        )
        .and_then(|draft| write(draft, number, if is_old { &Due::Everything } else { &due }));
        store.end_draft(made.as_ref().ok().cloned(), due);
        made?;
        if self.stores.iter().all(|it| it.lock().due == Due::Nothing) {
            self.damaged.mark_mended();
        }
        self.make_room()
    }

    /// Drops what is too old or too much, for as long as it is polled.
    pub(crate) async fn keep_reviewing(self: Arc<Self>) {
        loop {
            tokio::task::block_in_place(|| self.review());
            tokio::time::sleep(REVIEW_EVERY).await;
        }
    }

    fn review(&self) {
        self.notice_damage();
        for store in &self.stores {
            store.save(&mut store.lock());
        }
        match self.expire().and_then(|()| self.make_room()) {
            // The alarm says so.
            Ok(()) | Err(Error::Refused(_)) => {}
            Err(error) => self
                .damaged
                .raise(format!("the history cannot be trimmed: {error}")),
        }
    }

    fn notice_damage(&self) {
        let file = self.line.directory.join(DAMAGE_FILE);
        if self.promoted_at.is_some() || !file.exists() {
            return;
        }
        let finding = fs::read_to_string(&file).unwrap_or_default();
        self.damaged.raise(format!("the history is damaged: {finding}. A new base is taken, so later instants do not depend on that. Check this node's disk"));
        for store in &self.stores {
            let mut inner = store.lock();
            inner.last_doubted =
                inner.bases.last().map_or(0, |base| base.number) + u64::from(inner.draft.is_some());
            drop(inner);
            store.note_break(BreakKind::Harmless, None);
        }
        let _ = fs::remove_file(file);
    }

    fn expire(&self) -> Result<(), Error> {
        let mut usage = self.usage.lock();
        let start = self.window_start();
        while let Some((_, line, _)) = usage.former.first().filter(|(time, ..)| *time < start) {
            let Some(_alone) = line.try_alone() else {
                break;
            };
            discard(&usage.former.remove(0).1.directory)?;
        }
        // By now the backups have the whole window themselves.
        let is_over = !usage.has_ended && self.promoted_at.is_some_and(|time| time < start);
        let expired = |store: &StoreHistory| {
            let bases = &store.lock().bases;
            if is_over {
                bases.len()
            } else {
                retention::expired(bases, start)
            }
        };
        if (is_over || self.stores.iter().any(|store| expired(store) > 0))
            && let Some(_alone) = self.line.try_alone()
        {
            self.stores
                .iter()
                .try_for_each(|store| store.drop_oldest(expired(store)))?;
            if is_over {
                self.journal.stop_archiving(&self.line.journal_directory());
                state_file::remove(&self.group_directory, [HISTORY])?;
                *usage = Usage {
                    has_ended: true,
                    ..Usage::default()
                };
                *self.shown_bytes.lock() = 0;
            }
        }
        let is_whole = self.start().is_some_and(|time| time <= start);
        if usage
            .shortened_at
            .take_if(|at| is_whole || at.elapsed() > self.settings.window)
            .is_some()
        {
            self.shortened.clear();
        }
        Ok(())
    }

    /// Shortens the history until it fits. It fails if that takes its last bases, so that new ones are not tried at once.
    fn make_room(&self) -> Result<(), Error> {
        let mut usage = self.usage.lock();
        while !usage.has_ended {
            self.trim_journal(&mut usage)?;
            let Some(reason) = self.excess(&mut usage)? else {
                break;
            };
            let steps = self
                .stores
                .iter()
                .filter_map(|store| Some((retention::next_step(&store.lock().bases)?, store)));
            let mut is_exhausted = false;
            if !usage.former.is_empty() {
                discard(&usage.former.remove(0).1.directory)?;
            } else if let Some(((_, count), store)) = steps.min_by_key(|(step, _)| *step) {
                store.drop_oldest(count)?;
            } else {
                is_exhausted = true;
                for store in &self.stores {
                    let count = store.lock().bases.len();
                    store.drop_oldest(count)?;
                }
            }
            if self.start().is_none_or(|time| time > self.window_start()) {
                usage.shortened_at = Some(Instant::now());
                self.shortened.raise(format!("the history is shorter than restore_window, because {reason}. Replication goes on"));
            }
            if is_exhausted {
                return Err(Error::Refused(reason));
            }
        }
        Ok(())
    }

    /// Why the history must shrink, if it must.
    fn excess(&self, usage: &mut Usage) -> Result<Option<String>, Error> {
        let directory = &self.group_directory;
        let was_emptying = trash::is_emptying();
        let disk = rustix::fs::statvfs(directory)
            .map_err(|cause| io_error("read", directory, cause.into()))?;
        let disk_bytes = disk.f_blocks.saturating_mul(disk.f_frsize);
        usage.limit_bytes = self.settings.limit_bytes.unwrap_or(disk_bytes / 2);
        let of_store = |store: &Arc<StoreHistory>| {
            let inner = store.lock();
            retention::bytes(&inner.bases) + inner.draft.map_or(0, |(_, bytes)| bytes)
        };
        let segments = usage.segments.iter().map(|it| it.bytes);
        let former = usage.former.iter().map(|(.., bytes)| *bytes);
        let bytes = self
            .stores
            .iter()
            .map(of_store)
            .chain(segments)
            .chain(former)
            .sum();
        *self.shown_bytes.lock() = bytes;
        Ok(if bytes > usage.limit_bytes {
            Some("it has reached restore_limit; raise that".into())
        } else {
            let is_short = !Reserve::HISTORY.is_left(&disk, 0) || disk.f_favail < disk.f_files / 50;
            (is_short && !was_emptying).then(|| {
                format!(
                    "the disk of {} is nearly full; free space there",
                    directory.display()
                )
            })
        })
    }

    /// Removes the segments that no base needs, unless the journal still has them too.
    fn trim_journal(&self, usage: &mut Usage) -> Result<(), Error> {
        let live = self.journal.extent().first;
        if usage.listed_at != Some(live) {
            usage.segments = archived_segments(&self.line.journal_directory())?;
            usage.segments.retain(|it| it.first < live);
            usage.listed_at = Some(live);
        }
        let of_store = |store: &Arc<StoreHistory>| {
            let inner = store.lock();
            [
                retention::first_needed(&inner.bases),
                inner.draft.map(|(first, _)| first),
            ]
        };
        let needed = self
            .stores
            .iter()
            .flat_map(of_store)
            .flatten()
            .fold(live, Sequence::min);
        let begun = usage.segments.partition_point(|it| it.first <= needed);
        let unneeded = if needed == live {
            begun
        } else {
            begun.saturating_sub(1)
        };
        for segment in usage.segments.drain(..unneeded) {
            fs::remove_file(&segment.path)
                .map_err(|cause| io_error("remove", &segment.path, cause))?;
        }
        Ok(())
    }
}
