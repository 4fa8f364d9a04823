//! Turns the state of all groups from one role's into the other's. The role is the next one, and has
//! no group open. Each conversion can be cut short and done again, until the new role is recorded.

use std::collections::BTreeMap;
use std::path::Path;

use twinlog_auditor::forget_audits;
use twinlog_cluster::Ends;
use twinlog_problems::{Failure, Problems};
use twinlog_replicator::{Cause, Error, GroupDir, Primary, Salvage, StoreKind, saved_directory};

use super::groups::{Primaries, contexts};
use super::{ActiveRole, in_group};
use crate::state_dir::create_private;
use crate::stores::{self, SharedStore};

impl ActiveRole {
    pub(crate) fn each_group<T>(
        &self,
        work: impl Fn(&str, GroupDir) -> Result<T, Error>,
    ) -> Result<BTreeMap<String, T>, Failure> {
        let each = |(name, _): (&str, _)| {
            let done = work(name, GroupDir(self.local.group_directory(name)));
            Ok((name.to_owned(), done.map_err(in_group(name))?))
        };
        self.local.groups().map(each).collect()
    }

    /// For a node that is neither the primary nor a backup. The quickest to fence comes first.
    pub(crate) fn fence_stores(&self) -> Result<(), Failure> {
        let all = self.stores();
        self.prepare(&all)?;
        stores::each(all.into_iter().rev(), |shared| shared.store.fence()).map(drop)
    }

    pub(crate) fn promote(
        &self,
        stores: &mut [SharedStore],
        is_complete: bool,
    ) -> Result<(), Failure> {
        self.prepare(stores)?;
        self.each_group(|_, group| group.promote(self.node.epoch.number, is_complete))?;
        let mut primaries = Primaries::new();
        let promoted = self.open_primaries(&mut primaries).and_then(|()| {
            primaries.values().try_for_each(Primary::journal_discard)?;
            stores.iter_mut().try_for_each(|shared| {
                let contexts = contexts(&primaries, shared);
                let promoted = shared.store.promote(&contexts, is_complete);
                promoted.map_err(|error| shared.failure(error))
            })
        });
        let sealed = primaries
            .values()
            .map(|primary| Ok(primary.seal().map(drop)?));
        sealed.fold(promoted, Result::and)
    }

    pub(crate) fn demote(&self) -> Result<(), Failure> {
        let last = self.each_group(|_, group| group.demote())?;
        self.forget_audits(|_| true)?;
        let all = self.stores().into_iter().rev();
        stores::each(all, |shared| shared.store.demote(&shared.of_each(&last))).map(drop)
    }

    /// `forks` is the last entry that each group shares with the primary.
    pub(crate) fn rejoin(&self, folder: &str, forks: &Ends) -> Result<(), Failure> {
        self.save_journals(folder, forks)?;
        let all = self.stores();
        self.prepare(&all)?;
        for shared in all {
            let rejoined = shared.store.rejoin(&shared.of_each(forks));
            rejoined.map_err(|error| shared.failure(error))?;
        }
        self.forget_audits(|_| true)?;
        self.each_group(|_, group| group.forget_all()).map(drop)
    }

    /// Lists each group's entries past its fork.
    fn save_journals(&self, folder: &str, forks: &Ends) -> Result<(), Failure> {
        // The command names it, so it is there even if nothing needs saving.
        let saved = saved_directory(&self.local.state_dir);
        create_private(&saved)?;
        create_private(&saved.join(folder))?;
        let name = Path::new("journal.txt");
        for (group, config) in self.local.groups() {
            let fork = forks.get(group).copied().unwrap_or_default();
            // An earlier attempt may have got further.
            let is_saved = saved.join(folder).join(group).join(name).exists();
            if is_saved || GroupDir(self.local.group_directory(group)).last_entry()? <= fork {
                continue;
            }
            // No group is open. Once it is, it reports what the saved data calls for.
            let unreported = Problems::of_node(&self.local.name);
            let salvage = Salvage::open(self.salvage_settings(group, config), &unreported);
            let mut batch = salvage.begin(Cause::Rejoin(folder.to_owned()));
            (self.stores).save_journal(
                &self.local.under(None),
                group,
                fork,
                batch.create(name)?,
            )?;
            batch.commit()?;
        }
        Ok(())
    }

    pub(crate) fn forget_audits(&self, is_void: impl Fn(StoreKind) -> bool) -> Result<(), Failure> {
        let void = || StoreKind::ALL.into_iter().filter(|&kind| is_void(kind));
        self.each_group(|_, group| void().try_for_each(|kind| forget_audits(&group.0, kind)))
            .map(drop)
    }

    pub(crate) fn forget_other_role(&self) -> Result<(), Failure> {
        if self.is_primary() {
            stores::each(self.stores(), |shared| shared.store.forget_backup())?;
            self.each_group(|_, group| group.forget_backup()).map(drop)
        } else {
            stores::each(self.stores(), |shared| shared.store.forget_primary())?;
            self.each_group(|_, group| group.forget_primary()).map(drop)
        }
    }
}
