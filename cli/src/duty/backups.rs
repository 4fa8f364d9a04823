//! Joins each store of a backup to the journals of its groups, and to their auditors.

use std::collections::BTreeMap;
use std::sync::Arc;

use twinlog_auditor::{AuditSettings, Auditor, Examiner};
use twinlog_files::FileExaminer;
use twinlog_journal::StoreKind;
use twinlog_replicator::{Backup, CycleReplica, CycleSettings, Error, Group, Inlet, Lane, Replica};

use super::groups::{Member, Store};
use super::{Duty, Start, tables};
use crate::failure::Failure;

/// More apply workers than this gain nothing on one disk.
const MOST_DEFAULT_WORKERS: usize = 8;

type MakeExaminer = Box<dyn FnOnce(Lane) -> Box<dyn Examiner>>;

/// Each group, with the examiners of its lanes in their order.
#[derive(Default)]
struct Opened(BTreeMap<String, (Backup, Vec<MakeExaminer>)>);

impl Opened {
    fn inlets(&self, store: &Store<'_>, kind: StoreKind) -> Result<Vec<Inlet>, Error> {
        store
            .groups
            .iter()
            .map(|member| self.0[member.name].0.inlet(kind))
            .collect()
    }

    fn add<E: Examiner + 'static>(
        &mut self,
        member: &Member<'_>,
        inlet: Inlet,
        replica: impl Replica,
        examiner: impl FnOnce(Lane) -> E + 'static,
    ) {
        if let Some((backup, examiners)) = self.0.get_mut(member.name) {
            backup.add(Box::new(replica), inlet);
            examiners.push(Box::new(|lane| Box::new(examiner(lane))));
        }
    }
}

fn cores() -> usize {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    cores.min(MOST_DEFAULT_WORKERS)
}

impl Member<'_> {
    fn workers(&self) -> usize {
        self.config.workers.unwrap_or_else(cores)
    }

    fn work_log_bytes(&self) -> usize {
        usize::try_from(self.config.work_log_bytes).unwrap_or(usize::MAX)
    }
}

impl Duty {
    /// Databases come first, so that a refusal leaves no mount behind.
    pub(super) fn start_backups(&mut self, start: &Start) -> Result<(), Failure> {
        let mut opened = Opened::default();
        for (name, config) in self.local.groups() {
            let backup = Backup::open(Arc::clone(&self.node), self.settings(name, config));
            let backup = backup.map_err(|error| Failure::from(error).in_group(name))?;
            opened.0.insert(name.to_owned(), (backup, Vec::new()));
        }
        for store in self.stores(StoreKind::Tables) {
            self.open_database(&store, &mut opened, start)
                .map_err(|error| store.failure(error))?;
        }
        for store in self.stores(StoreKind::Files) {
            open_directory(&store, &mut opened, start).map_err(|error| store.failure(error))?;
        }
        for (name, (backup, examiners)) in opened.0 {
            let backup = backup.start();
            self.groups.push(Group::Backup(Arc::clone(&backup)));
            let settings = AuditSettings {
                state_directory: self.local.group_directory(&name),
                every: self.local.config.groups[&name][&self.local.name].audit_every,
            };
            for (lane, examiner) in backup.lanes().zip(examiners) {
                let auditor =
                    Auditor::start(lane.clone(), examiner(lane), &settings, backup.problems());
                self.auditors
                    .push(auditor.map_err(|error| Failure::from(error).in_group(&name))?);
            }
        }
        Ok(())
    }

    fn open_database(
        &self,
        store: &Store<'_>,
        opened: &mut Opened,
        start: &Start,
    ) -> Result<(), Error> {
        let inlets = opened.inlets(store, StoreKind::Tables)?;
        let settings = store
            .groups
            .iter()
            .zip(&inlets)
            .filter_map(|(member, inlet)| {
                Some(tables::MirrorSettings {
                    target: member.config.postgres.clone()?,
                    group: member.name.to_owned(),
                    state_directory: member.directory.clone(),
                    node_directory: self.local.state_dir.clone(),
                    copy_streams: cores().max(2),
                    takes_snapshots: member.takes_snapshots,
                    procedures: member.config.procedures.clone(),
                    rejoin_folder: start.rejoin_folder.clone(),
                    inlet: inlet.clone(),
                })
            });
        let mirrors = tables::Mirror::open(settings.collect())?;
        for ((member, inlet), (mirror, records)) in store.groups.iter().zip(inlets).zip(mirrors) {
            let settings = CycleSettings {
                delayed: member.config.delayed,
                batch_size: member.config.batch_size,
                workers: member.workers(),
                work_log_bytes: member.work_log_bytes(),
            };
            let examiner = mirror.examiner();
            let replica = CycleReplica::new(Box::new(mirror), records, &settings, &inlet);
            opened.add(member, inlet, replica, examiner);
        }
        Ok(())
    }
}

fn open_directory(store: &Store<'_>, opened: &mut Opened, start: &Start) -> Result<(), Error> {
    let Some(path) = &store.groups[0].config.path else {
        return Ok(());
    };
    let inlets = opened.inlets(store, StoreKind::Files)?;
    let settings =
        store
            .groups
            .iter()
            .zip(&inlets)
            .map(|(member, inlet)| twinlog_files::MirrorSettings {
                state_directory: member.directory.clone(),
                workers: member.workers(),
                work_log_bytes: member.work_log_bytes(),
                takes_snapshots: member.takes_snapshots,
                rejoin_folder: start.rejoin_folder.clone(),
                accept_directory: start.accepted.directory,
                inlet: inlet.clone(),
            });
    let mirrors =
        twinlog_files::Mirror::open(path, store.rules.clone(), &settings.collect::<Vec<_>>())?;
    for ((member, inlet), mirror) in store.groups.iter().zip(inlets).zip(mirrors) {
        opened.add(member, inlet, mirror, FileExaminer::new);
    }
    Ok(())
}
