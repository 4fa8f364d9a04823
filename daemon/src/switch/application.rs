//! Starts and stops the application, by its hooks and by the systemd target.

use std::time::{Duration, Instant};

use twinlog_cluster::{Hook, HookKind};
use twinlog_config::{Program, Run};
use twinlog_problems::Failure;

use super::Executor;
use crate::{Daemon, systemd, writes_flag};

/// Between the tries of an owed hook. It doubles each time.
const FIRST_RETRY: Duration = Duration::from_secs(10);
const LONGEST_RETRY: Duration = Duration::from_secs(300);

impl Executor<'_> {
    pub(super) fn hook(&self, kind: HookKind) -> Option<&Program> {
        let hooks = &self.daemon.local.config.hooks;
        match kind {
            HookKind::Stop => hooks.stop.as_ref(),
            HookKind::Start => hooks.start.as_ref(),
            HookKind::Fence => hooks.fence.as_ref(),
        }
    }

    pub(super) fn run_hook(&self, hook: &Hook) -> Result<(), Failure> {
        let Daemon { local, cancel, .. } = self.daemon;
        let run = Run {
            title: &format!("the {} hook", hook.kind.name()),
            variables: &[
                ("TWINLOG_OLD_PRIMARY", &hook.old_primary),
                ("TWINLOG_NEW_PRIMARY", &hook.new_primary),
            ],
            input: &[],
            timeout: local.config.hooks.timeout,
            is_called_off: &|| cancel.is_stopping(),
        };
        let ran = self
            .hook(hook.kind)
            .map_or(Ok(()), |program| run.of(program, local));
        ran.map_err(Failure::failed)
    }

    pub(super) fn show_hook_failure(&mut self, message: Option<String>) {
        let change = self.change();
        let earlier = change.hook_retry.take();
        let Some(message) = message else {
            return change.hook_failed.clear();
        };
        let pause = earlier.map_or(FIRST_RETRY, |(_, pause)| LONGEST_RETRY.min(pause * 2));
        change.hook_retry = Some((Instant::now(), pause));
        change.hook_failed.raise(message);
    }

    pub(super) fn are_hooks_due(&mut self) -> bool {
        (self.change().hook_retry).is_none_or(|(failed_at, pause)| failed_at.elapsed() >= pause)
    }

    pub(super) fn show_writes(&mut self, takes_writes: bool) {
        let local = &self.daemon.local;
        let change = self.change();
        if !change.shows_writes || change.shown_writes.replace(takes_writes) == Some(takes_writes) {
            return;
        }
        if takes_writes {
            writes_flag::raise(local, systemd::own_unit().as_deref());
        } else {
            writes_flag::lower(local);
        }
    }
}
