//! Keeps looking for the faults that `twinlog check` finds, so that they are named before the day of a switch.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::spawn_blocking;
use twinlog_problems::{Alarm, Code, Exit, Failure, first_few};

use crate::active_role::ActiveRole;
use crate::{Checked, Daemon, Fault, stores};

const ROUND: Duration = Duration::from_secs(1);
/// Between two looks, unless apply has got further.
const LOOK_EVERY: Duration = Duration::from_secs(5);

/// Fails if a store could not be captured on this node.
pub(crate) fn require_fit(active: &ActiveRole) -> Result<(), Failure> {
    stores::each(active.stores(), |shared| shared.store.require_fit()).map(drop)
}

/// For a switchover, so it relies on nothing that was found earlier.
pub(crate) fn require_no_faults(daemon: &Daemon) -> Result<(), Failure> {
    let checked = Checked {
        is_thorough: true,
        ..subject(daemon, &*daemon.require_active()?)
    };
    let faults = daemon.stores.find_faults(&checked).into_iter();
    match first_few(faults.filter(|it| it.is_fatal).map(|it| it.message)) {
        all if all.is_empty() => Ok(()),
        all => Err(Failure::refused(all)),
    }
}

fn subject<'a>(daemon: &'a Daemon, active: &ActiveRole) -> Checked<'a> {
    Checked {
        local: &daemon.local,
        key: &daemon.key,
        primary: active.node.primary.name.clone(),
        is_in_touch: active.is_in_touch(),
        applied_entries: active.backups().map(|backup| backup.applied().0).sum(),
        is_thorough: false,
    }
}

/// They belong to a group, so that the other nodes hear of them.
struct Alarms {
    not_promotable: Alarm,
    check_failed: Alarm,
}

/// Runs until the daemon stops.
pub(crate) async fn keep_checking(daemon: Arc<Daemon>) {
    loop {
        let active = daemon.until_active().await;
        let node = Arc::clone(&active.node);
        node.during(check_role(&daemon, active)).await;
        drop(node);
        tokio::time::sleep(ROUND).await;
    }
}

async fn check_role(daemon: &Arc<Daemon>, active: Arc<ActiveRole>) {
    let Some(problems) = active.groups.first().map(|group| group.problems()) else {
        return;
    };
    let alarms = Alarms {
        not_promotable: problems.alarm(Code::NotPromotable),
        check_failed: problems.alarm(Code::CheckFailed),
    };
    let mut last = None;
    let mut unfit = None;
    loop {
        let Checked {
            primary,
            is_in_touch,
            applied_entries,
            ..
        } = subject(daemon, &active);
        let is_due = last.is_none_or(|(at, _): (Instant, _)| at.elapsed() >= LOOK_EVERY);
        if is_due || last.is_some_and(|(_, seen)| seen != (is_in_touch, applied_entries)) {
            let at = last
                .filter(|_| !is_due)
                .map_or_else(Instant::now, |(at, _)| at);
            last = Some((at, (is_in_touch, applied_entries)));
            // It holds nothing of the role's, so a check that hangs does not hold a switch up.
            let stores = (is_due && !active.is_primary()).then(|| active.stores());
            let daemon = Arc::clone(daemon);
            let look = move || {
                let fit = stores.map(|all| stores::each(all, |shared| shared.store.require_fit()));
                let Daemon { local, key, .. } = &*daemon;
                let checked = Checked {
                    local,
                    key,
                    primary,
                    is_in_touch,
                    applied_entries,
                    is_thorough: false,
                };
                (fit, daemon.stores.find_faults(&checked))
            };
            let Ok((fit, faults)) = spawn_blocking(look).await else {
                return;
            };
            match fit {
                Some(Ok(_)) => unfit = None,
                Some(Err(failure)) if failure.exit == Exit::Usage => unfit = Some(failure.message),
                // Apply reports a store that is down.
                _ => {}
            }
            alarms.show(&active, unfit.clone(), faults);
        }
        tokio::time::sleep(ROUND).await;
    }
}

impl Alarms {
    fn show(&self, active: &ActiveRole, unfit: Option<String>, faults: Vec<Fault>) {
        let name = &active.node.name;
        let (fatal, others): (Vec<_>, Vec<_>) = faults
            .into_iter()
            .partition(|it| it.is_fatal && !active.is_primary());
        let list = |faults: Vec<Fault>| {
            Some(first_few(faults.into_iter().map(|it| it.message))).filter(|it| !it.is_empty())
        };
        match unfit.or(list(fatal)) {
            Some(all) => self
                .not_promotable
                .raise(format!("{name} could not be the primary: {all}")),
            None => self.not_promotable.clear(),
        }
        match list(others) {
            Some(all) => self
                .check_failed
                .raise(format!("`twinlog check` finds a fault on {name}: {all}")),
            None => self.check_failed.clear(),
        }
    }
}
