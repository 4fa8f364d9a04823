//! Compares all of the backup's database but its rows with the primary's.

use std::collections::BTreeMap;
use std::time::Duration;

use twinlog_journal::ObjectId;
use twinlog_replicator::{DEFINITIONS, Difference, DifferenceKind, printable};

use super::TableVerifier;
use crate::apply::groups::is_behind;
use crate::apply::state::{BackupGroup, SessionKind};
use crate::capture::sequences::read_states;
use crate::change::SequenceState;
use crate::client::{Connection, Parameter};
use crate::dialogue::{Description, Question, ToPrimary, receive_parts};
use crate::resync::backup::database;
use crate::resync::backup::definitions::pairing::is_paired;
use crate::resync::backup::definitions::{own_definitions, synonyms_with};
use crate::resync::backup::tables::ask;
use crate::schema::definitions::{Comparison, Definitions, ObjectDiff};
use crate::schema::script::bytes_of;
use crate::{Error, Result};

const BETWEEN_TRIES: Duration = Duration::from_millis(200);
/// These bound the diff of one object.
const MOST_LINES: usize = 12;
const LONGEST_LINE: usize = 200;

#[derive(Default)]
pub(super) struct Findings {
    pub(super) differences: Vec<Difference>,
    /// A repair has work to do that is no finding: it is named as unprotected, or is only in the group's catalog.
    pub(super) has_chores: bool,
}

/// Both nodes' answers to one question.
pub(super) struct Sides {
    pub(super) theirs: Description,
    /// Only the keeper has a schema to compare.
    pub(super) ours: Option<Definitions>,
    /// By their names in SQL.
    pub(super) sequences: BTreeMap<String, SequenceState>,
    /// A table is locked on the primary, or another group has statements to replay.
    pub(super) is_partial: bool,
    pub(super) is_another_group_behind: bool,
}

impl TableVerifier {
    /// `None` if a migration was in the way.
    pub(super) fn read_sides(
        &self,
        connection: &mut Connection,
        is_for_repair: bool,
    ) -> Result<Option<Sides>> {
        let backup = &*self.backup;
        let with_schema = backup.is_keeper();
        let mut channel = ask(
            &self.applier,
            Question::Definitions {
                with_schema,
                is_for_repair,
            },
        )?;
        let mut is_another_group_behind = false;
        for other in backup.others().filter(|_| with_schema) {
            let applier = other.applier()?;
            if applier
                .require_flowing()
                .and_then(|()| applier.catch_up())
                .is_err()
            {
                let last = backup.turns.lock().last;
                is_another_group_behind |= is_behind(connection, &other.group.name, last)?;
            }
        }
        let ours = with_schema.then(|| own_definitions(backup, connection));
        let sequences = read_sequences(connection)?;
        channel.send(&ToPrimary::DefinitionsRead)?;
        let answer: Result<Option<Description>, String> = receive_parts(&mut channel)?;
        let answer = answer.map_err(|reason| Error::Failed(format!("on the primary, {reason}")))?;
        // This side's failure counts only if no migration explains it.
        let Some(theirs) = answer.filter(|it| it.is_quiet || !matches!(ours, Some(Err(_)))) else {
            return Ok(None);
        };
        Ok(Some(Sides {
            is_partial: is_another_group_behind
                || theirs.schema.iter().any(|it| it.definitions.is_partial),
            is_another_group_behind,
            ours: ours.transpose()?,
            theirs,
            sequences,
        }))
    }

    /// `None` if a migration was in the way each time.
    pub(super) fn compare_schema(&self, tries: u32) -> Result<Option<Findings>> {
        let connection = &mut self.backup.connect_as(SessionKind::Audit)?;
        for _ in 0..tries {
            match self.read_sides(connection, false)? {
                Some(sides) if !sides.is_partial => {
                    return findings(&self.backup, connection, &sides).map(Some);
                }
                _ => std::thread::sleep(BETWEEN_TRIES),
            }
        }
        Ok(None)
    }
}

fn findings(backup: &BackupGroup, connection: &mut Connection, sides: &Sides) -> Result<Findings> {
    let theirs = &sides.theirs;
    let mut findings = Findings {
        differences: Vec::new(),
        has_chores: !is_paired(backup, &theirs.catalog),
    };
    if let Some((ours, schema)) = sides.ours.as_ref().zip(theirs.schema.as_ref()) {
        let tablespaces = &database::tablespaces(connection)?;
        let comparison = Comparison {
            primary: &schema.definitions,
            backup: ours,
            synonyms: &synonyms_with(connection, &schema.synonyms)?,
            tablespaces,
        };
        let refusals = backup.unmade.lock().refusals().clone();
        findings.has_chores |= !refusals.is_empty();
        let unnamed = |unlike: &&ObjectDiff<'_>| !refusals.contains_key(unlike.object);
        (findings.differences).extend(
            comparison
                .differences()
                .iter()
                .filter(unnamed)
                .map(difference),
        );
        findings
            .differences
            .extend(compare_roles(connection, &theirs.roles)?);
        let entries = &schema.definitions.entries;
        database::report_unfit(backup, connection, &theirs.locale, entries, tablespaces)?;
    }
    findings
        .differences
        .extend(compare_sequences(backup, sides));
    Ok(findings)
}

fn finding(name: String, detail: String) -> Difference {
    Difference {
        id: DEFINITIONS,
        kind: DifferenceKind::Schema,
        name,
        detail,
    }
}

fn read_sequences(connection: &mut Connection) -> Result<BTreeMap<String, SequenceState>> {
    let names: Vec<(ObjectId, String)> = connection
        .list("SELECT json_build_array(seqrelid::bigint, seqrelid::regclass) FROM pg_sequence")?;
    let states = read_states(connection)?;
    let named = |(id, name)| Some((name, *states.get(&id)?));
    Ok(names.into_iter().filter_map(named).collect())
}

pub(super) fn compare_sequences(backup: &BackupGroup, sides: &Sides) -> Vec<Difference> {
    let ours = &sides.sequences;
    let theirs = &sides.theirs.sequences;
    let catalog = backup.view().catalog;
    let compare = |(id, state): (&ObjectId, &SequenceState)| {
        let name = catalog.others.get(id)?;
        let own = ours.get(name)?;
        let words = |state: &SequenceState| {
            let place = if state.is_called { "at" } else { "before" };
            format!("{place} {}", state.last_value)
        };
        let detail = format!(
            "it is {} on the primary, and {} on the backup",
            words(state),
            words(own)
        );
        let name = format!("schema:sequence {}", printable(name.as_bytes()));
        (own != state).then(|| finding(name, detail))
    };
    theirs.iter().filter_map(compare).collect()
}

pub(super) fn compare_roles(connection: &mut Connection, roles: &str) -> Result<Vec<Difference>> {
    let rows = connection.execute(
        "SELECT object, string_agg(difference, '; ') FROM twinlog.role_differences($1::jsonb) GROUP BY 1 ORDER BY 1",
        &[Parameter::text(roles)],
    )?;
    let found = rows.rows.iter().map(|row| {
        let [object, detail] =
            [0, 1].map(|place| printable(row[place].as_deref().unwrap_or_default()));
        let detail = format!("on the backup, {detail}");
        finding(format!("schema:{object}"), detail)
    });
    Ok(found.collect())
}

fn difference(unlike: &ObjectDiff<'_>) -> Difference {
    let shown = |raw: &str| printable(&bytes_of(raw));
    let name = match unlike.object.strip_prefix("table ") {
        Some(table) => format!("table:{}", shown(&table.replace('"', ""))),
        None => format!("schema:{}", shown(unlike.object)),
    };
    let detail = match (&unlike.primarys, &unlike.backups) {
        (Some(theirs), Some(ours)) => format!(
            "its definition differs (- primary, + backup):{}",
            diff(theirs, ours)
        ),
        (Some(_), None) => "it is missing on the backup".to_owned(),
        (None, _) => "it is on the backup only".to_owned(),
    };
    finding(name, detail)
}

/// The lines that only one side has, or else those that are in other places.
fn diff(theirs: &[String], ours: &[String]) -> String {
    let [theirs, ours] = [theirs, ours].map(|statements| {
        let lines = statements.iter().flat_map(|statement| statement.lines());
        lines
            .map(|line| line.trim().trim_end_matches(','))
            .collect::<Vec<_>>()
    });
    let sides = [('-', &theirs, &ours), ('+', &ours, &theirs)];
    let is_reordered =
        (sides.iter()).all(|(_, one, other)| one.iter().all(|line| other.contains(line)));
    let mut shown = Vec::new();
    for (sign, one, other) in sides {
        let differing = one.iter().enumerate().filter(|&(place, line)| {
            !other.contains(line) || (is_reordered && other.get(place) != Some(line))
        });
        shown.extend(differing.take(MOST_LINES / 2).map(|(_, line)| {
            let line = bytes_of(line);
            format!(
                "\n{sign} {}",
                printable(&line[..line.len().min(LONGEST_LINE)])
            )
        }));
    }
    shown.concat()
}
