//! Turns the state of all groups from one role's into the other's. The duty is the next one, and has
//! no group open. Each conversion can be cut short and done again, until the new role is recorded.

use std::path::PathBuf;

use twinlog_auditor::forget_audits;
use twinlog_files::Directory;
use twinlog_journal::{Sequence, StoreKind};

use twinlog_replicator::{Error, Lineage};

use super::groups::Store;
use super::primaries::Opened;
use super::tables::{Database, Reservation};
use super::{Duty, Ends};
use crate::failure::Failure;

/// For each database in turn.
pub(crate) type Reservations = Vec<Option<Reservation>>;

/// What capture may rely on, if it starts at once.
#[derive(Default)]
pub(crate) struct Promotion {
    /// The directories that need no survey.
    pub(super) intact: Vec<PathBuf>,
}

impl Store<'_> {
    fn of_each(&self, entries: &Ends) -> Vec<Sequence> {
        self.groups
            .iter()
            .map(|member| entries.get(member.name).copied().unwrap_or_default())
            .collect()
    }
}

impl Duty {
    pub(crate) fn each_lineage<T>(
        &self,
        work: impl Fn(&str, Lineage) -> Result<T, Error>,
    ) -> Result<std::collections::BTreeMap<String, T>, Failure> {
        let each = |(name, _): (&str, _)| {
            let done = work(name, Lineage(self.local.group_directory(name)));
            Ok((
                name.to_owned(),
                done.map_err(|error| Failure::from(error).in_group(name))?,
            ))
        };
        self.local.groups().map(each).collect()
    }

    /// One that fails does not keep the others from their work.
    pub(crate) fn each_database<T>(
        &self,
        mut work: impl FnMut(Database) -> Result<T, Error>,
    ) -> Result<Vec<T>, Failure> {
        self.each_store(StoreKind::Tables, |store| {
            store.database(&self.local).map(&mut work)
        })
    }

    fn each_store<T>(
        &self,
        kind: StoreKind,
        mut work: impl FnMut(&Store<'_>) -> Option<Result<T, Error>>,
    ) -> Result<Vec<T>, Failure> {
        let done = self
            .stores(kind)
            .filter_map(|store| Some(work(&store)?.map_err(|error| store.failure(error))));
        done.collect::<Vec<_>>().into_iter().collect()
    }

    fn each_directory(
        &self,
        mut work: impl FnMut(Directory, &Store<'_>) -> Result<(), Error>,
    ) -> Result<(), Failure> {
        self.each_store(StoreKind::Files, |store| {
            Some(work(store.directory(&self.local)?, store))
        })
        .map(drop)
    }

    /// For a node that is neither the primary nor a backup.
    pub(crate) fn fence_stores(&self) -> Result<(), Failure> {
        self.make_directories()?;
        let directories = self.each_directory(|directory, _| directory.fence());
        self.each_database(|database| database.fence())
            .and(directories)
    }

    pub(crate) fn promote(
        &self,
        reservations: Reservations,
        is_complete: bool,
    ) -> Result<Promotion, Failure> {
        self.make_directories()?;
        self.each_lineage(|_, lineage| lineage.promote(self.node.term.epoch, is_complete))?;
        let mut opened = Opened::default();
        let mut reservations = reservations.into_iter();
        let mut promotion = Promotion::default();
        let promoted = self.open_primaries(&mut opened).and_then(|()| {
            let next = Ends::from_iter(
                opened
                    .0
                    .iter()
                    .map(|(name, primary)| (name.clone(), primary.written().next())),
            );
            self.each_store(StoreKind::Tables, |store| {
                Some(store.database(&self.local)?.promote(
                    &opened.outlets(store),
                    reservations.next().flatten(),
                    is_complete,
                ))
            })?;
            self.each_directory(|directory, store| {
                let is_intact = directory.promote(&store.of_each(&next), is_complete)?;
                promotion.intact.extend(is_intact.then_some(directory.path));
                Ok(())
            })
        });
        let sealed: Vec<_> = opened
            .0
            .values()
            .map(|primary| primary.seal().map(drop))
            .collect();
        promoted?;
        sealed.into_iter().collect::<Result<(), _>>()?;
        Ok(promotion)
    }

    pub(crate) fn demote(&self) -> Result<(), Failure> {
        let last = self.each_lineage(|_, lineage| lineage.demote())?;
        self.forget_audits(&[StoreKind::Files, StoreKind::Tables])?;
        self.each_directory(|directory, store| {
            directory
                .fence()
                .and_then(|()| directory.demote(&store.of_each(&last)))
        })?;
        self.each_store(StoreKind::Tables, |store| {
            Some(store.database(&self.local)?.demote(&store.of_each(&last)))
        })
        .map(drop)
    }

    /// `forks` is the last entry that each group shares with the primary.
    pub(crate) fn rejoin(&self, forks: &Ends) -> Result<(), Failure> {
        self.make_directories()?;
        self.each_database(|database| database.rejoin())?;
        self.each_directory(|directory, store| directory.rejoin(&store.of_each(forks)))?;
        self.forget_audits(&[StoreKind::Files, StoreKind::Tables])?;
        self.each_lineage(|_, lineage| lineage.forget_all())
            .map(drop)
    }

    pub(crate) fn forget_audits(&self, stores: &[StoreKind]) -> Result<(), Failure> {
        self.each_lineage(|_, Lineage(directory)| {
            stores
                .iter()
                .try_for_each(|&store| forget_audits(&directory, store))
        })
        .map(drop)
    }

    /// Removes what only the other role has use for. Nothing depends on that.
    pub(crate) fn forget_other_role(&self) -> Result<(), Failure> {
        if self.is_primary() {
            self.each_directory(|directory, _| directory.forget_backup())?;
            return self
                .each_lineage(|_, lineage| lineage.forget_backup())
                .map(drop);
        }
        self.each_directory(|directory, _| directory.forget_primary())?;
        self.each_database(|database| database.forget_primary())?;
        self.each_lineage(|_, lineage| lineage.forget_primary())
            .map(drop)
    }
}
