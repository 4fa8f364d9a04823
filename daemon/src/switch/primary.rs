//! What a switch does to a primary's groups.

use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::time::timeout;
use twinlog_cluster::{Answer, Ends, PrimaryEffect, Request, require_protected};
use twinlog_problems::{Failure, StoreCondition};
use twinlog_replicator::Group;

use super::Executor;
use crate::active_role::{ActiveRole, Writes};
use crate::stores;

/// How long capture may take to journal what has been written.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a demotion waits for the backups.
const DEMOTION_GRACE: Duration = Duration::from_secs(10);
/// How long a store may take to find that a problem is gone.
const SECOND_LOOK: Duration = Duration::from_secs(2);
/// How often a wait looks whether it is still of use.
const RECHECK: Duration = Duration::from_millis(50);

impl Executor<'_> {
    pub(super) fn perform_on_primary(&mut self, effect: PrimaryEffect) -> Result<Answer, Failure> {
        let active = match (self.daemon.require_active(), &effect) {
            (Ok(active), _) => active,
            (Err(_), PrimaryEffect::InspectStores) => {
                return Ok(Answer::Stores(StoreCondition::Failed));
            }
            (Err(_), PrimaryEffect::ReadEnds) => return Ok(Answer::Ends(Ends::new())),
            (Err(_), PrimaryEffect::AwaitBackups) => return Ok(Answer::Done),
            (Err(failure), _) => return Err(failure),
        };
        match effect {
            PrimaryEffect::Fence => active.set_fenced(true)?,
            PrimaryEffect::Unfence => {
                self.end_clearing();
                active.set_fenced(false)?
            }
            PrimaryEffect::InspectStores => return Ok(Answer::Stores(active.worst_store())),
            PrimaryEffect::ReadEnds => {
                let ends = active
                    .primaries()
                    .map(|it| (it.name().to_owned(), it.written()));
                return Ok(Answer::Ends(ends.collect()));
            }
            PrimaryEffect::RequireProtected => require_protected(&active.problems())?,
            PrimaryEffect::CheckStores => return check_stores(&active).map(Answer::LeftBehind),
            PrimaryEffect::CatchUp(candidate) => {
                let ends = self.settle(&active)?;
                let is_fenced = active.writes() != Writes::Taken;
                self.ask(&candidate, Request::CatchUp { ends, is_fenced })?;
            }
            PrimaryEffect::Offer(next) => {
                let ends = active.seal()?;
                self.ask(&next.primary.clone(), Request::Offer { ends, next })?;
            }
            PrimaryEffect::AwaitBackups => {
                if active.groups.iter().any(Group::is_in_touch)
                    && active.worst_store() == StoreCondition::Working
                {
                    within(DEMOTION_GRACE, async {
                        for group in &active.groups {
                            group.wait().await;
                        }
                    });
                }
            }
        }
        Ok(Answer::Done)
    }

    /// An entry of each group that follows every change so far.
    fn settle(&self, active: &ActiveRole) -> Result<Ends, Failure> {
        let mut ends = Ends::new();
        let began = Instant::now();
        for primary in active.primaries() {
            let mut settling = std::pin::pin!(primary.settle());
            let barrier = loop {
                if let Some(barrier) = within(RECHECK, &mut settling) {
                    break barrier;
                }
                self.daemon.require_running()?;
                require_protected(&active.problems())?;
                if began.elapsed() > SETTLE_TIMEOUT {
                    return Err(Failure::failed(format!(
                        "capture has not caught up after {SETTLE_TIMEOUT:?}; run `twinlog status`"
                    )));
                }
            };
            ends.insert(primary.name().to_owned(), barrier);
        }
        Ok(ends)
    }
}

fn within<T>(time: Duration, work: impl Future<Output = T>) -> Option<T> {
    Handle::current().block_on(async { timeout(time, work).await.ok() })
}

/// Returns what a switchover leaves behind.
fn check_stores(active: &ActiveRole) -> Result<Vec<String>, Failure> {
    if require_protected(&active.problems()).is_err() {
        // Its cause may have been removed a moment ago. Settling has each store look again.
        for primary in active.primaries() {
            within(SECOND_LOOK, primary.settle());
        }
        require_protected(&active.problems())?;
    }
    let left_behind = stores::each(active.stores(), |shared| {
        shared.store.require_fenceable()?;
        shared.store.left_behind()
    })?;
    Ok(left_behind.concat())
}
