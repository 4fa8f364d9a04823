//! Turns the server's news of DDL and roles into entries, and has it send the roles when they change.

use std::collections::{HashMap, HashSet};

use serde::Deserialize;
use twinlog_journal::{Cycle, ObjectId};

use super::message::News;
use super::state::Shared;
use super::stream::append;
use crate::Error;
use crate::change::TableChange;
use crate::client::{Connection, Parameter};
use crate::schema::ddl::Ddl;
use crate::schema::statements::{Statement, choose, split, split_context};

#[derive(Deserialize)]
struct Facts {
    pid: i32,
    /// When its query did, in microseconds.
    began: i64,
    /// Stands for the source, which a transaction sends only once.
    run: String,
    ordinal: Option<usize>,
    is_nested: bool,
    generated: Option<String>,
    /// A statement that must follow it on a backup.
    sequel: Option<String>,
}

/// What one transaction has done to the schema and the roles so far.
#[derive(Default)]
pub(crate) struct Migration {
    sources: HashMap<String, Vec<Statement>>,
    /// The session, and when its first statement began.
    first: Option<(i32, i64)>,
    pub(crate) roles: Vec<blake3::Hash>,
    pub(crate) relations: HashSet<ObjectId>,
    /// A backup that rewrites a table may advance any sequence.
    pub(crate) has_rewritten: bool,
}

impl Migration {
    pub(crate) fn journal(&mut self, shared: &Shared, cycle: Cycle, news: News) {
        let journal = |change: TableChange<'_>| append(shared, ObjectId(0), Some(cycle), &change);
        let mut journal_roles = |all: &str, is_current| {
            self.roles.push(blake3::hash(all.as_bytes()));
            journal(TableChange::Roles { all, is_current });
        };
        let ddl = match news {
            News::Roles { roles } => return journal_roles(&roles, true),
            News::Statement {
                source,
                facts,
                roles,
            } => {
                roles.inspect(|roles| journal_roles(roles, false));
                self.read(source.as_deref(), &facts)
            }
            _ => None,
        };
        match ddl.and_then(|ddl| serde_json::to_string(&ddl).ok()) {
            Some(json) => journal(TableChange::Ddl(&json)),
            None => {
                self.has_rewritten = true;
                journal(TableChange::Schema);
            }
        }
    }

    fn read(&mut self, source: Option<&str>, json: &str) -> Option<Ddl> {
        let (facts, mut ddl): (Facts, Ddl) = serde_json::from_str(json)
            .ok()
            .zip(serde_json::from_str(json).ok())?;
        self.relations
            .extend(ddl.relations.iter().map(|relation| relation.id));
        self.first.get_or_insert((facts.pid, facts.began));
        self.has_rewritten |= ddl.relations.iter().any(|relation| relation.is_rewritten);
        if let Some(source) = source {
            let escapes = ddl
                .settings
                .get("standard_conforming_strings")
                .is_some_and(|setting| setting == "off");
            let all = if facts.is_nested {
                split_context(source, escapes)
            } else {
                split(source, escapes)
            };
            self.sources
                .insert(facts.run.clone(), all.unwrap_or_default());
        }
        let chosen = || {
            choose(
                self.sources.get(&facts.run)?,
                facts.ordinal.unwrap_or(0),
                &ddl.tag,
            )
        };
        ddl.statement = facts.generated.or_else(chosen)?;
        ddl.statement
            .extend(facts.sequel.map(|sequel| format!("; {sequel}")));
        Some(ddl)
    }
}

/// Finds statements that ran before another session's were committed, and are replayed after
/// those. A name in one may then mean another object.
pub(crate) struct Overlaps {
    /// The last session that has committed DDL, and when.
    last: (i32, i64),
    /// When any other last did.
    other: i64,
}

impl Overlaps {
    /// What was committed before the stream began is not known.
    pub(crate) fn new(connection: &mut Connection) -> Result<Self, Error> {
        let now = connection.json("SELECT twinlog.microseconds(now())")?;
        Ok(Self {
            last: (0, now),
            other: now,
        })
    }

    pub(crate) fn note(&mut self, migration: &Migration, committed: i64) -> bool {
        let Some((pid, began)) = migration.first else {
            return false;
        };
        if self.last.0 != pid {
            self.other = self.last.1;
        }
        self.last = (pid, committed);
        began < self.other
    }
}

pub(crate) fn read_roles(connection: &mut Connection) -> Result<String, Error> {
    Ok(connection
        .text("SELECT twinlog.roles()")?
        .unwrap_or_default())
}

/// They go through the stream, and so keep their place among the statements that rely on them.
pub(crate) fn send_roles(shared: &Shared, connection: &mut Connection) -> Result<(), Error> {
    let roles = read_roles(connection)?;
    let digest = Some(blake3::hash(roles.as_bytes()));
    if std::mem::replace(&mut shared.flow.lock().roles, digest) != digest {
        let told = connection.execute(
            "SELECT twinlog.tell(json_build_object('kind', 'roles', 'roles', $1::text))",
            &[Parameter::Value(Some(roles.as_bytes()))],
        );
        told.inspect_err(|_| shared.flow.lock().roles = None)?;
    }
    Ok(())
}
