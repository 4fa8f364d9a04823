//! Changes which groups know a subtree, after a journaling command or a new name.
//!
//! A [`Plan`] is made first, and changes nothing. `expel` then journals what leaves each group, and `admit`
//! what joins, so that a change of names can go in between.
//!
//! The caller holds `names` alone. Objects leave with the deepest first, and join from the top.

use std::io;
use std::path::PathBuf;

use rustix::io::Errno;
use twinlog_journal::{Body, Mark, ObjectId};
use twinlog_replicator::{GroupIndex, Handover, Journaling, ObjectName};

use super::tree::CapturedTree;
use crate::catalog::membership::{Groups, Joining};
use crate::change::{FileChange, Kind, Link, NameChange, ROOT, STORE};

/// What is to become of one object.
struct Step {
    id: ObjectId,
    parent: Option<usize>,
    journaling: Journaling,
    carrier: Option<GroupIndex>,
    /// The groups that carry something within it.
    needed_by: Groups,
    handover: Option<Handover>,
}

/// Parents first.
#[derive(Default)]
pub(super) struct Plan(Vec<Step>);

/// What happens to the backups' copy of an object that is no longer carried.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OldCopy {
    Stays,
    /// As far as the group can see, its name is gone.
    Goes,
}

impl Step {
    fn known_to(&self) -> Groups {
        self.needed_by | self.carrier.into()
    }
}

impl Plan {
    /// The groups that will know its top.
    pub(super) fn known_to(&self) -> Groups {
        self.0.first().map_or(Groups::NONE, Step::known_to)
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = ObjectId> {
        self.0.iter().map(|step| step.id)
    }
}

impl CapturedTree {
    /// For an object that is to have the name `to`, in place of `from`. One that no rule has
    /// reached counts as new there.
    pub(super) fn plan_naming(
        &self,
        id: ObjectId,
        from: Option<&Link>,
        to: &Link,
    ) -> io::Result<Plan> {
        let rules = &self.journals.rules;
        let membership = self.state.lock().catalog.membership(id);
        if !rules.reads_names()
            && membership.implied_for == Groups::NONE
            && membership.journaling != Journaling::Never
        {
            return Ok(Plan::default());
        }
        self.plan(id, from, Some(to), |name, now, inherited| match now {
            Journaling::Never => rules.for_new(name, inherited),
            settled => settled,
        })
    }

    /// `decide` is given each object's name, its journaling and its directory's.
    pub(super) fn plan(
        &self,
        top: ObjectId,
        from: Option<&Link>,
        to: Option<&Link>,
        decide: impl Fn(&ObjectName, Journaling, Journaling) -> Journaling,
    ) -> io::Result<Plan> {
        let step = |id, link: Option<&Link>, path: &PathBuf, parent, inherited| {
            let state = self.state.lock();
            let name = ObjectName::File(path.clone());
            let journaling = decide(&name, state.catalog.membership(id).journaling, inherited);
            let links = state.catalog.links(id);
            let others = links.iter().filter(|other| Some(*other) != link);
            let others = others.map(|other| ObjectName::File(state.catalog.path_of(other)));
            let mut names = [name].into_iter().chain(others);
            let carrier = names.find_map(|name| self.journals.rules.carrier(journaling, &name));
            Step {
                id,
                parent,
                journaling,
                carrier,
                needed_by: Groups::NONE,
                handover: None,
            }
        };
        let state = self.state.lock();
        let path = to.map_or(PathBuf::new(), |to| state.catalog.path_of(to));
        let parent = to.map(|to| state.catalog.membership(to.parent));
        let inherited = parent.map_or(Journaling::Never, |parent| parent.journaling);
        let mut unlisted = Vec::new();
        if state.catalog.kind(top) == Some(Kind::Directory) {
            unlisted.push((0, path.clone()));
        }
        drop(state);
        let mut steps = vec![step(top, from, &path, None, inherited)];
        while let Some((index, path)) = unlisted.pop() {
            let Step { id, journaling, .. } = steps[index];
            let directory = self.open_locked(id)?;
            for link in directory.links(id)? {
                let path = path.join(link.name.as_os_str());
                let node = self.find(&directory, &link)?;
                steps.push(step(node.id, Some(&link), &path, Some(index), journaling));
                if node.stat.kind == Kind::Directory {
                    unlisted.push((steps.len() - 1, path));
                }
            }
        }
        for index in (0..steps.len()).rev() {
            let known_to = steps[index].known_to();
            if let Some(parent) = steps[index].parent {
                steps[parent].needed_by.add(known_to);
            }
        }
        Ok(Plan(steps))
    }

    /// Whether the plan changes anything.
    pub(super) fn is_changed_by(&self, plan: &Plan) -> bool {
        let catalog = &self.state.lock().catalog;
        plan.0.iter().any(|step| {
            let old = catalog.membership(step.id);
            (old.journaling, old.carrier()) != (step.journaling, step.carrier)
        })
    }

    /// The first half of a plan. The catalog must still have the old names.
    pub(super) fn expel(&self, plan: &mut Plan, old_copy: OldCopy) {
        let mut state = self.state.lock();
        for step in plan.0.iter_mut().rev() {
            let id = step.id;
            let Some(object) = state.catalog.get(id).cloned() else {
                continue;
            };
            let old = object.membership;
            let mut new = old;
            let stays_carried = old.carrier() == step.carrier;
            if let Some(carrier) = old.carrier()
                && step.carrier.is_some()
                && !stays_carried
            {
                (self.journals.of(carrier)).append(Body::Mark(Mark::Departure));
            }
            for group in old.known_to().iter() {
                let was_carrier = old.carrier() == Some(group);
                let end = if id == ROOT || step.known_to().has(group) {
                    if !was_carrier || stays_carried {
                        continue;
                    }
                    // The group still needs it, for what it holds.
                    new.implied_for.add(group);
                    self.append_start(group, id, &Joining::implied(&object, None))
                } else if was_carrier && old_copy == OldCopy::Goes {
                    for link in &object.links {
                        let unlink = FileChange::Name(NameChange::Unlink(state.place(link)));
                        state.journal(group, id, &unlink);
                    }
                    continue;
                } else {
                    new.implied_for = new.implied_for.without(group);
                    self.journals.of(group).append(Body::End {
                        store: STORE,
                        object: id,
                    })
                };
                if was_carrier {
                    step.handover = Some(Handover {
                        group: self.journals.rules.get(group).group.clone(),
                        end,
                    });
                }
            }
            new.journaling = step.journaling;
            new.is_carried = old.is_carried && stays_carried;
            if new != old
                && let Some(object) = state.catalog.get_mut(id)
            {
                object.membership = new;
                state.needs_review = true;
            }
        }
    }

    /// The second half. The catalog must have the new names.
    pub(super) fn admit(&self, plan: Plan) -> io::Result<()> {
        for step in plan.0 {
            let id = step.id;
            let object = self.state.lock().catalog.get(id).cloned();
            let newcomer = object.filter(|object| !object.membership.is_carried);
            let Some((object, group)) = newcomer.zip(step.carrier) else {
                continue;
            };
            for link in &object.links {
                self.announce(link.parent, group)?;
            }
            let description = match object.kind {
                Kind::Directory => Some(self.describe(id)?),
                _ => None,
            };
            let mtime = description.as_ref().map_or(object.mtime, |it| it.mtime);
            let joining = Joining {
                kind: object.kind,
                links: object.links.into_vec(),
                is_carried: true,
                description,
                after: step.handover.into_iter().collect(),
            };
            let mut state = self.state.lock();
            let version = self.append_start(group, id, &joining);
            if let Some(object) = state.catalog.get_mut(id) {
                object.version = version;
                object.mtime = mtime;
                object.membership.is_carried = true;
                object.membership.implied_for = object.membership.implied_for.without(group);
            }
        }
        Ok(())
    }

    /// Refuses a name that would take an object from one group's subtree into another's.
    pub(super) fn require_same_group(&self, id: ObjectId, to: &Link) -> io::Result<()> {
        let catalog = &self.state.lock().catalog;
        let group = |id| catalog.membership(id).journaling.group();
        let Some((object, target)) = catalog.get(id).zip(group(to.parent)) else {
            return Ok(());
        };
        let mut homes = object.links.iter().filter_map(|link| group(link.parent));
        let own = group(id).or(homes.clone().next());
        if own.is_some_and(|own| own != target) && !homes.any(|home| home == target) {
            return Err(Errno::XDEV.into());
        }
        Ok(())
    }
}
