//! The daemon's part in a mark and in a clone.

use std::cell::RefCell;
use std::time::Duration;

use tokio::runtime::Handle;
use twinlog_journal::Timestamp;
use twinlog_problems::Failure;
use twinlog_replicator::{
    Error, Group, LoanOrder, Monitor, PresentOrder, StoreKind, locate_in_history,
};

use super::{Sink, Task};
use crate::Daemon;
use crate::active_role::in_group;
use crate::protocol::Marked;

const SETTLE_TIMEOUT: Duration = Duration::from_secs(5);

/// It needs no role, and so does not hold up a switch.
pub(super) fn lend(
    daemon: &Daemon,
    group: &str,
    order: &LoanOrder,
    sink: &mut Sink<'_>,
) -> Result<(), Failure> {
    daemon.local.choose_groups(Some(group))?;
    let monitor = Monitor::new(daemon.cancel.clone(), |_, _, _| ());
    let directory = daemon.local.group_directory(group);
    let located = locate_in_history(
        &directory,
        &order.when,
        &order.stores,
        Some(order.window),
        &monitor,
    )?;
    let located = located.ok_or_else(|| Failure::refused("it keeps no history"))?;
    Ok(located.lend(|piece| sink.item(&piece).and_then(|()| sink.flush()))?)
}

impl Task<'_> {
    pub(super) fn mark(&self, name: &str, sink: &mut Sink<'_>) -> Result<(), Failure> {
        for group in self.active.choose(self.group)? {
            let Group::Primary(primary) = group else {
                return Err(Failure::failed(
                    "it is no longer the primary; run this again",
                ));
            };
            let marked = Handle::current().block_on(self.active.node.during(primary.mark(name)));
            let (position, late) = marked
                .unwrap_or(Err(Error::Cancelled))
                .map_err(in_group(group.name()))?;
            sink.item(&Marked {
                group: group.name().into(),
                position: position.to_string(),
                time: Timestamp::now(),
                late,
            })?;
        }
        Ok(())
    }

    /// Gets every change so far into this node's journal, as far as that can be done in a moment.
    pub(super) fn receive_all(&self) -> Result<(), Failure> {
        for group in self.active.choose(self.group)? {
            match group {
                Group::Backup(backup) => backup.receive_all(),
                Group::Primary(primary) => {
                    let settling =
                        async { tokio::time::timeout(SETTLE_TIMEOUT, primary.settle()).await };
                    Handle::current().block_on(self.active.node.during(settling));
                }
            }
        }
        Ok(())
    }

    /// Answers with the epoch and the last entry.
    pub(super) fn copy_present(
        &self,
        order: &PresentOrder,
        sink: &mut Sink<'_>,
    ) -> Result<(), Failure> {
        let [Group::Backup(backup)] = self.active.choose(self.group)?[..] else {
            return Err(Failure::usage("it is the primary; run this on a backup"));
        };
        let sink = RefCell::new(sink);
        let progress = |store: StoreKind, bytes: u64| {
            sink.borrow_mut().report(|| {
                format!(
                    "reading the {}, {} MiB so far",
                    store.objects(),
                    bytes >> 20
                )
            })
        };
        let end = backup.copy_present(order, &progress).map_err(|error| match error {
            Error::Busy(reason) => Failure::refused(format!("its copy is not whole, so no clone would be exact: {reason}. See `twinlog status`")),
            Error::Cancelled => Failure::failed("its role has changed meanwhile, or it is stopping; run this again on a backup"),
            error => error.into(),
        })?;
        Ok(sink
            .into_inner()
            .item(&(self.active.node.epoch.number, end))?)
    }
}
