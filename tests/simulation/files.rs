//! A store that stands in for a directory. Its files are just names, and its disk loses nothing.
//!
//! As with the mount, the daemon serves the application's calls, and a start other than a promotion's is a gap.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use twinlog_journal::{Body, Change, Entry, Mark, ObjectId, Scope, Sequence, Timestamp};
use twinlog_problems::Alarm;
use twinlog_replicator::state_file::{decode, encode};
use twinlog_replicator::{
    AfterCheckpoint, ApplyContext, AwaitSpan, Backlog, BatchSizes, CaptureContext, Channel,
    CopyLease, CopySpan, DeleteGuard, DialogueMessage, Difference, Error, HEARTBEAT_EVERY,
    JournalingCommand, Listed, ObjectName, OpenReplica, Pattern, Replica, Source, Spilled, Start,
    Store, StoreCondition, StoreKind, Subject, Verifier,
};

use super::ledger::Promise;
use super::tables::require_durable;
use super::{kernel, world};

const KIND: StoreKind = StoreKind::Files;
const COPY_TIME: Duration = Duration::from_millis(1500);
const CALL_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Call {
    /// It also syncs the file.
    Create(u64),
    Unlink(u64),
}

#[derive(Default)]
pub(super) struct Folder {
    pub(super) names: BTreeSet<u64>,
    /// On a backup that has a copy.
    applied: Option<Sequence>,
    takes_writes: bool,
    calls: Vec<Call>,
    answers: BTreeMap<Call, Promise>,
}

impl Call {
    fn make(self, names: &mut BTreeSet<u64>) {
        match self {
            Self::Create(name) => names.insert(name),
            Self::Unlink(name) => names.remove(&name),
        };
    }

    /// For the application. `None` if no answer comes.
    pub(super) fn send(self, machine: usize) -> Option<Promise> {
        world::change(machine, |world| world.folders[machine].calls.push(self));
        let deadline = kernel::now() + CALL_TIMEOUT;
        loop {
            let answer = world::look(|world| world.folders[machine].answers.remove(&self));
            match deadline.checked_sub(kernel::now()) {
                Some(left) if answer.is_none() => kernel::wait(machine, left),
                _ => return answer,
            }
        }
    }
}

pub(super) struct Directory {
    pub(super) machine: usize,
    pub(super) was_promoted: bool,
}

#[derive(Serialize, Deserialize)]
struct Listing(BTreeSet<u64>);

impl DialogueMessage for Listing {}

fn on_folder<T>(machine: usize, work: impl FnOnce(&mut Folder) -> T) -> T {
    world::change(machine, |world| work(&mut world.folders[machine]))
}

impl Store for Directory {
    fn kind(&self) -> StoreKind {
        KIND
    }

    fn capture(
        &mut self,
        contexts: &[CaptureContext],
        start: &Start,
    ) -> Result<Vec<Box<dyn Source>>, Error> {
        let context = contexts[0].clone();
        if !self.was_promoted {
            context
                .order
                .append_removal(Body::Mark(Mark::Gap(KIND.id())));
        }
        on_folder(self.machine, |folder| {
            folder.calls.clear();
            folder.takes_writes = !start.is_fenced;
        });
        let mount = Arc::new(Mount {
            machine: self.machine,
            changing: Mutex::new(()),
            is_stopping: AtomicBool::new(false),
            context,
        });
        let serving = Arc::clone(&mount);
        let thread = Mutex::new(Some(std::thread::spawn(move || serving.serve())));
        Ok(vec![Box::new(Capture { mount, thread })])
    }

    fn apply(&self, _: &[ApplyContext], _: &Start) -> Result<Vec<OpenReplica>, Error> {
        let replica = FolderReplica {
            machine: self.machine,
            uncommitted: Vec::new(),
            staged: BTreeSet::new(),
        };
        Ok(vec![OpenReplica::new(replica, |_, _| NoAudits)])
    }

    fn promote(&mut self, _: &[CaptureContext], is_complete: bool) -> Result<(), Error> {
        self.was_promoted = is_complete;
        Ok(())
    }

    fn demote(&self, last: &[Sequence]) -> Result<(), Error> {
        on_folder(self.machine, |folder| folder.applied = Some(last[0]));
        Ok(())
    }

    fn rejoin(&self, _: &[Sequence]) -> Result<(), Error> {
        on_folder(self.machine, |folder| folder.applied = None);
        Ok(())
    }

    fn forget_primary(&self) -> Result<(), Error> {
        Ok(())
    }

    fn fence(&self) -> Result<(), Error> {
        on_folder(self.machine, |folder| folder.takes_writes = false);
        Ok(())
    }

    fn release(&self, _: bool) -> Result<(), Error> {
        self.fence()
    }
}

struct Mount {
    machine: usize,
    context: CaptureContext,
    /// Held from a change until its entry.
    changing: Mutex<()>,
    is_stopping: AtomicBool,
}

struct Capture {
    mount: Arc<Mount>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Mount {
    fn serve(&self) {
        let mut beat_at = Duration::ZERO;
        while !self.is_stopping.load(Relaxed) {
            if kernel::now() >= beat_at {
                self.context.heartbeats.beat(KIND, Timestamp::now());
                beat_at = kernel::now() + HEARTBEAT_EVERY;
            }
            match world::look(|world| world.folders[self.machine].calls.pop()) {
                Some(call) => self.answer(call),
                None => kernel::wait(self.machine, HEARTBEAT_EVERY),
            }
        }
    }

    fn answer(&self, call: Call) {
        let machine = self.machine;
        let _alone = self.changing.lock();
        if !on_folder(machine, |folder| folder.takes_writes) {
            return;
        }
        on_folder(machine, |folder| call.make(&mut folder.names));
        let body = Body::Change(Change {
            store: KIND.id(),
            object: ObjectId(1),
            scope: Scope::Names,
            cycle: None,
            payload: &encode(&call),
        });
        let entry = match call {
            Call::Create(_) => self.context.appender.append(body),
            Call::Unlink(_) => self.context.order.append_removal(body),
        };
        let reply =
            move |promise| on_folder(machine, |folder| _ = folder.answers.insert(call, promise));
        match (&self.context.sync_acks, call) {
            (Some(sync_acks), Call::Create(_)) => sync_acks.after(entry, move |is_held| {
                if is_held {
                    reply(Promise::Synchronous);
                }
            }),
            _ => reply(Promise::Asynchronous),
        }
    }
}

impl Source for Capture {
    fn kind(&self) -> StoreKind {
        KIND
    }

    fn settle(&self) -> bool {
        true
    }

    fn serve_copy(&self, channel: &mut Channel) -> Result<CopySpan, Error> {
        let Mount {
            machine,
            context,
            changing,
            ..
        } = &*self.mount;
        let alone = changing.lock();
        let names = on_folder(*machine, |folder| folder.names.clone());
        let as_of = context.appender.append(Body::Mark(Mark::Barrier));
        drop(alone);
        require_durable(&context.appender, as_of)?;
        channel.idle(COPY_TIME.mul_f64(kernel::random().f64()))?;
        channel.send(&Listing(names))?;
        Ok(CopySpan { as_of, end: as_of })
    }

    fn serve_comparison(&self, _: &mut Channel) -> Result<(), Error> {
        Ok(())
    }

    fn objects(&self, _: Option<&Pattern>) -> Result<Vec<Listed>, Error> {
        Ok(Vec::new())
    }

    fn execute(&self, _: &JournalingCommand) -> Result<Vec<Listed>, Error> {
        Ok(Vec::new())
    }

    fn condition(&self) -> StoreCondition {
        StoreCondition::Working
    }

    fn set_fenced(&self, is_fenced: bool) -> Result<(), Error> {
        let _no_change_half_done = self.mount.changing.lock();
        on_folder(self.mount.machine, |folder| {
            folder.takes_writes = !is_fenced
        });
        Ok(())
    }

    fn expect_restart(&self) {}

    fn stop(&self) -> Result<(), Error> {
        self.mount.is_stopping.store(true, Relaxed);
        self.set_fenced(true)?;
        self.thread
            .lock()
            .take()
            .into_iter()
            .for_each(|thread| thread.join().unwrap());
        Ok(())
    }
}

struct FolderReplica {
    machine: usize,
    uncommitted: Vec<Call>,
    staged: BTreeSet<u64>,
}

impl Replica for FolderReplica {
    fn applied(&self) -> Sequence {
        world::look(|world| world.folders[self.machine].applied).unwrap_or_default()
    }

    fn recover(&mut self, _: &Backlog) -> Result<(), Error> {
        self.uncommitted.clear();
        Ok(())
    }

    fn is_consistent(&self) -> bool {
        world::look(|world| world.folders[self.machine].applied.is_some())
    }

    fn apply(&mut self, sequence: Sequence, entry: &Entry<'_>) -> Result<(), Error> {
        let Body::Change(change) = entry.body else {
            return Err(Error::UnknownEntry(sequence));
        };
        self.uncommitted.push(decode(change.payload).unwrap());
        Ok(())
    }

    fn catch_up(&mut self, id: ObjectId, _: Vec<Spilled>) -> Result<(), Error> {
        panic!("file {id} has been spilled")
    }

    fn objects(&self, _: Option<&Pattern>) -> Vec<(ObjectId, ObjectName)> {
        Vec::new()
    }

    fn idle(&mut self) -> Result<Option<Duration>, Error> {
        Ok(None)
    }

    fn checkpoint(&mut self, through: Sequence, _: AfterCheckpoint) -> Result<(), Error> {
        on_folder(self.machine, |folder| {
            self.uncommitted
                .drain(..)
                .for_each(|call| call.make(&mut folder.names));
            folder.applied = folder.applied.and(Some(through));
        });
        Ok(())
    }

    fn fetch(
        &mut self,
        channel: &mut Channel,
        _: &Alarm,
        _: DeleteGuard,
        _: AwaitSpan<'_>,
    ) -> Result<(), Error> {
        Listing(self.staged) = channel.receive()?;
        Ok(())
    }

    fn adopt(&mut self, as_of: Sequence) -> Result<(), Error> {
        on_folder(self.machine, |folder| {
            folder.names = std::mem::take(&mut self.staged);
            folder.applied = Some(as_of);
        });
        Ok(())
    }
}

/// The ledger compares the folders, so no repair can hide a fault.
struct NoAudits;

impl Verifier for NoAudits {
    fn batch(&self) -> BatchSizes {
        BatchSizes {
            compared: 1,
            copied: 1,
            overlaps: false,
        }
    }

    fn subjects(&self, _: Option<&Pattern>) -> Result<Vec<Subject>, Error> {
        Ok(Vec::new())
    }

    fn describe(&self, _: &[ObjectId]) -> Result<Vec<(Subject, String)>, Error> {
        Ok(Vec::new())
    }

    fn compare(&self, _: &[ObjectId]) -> Result<Vec<Difference>, Error> {
        Ok(Vec::new())
    }

    fn prepare_repair(&self, _: &[Difference], _: DeleteGuard) -> Result<(), Error> {
        Ok(())
    }

    fn resync(&self, _: &CopyLease) -> Result<(), Error> {
        panic!("a single file is resynced")
    }
}
