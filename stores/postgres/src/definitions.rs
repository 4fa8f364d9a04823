//! The definitions of all of a database's objects, and how two databases differ in them.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::client::Connection;

/// Each an object, and the gist of one of its lines.
pub(crate) type Gists = BTreeSet<(String, String)>;

#[derive(Serialize, Deserialize)]
pub(crate) struct Definitions {
    version: u32,
    /// The objects that a backup did not get from the primary.
    own: BTreeSet<String>,
    /// Each with its object, and whether all versions word it alike.
    lines: Vec<(String, String, bool)>,
}

pub(crate) struct Line<'a> {
    pub(crate) object: &'a str,
    pub(crate) text: &'a str,
    pub(crate) is_primarys: bool,
    /// Present for a line that holds an expression.
    gist: Option<String>,
}

/// An expression that has been dumped and restored can have other casts and parentheses.
fn gist(line: &str) -> String {
    let is_of_type = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || " _.[]".contains(c);
    let mut parts = line.split("::");
    let first = parts.next().into_iter();
    let rest = parts.map(|part| part.trim_start_matches(is_of_type));
    first
        .chain(rest)
        .flat_map(str::chars)
        .filter(|c| !"() \n".contains(*c))
        .collect()
}

impl Definitions {
    /// `None` if a migration is in the way. It must not be called within a transaction, which
    /// would keep its locks.
    pub(crate) fn read(connection: &mut Connection) -> Result<Option<Self>, Error> {
        match connection.json(concat!(
            "SET LOCAL lock_timeout = '200ms';",
            include_str!("sql/definitions.sql")
        )) {
            Err(error @ Error::Server { .. }) => {
                tracing::debug!("cannot read the schema: {error}");
                Ok(None)
            }
            read => read,
        }
    }

    /// Otherwise only names, columns, owners, rights and comments can be compared.
    pub(crate) fn is_of_same_version(&self, other: &Self) -> bool {
        self.version / 10_000 == other.version / 10_000
    }

    fn keyed(
        &self,
        is_primarys: bool,
        with_expressions: bool,
    ) -> BTreeMap<(&str, String), Line<'_>> {
        let lines = self
            .lines
            .iter()
            .filter(|(.., is_portable)| *is_portable || with_expressions);
        let keyed = lines.map(|(object, text, is_portable)| {
            let gist = (!is_portable).then(|| {
                if text.starts_with("CREATE OR REPLACE") {
                    text.clone()
                } else {
                    gist(text)
                }
            });
            (
                (&**object, gist.clone().unwrap_or(text.clone())),
                Line {
                    object,
                    text,
                    is_primarys,
                    gist,
                },
            )
        });
        keyed.collect()
    }

    /// The lines that only the primary, which is `self`, or only the backup has.
    pub(crate) fn differences<'a>(&'a self, backup: &'a Self, synonyms: &Gists) -> Vec<Line<'a>> {
        let with_expressions = self.is_of_same_version(backup);
        let (ours, mut theirs) = (
            self.keyed(true, with_expressions),
            backup.keyed(false, with_expressions),
        );
        let objects = BTreeSet::from_iter(ours.keys().map(|(object, _)| *object));
        let mut lines = Vec::from_iter(
            ours.into_iter()
                .filter_map(|(key, line)| theirs.remove(&key).is_none().then_some(line)),
        );
        lines.extend(
            theirs
                .into_values()
                .filter(|line| objects.contains(line.object) || !backup.own.contains(line.object)),
        );
        lines.retain(|line| line.synonym().is_none_or(|key| !synonyms.contains(&key)));
        lines
    }
}

impl Line<'_> {
    pub(crate) fn synonym(&self) -> Option<(String, String)> {
        Some((self.object.to_owned(), self.gist.clone()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_restored_expression_has_the_same_gist_and_another_one_has_not() {
        let made = "CHECK (((s)::text = ANY ((ARRAY['a'::character varying, 'b'::character \
                    varying])::text[])))";
        let restored = "CHECK (((s)::text = ANY (ARRAY[('a'::character varying)::text, \
                        ('b'::character varying)::text])))";
        assert_eq!(gist(made), gist(restored));
        assert_ne!(gist(made), gist(&made.replace("'b'", "'c'")));
    }
}
