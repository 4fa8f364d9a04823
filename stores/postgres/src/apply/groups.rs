//! What the groups on one backup database know of each other.
//!
//! Each statement is in the journal of every group, and the rows of two groups have no common order. So a
//! statement is replayed by the group that carries the tables which it is about, in its place among their
//! rows. One that is about no group's table falls to the *keeper*, which also follows the roles, carries
//! the materialized views, and repairs the definitions.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use twinlog_journal::CommitLsn;
use twinlog_replicator::StoreGroup;

use super::state::BackupGroup;
use crate::Result;
use crate::catalog::{Table, own_name};
use crate::client::{Connection, literal};
use crate::options::GroupOptions;
use crate::schema::ddl::Ddl;

/// How long a group's rows wait for another group's statements. After that, what needs those is repaired.
const LONGEST_WAIT: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(2);

pub(crate) struct DatabaseGroups {
    /// Held by the one group that is repairing the definitions, or is pairing its tables with them.
    pub(crate) mending: Mutex<()>,
    /// Some group calls procedures, which may write to any of the tables.
    pub(crate) has_procedures: bool,
    /// The names of those that journal changes.
    journaling: Vec<String>,
    pub(crate) keeper: String,
}

/// The tables that other groups still apply changes to on this backup, by name, each with its group. A copy of one would
/// be overwritten. A primary names the entry to wait for only if the table has moved since that node took over.
pub(crate) struct OthersTables(HashMap<String, String>);

impl OthersTables {
    pub(crate) fn of(backup: &BackupGroup) -> Self {
        let mut tables = HashMap::new();
        for other in backup.others() {
            for (_, table) in other.view().member_tables() {
                tables.insert(table.sql_name.clone(), other.group.name.clone());
            }
        }
        Self(tables)
    }

    /// Why the table cannot be copied yet.
    pub(crate) fn obstacle(&self, table: &Table) -> Option<String> {
        let group = self.0.get(&table.sql_name)?;
        Some(format!(
            "group {group} has yet to apply the end of its journaling there"
        ))
    }
}

impl DatabaseGroups {
    pub(crate) fn new(groups: &[StoreGroup], options: &[GroupOptions]) -> Self {
        let journals = |group: &&StoreGroup| group.capture.journals_changes();
        let calls_procedures = |(group, options): (&StoreGroup, &GroupOptions)| {
            journals(&group) && !options.procedures.is_empty()
        };
        let journaling = groups.iter().filter(journals);
        Self {
            mending: Mutex::default(),
            has_procedures: groups.iter().zip(options).any(calls_procedures),
            keeper: journaling.clone().next().unwrap_or(&groups[0]).name.clone(),
            journaling: journaling.map(|group| group.name.clone()).collect(),
        }
    }

    pub(crate) fn has_journal(&self) -> bool {
        !self.journaling.is_empty()
    }

    /// The group that replays a statement. None can if it is about the tables of several.
    pub(super) fn replayer(&self, ddl: &Ddl) -> Option<&str> {
        let carries = |group: &&String| ddl.carriers.contains(&own_name(group));
        match self.journaling.iter().filter(carries).collect::<Vec<_>>()[..] {
            [] => Some(&self.keeper),
            [only] => Some(only),
            _ => None,
        }
    }
}

/// Whether a group has yet to apply the commit `lsn`. One that has no copy awaits none.
pub(crate) fn is_behind(connection: &mut Connection, group: &str, lsn: CommitLsn) -> Result<bool> {
    connection.exists(&format!(
        "SELECT 1 FROM information_schema.twinlog_applied WHERE group_name = {} HAVING max(level) - '0/0' < {}",
        literal(group),
        lsn.0
    ))
}

/// Keeps one group's statements in step with the others'.
#[derive(Default)]
pub(crate) struct Turns {
    /// The last commit with DDL that the group has come to.
    pub(crate) last: CommitLsn,
    /// The commit that each other group was waited for in vain. It is not waited for again until it has that.
    missed: BTreeMap<String, CommitLsn>,
}

impl Turns {
    /// Waits until the others have replayed all earlier statements, and the keeper those of this commit too.
    pub(crate) fn wait(
        &mut self,
        groups: &DatabaseGroups,
        own: &str,
        connection: &mut Connection,
        lsn: CommitLsn,
    ) -> Result<()> {
        let began = Instant::now();
        // After a recovery the same commit may come again.
        let earlier = if self.last < lsn {
            self.last
        } else {
            CommitLsn::default()
        };
        self.last = lsn;
        for other in groups.journaling.iter().filter(|other| *other != own) {
            if let Some(&missed) = self.missed.get(other)
                && is_behind(connection, other, missed)?
            {
                continue;
            }
            let awaited = if *other == groups.keeper {
                lsn
            } else {
                earlier
            };
            while is_behind(connection, other, awaited)? {
                if began.elapsed() > LONGEST_WAIT {
                    self.missed.insert(other.clone(), awaited);
                    break;
                }
                std::thread::sleep(POLL);
            }
        }
        Ok(())
    }
}
