//! Works out the group of every object at once, at a start and after a survey.

use std::sync::Arc;

use twinlog_journal::ObjectId;
use twinlog_replicator::{Action, Journaling, ObjectName, Rules};

use super::State;
use crate::catalog::membership::{Groups, Membership};
use crate::catalog::{Catalog, Object};
use crate::change::ROOT;

impl State {
    /// Works out what each group knows. Names, and the configuration, may have changed unseen.
    pub(in crate::capture) fn regroup_all(&mut self) {
        let journals = Arc::clone(&self.journals);
        let rules = &journals.rules;
        let order = self.catalog.parents_first();
        let newcomers: Vec<_> = rules
            .all()
            .filter(|(_, selection)| !self.header.joined.contains(&selection.group))
            .collect();
        for &id in &order {
            let (names, Some(object)) = (self.names_for_rules(id), self.catalog.get(id)) else {
                continue;
            };
            let old = object.membership;
            let mut journaling = object.membership.journaling;
            if journaling == Journaling::Never {
                let inherited = object
                    .links
                    .first()
                    .and_then(|link| self.catalog.membership(link.parent).journaling.group());
                let join = |claimed: bool| {
                    let mut groups = newcomers
                        .iter()
                        .filter(|(_, selection)| !claimed || selection.claims(&names[0]));
                    groups.find_map(|(group, _)| {
                        rules.decide(Action::Join, *group, &names[0], journaling)
                    })
                };
                journaling = join(true)
                    .or(inherited.map(Journaling::To))
                    .or_else(|| join(false))
                    .unwrap_or(journaling);
            }
            let carrier = names
                .iter()
                .find_map(|name| rules.carrier(journaling, name));
            let membership = Membership {
                journaling,
                is_carried: carrier.is_some(),
                scaffold_for: Groups::NONE,
            };
            if (old.journaling, old.is_carried) != (journaling, membership.is_carried) {
                self.catalog.unsaved().insert(id);
            }
            if let Some(object) = self.catalog.get_mut_quietly(id) {
                object.membership = membership;
                if let Some(group) = carrier.filter(|_| old.carrier() != carrier) {
                    object.version = journals.of(group).written();
                }
            }
        }
        for &id in order.iter().rev() {
            let known = self.catalog.membership(id).known_to();
            for link in self.catalog.get(id).map_or(Vec::new(), |object| {
                object
                    .links
                    .iter()
                    .map(|link| link.parent)
                    .collect::<Vec<_>>()
            }) {
                self.add_scaffold(link, known);
            }
        }
        rules
            .all()
            .for_each(|(group, _)| self.add_scaffold(ROOT, group.into()));
        self.header.joined = self.header.groups.clone();
        self.needs_review = true;
        self.catalog.unsaved().insert(ROOT);
        self.note_occupancy();
    }

    pub(in crate::capture) fn add_scaffold(&mut self, id: ObjectId, groups: Groups) {
        if let Some(Object { membership, .. }) = self.catalog.get_mut_quietly(id) {
            membership.scaffold_for =
                membership.scaffold_for | groups.without(membership.carrier());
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
    for id in catalog.iter().map(|(id, _)| id).collect::<Vec<_>>() {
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
