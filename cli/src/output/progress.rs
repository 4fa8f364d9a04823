//! A progress bar for long work. It shows only on a terminal.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use twinlog_daemon::protocol::Progress;

use crate::output::size;

const TICK: Duration = Duration::from_millis(200);

pub(crate) struct Bar(ProgressBar);

impl Bar {
    /// Nothing is drawn before the first report, and it is cleared when dropped.
    pub(crate) fn new() -> Self {
        let style = ProgressStyle::with_template("{prefix} [{bar:24}] {pos}/{len} {msg} {elapsed}");
        let style = style
            .unwrap_or_else(|_| ProgressStyle::default_bar())
            .progress_chars("=> ");
        let bar = ProgressBar::no_length().with_style(style);
        Self(bar.with_finish(ProgressFinish::AndClear))
    }

    pub(crate) fn end(&self) {
        self.0.finish_and_clear();
    }

    pub(crate) fn show(&self, node: &str, progress: &Progress) {
        if self.0.length().is_none() {
            self.0.enable_steady_tick(TICK);
        }
        self.0.set_length(progress.total);
        self.0.set_position(progress.done);
        self.0
            .set_prefix(format!("{node}: {}", progress.task.escape_debug()));
        self.0.set_message(match progress.copied_bytes {
            0 => String::new(),
            bytes => format!("{} copied,", size(bytes)),
        });
    }
}
