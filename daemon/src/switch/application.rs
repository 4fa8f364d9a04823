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
            // The fence must not wait for it.
            is_called_off: &|| {
                cancel.is_stopping()
                    || (hook.kind == HookKind::Start && self.daemon.is_superseded())
            },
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

    /// Whether that is news to the machine's other programs.
    fn is_news(&mut self, takes_writes: bool) -> bool {
        let change = self.change();
        change.shows_writes && change.shown_writes.replace(takes_writes) != Some(takes_writes)
    }

    pub(super) fn start_units(&mut self) {
        if self.is_news(true) {
            writes_flag::raise(&self.daemon.local, systemd::own_unit().as_deref());
        }
    }

    pub(super) fn stop_units(&mut self) -> Result<(), Failure> {
        if self.is_news(false) {
            writes_flag::lower(&self.daemon.local)?;
        }
        Ok(())
    }
}
