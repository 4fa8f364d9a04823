//! A group on a backup: one task receives the journal, and a thread for each store applies it.

use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::sync::mpsc::unbounded_channel;
use tokio::task::block_in_place;
use twinlog_journal::Sequence;

use crate::apply::{self, Shared};
use crate::resync::SyncStatesSettings;
use crate::ship::Uplink;
use crate::status::ApplyStatus;
use crate::{
    Alarm, ApplyContext, Cancel, Code, Error, EventLog, GroupSettings, GroupStatus, Node,
    OpenReplica, Problems, RunState, Salvage, StoreApplier, StoreKind, SyncStates, Verifier,
};

/// A group whose journal is open. Groups can share a store, so all are opened before any is started.
pub struct OpenBackup {
    replicas: Vec<(OpenReplica, Arc<SyncStates>)>,
    salvage: Arc<Salvage>,
    cancel: Cancel,
    uplink: Uplink,
}

pub struct Backup {
    appliers: Vec<StoreApplier>,
    salvage: Arc<Salvage>,
    cancel: Cancel,
    paused: Alarm,
    pub uplink: Arc<Uplink>,
}

impl OpenBackup {
    pub fn open(node: Arc<Node>, settings: GroupSettings) -> Result<Self, Error> {
        let uplink = Uplink::open(node, settings)?;
        Ok(Self {
            replicas: Vec::new(),
            salvage: Salvage::open(uplink.settings.salvage.clone(), &uplink.problems),
            cancel: Cancel::default(),
            uplink,
        })
    }

    /// What a replica of that store is opened with.
    pub fn context(&self, store: StoreKind) -> Result<ApplyContext, Error> {
        let Uplink {
            settings,
            node,
            problems,
            state_changes,
            ..
        } = &self.uplink;
        let settings = SyncStatesSettings {
            store,
            directory: settings.directory.clone(),
            limit_bytes: settings.spill_limit_bytes,
            segment_bytes: settings.spill_segment_bytes,
            auto_repair: settings.auto_repair,
        };
        let states = SyncStates::open(settings, Arc::clone(node), problems, state_changes.clone())?;
        Ok(ApplyContext {
            states: Arc::new(states),
            salvage: Arc::clone(&self.salvage),
            cancel: self.cancel.clone(),
            problems: problems.clone(),
        })
    }

    pub fn add(&mut self, mut opened: OpenReplica, context: ApplyContext) {
        let replica = opened.host.replica();
        let status = ApplyStatus {
            applied: replica.applied(),
            needed_after: replica.needed_after(),
            ..ApplyStatus::default()
        };
        let uplink = &mut self.uplink;
        (uplink.node).note_applied(
            &uplink.settings.name,
            context.states.store(),
            status.applied,
        );
        uplink.statuses.send_modify(|all| all.push(status));
        uplink.states.push(Arc::clone(&context.states));
        self.replicas.push((opened, context.states));
    }

    /// Starts to receive and apply. Must be called within a runtime. The verifiers are in the order of
    /// [`Backup::appliers`].
    pub fn start(self) -> (Arc<Backup>, Vec<Box<dyn Verifier>>) {
        let uplink = Arc::new(self.uplink);
        let event_log = Arc::new(EventLog::open(&uplink.settings.directory));
        let mut backup = Backup {
            appliers: Vec::new(),
            salvage: self.salvage,
            cancel: self.cancel,
            paused: uplink.problems.alarm(Code::Paused),
            uplink: Arc::clone(&uplink),
        };
        // Only now, since a pause would interrupt the opening of a store.
        backup.show_paused(uplink.state.lock().paused);
        uplink.start_receiving();
        let mut verifiers = Vec::new();
        for (index, (opened, states)) in self.replicas.into_iter().enumerate() {
            let (inbox, messages) = unbounded_channel();
            let shared = Arc::new(Shared {
                kind: states.store(),
                index,
                states,
                salvage: Arc::clone(&backup.salvage),
                event_log: Arc::clone(&event_log),
                cancel: backup.cancel.clone(),
                runtime: Handle::current(),
                inbox,
                uplink: Arc::clone(&uplink),
            });
            apply::spawn(Arc::clone(&shared), opened.host, messages);
            verifiers.push((opened.verifier)(StoreApplier(Arc::clone(&shared))));
            backup.appliers.push(StoreApplier(shared));
        }
        (Arc::new(backup), verifiers)
    }
}

impl Backup {
    pub fn name(&self) -> &str {
        &self.uplink.settings.name
    }

    pub fn appliers(&self) -> &[StoreApplier] {
        &self.appliers
    }

    pub fn problems(&self) -> &Problems {
        &self.uplink.problems
    }

    /// By the slowest of its stores.
    pub fn applied(&self) -> Sequence {
        self.uplink.watermarks().applied
    }

    /// Stops or continues apply, also across restarts. A pause returns once apply is at rest.
    pub async fn set_paused(&self, paused: bool) -> Result<(), Error> {
        block_in_place(|| self.uplink.remember(|state| state.paused = paused))?;
        self.show_paused(paused);
        tokio::select! {
            () = self.until_appliers(RunState::Pause) => {}
            () = self.cancel.until(|state| state != RunState::Pause) => {}
        }
        Ok(())
    }

    /// Blocks until every store has applied all entries up to `end`, or can get no further without a
    /// primary. It gives up as soon as `check` fails.
    pub fn drain(&self, end: Sequence, check: impl Fn() -> Result<(), Error>) -> Result<(), Error> {
        self.appliers
            .iter()
            .for_each(|applier| applier.hurry_to(end));
        (self.appliers.iter()).try_for_each(|applier| applier.await_drain(end, &check))
    }

    pub(crate) fn status(&self) -> GroupStatus {
        self.salvage.review();
        self.uplink.status()
    }

    pub(crate) async fn stop(&self) -> Result<(), Error> {
        self.cancel.stop();
        self.uplink.states.iter().for_each(|states| states.close());
        self.until_appliers(RunState::Stop).await;
        Ok(block_in_place(|| self.uplink.journal.sync_marks())?)
    }

    async fn until_appliers(&self, wanted: RunState) {
        let mut statuses = self.uplink.statuses.subscribe();
        let _ =
            (statuses.wait_for(|all| all.iter().all(|status| status.run_state == wanted))).await;
    }

    fn show_paused(&self, paused: bool) {
        if paused {
            let message = "apply is paused, and receiving goes on; run `twinlog resume` on";
            self.paused
                .raise(format!("{message} {}", self.uplink.node.name));
            self.cancel.set(RunState::Pause);
        } else {
            self.paused.clear();
            self.cancel.set(RunState::Run);
        }
    }
}
