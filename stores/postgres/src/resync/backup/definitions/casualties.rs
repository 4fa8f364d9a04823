//! Finds what the replacement of an object takes along, and what has to be made afterwards.

use std::collections::HashSet;

use serde::Deserialize;

use super::plan::attach_late;
use super::{Mender, Sight};
use crate::schema::script::{Address, DumpEntry};
use crate::{Error, Result};

/// The parts of other tables that are made again at once. They are quick to make, and some keep rows from readers.
const QUICK_PARTS: [&str; 5] = [
    "default ",
    "policy ",
    "trigger ",
    "rule ",
    "check constraint ",
];

/// As `twinlog.casualties` gives it.
#[derive(Deserialize)]
pub(super) struct Casualty {
    pub(super) address: Address,
    /// Its description, if it did not come from the primary.
    own: Option<String>,
    /// The name of a table or a materialized view.
    pub(super) table: Option<String>,
    pub(super) is_view: bool,
    /// Putting its rows back takes a while.
    is_large: bool,
    /// A foreign key or a serial column's sequence, which can be parted from its table beforehand.
    pub(super) is_tie: bool,
    pub(super) sequence: Option<String>,
    /// The tables that its loss keeps locked: a part's own, or a partition's siblings.
    neighbours: Vec<String>,
}

pub(super) struct Casualties<'a> {
    pub(super) all: Vec<Casualty>,
    /// The objects that go as a whole.
    pub(super) objects: HashSet<&'a str>,
    /// The entries of other objects that go, each by its object and its title.
    parts: HashSet<(&'a str, &'a str)>,
}

impl Mender<'_> {
    /// Fails if something would go that cannot be made again.
    pub(super) fn find_casualties<'a>(
        &mut self,
        sight: &Sight<'a>,
        address: Address,
    ) -> Result<Casualties<'a>> {
        let (catalog, oid) = address;
        let query = format!("SELECT twinlog.casualties({catalog}, {oid})");
        let all: Vec<Casualty> = self.trial(|connection| connection.list(&query))?;
        if let Some(own) = all.iter().find_map(|lost| lost.own.as_ref()) {
            return Err(Error::Failed(format!(
                "the {} did not come from the primary, and depends on what must be replaced; drop it on \
                 the backup, as docs/tables.md shows",
                own.escape_debug()
            )));
        }
        let addresses: HashSet<_> = all.iter().map(|lost| lost.address).collect();
        let is_lost = |own: &&DumpEntry| own.address.is_some_and(|it| addresses.contains(&it));
        let lost: Vec<_> = sight.backup.entries.iter().filter(is_lost).collect();
        let is_dumped = |own: &&DumpEntry| {
            (sight.primary.definitions.entries.iter()).any(|entry| entry.object == own.object)
        };
        if sight.is_partial && !lost.iter().all(is_dumped) {
            let reason = "what depends on it may be locked on the primary";
            return Err(Error::Failed(reason.into()));
        }
        let (parts, wholes): (Vec<_>, Vec<_>) = lost.into_iter().partition(|own| own.facts.is_part);
        let parts = parts.into_iter().filter(|own| own.address != Some(address));
        Ok(Casualties {
            all,
            objects: wholes.into_iter().map(|own| &*own.object).collect(),
            parts: parts.map(|own| (&*own.object, &*own.title)).collect(),
        })
    }
}

impl Casualties<'_> {
    /// Whether anything of another object than this one goes.
    pub(super) fn reach_past(&self, object: &str) -> bool {
        let of_parts = self.parts.iter().map(|(object, _)| object);
        (self.objects.iter().chain(of_parts)).any(|other| *other != object)
    }

    pub(super) fn sequences(&self) -> Vec<&str> {
        let names = self.all.iter().filter_map(|it| it.sequence.as_deref());
        names.collect()
    }

    /// The tables that must leave the stream, so that apply waits long for none.
    pub(super) fn locked_tables(&self, sight: &Sight<'_>) -> Vec<&str> {
        let is_refilled = |name: &String| sight.catalog.by_sql_name(name).is_some();
        let is_slow = (self.all.iter()).any(|it| it.is_large && it.table.iter().any(is_refilled));
        let mut names = Vec::new();
        for lost in &self.all {
            names.extend(lost.table.as_deref());
            names.extend((lost.neighbours.iter().filter(|_| is_slow)).map(String::as_str));
        }
        names
    }

    /// What takes their place, each with whether the replacement of `object` fails without it.
    pub(super) fn successors<'p>(
        &self,
        sight: &Sight<'p>,
        object: &str,
    ) -> Vec<(&'p DumpEntry, bool)> {
        let mut entries = Vec::new();
        for entry in &sight.primary.definitions.entries {
            let title = &*entry.title;
            if self.objects.contains(&*entry.object) {
                let is_whole = entry.address.is_some() && !entry.facts.is_part;
                let is_vital = entry.object == object || entry.object.starts_with("table ");
                // A foreign key would keep another table locked while the rows are put back.
                if !title.starts_with("fk constraint ") {
                    entries.push((entry, is_whole && is_vital));
                }
            } else if self.parts.contains(&(&*entry.object, title))
                && QUICK_PARTS.iter().any(|kind| title.starts_with(kind))
            {
                entries.push((entry, false));
            }
        }
        attach_late(
            &mut entries,
            |(entry, _)| Some(entry),
            |parent| !self.objects.contains(parent),
        );
        entries
    }
}
