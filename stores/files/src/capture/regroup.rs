//! Changes which groups know a subtree, after an order or a new name.
//!
//! The caller holds `names` alone. Objects leave with the deepest first, and join from the top.

use std::io;
use std::path::PathBuf;

use twinlog_journal::{Body, ObjectId};
use twinlog_replicator::{GroupIndex, Handover, Journaling, ObjectName};

use super::tree::Tree;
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

impl Plan {
    /// The groups that will know its top.
    pub(super) fn known_to(&self) -> Groups {
        self.0
            .first()
            .map_or(Groups::NONE, |top| top.needed_by | top.carrier.into())
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = ObjectId> {
        self.0.iter().map(|step| step.id)
    }
}

impl Tree {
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
            && membership.scaffold_for == Groups::NONE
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
            let others = state
                .catalog
                .get(id)
                .into_iter()
                .flat_map(|object| &object.links)
                .filter(|other| Some(*other) != link);
            let mut names = [name]
                .into_iter()
                .chain(others.map(|other| ObjectName::File(state.catalog.path_of(other))));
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
        let (path, inherited, is_directory) = {
            let catalog = &self.state.lock().catalog;
            let inherited = to.map_or(Journaling::Never, |to| {
                catalog.membership(to.parent).journaling
            });
            let is_directory = catalog.get(top).is_some_and(|object| object.is_directory());
            (
                to.map_or(PathBuf::new(), |to| catalog.path_of(to)),
                inherited,
                is_directory,
            )
        };
        let mut steps = vec![step(top, from, &path, None, inherited)];
        let mut unlisted: Vec<_> = is_directory.then_some((0, path)).into_iter().collect();
        while let Some((index, path)) = unlisted.pop() {
            let parent = steps[index].id;
            let inherited = steps[index].journaling;
            let directory = self.open_locked(parent)?;
            for name in directory.names()? {
                let path = path.join(name.as_os_str());
                let link = Link { parent, name };
                let node = self.find(&directory, &link)?;
                steps.push(step(node.id, Some(&link), &path, Some(index), inherited));
                unlisted
                    .extend((node.stat.kind == Kind::Directory).then_some((steps.len() - 1, path)));
            }
        }
        for index in (0..steps.len()).rev() {
            let Step {
                parent,
                needed_by,
                carrier,
                ..
            } = steps[index];
            if let Some(parent) = parent {
                steps[parent].needed_by = steps[parent].needed_by | needed_by | carrier.into();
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
            let (id, Some(object)) = (step.id, state.catalog.get(step.id)) else {
                continue;
            };
            let old = object.membership;
            let kind = object.kind;
            let links = object.links.to_vec();
            let mut new = old;
            let stays_carried = old.carrier() == step.carrier;
            for group in old.known_to().iter() {
                let was_carrier = old.carrier() == Some(group);
                let is_needed =
                    id == ROOT || step.needed_by.has(group) || step.carrier == Some(group);
                let end = match (is_needed, was_carrier) {
                    (true, true) if !stays_carried => {
                        new.scaffold_for = new.scaffold_for | group.into();
                        self.append_start(
                            group,
                            id,
                            &Joining {
                                kind,
                                links: links.clone(),
                                is_carried: false,
                                description: None,
                                after: Vec::new(),
                            },
                        )
                    }
                    (true, _) => continue,
                    (false, true) if old_copy == OldCopy::Goes => {
                        for link in &links {
                            let unlink = FileChange::Name(NameChange::Unlink(state.place(link)));
                            state.journal(group, id, &unlink);
                        }
                        continue;
                    }
                    (false, _) => {
                        new.scaffold_for = new.scaffold_for.without(group);
                        self.journals.of(group).append(Body::End {
                            store: STORE,
                            object: id,
                        })
                    }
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
        for Step {
            id,
            carrier,
            handover,
            ..
        } in plan.0
        {
            let newcomer = self
                .state
                .lock()
                .catalog
                .get(id)
                .filter(|object| !object.membership.is_carried)
                .cloned();
            let Some((object, group)) = newcomer.zip(carrier) else {
                continue;
            };
            object
                .links
                .iter()
                .try_for_each(|link| self.announce(link.parent, group))?;
            let describe = || {
                let handle = self.open_locked(id)?;
                handle.describe(&handle.stat()?)
            };
            let description = object.is_directory().then(describe).transpose()?;
            let mtime = description
                .as_ref()
                .map_or(object.mtime, |description| description.mtime);
            let joining = Joining {
                kind: object.kind,
                links: object.links.into_vec(),
                is_carried: true,
                description,
                after: handover.into_iter().collect::<Vec<_>>(),
            };
            let mut state = self.state.lock();
            let version = self.append_start(group, id, &joining);
            if let Some(object) = state.catalog.get_mut(id) {
                object.version = version;
                object.mtime = mtime;
                object.membership.is_carried = true;
                object.membership.scaffold_for = object.membership.scaffold_for.without(group);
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
        let is_foreign = group(id)
            .or(homes.clone().next())
            .is_some_and(|own| own != target);
        if is_foreign && !homes.any(|home| home == target) {
            Err(io::Error::from_raw_os_error(libc::EXDEV))
        } else {
            Ok(())
        }
    }
}
