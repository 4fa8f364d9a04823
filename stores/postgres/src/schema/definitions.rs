//! How two databases differ in their schemas, going by their dumps. It does no I/O.
//!
//! A dump names everything that a restore needs, so no kind of object can be forgotten. But an
//! expression that has been dumped and restored may be dumped in other words. The usual rewordings are
//! passed over, and a copy learns any others as synonyms.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::script::{DumpEntry, bytes_of};

const WITH_QUERIES: [&str; 7] = [
    "CREATE VIEW ",
    "CREATE OR REPLACE VIEW ",
    "CREATE MATERIALIZED VIEW ",
    "CREATE RULE ",
    "CREATE POLICY ",
    "CREATE FUNCTION ",
    "CREATE PROCEDURE ",
];

/// Each text, with a lesser one that means the same. All text here is raw, as in [`crate::schema::script`].
pub(crate) type Synonyms = BTreeMap<String, String>;

#[derive(Serialize, Deserialize)]
pub(crate) struct Definitions {
    /// As `server_version_num` has it.
    pub(crate) version: u32,
    pub(crate) entries: Vec<DumpEntry>,
    /// It lacks the relations that were locked, and whatever a dump leaves out with those.
    pub(crate) is_partial: bool,
}

impl Drop for Definitions {
    /// The next dump is read by another thread, which would not reuse this one's memory.
    fn drop(&mut self) {
        self.entries = Vec::new();
        twinlog_replicator::memory::give_back();
    }
}

/// The entries of each object, in their order.
pub(crate) type ByObject<'a> = BTreeMap<&'a str, Vec<&'a DumpEntry>>;

impl Definitions {
    pub(crate) fn by_object(&self) -> ByObject<'_> {
        let mut all = ByObject::new();
        for entry in &self.entries {
            all.entry(&entry.object).or_default().push(entry);
        }
        all
    }

    /// For people to read.
    pub(crate) fn script(&self) -> Vec<u8> {
        let statements = self.entries.iter().flat_map(|entry| &entry.statements);
        let terminated = |statement| bytes_of(&format!("{statement};\n\n"));
        statements.flat_map(terminated).collect()
    }
}

/// The statements of one object that only one side has.
#[derive(Hash)]
pub(crate) struct ObjectDiff<'a> {
    pub(crate) object: &'a str,
    /// Each is `None` if that side lacks the object.
    pub(crate) primarys: Option<Vec<String>>,
    pub(crate) backups: Option<Vec<String>>,
}

pub(crate) struct Comparison<'a, 's> {
    pub(crate) primary: &'a Definitions,
    pub(crate) backup: &'a Definitions,
    pub(crate) synonyms: &'s Synonyms,
    /// Those that the backup's server has. Placement in any other is no difference.
    pub(crate) tablespaces: &'s BTreeSet<String>,
}

impl<'a> Comparison<'a, '_> {
    pub(crate) fn differences(&self) -> Vec<ObjectDiff<'a>> {
        let statements = |entries: Vec<&DumpEntry>| -> Vec<_> {
            let each = entries.into_iter().map(|entry| self.statements(entry));
            each.flatten().collect()
        };
        let mut backups = self.backup.by_object();
        let mut found = Vec::new();
        for (object, theirs) in self.primary.by_object() {
            let theirs = statements(theirs);
            let Some(ours) = backups.remove(object).map(statements) else {
                found.push(ObjectDiff {
                    object,
                    primarys: Some(theirs),
                    backups: None,
                });
                continue;
            };
            let lacking = self.without(&theirs, &ours);
            let extra = self.without(&ours, &theirs);
            if !lacking.is_empty() || !extra.is_empty() {
                found.push(ObjectDiff {
                    object,
                    primarys: Some(lacking),
                    backups: Some(extra),
                });
            }
        }
        for entry in &self.backup.entries {
            if let Some(ours) = backups.remove(&*entry.object)
                && !entry.facts.is_own
            {
                found.push(ObjectDiff {
                    object: &entry.object,
                    primarys: None,
                    backups: Some(statements(ours)),
                });
            }
        }
        found
    }

    /// For objects that have just been made as the primary has them. An expression that differs then has only
    /// been reworded.
    pub(crate) fn rewordings(&self, differences: &[&ObjectDiff<'_>]) -> Synonyms {
        let mut found = Synonyms::new();
        let mut learn = |one: &str, other: &str| {
            if one != other {
                found.insert(one.max(other).to_owned(), one.min(other).to_owned());
            }
        };
        for unlike in differences {
            let [theirs, ours] =
                [&unlike.primarys, &unlike.backups].map(|all| all.as_deref().unwrap_or_default());
            if theirs.len() != ours.len() {
                continue;
            }
            for (theirs, ours) in theirs.iter().zip(ours) {
                if !may_have_expression(theirs) {
                    continue;
                }
                let [theirs, ours] = [theirs, ours].map(|statement| self.meaning(statement));
                if theirs.lines().count() == ours.lines().count() {
                    let lines = theirs.lines().zip(ours.lines());
                    lines.for_each(|(one, other)| learn(one, other));
                } else {
                    learn(&theirs, &ours);
                }
            }
        }
        found
    }

    /// All that is compared of an entry.
    pub(crate) fn statements(&self, entry: &DumpEntry) -> Vec<String> {
        let facts = &entry.facts;
        let mut statements = entry.statements.clone();
        if let Some(name) = (entry.tablespace.as_ref()).filter(|it| self.tablespaces.contains(*it))
            && let Some(first) = statements.first_mut()
        {
            *first += &format!("\nTABLESPACE {name}");
        }
        statements.extend(facts.scaffold.iter().chain(&facts.sequel).cloned());
        if facts.is_hashed {
            statements.extend(facts.numbering.clone());
        }
        statements
    }

    /// Those of `statements` that mean none of `others`.
    pub(crate) fn without(&self, statements: &[String], others: &[String]) -> Vec<String> {
        if statements == others {
            return Vec::new();
        }
        let mut others: BTreeSet<_> = others.iter().map(|other| self.meaning(other)).collect();
        // A statement that means nothing needs no counterpart.
        others.insert(String::new());
        let is_missing = |statement: &&String| !others.contains(&self.meaning(statement));
        statements.iter().filter(is_missing).cloned().collect()
    }

    /// The same for two statements that differ only in their wording.
    pub(super) fn meaning(&self, statement: &str) -> String {
        let is_across_versions = self.primary.version / 10_000 != self.backup.version / 10_000;
        let is_reworded = may_have_expression(statement) && !has_quoted_body(statement);
        let statement = if is_across_versions {
            as_any_version_has_it(statement)
        } else {
            statement.to_owned()
        };
        let lines: Vec<_> = (statement.lines())
            .map(|line| match line.trim_end_matches(',') {
                _ if !is_reworded => line.to_owned(),
                line if is_across_versions => without_casts(line),
                // A restore moves the cast of an array to its elements, and flattens nested conditions.
                line if line.contains("ARRAY[") => without_casts(line),
                line if line.contains(" AND ") || line.contains(" OR ") => {
                    line.replace(['(', ')'], "")
                }
                line => line.to_owned(),
            })
            .map(|line| self.least_synonym(line))
            .collect();
        self.least_synonym(lines.join("\n"))
    }

    fn least_synonym(&self, mut text: String) -> String {
        while let Some(lesser) = self.synonyms.get(&text).filter(|lesser| **lesser < text) {
            text.clone_from(lesser);
        }
        text
    }
}

fn may_have_expression(statement: &str) -> bool {
    (statement.starts_with("CREATE ") || statement.starts_with("ALTER "))
        && !statement.starts_with("CREATE EXTENSION ")
}

/// A dump has such a body exactly as it was given.
fn has_quoted_body(statement: &str) -> bool {
    (statement.starts_with("CREATE FUNCTION ") || statement.starts_with("CREATE PROCEDURE "))
        && statement.contains("\n    AS $")
}

/// Also without parentheses and spaces.
fn without_casts(line: &str) -> String {
    let is_of_type = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || " _.[]".contains(c);
    let mut parts = line.split("::");
    let first = parts.next().into_iter();
    let rest = parts.map(|part| part.trim_start_matches(is_of_type));
    first
        .chain(rest)
        .flat_map(str::chars)
        .filter(|c| !"() ".contains(*c))
        .collect()
}

/// Takes out what only some versions write, and the queries that each words in its own way.
fn as_any_version_has_it(statement: &str) -> String {
    let begins = |all: &[&str]| all.iter().any(|words| statement.starts_with(words));
    if begins(&["GRANT ", "REVOKE ", "ALTER DEFAULT PRIVILEGES "]) {
        let all_but_maintain = "SELECT,INSERT,REFERENCES,DELETE,TRIGGER,TRUNCATE,UPDATE";
        let statement = statement.replace("MAINTAIN,", "").replace(",MAINTAIN", "");
        return statement.replace(all_but_maintain, "ALL");
    }
    if begins(&WITH_QUERIES) && !has_quoted_body(statement) {
        let ends = ["\n", " USING (", " WITH CHECK ("].map(|end| statement.find(end));
        return statement[..ends.into_iter().flatten().min().unwrap_or(statement.len())].to_owned();
    }
    for kind in ["VIEW", "MATERIALIZED VIEW", "SEQUENCE"] {
        if let Some(rest) = statement.strip_prefix(&format!("ALTER {kind} ")) {
            return format!("ALTER TABLE {rest}");
        }
    }
    // From version 18 on, NOT NULL is a constraint, which has a name and may stand by itself.
    if begins(&["ALTER TABLE ONLY "]) && statement.ends_with(" SET NOT NULL") {
        return String::new();
    }
    if !begins(&["CREATE TABLE ", "CREATE UNLOGGED TABLE "]) {
        return statement.to_owned();
    }
    let unnamed = |line: &str| {
        let (column, constraint) = line.split_once(" CONSTRAINT ")?;
        let (_, rest) = constraint.split_once(" NOT NULL")?;
        (!rest.contains(')')).then(|| format!("{column} NOT NULL{rest}"))
    };
    let lines = (statement.lines()).map(|line| unnamed(line).unwrap_or_else(|| line.to_owned()));
    let lines: Vec<_> = lines
        .filter(|line| !line.trim_start().starts_with("NOT NULL "))
        .collect();
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn side(version: u32, statement: &str) -> Definitions {
        let entry = DumpEntry::beside_dump("table public.t", vec![statement.into()]);
        Definitions {
            version,
            entries: vec![entry],
            is_partial: false,
        }
    }

    /// Whether they are alike, and what a copy would learn.
    fn compare(
        primary: &Definitions,
        backup: &Definitions,
        synonyms: &Synonyms,
    ) -> (bool, Synonyms) {
        let comparison = Comparison {
            primary,
            backup,
            synonyms,
            tablespaces: &BTreeSet::new(),
        };
        let differences = comparison.differences();
        (
            differences.is_empty(),
            comparison.rewordings(&differences.iter().collect::<Vec<_>>()),
        )
    }

    fn are_alike(one: &str, other: &str) -> bool {
        compare(&side(150_000, one), &side(150_000, other), &Synonyms::new()).0
    }

    #[test]
    fn a_restored_expression_is_alike_and_another_one_is_not() {
        let made = "ALTER TABLE t ADD CHECK (((s)::text = ANY ((ARRAY['a'::character varying, \
                    'b'::character varying])::text[])))";
        let restored = "ALTER TABLE t ADD CHECK (((s)::text = ANY (ARRAY[('a'::character \
                        varying)::text, ('b'::character varying)::text])))";
        assert!(are_alike(made, restored));
        assert!(!are_alike(made, &made.replace("'b'", "'c'")));
        assert!(!are_alike(
            "CREATE VIEW v AS SELECT ((a + b) * c)",
            "CREATE VIEW v AS SELECT (a + (b * c))"
        ));
        assert!(!are_alike(
            "CREATE TABLE t (\na int,\nb int\n)",
            "CREATE TABLE t (\nb int,\na int\n)"
        ));
    }

    #[test]
    fn a_learnt_rewording_holds_both_ways_and_when_the_rest_has_changed() {
        let view = |value: &str, more: &str| {
            side(150_000, &format!("CREATE VIEW v AS\nSELECT {value}{more}"))
        };
        let (is_alike, learnt) =
            compare(&view("NULL", ""), &view("NULL::text", ""), &Synonyms::new());
        assert!(!is_alike);
        assert!(compare(&view("NULL::text", ",\n1"), &view("NULL", ",\n1"), &learnt).0);
        assert!(!compare(&view("NULL", ",\n1"), &view("NULL::text", ",\n2"), &learnt).0);
    }

    #[test]
    fn across_versions_wording_is_passed_over_and_a_column_is_not() {
        let table = "CREATE TABLE t (\n    a integer NOT NULL\n)";
        for (older, newer, expected) in [
            (
                "CREATE VIEW v AS\n SELECT \"T\".a",
                "CREATE VIEW v AS\n SELECT a",
                true,
            ),
            (
                table,
                "CREATE TABLE t (\n    a integer CONSTRAINT t_b_not_null NOT NULL,\n    NOT NULL id\n)",
                true,
            ),
            (table, "CREATE TABLE t (\n    a integer\n)", false),
            (
                "GRANT ALL ON TABLE t TO r",
                "GRANT SELECT,INSERT,REFERENCES,DELETE,TRIGGER,TRUNCATE,UPDATE ON TABLE t TO r",
                true,
            ),
        ] {
            let found = compare(
                &side(150_000, older),
                &side(180_000, newer),
                &Synonyms::new(),
            );
            assert_eq!(found.0, expected, "{newer}");
        }
    }
}
