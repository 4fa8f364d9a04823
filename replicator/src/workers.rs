//! A pool of apply threads in which the jobs of one object keep their order.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use parking_lot::{Condvar, Mutex, MutexGuard};
use twinlog_journal::ObjectId;

use crate::Error;

/// A waiting job may hold a descriptor, so their number is bounded as well as their bytes.
const MOST_JOBS: usize = 256;

type Job = Box<dyn FnOnce() -> Result<(), Error> + Send>;

#[derive(Default)]
struct WorkLog {
    /// One queue for each worker. A job's slot stays at the front, emptied, while it runs.
    queues: Vec<VecDeque<Slot>>,
    jobs: usize,
    bytes: usize,
    /// The first error. Jobs after it are dropped: they must not overtake the one that failed.
    failure: Option<Error>,
    failed: bool,
    closing: bool,
}

struct Slot {
    object: ObjectId,
    bytes: usize,
    job: Option<Job>,
}

struct Shared {
    log: Mutex<WorkLog>,
    work: Vec<Condvar>,
    done: Condvar,
}

pub struct Workers {
    shared: Arc<Shared>,
    limit_bytes: usize,
    threads: Vec<JoinHandle<()>>,
}

impl Workers {
    pub fn start(count: usize, limit_bytes: usize) -> Self {
        let shared = Arc::new(Shared {
            log: Mutex::new(WorkLog {
                queues: (0..count).map(|_| VecDeque::new()).collect(),
                ..WorkLog::default()
            }),
            work: (0..count).map(|_| Condvar::new()).collect(),
            done: Condvar::new(),
        });
        let spawn = |queue| {
            let shared = Arc::clone(&shared);
            thread::spawn(move || shared.work(queue))
        };
        Self {
            threads: (0..count).map(spawn).collect(),
            shared,
            limit_bytes,
        }
    }

    /// Queues a job that holds `bytes` of memory, waiting for room. Fails if an earlier job has.
    pub fn submit(
        &self,
        object: ObjectId,
        bytes: usize,
        job: impl FnOnce() -> Result<(), Error> + Send + 'static,
    ) -> Result<(), Error> {
        let mut log = self.wait_while(|log| {
            log.jobs >= MOST_JOBS || (log.jobs > 0 && log.bytes + bytes > self.limit_bytes)
        })?;
        let queue = self.queue(object);
        let job = Some(Box::new(job) as Job);
        log.queues[queue].push_back(Slot { object, bytes, job });
        log.jobs += 1;
        log.bytes += bytes;
        self.shared.work[queue].notify_one();
        Ok(())
    }

    /// Waits for one object's jobs.
    pub fn settle(&self, object: ObjectId) -> Result<(), Error> {
        let queue = self.queue(object);
        let busy = |log: &mut WorkLog| log.queues[queue].iter().any(|slot| slot.object == object);
        self.wait_while(busy).map(drop)
    }

    /// Waits for all jobs.
    pub fn drain(&self) -> Result<(), Error> {
        self.wait_while(|log| log.jobs > 0).map(drop)
    }

    /// Drops the jobs that have not begun, waits for the rest, and forgets any failure.
    pub fn reset(&self) {
        let mut log = self.shared.log.lock();
        log.failed = true;
        self.shared.done.wait_while(&mut log, |log| log.jobs > 0);
        log.failed = false;
        log.failure = None;
    }

    fn queue(&self, object: ObjectId) -> usize {
        (object.0 % self.threads.len() as u64) as usize
    }

    fn wait_while(
        &self,
        busy: impl FnMut(&mut WorkLog) -> bool,
    ) -> Result<MutexGuard<'_, WorkLog>, Error> {
        let mut log = self.shared.log.lock();
        self.shared.done.wait_while(&mut log, busy);
        if log.failed {
            return Err(log.failure.take().unwrap_or(Error::Cancelled));
        }
        Ok(log)
    }
}

impl Shared {
    fn work(&self, queue: usize) {
        let mut log = self.log.lock();
        while !log.closing {
            let Some(job) = log.queues[queue]
                .front_mut()
                .and_then(|slot| slot.job.take())
            else {
                self.work[queue].wait(&mut log);
                continue;
            };
            if !log.failed
                && let Err(error) = MutexGuard::unlocked(&mut log, job)
            {
                log.failed = true;
                log.failure.get_or_insert(error);
            }
            log.bytes -= log.queues[queue].pop_front().map_or(0, |slot| slot.bytes);
            log.jobs -= 1;
            self.done.notify_all();
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.shared.log.lock().closing = true;
        for (work, thread) in self.shared.work.iter().zip(self.threads.drain(..)) {
            work.notify_one();
            let _ = thread.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn one_objects_jobs_keep_their_order_while_another_is_stuck() {
        let workers = Workers::start(2, 1 << 20);
        let (unstick, stuck) = mpsc::channel();
        let wait = move || stuck.recv().map_err(|_| Error::Cancelled);
        workers.submit(ObjectId(1), 1, wait).unwrap();

        let (done, order) = mpsc::channel();
        for index in 0..1000 {
            let done = done.clone();
            let job = move || done.send(index).map_err(|_| Error::Cancelled);
            workers.submit(ObjectId(2), 1, job).unwrap();
        }
        workers.settle(ObjectId(2)).unwrap();
        assert!(order.try_iter().eq(0..1000));
        unstick.send(()).unwrap();
        workers.drain().unwrap();
    }

    #[test]
    fn nothing_runs_after_a_failure_until_a_reset() {
        let workers = Workers::start(1, 1 << 20);
        let (fail, failing) = mpsc::channel();
        let first = move || Err(failing.recv().unwrap());
        workers.submit(ObjectId(1), 1, first).unwrap();
        let (done, ran) = mpsc::channel();
        let job = |name| {
            let done = done.clone();
            move || done.send(name).map_err(|_| Error::Cancelled)
        };
        workers.submit(ObjectId(1), 1, job("overtaking")).unwrap();
        fail.send(Error::Refused("no".into())).unwrap();
        assert!(matches!(workers.drain(), Err(Error::Refused(_))));
        assert!(workers.submit(ObjectId(1), 1, job("too early")).is_err());

        workers.reset();
        workers.submit(ObjectId(1), 1, job("after")).unwrap();
        workers.drain().unwrap();
        assert_eq!(ran.try_iter().collect::<Vec<_>>(), ["after"]);
    }
}
