//! What all groups on a node share during one role, and the threads and tasks that end with it.

use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::watch;
use twinlog_journal::{Epoch, Sequence};

use crate::lookahead::Outlooks;
use crate::{Key, Peer, StoreKind};

/// Whatever keeps a group's files open also holds this, as its last field. So once it is dropped, the
/// groups can be opened again.
pub struct Node {
    pub name: String,
    pub(crate) key: Key,
    pub epoch: Epoch,
    pub primary: Peer,
    /// Equal on nodes whose configurations agree.
    pub(crate) config_digest: [u8; 32],
    /// How far each store of each group has applied, for objects that move between groups.
    applied: Mutex<HashMap<(String, StoreKind), Sequence>>,
    pub(crate) outlooks: Mutex<Outlooks>,
    has_ended: watch::Sender<bool>,
    threads: Mutex<Vec<JoinHandle<()>>>,
    /// Nothing is sent. Its drop is what `join` waits for.
    alive: Mutex<Option<mpsc::Sender<()>>>,
}

impl Node {
    pub fn new(
        name: String,
        key: Key,
        epoch: Epoch,
        primary: Peer,
        config_digest: [u8; 32],
    ) -> Self {
        Self {
            name,
            key,
            epoch,
            primary,
            config_digest,
            applied: Mutex::default(),
            outlooks: Mutex::default(),
            has_ended: watch::Sender::default(),
            threads: Mutex::default(),
            alive: Mutex::default(),
        }
    }

    /// Drops every task and connection of the groups. To be called once they have stopped.
    pub fn end(&self) {
        self.has_ended.send_replace(true);
    }

    /// Follows `end`. Joins the role's threads, and then waits for the commands that still use a group.
    pub fn join(self: Arc<Self>) {
        let threads = std::mem::take(&mut *self.threads.lock());
        for thread in threads {
            // The thread has reported its panic itself.
            let _ = thread.join();
        }
        let (alive, dropped) = mpsc::channel();
        *self.alive.lock() = Some(alive);
        drop(self);
        let _ = dropped.recv();
    }

    /// `work` runs within the caller's runtime, and must return once its group stops.
    pub fn spawn_thread(&self, work: impl FnOnce() + Send + 'static) {
        let runtime = Handle::current();
        self.threads.lock().push(std::thread::spawn(move || {
            let _within = runtime.enter();
            work();
        }));
    }

    /// `None` if the role has ended first.
    pub async fn during<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut has_ended = self.has_ended.subscribe();
        tokio::select! {
            biased;
            _ = has_ended.wait_for(|&has_ended| has_ended) => None,
            done = work => Some(done),
        }
    }

    pub(crate) fn spawn(self: &Arc<Self>, task: impl Future<Output = ()> + Send + 'static) {
        let node = Arc::clone(self);
        tokio::spawn(async move { node.during(task).await });
    }

    /// `None` for a group that this node does not carry.
    pub(crate) fn applied(&self, group: &str, store: StoreKind) -> Option<Sequence> {
        self.applied.lock().get(&(group.to_owned(), store)).copied()
    }

    pub(crate) fn note_applied(&self, group: &str, store: StoreKind, applied: Sequence) {
        self.applied
            .lock()
            .insert((group.to_owned(), store), applied);
    }
}
