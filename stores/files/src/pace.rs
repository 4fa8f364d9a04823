//! Keeps work that is repeated in the background to a share of one core, however much there is of it.

use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

/// How long to rest between two runs of some work.
#[derive(Clone, Copy)]
pub(crate) struct Rest {
    shortest: Duration,
    /// Times the processor time that the last run took.
    factor: u32,
}

/// For work that an event has called for.
pub(crate) const PROMPT: Rest = Rest {
    shortest: Duration::from_millis(400),
    factor: 10,
};
/// For work that stands in for events.
pub(crate) const STEADY: Rest = Rest {
    shortest: Duration::from_secs(3),
    factor: 20,
};
/// For work that is done just in case, which an idle pair must not notice.
pub(crate) const IDLE: Rest = Rest {
    shortest: Duration::from_secs(3),
    factor: 1000,
};

/// Measures one run, on one thread.
pub(crate) struct Stopwatch {
    began: Instant,
    processor_time: Duration,
}

/// The last run.
#[derive(Clone, Copy)]
pub(crate) struct Pace {
    ended: Instant,
    took: Duration,
    processor_time: Duration,
}

fn processor_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}

impl Stopwatch {
    pub(crate) fn start() -> Self {
        Self {
            began: Instant::now(),
            processor_time: processor_time(),
        }
    }

    pub(crate) fn stop(self) -> Pace {
        Pace {
            ended: Instant::now(),
            took: self.began.elapsed(),
            processor_time: processor_time().saturating_sub(self.processor_time),
        }
    }
}

/// As if the work had just been done, at no cost.
impl Default for Pace {
    fn default() -> Self {
        Stopwatch::start().stop()
    }
}

impl Pace {
    /// Work that mostly waits for a disk rests for at least as long as it took.
    pub(crate) fn has_rested(self, rest: Rest) -> bool {
        let owed = (self.processor_time * rest.factor).max(self.took);
        self.ended.elapsed() >= rest.shortest.max(owed)
    }
}
