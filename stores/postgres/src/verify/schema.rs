//! Compares all of the backup's database but its rows with the primary's.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use twinlog_journal::ObjectId;
use twinlog_replicator::{Channel, DEFINITIONS, Difference, DifferenceKind, printable};

use crate::apply::state::BackupGroup;
use crate::change::SequenceState;
use crate::client::{Connection, Parameter};
use crate::dialogue::{Description, ToPrimary, receive_parts};
use crate::resync::backup::database;
use crate::resync::backup::definitions::own_definitions;
use crate::schema::definitions::{Comparison, Definitions, ObjectDiff, Synonyms};
use crate::schema::script::bytes_of;
use crate::schema::synonyms::{store_synonyms, stored_synonyms};
use crate::{Error, Result, StoreResult};

const BETWEEN_TRIES: Duration = Duration::from_millis(200);
/// These bound the diff of one object.
const MOST_LINES: usize = 12;
const LONGEST_LINE: usize = 200;

#[derive(Default)]
pub(crate) struct Findings {
    /// Only a copy of the whole database repairs these.
    pub(super) of_schema: Vec<Difference>,
    /// In roles, the database's own properties and sequences. The primary can journal those again.
    pub(super) of_state: Vec<Difference>,
}

impl Findings {
    pub(crate) fn all(self) -> Vec<Difference> {
        self.of_schema.into_iter().chain(self.of_state).collect()
    }
}

/// `None` if a migration was in the way each time. `ask` returns once this backup has every statement so far.
pub(crate) fn compare(
    backup: &BackupGroup,
    connection: &mut Connection,
    tries: u32,
    ask: impl Fn() -> StoreResult<Channel>,
) -> Result<Option<Findings>> {
    for _ in 0..tries {
        let mut channel = ask()?;
        let ours = backup
            .audits_schema()
            .then(|| own_definitions(backup, connection));
        let sequences = read_sequences(connection)?;
        channel.send(&ToPrimary::DefinitionsRead)?;
        let answer: Result<Option<Description>, String> = receive_parts(&mut channel)?;
        let answer = answer.map_err(|reason| Error::Failed(format!("on the primary, {reason}")))?;
        let Some(theirs) = answer else {
            std::thread::sleep(BETWEEN_TRIES);
            continue;
        };
        let mut findings = Findings {
            of_schema: Vec::new(),
            of_state: compare_sequences(backup, &sequences, &theirs.sequences),
        };
        // This side's failure counts only now that no migration explains it.
        if let Some((ours, primarys)) = ours.transpose()?.zip(theirs.schema.as_ref()) {
            let tablespaces = database::tablespaces(connection)?;
            findings.of_schema =
                compare_schemas(connection, primarys, &ours, &theirs.synonyms, &tablespaces)?;
            let of_roles = compare_roles(connection, &theirs.roles)?;
            findings.of_state.extend(of_roles);
            let entries = &primarys.entries;
            database::report_unfit(backup, connection, &theirs.locale, entries, &tablespaces)?;
        }
        return Ok(Some(findings));
    }
    Ok(None)
}

fn finding(name: String, detail: String) -> Difference {
    Difference {
        id: DEFINITIONS,
        kind: DifferenceKind::Schema,
        name,
        detail,
    }
}

/// By their names in SQL.
fn read_sequences(connection: &mut Connection) -> Result<BTreeMap<String, SequenceState>> {
    connection.json(
        "SELECT coalesce(json_object_agg((s ->> 0)::oid::regclass, json_build_object('last_value', s -> 2, 'is_called', s -> 3)), '{}') \
         FROM twinlog.sequences(true) AS s",
    )
}

fn compare_sequences(
    backup: &BackupGroup,
    ours: &BTreeMap<String, SequenceState>,
    theirs: &BTreeMap<ObjectId, SequenceState>,
) -> Vec<Difference> {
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

fn compare_roles(connection: &mut Connection, roles: &str) -> Result<Vec<Difference>> {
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

fn compare_schemas(
    connection: &mut Connection,
    primary: &Definitions,
    backup: &Definitions,
    primarys_synonyms: &Synonyms,
    tablespaces: &BTreeSet<String>,
) -> Result<Vec<Difference>> {
    let own = stored_synonyms(connection)?;
    let mut synonyms = own.clone();
    synonyms.extend(primarys_synonyms.clone());
    if synonyms != own {
        store_synonyms(connection, &synonyms)?;
    }
    let comparison = Comparison {
        primary,
        backup,
        synonyms: &synonyms,
        tablespaces,
    };
    Ok(comparison.differences().iter().map(difference).collect())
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
