//! Makes a primary's catalog of what is on the disk, with the ids and versions that are known for it.

use std::collections::HashSet;
use std::sync::Arc;

use twinlog_journal::{ObjectId, Sequence};
use twinlog_replicator::{Error, GroupIndex, Journaling, ObjectName, Rules};

use crate::catalog::membership::Membership;
use crate::catalog::{Catalog, Object};
use crate::change::{Link, ROOT};
use crate::disk::walk::walk;
use crate::disk::{Handle, InodeKey, Stat};
use crate::error::Context;

pub(super) struct Reindex<'a> {
    pub(super) rules: &'a Rules,
    /// These stay out of the namespace.
    pub(super) detached: &'a HashSet<InodeKey>,
    pub(super) next_id: ObjectId,
    /// Whether an object that looks unchanged may keep its version.
    pub(super) is_trusted: &'a dyn Fn(GroupIndex, &Object) -> bool,
    pub(super) new_version: &'a dyn Fn(GroupIndex) -> Sequence,
}

impl Reindex<'_> {
    pub(super) fn run(mut self, root: &Arc<Handle>, old: &Catalog) -> Result<Catalog, Error> {
        let mut ids = old.by_inode();
        let mut new = Catalog::default();
        let path = || root.path().unwrap_or_default();
        let stat = root.stat().with_path("read", path)?;
        let journaling = self.rules.default_journal();
        let top = self.object(old.get(ROOT), &stat, &new.name(ROOT), journaling);
        new.insert(ROOT, top);
        walk(root, ROOT, |found| {
            let link = Link::new(found.within, found.name);
            let id = *ids.entry(found.stat.key).or_insert_with(|| {
                self.next_id.0 += 1;
                self.next_id
            });
            if new.get(id).is_none() {
                let name = ObjectName::File(new.path_of(&link));
                let inherited = new.membership(link.parent).journaling;
                new.insert(id, self.object(old.get(id), &found.stat, &name, inherited));
            }
            if let Some(object) = new.get_mut(id) {
                object.links.push(link);
            }
            Ok(Some(id))
        })?;
        Ok(new)
    }

    fn object(
        &self,
        known: Option<&Object>,
        stat: &Stat,
        name: &ObjectName,
        inherited: Journaling,
    ) -> Object {
        let ruled = self.rules.for_new(name, inherited);
        let is_out = known.is_some() || self.detached.contains(&stat.key);
        let journaling = match known.filter(|known| known.membership.is_carried) {
            Some(known) => known.membership.journaling,
            // No rule keeps it out, so the operator has.
            None if is_out && self.rules.carrier(ruled, name).is_some() => Journaling::Ended,
            None => ruled,
        };
        let carrier = self.rules.carrier(journaling, name);
        let is_unchanged =
            |known: &Object| known.membership.is_carried && known.inode == Some(stat.into());
        let version = match (carrier, known) {
            (None, _) => Sequence::NONE,
            (Some(group), Some(known))
                if is_unchanged(known) && (self.is_trusted)(group, known) =>
            {
                known.version
            }
            (Some(group), _) => (self.new_version)(group),
        };
        Object {
            membership: Membership::on_primary(journaling, carrier),
            ..Object::found(stat, version)
        }
    }
}
