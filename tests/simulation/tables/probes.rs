//! One stream's heartbeats and consistency points.

use std::collections::VecDeque;
use std::time::Duration;

use twinlog_journal::{CommitLsn, Timestamp};
use twinlog_replicator::{CaptureContext, Covered, Error, HEARTBEAT_EVERY, StoreKind};

use super::server::Server;
use crate::kernel;
use crate::world::Connection;

struct Probe {
    position: CommitLsn,
    as_of: Timestamp,
    settled_at: Option<Timestamp>,
    covered: Option<Covered>,
}

pub(super) struct Probes<'a> {
    context: &'a CaptureContext,
    pending: VecDeque<Probe>,
    due_at: Duration,
    /// When it last found no table waiting for the start of its journaling.
    settled_at: Option<Timestamp>,
}

impl<'a> Probes<'a> {
    pub(super) fn new(context: &'a CaptureContext) -> Self {
        Self {
            context,
            pending: VecDeque::new(),
            due_at: Duration::ZERO,
            settled_at: None,
        }
    }

    pub(super) fn probe_if_due(
        &mut self,
        connection: &Connection,
        is_settled: impl Fn(&Server) -> bool,
    ) -> Result<(), Error> {
        let order = &self.context.order;
        if kernel::now() >= self.due_at || (order.has_uncovered() && self.pending.is_empty()) {
            self.due_at = kernel::now() + HEARTBEAT_EVERY;
            let as_of = Timestamp::now();
            let probe = order.begin_probe();
            let (position, is_settled) =
                connection.run(|server| (server.wal_end(), is_settled(server)))?;
            if is_settled {
                self.settled_at = Some(as_of);
            }
            self.pending.push_back(Probe {
                position,
                as_of,
                settled_at: self.settled_at,
                covered: probe.end(),
            });
        }
        Ok(())
    }

    pub(super) fn pass(&mut self, reached: CommitLsn) {
        while let Some(probe) = self.pending.pop_front_if(|it| it.position <= reached) {
            self.context
                .heartbeats
                .beat_up_to(StoreKind::Tables, probe.as_of, probe.settled_at);
            probe
                .covered
                .into_iter()
                .for_each(|it| self.context.order.reach(it));
        }
    }
}
