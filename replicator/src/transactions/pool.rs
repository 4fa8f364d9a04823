//! Runs one round at a time on the worker threads, and keeps their sessions.

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use twinlog_journal::{CycleId, ObjectId};

use super::{CycleStore, Item, Record, Session, SessionId};
use crate::{Error, Workers};

/// How long a round may take before the store is asked whether it waits for a lock.
const LOCK_CHECK: Duration = Duration::from_millis(200);

/// One session's part of a round.
pub(super) struct Job {
    /// Whose transaction it adds to. Without one it is a transaction of its own.
    pub(super) cycle: Option<CycleId>,
    pub(super) items: Vec<Item>,
    pub(super) commit: Option<Record>,
    pub(super) durable: bool,
}

struct Done {
    session: Box<dyn Session>,
    /// Its transaction stays open.
    cycle: Option<CycleId>,
    entries: u64,
    outcome: Result<(), Error>,
}

pub(super) enum Event {
    Applied(CycleId, u64),
    /// A cycle's transaction is gone, because its chunk failed.
    Failed(CycleId, Error),
    /// It is gone because it held a lock that the round needed.
    Blocked(CycleId),
}

pub(super) struct SessionPool {
    workers: Workers,
    slice: usize,
    idle: Vec<Box<dyn Session>>,
    open: HashMap<CycleId, Box<dyn Session>>,
    running: Vec<SessionId>,
    results: (Sender<Done>, Receiver<Done>),
}

impl SessionPool {
    /// A session is given at most `slice` items at once.
    pub(super) fn new(workers: usize, slice: usize) -> Self {
        Self {
            workers: Workers::start(workers, usize::MAX),
            slice,
            idle: Vec::new(),
            open: HashMap::new(),
            running: Vec::new(),
            results: channel(),
        }
    }

    /// A restart of the store may have taken back commits. Old sessions then fail, but a new one
    /// would commit on top of the loss, and record progress past it.
    fn open_session(store: &mut dyn CycleStore) -> Result<Box<dyn Session>, Error> {
        let session = store.session()?;
        store.blockers(&[]).map(|_| session)
    }

    /// The last round must be finished.
    pub(super) fn start(
        &mut self,
        store: &mut dyn CycleStore,
        jobs: Vec<Job>,
    ) -> Result<(), Error> {
        for (queue, job) in (0..).zip(jobs) {
            let own = job.cycle.and_then(|id| self.open.remove(&id));
            let mut session = own
                .or_else(|| self.idle.pop())
                .map_or_else(|| Self::open_session(store), Ok)?;
            self.running.push(session.id());
            let results = self.results.0.clone();
            let slice = self.slice;
            self.workers.submit(ObjectId(queue), 0, move || {
                let applied = job
                    .items
                    .chunks(slice)
                    .try_for_each(|items| session.apply(items));
                let commit = |record| session.commit(record, job.durable);
                let outcome = applied.and_then(|()| job.commit.as_ref().map_or(Ok(()), commit));
                let done = Done {
                    cycle: job.cycle.filter(|_| job.commit.is_none()),
                    entries: job.items.len() as u64,
                    session,
                    outcome,
                };
                drop(job);
                results.send(done).map_err(|_| Error::Cancelled)
            })?;
        }
        Ok(())
    }

    /// Waits for the round. Meanwhile it rolls back any open cycle that is in the round's way: the
    /// store cannot see that this cycle in turn waits for the round.
    pub(super) fn finish(&mut self, store: &mut dyn CycleStore) -> Result<Vec<Event>, Error> {
        let mut events = Vec::new();
        let mut outcome = Ok(());
        let mut was_slow = false;
        while !self.running.is_empty() {
            let Ok(done) = self.results.1.recv_timeout(LOCK_CHECK) else {
                let blockers = store.blockers(&self.running);
                // If the store cannot say, any of them may be.
                let blocks = |id| blockers.as_ref().map_or(true, |all| all.contains(&id));
                let blocking = self.open.extract_if(|_, session| blocks(session.id()));
                events.extend(blocking.map(|(id, _)| Event::Blocked(id)));
                was_slow = true;
                continue;
            };
            self.running.retain(|id| *id != done.session.id());
            match (done.outcome, done.cycle) {
                (Ok(()), None) => self.idle.push(done.session),
                (Ok(()), Some(id)) => {
                    self.open.insert(id, done.session);
                    events.push(Event::Applied(id, done.entries));
                }
                // A pause is no fault of the cycle's, which must not lose its worker for good.
                (Err(error), Some(id)) if !matches!(error, Error::Cancelled) => {
                    events.push(Event::Failed(id, error))
                }
                (Err(error), _) => outcome = outcome.and(Err(error)),
            }
        }
        if was_slow {
            outcome = outcome.and(store.blockers(&[]).map(drop));
        }
        outcome.map(|()| events)
    }

    /// The last round must be finished.
    pub(super) fn roll_back(&mut self, id: CycleId) {
        self.open.remove(&id);
    }

    /// Closes every session.
    pub(super) fn dismiss(&mut self) {
        self.open.clear();
        self.idle.clear();
        for _ in self.running.drain(..) {
            drop(self.results.1.recv());
        }
    }
}

#[cfg(test)]
mod tests;
