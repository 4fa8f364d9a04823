//! A schema as the entries of its dump, which a backup restores and compares.
//!
//! A schema may hold text that UTF-8 lacks. So its text is *raw* here: each `char` is one byte of the
//! database's encoding. Every encoding that a server can have leaves ASCII as it is.

use std::collections::{BTreeSet, HashMap, HashSet};

use serde::{Deserialize, Serialize};
use twinlog_journal::ObjectId;

use super::statements::{Backslash, Statement, split, split_at_comments};
use crate::Result;
use crate::client::{Connection, bind, literal, number_array};
use crate::error::protocol;

pub(crate) fn raw(bytes: &[u8]) -> String {
    bytes.iter().copied().map(char::from).collect()
}

pub(crate) fn bytes_of(raw: &str) -> Vec<u8> {
    raw.chars().map(|character| character as u8).collect()
}

/// The JSON value of an ASCII query, with its text raw.
pub(crate) fn raw_json<T: serde::de::DeserializeOwned>(
    connection: &mut Connection,
    query: &str,
) -> Result<T> {
    let own = connection.string("SHOW client_encoding")?;
    let server = connection.string("SHOW server_encoding")?;
    let answer = connection.query(&format!(
        "SET LOCAL client_encoding = '{server}'; {query}; SET LOCAL client_encoding = '{own}'"
    ))?;
    let json = answer.rows.last().and_then(|row| row.first()?.as_deref());
    serde_json::from_str(&raw(json.unwrap_or(b"null"))).map_err(protocol)
}

/// The oids of a catalog and of a row in it, on the server that was dumped.
pub(crate) type Address = (u32, u32);

/// One object, or one part of one.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct DumpEntry {
    /// What it is or is a part of, by its kind and its name.
    pub(crate) object: String,
    /// Tells it from that object's other entries.
    pub(crate) title: String,
    /// Absent for what cannot be dropped, such as a comment or rights.
    pub(crate) address: Option<Address>,
    /// Each without its semicolon.
    pub(crate) statements: Vec<String>,
    /// As SQL writes it.
    pub(crate) tablespace: Option<String>,
    pub(crate) facts: DumpFacts,
}

/// What a dump leaves out.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct DumpFacts {
    object: Option<String>,
    /// The oid of that object, if it is a relation.
    pub(crate) relation: Option<ObjectId>,
    /// It can be dropped and made anew by itself, as an index can.
    pub(crate) is_part: bool,
    /// It was dropped during the dump.
    is_gone: bool,
    /// It is a backup's own, and did not come from the primary.
    pub(crate) is_own: bool,
    /// For an inheritance child, makes a parent that puts its columns in their order.
    pub(super) scaffold: Option<String>,
    pub(crate) sequel: Option<String>,
    /// For an enum, gives its values their oids.
    pub(super) numbering: Option<String>,
    /// Those oids decide which partition a row is in.
    pub(super) is_hashed: bool,
    /// Of an extension.
    version: Option<String>,
    /// For a foreign key, its table if that is partitioned.
    partitioned: Option<String>,
}

/// The comment lines with which `pg_dump --verbose` begins an entry.
struct Heading<'a> {
    number: &'a str,
    /// Both are 0 for what is not an object, such as a comment.
    catalog: u32,
    oid: u32,
    /// The number of the first entry that it depends on.
    dependency: Option<&'a str>,
    name: &'a str,
    kind: &'a str,
    schema: &'a str,
    has_tablespace: bool,
}

impl<'a> Heading<'a> {
    /// A name can imitate the fields that follow it, so nothing that matters for safety is taken from those.
    fn parse(entry: &'a str) -> Option<Self> {
        let mut lines = entry.lines();
        let (number, id) = lines
            .next()?
            .strip_prefix("-- TOC entry ")?
            .split_once(" (class ")?;
        let (catalog, oid) = id.strip_suffix(')')?.split_once(" OID ")?;
        let mut line = lines.next()?;
        let dependencies = line.strip_prefix("-- Dependencies: ");
        if dependencies.is_some() {
            line = lines.next()?;
        }
        let (name, rest) = line.strip_prefix("-- Name: ")?.rsplit_once("; Type: ")?;
        let (kind, rest) = rest.split_once("; Schema: ")?;
        let (schema, rest) = rest.rsplit_once("; Owner: ")?;
        Some(Self {
            number,
            catalog: catalog.parse().ok()?,
            oid: oid.parse().ok()?,
            dependency: dependencies.and_then(|all| all.split(' ').next()),
            has_tablespace: rest.contains("; Tablespace: "),
            name,
            kind,
            schema,
        })
    }
}

/// The settings that a dump changes between its entries.
#[derive(Default)]
struct Defaults {
    tablespace: Option<String>,
    access_method: Option<String>,
}

impl Defaults {
    /// False unless the statement is such a change.
    fn take(&mut self, statement: &str) -> bool {
        if let Some(name) = statement.strip_prefix("SET default_tablespace = ") {
            self.tablespace = (name != "''").then(|| name.to_owned());
        } else if let Some(name) = statement.strip_prefix("SET default_table_access_method = ") {
            self.access_method = (name != "heap").then(|| name.to_owned());
        } else {
            return false;
        }
        true
    }
}

/// `dump` is the output of `pg_dump --verbose`, and `connection` sees the same schema. The entries
/// of twinlog's own publications are left out.
pub(crate) fn entries(connection: &mut Connection, dump: Vec<u8>) -> Result<Vec<DumpEntry>> {
    let malformed = || protocol("a dump that twinlog cannot read");
    let dump = raw(&{ dump });
    let is_boundary = |comment: &str| {
        comment.starts_with("-- TOC entry ") || comment.starts_with("-- Completed on ")
    };
    let parts = split_at_comments(&dump, is_boundary).ok_or_else(malformed)?;
    let [preamble, bodies @ .., _ending] = &parts[..] else {
        return Err(malformed());
    };
    let headings: Option<Vec<_>> = bodies.iter().map(|body| Heading::parse(body)).collect();
    let headings = headings.ok_or_else(malformed)?;
    let facts = read_facts(connection, &headings)?;

    let mut defaults = Defaults::default();
    for line in preamble.lines() {
        defaults.take(line.trim_end_matches(';'));
    }
    // The places of the entries so far.
    let mut by_number = HashMap::<&str, usize>::new();
    let mut by_name = HashMap::<(&str, &str), usize>::new();
    let mut gone = HashSet::new();
    let mut entries = Vec::with_capacity(bodies.len() + 2);
    // No dump says whether this schema is there.
    let public =
        "SELECT to_json(ARRAY[tableoid, oid]::bigint[]) FROM pg_namespace WHERE nspname = 'public'";
    if let address @ Some(_) = connection.json(public)? {
        let entry = DumpEntry::beside_dump("schema public", vec!["CREATE SCHEMA public".into()]);
        entries.push(DumpEntry { address, ..entry });
    }
    for ((body, heading), mut facts) in bodies.iter().zip(&headings).zip(facts) {
        // What is no object belongs to the one that it depends on, or to the one that has its name.
        let name = (heading.schema, heading.name);
        let title = format!("{} {}", heading.kind.to_ascii_lowercase(), heading.name);
        let whole = (heading.dependency.and_then(|number| by_number.get(number)))
            .or_else(|| by_name.get(&name))
            .map(|&place| &entries[place]);
        let object = match (facts.object.take(), whole) {
            (Some(object), _) => object,
            (None, Some(whole)) if !facts.is_gone || facts.is_part => {
                facts.is_own = whole.facts.is_own;
                facts.relation = whole.facts.relation;
                whole.object.clone()
            }
            (None, _) if heading.schema == "-" => title.clone(),
            (None, _) => format!("{title} in {}", heading.schema),
        };
        if facts.is_gone {
            gone.insert(object.clone());
        }
        by_number.insert(heading.number, entries.len());
        by_name.entry(name).or_insert(entries.len());

        let tablespace = (defaults.tablespace.clone()).filter(|_| heading.has_tablespace);
        let mut statements = Vec::new();
        for statement in split(body, Backslash::Plain).ok_or_else(malformed)? {
            if !defaults.take(statement.text()) {
                statements.extend(amend(&statement, &facts, &defaults));
            }
        }
        let is_droppable = heading.oid != 0 && heading.kind != "DEFAULT ACL";
        entries.push(DumpEntry {
            address: is_droppable.then_some((heading.catalog, heading.oid)),
            object,
            title,
            statements,
            tablespace,
            facts,
        });
    }
    entries.retain(|DumpEntry { object, .. }| {
        !object.starts_with("publication twinlog_") && !gone.contains(object)
    });
    let rights = raw_json(connection, include_str!("../sql/language_rights.sql"))?;
    entries.push(DumpEntry::beside_dump("language sql", rights));
    Ok(entries)
}

fn read_facts(connection: &mut Connection, headings: &[Heading<'_>]) -> Result<Vec<DumpFacts>> {
    let catalogs = number_array(headings.iter().map(|heading| heading.catalog));
    let oids = number_array(headings.iter().map(|heading| heading.oid));
    let query = bind(include_str!("../sql/dump_facts.sql"), &[&catalogs, &oids]);
    let facts: Vec<DumpFacts> = raw_json(connection, &query)?;
    if facts.len() == headings.len() {
        Ok(facts)
    } else {
        Err(protocol("facts that do not fit the dump"))
    }
}

/// The statement as it stands by itself, whatever came before it in the dump.
fn amend(statement: &Statement, facts: &DumpFacts, defaults: &Defaults) -> Vec<String> {
    let text = statement.text();
    let is_stored = statement.word(0) == "CREATE"
        && (1..=2).any(|at| ["TABLE", "MATERIALIZED"].contains(&statement.word(at)))
        && statement.position_of_pair("PARTITION", "BY").is_none();
    match (&facts.version, &defaults.access_method) {
        (Some(version), _) if text.starts_with("CREATE EXTENSION ") => {
            vec![format!("{text} VERSION {}", literal(version))]
        }
        (_, Some(method)) if is_stored && statement.word(1) != "FOREIGN" => vec![
            format!("SET LOCAL default_table_access_method = {method}"),
            text.to_owned(),
            "SET LOCAL default_table_access_method = heap".to_owned(),
        ],
        _ => vec![text.to_owned()],
    }
}

/// Statements for `twinlog.restore`, which treats each by its kind.
#[derive(Clone)]
pub(crate) struct Step {
    pub(crate) kind: &'static str,
    pub(crate) sql: Vec<u8>,
}

impl DumpEntry {
    pub(crate) fn beside_dump(object: &str, statements: Vec<String>) -> Self {
        Self {
            object: object.into(),
            title: String::new(),
            address: None,
            statements,
            tablespace: None,
            facts: DumpFacts::default(),
        }
    }

    /// For a statement about this entry's object.
    pub(crate) fn step_of(&self, text: &str) -> Option<Step> {
        let (kind, sql) = self.step(&split(text, Backslash::Plain)?.pop()?);
        let sql = bytes_of(&sql);
        Some(Step { kind, sql })
    }

    /// An object whose tablespace is not among `tablespaces` is made in the database's own.
    pub(crate) fn steps(&self, tablespaces: &BTreeSet<String>) -> Vec<Step> {
        let other = |sql: &String| ("", sql.clone());
        let mut steps: Vec<_> = self.facts.scaffold.iter().map(other).collect();
        let tablespace = (self.tablespace.as_ref()).filter(|name| tablespaces.contains(*name));
        steps.extend(tablespace.map(|name| ("", format!("SET LOCAL default_tablespace = {name}"))));
        for text in &self.statements {
            let statement = split(text, Backslash::Plain).and_then(|mut all| all.pop());
            steps.extend(statement.map(|statement| self.step(&statement)));
        }
        steps.extend(tablespace.map(|_| ("", "SET LOCAL default_tablespace = ''".to_owned())));
        steps.extend(self.facts.sequel.iter().map(other));
        steps.extend(self.facts.numbering.iter().map(other));
        let step = |(kind, sql): (_, String)| Step {
            kind,
            sql: bytes_of(&sql),
        };
        steps.into_iter().map(step).collect()
    }

    fn step(&self, statement: &Statement) -> (&'static str, String) {
        let text = statement.text();
        if let Some(at) = statement.position_of_pair("ADD", "CONSTRAINT") {
            return self.constraint_step(statement, at);
        }
        // The fence lets only a superuser's session through.
        if let Some(role) = text.strip_prefix("SET SESSION AUTHORIZATION ") {
            return ("", format!("SET LOCAL ROLE {role}"));
        }
        let inherits = statement.position_of_pair("INHERITS", ")");
        match (statement.word(0), statement.word(1)) {
            ("RESET", "SESSION") => ("", "RESET ROLE".to_owned()),
            ("CREATE", "OR") if statement.word(3) == "FUNCTION" => ("FUNCTION", text.to_owned()),
            ("CREATE", "INDEX" | "UNIQUE") => ("INDEX", text.to_owned()),
            (_, "FUNCTION") => ("FUNCTION", text.to_owned()),
            (_, "DOMAIN") => ("DOMAIN", text.to_owned()),
            ("COMMENT", _) => ("COMMENT", text.to_owned()),
            ("CREATE", _) if let Some(at) = inherits.filter(|_| self.facts.scaffold.is_some()) => {
                let (before, after) = statement.split_before(at);
                let parents = after.replacen('(', "(twinlog.scaffold, ", 1);
                ("", format!("{before}{parents}"))
            }
            _ => ("", text.to_owned()),
        }
    }

    /// `at` is the place of `ADD CONSTRAINT`.
    fn constraint_step(&self, statement: &Statement, at: usize) -> (&'static str, String) {
        let text = statement.text();
        let kind = match statement.word(at + 3) {
            "CHECK" => "CHECK CONSTRAINT",
            "FOREIGN" => "",
            _ => return ("CONSTRAINT", text.to_owned()),
        };
        if text.ends_with(" NOT VALID") || text.ends_with(" NOT ENFORCED") {
            return (kind, text.to_owned());
        }
        let partitioned = self.facts.partitioned.as_deref();
        let sql = format!(
            "SELECT twinlog.add_constraint({}, {}, {})",
            literal(text),
            partitioned.map_or("NULL".into(), literal),
            literal(statement.split_before(at).1)
        );
        (kind, sql)
    }
}
