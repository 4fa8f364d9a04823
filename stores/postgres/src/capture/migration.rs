//! Turns the server's news of DDL and roles into entries, and has it send the roles when they change.

use std::collections::{HashMap, HashSet};

use serde::Deserialize;
use twinlog_journal::{CommitLsn, Cycle, ObjectId};

use super::message::News;
use super::state::Capture;
use crate::Result;
use crate::change::{RoleList, TableChange};
use crate::client::{Connection, Parameter};
use crate::schema::ddl::Ddl;
use crate::schema::statements::{Backslash, Statement, choose, split, split_context};

#[derive(Deserialize)]
struct StatementFacts {
    pid: i32,
    /// When its query began, in microseconds.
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
    /// Where in the WAL its first news is.
    position: Option<CommitLsn>,
    pub(crate) roles: Vec<blake3::Hash>,
    pub(crate) relations: HashSet<ObjectId>,
    /// A backup that rewrites a table may advance any sequence.
    pub(super) has_rewritten: bool,
}

impl Migration {
    pub(super) fn journal(
        &mut self,
        capture: &Capture,
        cycle: Cycle,
        position: CommitLsn,
        news: News,
    ) {
        self.position.get_or_insert(position);
        let journal = |change: TableChange<'_>| capture.append(ObjectId(0), Some(cycle), &change);
        let mut journal_roles = |all: &str, list| {
            let is_current = list == RoleList::Current;
            self.roles.push(blake3::hash(all.as_bytes()));
            journal(TableChange::Roles { all, is_current });
        };
        let ddl = match news {
            News::Roles { roles } => return journal_roles(&roles, RoleList::Current),
            News::Statement {
                source,
                facts,
                roles,
            } => {
                if let Some(roles) = roles {
                    journal_roles(&roles, RoleList::Partial);
                }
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
        let facts: StatementFacts = serde_json::from_str(json).ok()?;
        let mut ddl: Ddl = serde_json::from_str(json).ok()?;
        self.relations
            .extend(ddl.relations.iter().map(|relation| relation.id));
        self.first.get_or_insert((facts.pid, facts.began));
        self.has_rewritten |= ddl.relations.iter().any(|relation| relation.is_rewritten);
        if let Some(source) = source {
            let escapes = match ddl.settings.get("standard_conforming_strings") {
                Some(setting) if setting == "off" => Backslash::Escapes,
                _ => Backslash::Plain,
            };
            let all = if facts.is_nested {
                split_context(source, escapes)
            } else {
                split(source, escapes)
            };
            self.sources
                .insert(facts.run.clone(), all.unwrap_or_default());
        }
        let ordinal = facts.ordinal.unwrap_or(0);
        let chosen = || choose(self.sources.get(&facts.run)?, ordinal, &ddl.tag);
        if let Some(statement) = facts.generated.or_else(chosen) {
            ddl.statement = match facts.sequel {
                Some(sequel) => format!("{statement}; {sequel}"),
                None => statement,
            };
        }
        Some(ddl)
    }
}

/// Finds statements that ran before another session's were committed, and are replayed after
/// those. A name in one may then mean another object.
#[derive(Default)]
pub(crate) struct Overlaps {
    /// The last session that has committed DDL, and when.
    last: (i32, i64),
    /// When any other last did.
    other: i64,
    /// The commits up to here went to an earlier daemon, and any of them may have had DDL.
    unknown_until: Option<CommitLsn>,
}

impl Overlaps {
    pub(super) fn begin_at(&mut self, position: CommitLsn) {
        self.unknown_until.get_or_insert(position);
    }

    pub(crate) fn note(&mut self, migration: &Migration, committed: i64) -> bool {
        let Some((pid, began)) = migration.first else {
            return false;
        };
        if self.last.0 != pid {
            self.other = self.last.1;
        }
        self.last = (pid, committed);
        began < self.other || migration.position < self.unknown_until
    }
}

pub(crate) fn read_roles(connection: &mut Connection) -> Result<String> {
    connection.string("SELECT twinlog.roles()")
}

/// They go through the stream, and so keep their place among the statements that rely on them.
pub(crate) fn send_roles(capture: &Capture, connection: &mut Connection) -> Result<()> {
    let roles = read_roles(connection)?;
    let digest = Some(blake3::hash(roles.as_bytes()));
    if std::mem::replace(&mut capture.flow.lock().roles, digest) != digest {
        let sent = connection.execute(
            "SELECT twinlog.tell(json_build_object('kind', 'roles', 'roles', $1::text))",
            &[Parameter::text(&roles)],
        );
        sent.inspect_err(|_| capture.flow.lock().roles = None)?;
    }
    Ok(())
}
