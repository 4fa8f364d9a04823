//! Converts between a backup's catalogs, of which each group has one, and the primary's single catalog.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use twinlog_journal::Sequence;
use twinlog_replicator::{Error, GroupIndex, Journaling, StoreSettings};

use crate::apply::Stored;
use crate::catalog::Catalog;
use crate::catalog::membership::{Groups, Membership};
use crate::change::ROOT;
use crate::disk::{Handle, InodeKey};
use crate::error::Context;

/// What the backup knows for all its groups, as one catalog.
#[derive(Default)]
pub(super) struct Gathered {
    pub(super) catalog: Catalog,
    pub(super) detached: HashSet<InodeKey>,
    /// One group carries all that there is, and the disk holds just that.
    pub(super) is_plain: bool,
}

/// It removes what a copy has staged. An implied directory counts as not journaled.
pub(super) fn gather(
    path: &Path,
    settings: &StoreSettings,
    root: &Handle,
) -> Result<Gathered, Error> {
    let mut all = Gathered {
        is_plain: settings.groups.len() == 1,
        ..Gathered::default()
    };
    for (group, _) in settings.rules.all() {
        let Some(stored) = Stored::load(&settings.groups[group.get()].directory)? else {
            all.is_plain = false;
            continue;
        };
        if root.stat_child(&stored.stage).is_ok() {
            all.is_plain = false;
            let removed = root.keeping_mtime(|| root.remove_tree(&stored.stage));
            removed.context("remove a staged copy from", path)?;
        }
        all.is_plain &= stored.is_at_rest && stored.detached.is_empty();
        all.detached.extend(stored.detached);
        for (id, object) in stored.catalog.iter() {
            all.is_plain &= object.membership.is_carried;
            if !all.catalog.membership(id).is_carried {
                let mut object = object.clone();
                object.membership.journaling = if object.membership.is_carried {
                    Journaling::To(group)
                } else {
                    Journaling::Ended
                };
                all.catalog.insert(id, object);
            }
        }
    }
    Ok(all)
}

/// Gives each group what it carries, and the directories on the way there. All else is detached.
/// `applied` is `None` for a node that rejoins.
pub(super) fn scatter(
    settings: &StoreSettings,
    catalog: &Catalog,
    applied: impl Fn(GroupIndex) -> Option<Sequence>,
) -> Result<(), Error> {
    let everyone = Groups::all(&settings.rules);
    let mut known_to = HashMap::from([(ROOT, everyone)]);
    let mut catalogs: Vec<_> = everyone.iter().map(|_| Catalog::default()).collect();
    let mut detached = Vec::new();
    // Children first, so that a directory has heard which groups need it.
    for id in catalog.parents_first().into_iter().rev() {
        let Some(object) = catalog.get(id) else {
            continue;
        };
        let carrier = object.membership.carrier();
        let groups = known_to.remove(&id).unwrap_or_default() | carrier.into();
        for link in &object.links {
            known_to.entry(link.parent).or_default().add(groups);
        }
        if groups == Groups::NONE {
            detached.extend(object.inode.map(|inode| inode.key));
        }
        for group in groups.iter() {
            let mut object = object.clone();
            object.membership = Membership::on_backup(carrier == Some(group));
            catalogs[group.get()].insert(id, object);
        }
    }
    for (group, catalog) in everyone.iter().zip(catalogs) {
        let directory = &settings.groups[group.get()].directory;
        Stored::create(directory, catalog, &detached, applied(group))?;
    }
    Ok(())
}
