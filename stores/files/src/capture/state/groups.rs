//! Works out the group of every object at once, at a start and after a rescan.

use std::sync::Arc;

use twinlog_journal::ObjectId;
use twinlog_replicator::{Action, Journaling, ObjectName, Rules};

use super::State;
use crate::catalog::membership::{Groups, Membership};
use crate::catalog::{Catalog, Object};
use crate::change::ROOT;

impl State {
    /// Works out what each group knows. Names, and the configuration, may have changed unseen.
    /// True if that has changed any object's journaling.
    pub(in crate::capture) fn regroup_all(&mut self) -> bool {
        let mut has_changed = false;
        let journals = Arc::clone(&self.journals);
        let rules = &journals.rules;
        let order = self.catalog.parents_first();
        let mut newcomers: Vec<_> = rules.all().collect();
        newcomers.retain(|(_, selection)| !self.header.joined.contains(&selection.group));
        for &id in &order {
            let names = self.names_for_rules(id);
            let old = self.catalog.membership(id);
            let mut journaling = old.journaling;
            if journaling == Journaling::Never {
                // A new group that names the object comes first, then its directory's group, then any new group.
                let join =
                    |(group, _): &(_, _)| rules.decide(Action::Join, *group, &names[0], journaling);
                let mut claiming = newcomers.iter().filter(|(_, it)| it.claims(&names[0]));
                let parent = self.catalog.parent(id);
                let inherited =
                    parent.and_then(|id| self.catalog.membership(id).journaling.group());
                journaling = claiming
                    .find_map(join)
                    .or(inherited.map(Journaling::To))
                    .or_else(|| newcomers.iter().find_map(join))
                    .unwrap_or(journaling);
            }
            let carrier = names.iter().find_map(|it| rules.carrier(journaling, it));
            let membership = Membership::on_primary(journaling, carrier);
            if (old.journaling, old.is_carried) != (journaling, membership.is_carried) {
                self.catalog.unsaved().insert(id);
                has_changed = true;
            }
            if let Some(object) = self.catalog.get_mut_quietly(id) {
                object.membership = membership;
                if old.carrier() != carrier
                    && let Some(group) = carrier
                {
                    object.version = journals.of(group).written();
                }
            }
        }
        for &id in order.iter().rev() {
            let known = self.catalog.membership(id).known_to();
            let parents: Vec<_> = self.catalog.links(id).iter().map(|it| it.parent).collect();
            for parent in parents {
                self.add_implied(parent, known);
            }
        }
        self.add_implied(ROOT, Groups::all(rules));
        self.header.joined = self.header.groups.clone();
        self.needs_review = true;
        self.catalog.unsaved().insert(ROOT);
        self.note_occupancy();
        has_changed
    }

    pub(in crate::capture) fn add_implied(&mut self, id: ObjectId, groups: Groups) {
        if let Some(Object { membership, .. }) = self.catalog.get_mut_quietly(id) {
            let others = groups.without(membership.carrier());
            membership.implied_for.add(others);
        }
    }

    /// At least one. Where no rule reads names, any will do.
    fn names_for_rules(&self, id: ObjectId) -> Vec<ObjectName> {
        let mut names = Vec::new();
        if self.journals.rules.reads_names() {
            names.extend(self.catalog.names(id));
        }
        names.resize(names.len().max(1), ObjectName::File(Default::default()));
        names
    }
}

/// After the configuration has changed. The objects of a group that is gone are not journaled.
pub(super) fn renumber(catalog: &mut Catalog, old_groups: &[String], rules: &Rules) {
    for id in catalog.ids() {
        let Some(old) = catalog.membership(id).journaling.group() else {
            continue;
        };
        let new = old_groups
            .get(old.get())
            .and_then(|name| rules.index_of(name));
        if new != Some(old)
            && let Some(Object { membership, .. }) = catalog.get_mut(id)
        {
            membership.journaling = new.map_or(Journaling::Never, Journaling::To);
            membership.is_carried &= new.is_some();
        }
    }
}
