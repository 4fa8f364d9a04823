//! Every decision about journaling, for the groups that share one store. It does no I/O.

use serde::{Deserialize, Serialize};

use super::{ObjectName, ObjectState, Pattern, Standing};
use crate::StoreKind;

/// What one group's configuration says about objects.
#[derive(Clone, Debug, PartialEq)]
pub struct Selection {
    pub group: String,
    pub types: Vec<StoreKind>,
    /// Present for an entry group.
    pub entries: Option<Vec<Pattern>>,
    pub start_journaling: Option<Vec<Pattern>>,
    pub exclude: Vec<Pattern>,
    pub has_backups: bool,
}

/// A group's place among those that share a store, in the order of the configuration file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GroupIndex(pub u8);

impl GroupIndex {
    /// So that a set of them fits in 32 bits.
    pub const LIMIT: usize = 32;

    pub fn get(self) -> usize {
        self.0.into()
    }
}

/// It is stored: add variants at the end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Journaling {
    /// No rule has reached it. Under a new name it counts as a new object.
    #[default]
    Never,
    Ended,
    To(GroupIndex),
}

impl Journaling {
    pub fn group(self) -> Option<GroupIndex> {
        match self {
            Self::To(group) => Some(group),
            Self::Never | Self::Ended => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    Start,
    End,
    Move,
    /// Applies `start_journaling`.
    Deploy,
    /// The same, and mends journaling errors.
    Repair,
    /// What a group does when it first meets a store that other groups already have.
    Join,
}

#[derive(Clone, Debug)]
pub struct Rules {
    store: StoreKind,
    groups: Vec<Selection>,
}

fn any_matches(patterns: &[Pattern], name: &ObjectName) -> bool {
    patterns.iter().any(|pattern| pattern.matches(name))
}

impl Selection {
    pub fn excludes(&self, name: &ObjectName) -> bool {
        any_matches(&self.exclude, name)
    }

    /// Whether the object is eligible, once it is journaled to this group.
    pub fn admits(&self, name: &ObjectName) -> bool {
        self.refusal(name).is_none()
    }

    fn refusal(&self, name: &ObjectName) -> Option<&'static str> {
        match &self.entries {
            _ if self.excludes(name) => Some("`exclude` matches it"),
            Some(entries) if !any_matches(entries, name) => {
                Some("none of the group's `entries` matches it")
            }
            None if !self.types.contains(&name.store()) => Some("it is not of the group's `types`"),
            _ => None,
        }
    }

    /// Whether one of the group's own patterns starts journaling on a new object of this name.
    pub fn claims(&self, name: &ObjectName) -> bool {
        let patterns = self.start_journaling.as_ref().or(self.entries.as_ref());
        patterns.is_some_and(|patterns| any_matches(patterns, name)) && !self.excludes(name)
    }

    fn takes_all(&self, store: StoreKind) -> bool {
        self.start_journaling.is_none() && self.entries.is_none() && self.types.contains(&store)
    }

    fn is_listed_in_entries(&self, name: &ObjectName) -> bool {
        self.entries.is_some() && self.admits(name)
    }
}

impl Rules {
    pub fn new(store: StoreKind, groups: Vec<Selection>) -> Self {
        Self { store, groups }
    }

    pub fn all(&self) -> impl Iterator<Item = (GroupIndex, &Selection)> + use<'_> {
        (0..).map(GroupIndex).zip(&self.groups)
    }

    pub fn get(&self, group: GroupIndex) -> &Selection {
        &self.groups[group.get()]
    }

    pub fn index_of(&self, group: &str) -> Option<GroupIndex> {
        self.find(|selection| selection.group == group)
    }

    /// The group that looks after what belongs to the store as a whole.
    pub fn owner_group(&self) -> GroupIndex {
        self.find(|selection| selection.has_backups)
            .unwrap_or(GroupIndex(0))
    }

    pub fn has_entry_groups(&self) -> bool {
        self.groups
            .iter()
            .any(|selection| selection.entries.is_some())
    }

    /// False if no decision depends on a name, so that none need be worked out.
    pub fn reads_names(&self) -> bool {
        self.groups.iter().any(|selection| {
            let lists = selection.entries.iter().chain(&selection.start_journaling);
            let mut patterns = lists.flatten().chain(&selection.exclude);
            selection.entries.is_some() || patterns.any(|pattern| pattern.store() == self.store)
        })
    }

    fn find(&self, wanted: impl Fn(&Selection) -> bool) -> Option<GroupIndex> {
        self.all()
            .find(|(_, selection)| wanted(selection))
            .map(|(index, _)| index)
    }

    /// The journal of the store itself, which its top directory and its schemas have.
    pub fn default_journal(&self) -> Journaling {
        self.find(|selection| selection.takes_all(self.store))
            .map_or(Journaling::Never, Journaling::To)
    }

    /// Chooses a new object's group, by the first of these that gives one:
    ///
    /// 1. A pattern that picks it out from its surroundings.
    /// 2. The group of its directory or schema, unless that excludes it.
    /// 3. Any other that claims it, or that takes everything, if its surroundings are journaled at all.
    /// 4. The group that excludes it. It is then not replicated, until a rename makes it eligible.
    pub fn for_new(&self, name: &ObjectName, surroundings: Journaling) -> Journaling {
        let parent = match name {
            ObjectName::File(path) => path.parent().map(|parent| ObjectName::File(parent.into())),
            ObjectName::Table { .. } => None,
        };
        let inherited = surroundings.group();
        let picks = |it: &Selection| it.claims(name) && !parent.iter().any(|up| it.claims(up));
        let takes_rest = |it: &Selection| it.takes_all(self.store) && !it.excludes(name);
        self.find(picks)
            .or(inherited.filter(|&group| !self.get(group).excludes(name)))
            .or_else(|| self.find(|it| it.claims(name) || (inherited.is_some() && takes_rest(it))))
            .or(inherited)
            .map_or(Journaling::Never, Journaling::To)
    }

    /// The group whose journal has the object's changes.
    pub fn carrier(&self, journaling: Journaling, name: &ObjectName) -> Option<GroupIndex> {
        journaling
            .group()
            .filter(|&group| self.get(group).admits(name))
    }

    /// What a command to `group` makes of an object. `None` leaves it as it is.
    pub fn decide(
        &self,
        action: Action,
        group: GroupIndex,
        name: &ObjectName,
        now: Journaling,
    ) -> Option<Journaling> {
        let selection = self.get(group);
        let to = Journaling::To(group);
        let is_free = now.group().is_none() && !selection.excludes(name);
        let is_deployed = selection.start_journaling.is_some() && selection.claims(name);
        let starts = match action {
            Action::End => return (now == to).then_some(Journaling::Ended),
            Action::Move => now != to && !selection.excludes(name),
            Action::Start => is_free,
            Action::Deploy => is_free && is_deployed,
            Action::Repair => is_free && (is_deployed || selection.is_listed_in_entries(name)),
            Action::Join => {
                is_free
                    && now == Journaling::Never
                    && (selection.claims(name) || selection.takes_all(self.store))
            }
        };
        starts.then_some(to)
    }

    pub fn standing(&self, journaling: Journaling, name: &ObjectName) -> Standing {
        let of = |group: Option<GroupIndex>, state, reason: Option<&str>| Standing {
            group: group.map(|group| self.get(group).group.clone()),
            reason: reason.map(String::from),
            is_journaled: journaling
                .group()
                .is_some_and(|group| !self.get(group).excludes(name)),
            state,
        };
        let Some(group) = journaling.group() else {
            let only = (self.groups.len() == 1).then_some(GroupIndex(0));
            let reason = match journaling {
                Journaling::Ended => "its journaling was ended",
                _ => "its journaling was never started",
            };
            return match self.find(|selection| selection.is_listed_in_entries(name)) {
                None => of(only, ObjectState::NotJournaled, Some(reason)),
                lacking => of(
                    lacking,
                    ObjectState::JournalingError,
                    Some("`entries` matches it, but it is not journaled"),
                ),
            };
        };
        let selection = self.get(group);
        let idle = (!selection.has_backups).then_some("no backup carries its journal");
        match selection.refusal(name).or(idle) {
            None => of(Some(group), ObjectState::Active, None),
            reason => of(Some(group), ObjectState::NotJournaled, reason),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAIN: Journaling = Journaling::To(GroupIndex(0));
    const LOGS: Journaling = Journaling::To(GroupIndex(1));
    const PICTURES: Journaling = Journaling::To(GroupIndex(2));

    fn rules() -> Rules {
        let patterns = |text: &str| vec![text.parse().unwrap()];
        let plain = |group: &str| Selection {
            group: group.into(),
            types: vec![StoreKind::Files],
            entries: None,
            start_journaling: None,
            exclude: Vec::new(),
            has_backups: true,
        };
        let groups = vec![
            Selection {
                exclude: patterns("file:**/*.tmp"),
                ..plain("main")
            },
            Selection {
                start_journaling: Some(patterns("file:logs")),
                ..plain("logs")
            },
            Selection {
                entries: Some(patterns("file:*.png")),
                ..plain("pictures")
            },
        ];
        Rules::new(StoreKind::Files, groups)
    }

    fn file(path: &str) -> ObjectName {
        ObjectName::File(path.into())
    }

    #[test]
    fn a_new_object_inherits_unless_a_pattern_picks_it_out() {
        for (name, inherited, expected) in [
            ("a", MAIN, MAIN),
            ("logs", MAIN, LOGS),
            ("a.png", MAIN, PICTURES),
            ("logs/moved/a", MAIN, MAIN),
            ("logs/a", Journaling::Ended, LOGS),
            ("ended/a", Journaling::Ended, Journaling::Never),
            ("a.tmp", MAIN, MAIN),
        ] {
            assert_eq!(rules().for_new(&file(name), inherited), expected, "{name}");
        }
    }

    #[test]
    fn only_entries_types_and_exclude_decide_eligibility() {
        for (name, journaling, expected) in [
            ("elsewhere", LOGS, ObjectState::Active),
            ("logs/a", Journaling::Ended, ObjectState::NotJournaled),
            ("a.tmp", MAIN, ObjectState::NotJournaled),
            ("a.txt", PICTURES, ObjectState::NotJournaled),
            ("a.png", Journaling::Ended, ObjectState::JournalingError),
        ] {
            assert_eq!(
                rules().standing(journaling, &file(name)).state,
                expected,
                "{name}"
            );
        }
    }

    #[test]
    fn only_a_move_takes_an_object_from_another_journal() {
        let decide = |action, now| rules().decide(action, GroupIndex(1), &file("logs/a"), now);
        for action in [Action::Start, Action::Deploy, Action::Repair] {
            assert_eq!(decide(action, Journaling::Ended), Some(LOGS));
            assert_eq!(decide(action, MAIN), None);
        }
        assert_eq!(decide(Action::Join, Journaling::Ended), None);
        assert_eq!(decide(Action::End, MAIN), None);
        assert_eq!(decide(Action::Move, MAIN), Some(LOGS));
    }
}
