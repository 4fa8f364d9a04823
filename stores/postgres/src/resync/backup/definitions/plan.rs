//! Chooses the least that makes an object's definition the primary's. It does no I/O.
//!
//! What is missing is made. A part that differs, such as an index, is dropped and made anew, and an owner, a
//! right or a comment is simply set. Only where none of that helps is the whole object replaced.

use std::collections::HashMap;

use super::undo::undo;
use crate::schema::definitions::{ByObject, Comparison};
use crate::schema::script::{Address, DumpEntry, Step};
use crate::schema::statements::{Backslash, split};

/// The first words of the statements that can be run on an object which is there already.
const SETTERS: [&str; 5] = ["ALTER ", "COMMENT ", "GRANT ", "REVOKE ", "SECURITY "];
const REPLACEABLE: [&str; 4] = ["FUNCTION ", "PROCEDURE ", "AGGREGATE ", "VIEW "];

pub(super) enum Action<'a> {
    Make(&'a DumpEntry),
    /// Runs statements that drop nothing. If they fail, the object at `otherwise` is replaced.
    Amend {
        steps: Vec<Step>,
        otherwise: Option<Address>,
    },
    /// Drops an object or a part of one. What that takes along is made again, as the primary has it.
    Replace {
        address: Address,
        /// For a part, the primary's.
        successor: Option<&'a DumpEntry>,
    },
    /// There is no statement for it.
    Impossible,
}

/// In this order, so that names are free before they are needed, and objects are there before their dependents.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    DropParts,
    Make,
    Replace,
    DropObjects,
}

pub(super) struct Planner<'a> {
    comparison: &'a Comparison<'a, 'a>,
    theirs: ByObject<'a>,
    ours: ByObject<'a>,
}

/// The object whose partition an entry attaches.
fn parent(entry: &DumpEntry) -> Option<String> {
    let text = entry.statements.first();
    let text = text.filter(|_| entry.title.starts_with("table attach "))?;
    let statement = split(text, Backslash::Plain)?.pop()?;
    let at = statement.position_of_pair("ATTACH", "PARTITION")?;
    let name = statement
        .split_before(at)
        .0
        .strip_prefix("ALTER TABLE ONLY ")?;
    Some(format!("table {}", name.trim_end()))
}

/// A dump attaches partitions before there is any index. A parent that has indexes already would give its new
/// partition some under other names, so then the partition's own come first.
pub(super) fn attach_late<T>(
    items: &mut [T],
    entry: impl Fn(&T) -> Option<&DumpEntry>,
    is_there: impl Fn(&str) -> bool,
) {
    let attaches = |entry: &DumpEntry| parent(entry).is_some_and(|parent| is_there(&parent));
    if !items.iter().filter_map(&entry).any(attaches) {
        return;
    }
    items.sort_by_cached_key(|item| match entry(item) {
        Some(entry) if attaches(entry) => 1,
        Some(entry) if entry.title.starts_with("index attach ") => 2,
        _ => 0,
    });
}

impl<'a> Planner<'a> {
    pub(super) fn new(comparison: &'a Comparison<'a, 'a>) -> Self {
        Self {
            theirs: comparison.primary.by_object(),
            ours: comparison.backup.by_object(),
            comparison,
        }
    }

    /// `objects` are those that differ, each with whether amending it has been of no use.
    pub(super) fn plan(&self, objects: &HashMap<&'a str, bool>) -> Vec<(&'a str, Action<'a>)> {
        let place = |entries: &'a [DumpEntry], entry: &DumpEntry| entries.element_offset(entry);
        let primarys = &self.comparison.primary.entries;
        let backups = &self.comparison.backup.entries;
        let mut planned = Vec::new();
        for (&object, &must_replace) in objects {
            let theirs = self.theirs.get(object).map_or(&[][..], Vec::as_slice);
            let ours = self.ours.get(object).map_or(&[][..], Vec::as_slice);
            let whole = ours.iter().filter(|entry| !entry.facts.is_part);
            let whole = whole
                .filter_map(|entry| Some((entry.address?, *entry)))
                .next();
            let may_amend = whole.is_none() || !(must_replace || theirs.is_empty());
            let amended = may_amend.then(|| self.amend(theirs, ours, whole.map(|it| it.0)));
            let replace = |address| Action::Replace {
                address,
                successor: None,
            };
            let actions = match (amended.flatten(), whole, theirs.first()) {
                (Some(actions), ..) => actions,
                (None, Some((address, _)), Some(first)) => {
                    vec![(Phase::Replace, *first, replace(address))]
                }
                (None, Some((address, own)), None) => {
                    vec![(Phase::DropObjects, own, replace(address))]
                }
                (None, None, _) => vec![(Phase::Replace, ours[0], Action::Impossible)],
            };
            for (phase, entry, action) in actions {
                // What is dropped goes in the reverse of the backup's order.
                let order = place(primarys, entry)
                    .or(place(backups, entry).map(|place| usize::MAX - place));
                planned.push((phase, order, object, action));
            }
        }
        planned.sort_by_key(|(phase, order, ..)| (*phase, *order));
        let making = planned.partition_point(|(phase, ..)| *phase < Phase::Make)
            ..planned.partition_point(|(phase, ..)| *phase <= Phase::Make);
        attach_late(
            &mut planned[making],
            |(.., action)| match action {
                Action::Make(entry) => Some(entry),
                _ => None,
            },
            |object| self.ours.contains_key(object),
        );
        let action = |(_, _, object, action)| (object, action);
        planned.into_iter().map(action).collect()
    }

    /// Entry by entry. `None` if only a replacement helps.
    fn amend(
        &self,
        theirs: &[&'a DumpEntry],
        ours: &[&'a DumpEntry],
        whole: Option<Address>,
    ) -> Option<Vec<(Phase, &'a DumpEntry, Action<'a>)>> {
        let mut unmatched = ours.to_vec();
        let mut actions = Vec::new();
        for &entry in theirs {
            match unmatched.iter().position(|own| own.title == entry.title) {
                None => actions.push((Phase::Make, entry, Action::Make(entry))),
                Some(place) => {
                    self.amend_entry(entry, unmatched.remove(place), whole, &mut actions)?
                }
            }
        }
        for own in unmatched {
            let action = match own.address.filter(|_| own.facts.is_part) {
                Some(address) => Action::Replace {
                    address,
                    successor: None,
                },
                None => amendment(own, undo(&own.statements)?, None),
            };
            actions.push((Phase::DropParts, own, action));
        }
        Some(actions)
    }

    fn amend_entry(
        &self,
        entry: &'a DumpEntry,
        own: &'a DumpEntry,
        whole: Option<Address>,
        actions: &mut Vec<(Phase, &'a DumpEntry, Action<'a>)>,
    ) -> Option<()> {
        let comparison = self.comparison;
        let [theirs, ours] = [entry, own].map(|entry| comparison.statements(entry));
        let mut lacking = comparison.without(&theirs, &ours);
        let mut extra = comparison.without(&ours, &theirs);
        if lacking.is_empty() && extra.is_empty() {
            return Some(());
        }
        let Some(address) = own.address else {
            actions.push((
                Phase::DropParts,
                own,
                amendment(own, undo(&own.statements)?, None),
            ));
            actions.push((Phase::Make, entry, Action::Make(entry)));
            return Some(());
        };
        let is_remade = !theirs.is_empty() && lacking.first() == theirs.first();
        let in_place = theirs
            .first()
            .filter(|_| is_remade)
            .and_then(|first| in_place(first));
        if in_place.is_some() {
            lacking.remove(0);
            extra.retain(|statement| Some(statement) != ours.first());
        }
        let is_setter = |text: &String| SETTERS.iter().any(|words| text.starts_with(words));
        let can_set = lacking.iter().all(is_setter) && !(is_remade && own.facts.is_part);
        let action = match undo(&extra).filter(|_| can_set) {
            Some(undone) => {
                let otherwise = whole.filter(|_| in_place.is_some());
                let statements = in_place.into_iter().chain(undone).chain(lacking);
                amendment(entry, statements.collect(), otherwise)
            }
            None if own.facts.is_part => Action::Replace {
                address,
                successor: Some(entry),
            },
            None => return None,
        };
        actions.push((Phase::Make, entry, action));
        Some(())
    }
}

fn amendment<'a>(
    entry: &DumpEntry,
    statements: Vec<String>,
    otherwise: Option<Address>,
) -> Action<'a> {
    let steps = statements.iter().filter_map(|text| entry.step_of(text));
    Action::Amend {
        steps: steps.collect(),
        otherwise,
    }
}

/// The form of a `CREATE` that leaves the object's dependents as they are, if it has one.
fn in_place(create: &str) -> Option<String> {
    if create.starts_with("CREATE OR REPLACE VIEW ") {
        return Some(create.into());
    }
    if let Some(rest) = create.strip_prefix("CREATE EXTENSION IF NOT EXISTS ") {
        let (name, _) = rest.split_once(" WITH SCHEMA ")?;
        let (_, version) = rest.rsplit_once(" VERSION ")?;
        return Some(format!("ALTER EXTENSION {name} UPDATE TO {version}"));
    }
    let rest = create.strip_prefix("CREATE ")?;
    (REPLACEABLE.iter().any(|kind| rest.starts_with(kind)))
        .then(|| format!("CREATE OR REPLACE {rest}"))
}
