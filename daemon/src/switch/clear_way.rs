//! Ends the sessions that keep a takeover waiting, from a thread beside it.

use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use twinlog_problems::first_few;

use super::{Executor, join};
use crate::stores::SharedStore;

/// Most steps end within this time, and then no connection is made.
const POLL: Duration = Duration::from_millis(25);

pub(super) struct Clearing {
    /// Its drop ends the thread.
    stop: Sender<()>,
    thread: JoinHandle<Vec<String>>,
}

/// A store that cannot be asked is asked again. The takeover reports what that leaves in its way.
fn clear(stores: &[SharedStore], goes_on: impl Fn() -> bool) -> Vec<String> {
    let mut clearers: Vec<_> = stores.iter().map(|_| None).collect();
    let mut ended = Vec::new();
    while goes_on() {
        for (shared, clearer) in stores.iter().zip(&mut clearers) {
            let open = clearer.take().or_else(|| shared.store.way_clearer().ok()?);
            if let Some(mut open) = open
                && let Ok(sessions) = open.clear()
            {
                ended.extend(sessions);
                *clearer = Some(open);
            }
        }
    }
    ended.sort();
    ended.dedup();
    ended
}

impl Executor<'_> {
    pub(super) fn begin_clearing(&mut self) {
        let daemon = self.daemon;
        self.clearing.get_or_insert_with(|| {
            let stores = daemon.role_in(&daemon.role().epoch).stores();
            let (stop, stopped) = channel();
            let goes_on = move || stopped.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout);
            let thread = std::thread::spawn(move || clear(&stores, goes_on));
            Clearing { stop, thread }
        });
    }

    /// It must come before the application may write, whose sessions would otherwise be ended too.
    pub(super) fn end_clearing(&mut self) {
        let Some(Clearing { stop, thread }) = self.clearing.take() else {
            return;
        };
        drop(stop);
        let ended = first_few(join(thread));
        if !ended.is_empty() {
            let step = format!(
                "ending the sessions on {} that were in the way: {ended}",
                self.daemon.local.name
            );
            self.announce(step.clone());
            self.unplanned_steps.push(step);
        }
    }
}
