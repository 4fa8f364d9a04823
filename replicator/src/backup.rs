//! A group on a backup: one task receives the journal, and a thread for each store applies it.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::mpsc::unbounded_channel;
use tokio::task::block_in_place;
use twinlog_journal::Sequence;

use crate::apply::{self, Shared};
use crate::lookahead::{OUT_OF_ORDER, Positions};
use crate::resync::SyncStatesSettings;
use crate::ship::Uplink;
use crate::status::ApplyStatus;
use crate::{
    Alarm, ApplyContext, Cancel, Code, Error, EventLog, GroupSettings, GroupStatus, Node,
    OpenReplica, Problem, Problems, RunState, Salvage, Severity, StoreApplier, StoreKind,
    SyncStates, Verifier, first_few,
};
use crate::{BaseWriter, PresentOrder, restore};

/// A group whose journal is open. Groups can share a store, so all are opened before any is started.
pub struct OpenBackup {
    replicas: Vec<(OpenReplica, Arc<SyncStates>)>,
    salvage: Arc<Salvage>,
    cancel: Cancel,
    uplink: Uplink,
}

pub struct Backup {
    appliers: Vec<StoreApplier>,
    /// In the order of the appliers.
    base_writers: Vec<Option<Arc<dyn BaseWriter>>>,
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
        let history = self
            .uplink
            .history
            .as_ref()
            .and_then(|it| it.store(store))
            .cloned();
        let states = SyncStates::open(
            settings,
            Some(Arc::clone(node)),
            history,
            problems,
            state_changes.clone(),
        )?;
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
            has_copy: replica.has_copy(),
            ..ApplyStatus::default()
        };
        let uplink = &mut self.uplink;
        (uplink.node).note_applied(
            &uplink.settings.name,
            context.states.store(),
            status.applied,
        );
        (uplink.node.outlooks.lock()).enroll(&uplink.settings.name, context.states.store());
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
            base_writers: Vec::new(),
            salvage: self.salvage,
            cancel: self.cancel,
            paused: uplink.problems.alarm(Code::Paused),
            uplink: Arc::clone(&uplink),
        };
        // Only now, since a pause would interrupt the opening of a store.
        backup.follow_pause();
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
            let verifier = (opened.verifier)(StoreApplier(Arc::clone(&shared)));
            backup
                .base_writers
                .push(verifier.base_writer().map(Arc::from));
            verifiers.push(verifier);
            backup.appliers.push(StoreApplier(shared));
        }
        backup.start_history();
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

    fn start_history(&self) {
        let Some(history) = &self.uplink.history else {
            return;
        };
        let node = &self.uplink.node;
        node.spawn(Arc::clone(history).keep_reviewing());
        for (applier, writer) in self.appliers.iter().cloned().zip(self.base_writers.clone()) {
            if let (Some(store), Some(writer)) = (history.store(applier.kind()).cloned(), writer) {
                let history = Arc::clone(history);
                node.spawn_thread(move || {
                    restore::keep_bases(&history, &store, &applier, &*writer)
                });
            }
        }
    }

    /// Blocks until this node has received every change so far, if the primary can be asked.
    pub fn receive_all(&self) {
        const TIMEOUT: Duration = Duration::from_secs(5);
        if self.uplink.is_connected()
            && self.uplink.settings.capture.journals_changes()
            && let Some(Ok(end)) = self.appliers.first().map(StoreApplier::settled)
        {
            let mut extent = self.uplink.journal.subscribe();
            let arrival = async {
                tokio::time::timeout(TIMEOUT, extent.wait_for(|it| it.durable >= end))
                    .await
                    .is_ok()
            };
            Handle::current().block_on(arrival);
        }
    }

    /// Blocks until it has written what a clone of the present is made from. Returns the last entry of that.
    pub fn copy_present(
        &self,
        order: &PresentOrder,
        progress: &dyn Fn(StoreKind, u64) -> Result<(), Error>,
    ) -> Result<Sequence, Error> {
        let all = self.appliers.iter().zip(&self.base_writers);
        let mut stores: Vec<_> = all
            .filter_map(|(applier, writer)| Some((applier, writer.as_deref()?)))
            .collect();
        stores.retain(|(applier, _)| order.stores.contains(&applier.kind()));
        // The tables come last, so that they have the least to replay.
        stores.sort_by_key(|(applier, _)| applier.kind());
        restore::take_present(&stores, order, progress)
    }

    pub fn problems(&self) -> &Problems {
        &self.uplink.problems
    }

    /// By the slowest of its stores.
    pub fn applied(&self) -> Sequence {
        self.uplink.watermarks().applied
    }

    /// Stops apply, also across restarts, and returns once it is at rest. The store that is behind first catches
    /// up with the other. If it cannot, this returns why.
    pub async fn pause(&self) -> Result<Option<Error>, Error> {
        block_in_place(|| self.uplink.remember(|state| state.paused = true))?;
        let mut obstacle = None;
        if self.uplink.lookahead.is_ordered() && self.cancel.run_state() == RunState::Run {
            obstacle = block_in_place(|| self.bring_level()).err();
        }
        self.follow_pause();
        tokio::select! {
            () = self.until_appliers(RunState::Pause) => {}
            () = self.cancel.until(|state| state != RunState::Pause) => {}
        }
        Ok(obstacle)
    }

    pub fn resume(&self) -> Result<(), Error> {
        block_in_place(|| self.uplink.remember(|state| state.paused = false))?;
        self.uplink.lookahead.lift_ceiling();
        self.follow_pause();
        Ok(())
    }

    /// For a takeover, which applies all whatever the operator has said. [`Self::follow_pause`] ends that.
    pub fn overrule_pause(&self) {
        self.uplink.lookahead.lift_ceiling();
        self.cancel.set(RunState::Run);
    }

    /// Has apply run or rest, as is recorded.
    pub fn follow_pause(&self) {
        if self.uplink.state.lock().paused {
            let message = "apply is paused, and receiving goes on; run `twinlog resume` on";
            self.paused
                .raise(format!("{message} {}", self.uplink.node.name));
            self.cancel.set(RunState::Pause);
        } else {
            self.paused.clear();
            self.cancel.set(RunState::Run);
        }
    }

    /// Has both stores apply up to the next place where they go together, and no further.
    fn bring_level(&self) -> Result<(), Error> {
        let is_in_the_way = |it: &Problem| {
            let codes = [
                Code::ApplyBlocked,
                Code::ApplyFailed,
                Code::DiskFull,
                Code::StoreDown,
            ];
            it.severity > Severity::Notice && codes.into_iter().any(|code| it.is(code))
        };
        let check = || {
            if let Some(problem) = self.problems().list().into_iter().find(is_in_the_way) {
                return Err(Error::Unavailable(problem.message));
            }
            if self.appliers.iter().any(StoreApplier::awaits_copy) {
                return Err(Error::Busy("a resync is under way".into()));
            }
            if !self.uplink.state.lock().paused {
                return Err(Error::Cancelled);
            }
            self.cancel.check()
        };
        self.uplink.look_ahead();
        let mut holds = Vec::new();
        let mut read = Positions::both(Sequence::NONE);
        for applier in &self.appliers {
            let hold = applier.hold_unless(check)?;
            match applier.kind() {
                StoreKind::Files => read.files = hold.position()?,
                StoreKind::Tables => read.tables = hold.position()?,
            }
            holds.push(hold);
        }
        let stop = self.uplink.lookahead.stop_after(read);
        drop(holds);
        let stop = stop.ok_or_else(|| Error::Busy(OUT_OF_ORDER.into()))?;
        self.drain_to(stop, check).and_then(|()| check())?;
        let inactive = self.appliers.iter().flat_map(|it| it.states().inactive());
        match first_few(inactive.map(|(name, state, _)| format!("{name} is {}", state.name()))) {
            all if all.is_empty() => Ok(()),
            all => Err(Error::Busy(all)),
        }
    }

    /// Blocks until every store has applied all entries up to `end`, or can get no further without a
    /// primary. It gives up as soon as `check` fails.
    pub fn drain(&self, end: Sequence, check: impl Fn() -> Result<(), Error>) -> Result<(), Error> {
        self.drain_ahead_of_bases(Positions::both(end), check)
    }

    /// As `drain`, for a takeover once nothing more arrives. It leaves out what no consistency point covers.
    pub fn drain_all(&self, check: impl Fn() -> Result<(), Error>) -> Result<(), Error> {
        self.uplink.look_ahead();
        let lookahead = &self.uplink.lookahead;
        let ends = Positions {
            files: lookahead.limit(StoreKind::Files),
            tables: lookahead.limit(StoreKind::Tables),
        };
        self.drain_ahead_of_bases(ends, check)?;
        lookahead.prepare_takeover()
    }

    fn drain_ahead_of_bases(
        &self,
        ends: Positions,
        check: impl Fn() -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.uplink.is_draining.store(true, Ordering::SeqCst);
        let drained = self.drain_to(ends, check);
        self.uplink.is_draining.store(false, Ordering::SeqCst);
        drained
    }

    fn drain_to(
        &self,
        ends: Positions,
        check: impl Fn() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut appliers = self.appliers.iter();
        appliers
            .clone()
            .for_each(|it| it.hurry_to(ends.of(it.kind())));
        appliers.try_for_each(|it| it.await_drain(ends.of(it.kind()), &check))
    }

    pub(crate) fn status(&self) -> GroupStatus {
        self.salvage.review();
        self.uplink.status()
    }

    pub(crate) async fn stop(&self) -> Result<(), Error> {
        if self.uplink.is_connected() {
            block_in_place(|| self.uplink.note_heard());
        }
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
}
