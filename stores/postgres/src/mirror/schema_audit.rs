//! Compares the definitions of the backup's objects with the primary's.

use std::collections::BTreeMap;
use std::time::Duration;

use twinlog_auditor::{Difference, Kind};
use twinlog_replicator::{Channel, WHOLE_STORE, printable};

use crate::Error;
use crate::client::{Connection, literal};
use crate::copy::{Manifest, receive_parts};
use crate::definitions::{Definitions, Gists, Line};
use crate::error::protocol;

const TRIES: u32 = 20;
const BETWEEN_TRIES: Duration = Duration::from_millis(200);
/// These bound the diff of one object.
const MOST_LINES: usize = 12;
const LONGEST_LINE: usize = 200;

fn synonyms(connection: &mut Connection) -> Result<Gists, Error> {
    Ok(connection
        .json::<Option<Gists>>("SELECT synonyms FROM twinlog.node")?
        .unwrap_or_default())
}

/// Whether a copy can keep the schema that statements have made.
pub(super) fn is_alike(connection: &mut Connection, manifest: &Manifest) -> Result<bool, Error> {
    let (ours, synonyms) = (Definitions::read(connection)?, synonyms(connection)?);
    let both = manifest.definitions.as_ref().zip(ours.as_ref());
    Ok(both.is_some_and(|(theirs, ours)| {
        theirs.is_of_same_version(ours) && theirs.differences(ours, &synonyms).is_empty()
    }))
}

/// To be called just after a copy. An expression that differs then has only been reworded.
pub(super) fn learn_synonyms(
    connection: &mut Connection,
    manifest: &Manifest,
) -> Result<(), Error> {
    if let Some((theirs, ours)) = manifest
        .definitions
        .as_ref()
        .zip(Definitions::read(connection)?)
    {
        let synonyms = Gists::from_iter(
            theirs
                .differences(&ours, &Gists::new())
                .iter()
                .filter_map(Line::synonym),
        );
        let json = serde_json::to_string(&synonyms).map_err(protocol)?;
        connection.run(&format!(
            "UPDATE twinlog.node SET synonyms = {}",
            literal(&json)
        ))?;
    }
    Ok(())
}

/// `ask` returns once this backup has every statement so far.
pub(super) fn compare(
    connection: &mut Connection,
    ask: impl Fn() -> Result<Channel, twinlog_replicator::Error>,
) -> Result<Vec<Difference>, Error> {
    for _ in 0..TRIES {
        let mut channel = ask()?;
        let (ours, synonyms) = (Definitions::read(connection)?, synonyms(connection)?);
        channel.send(&())?;
        if let Some((theirs, ours)) = receive_parts::<Option<Definitions>>(&mut channel)?.zip(ours)
        {
            let mut by_object = BTreeMap::<_, Vec<_>>::new();
            for line in theirs.differences(&ours, &synonyms) {
                by_object.entry(line.object).or_default().push(line);
            }
            return Ok(by_object
                .into_iter()
                .map(|(object, lines)| difference(object, &lines))
                .collect());
        }
        std::thread::sleep(BETWEEN_TRIES);
    }
    Err(Error::Failed(
        "it keeps changing, or a migration keeps it locked".into(),
    ))
}

fn difference(object: &str, lines: &[Line<'_>]) -> Difference {
    let name = match object.strip_prefix("table ") {
        Some(table) => format!("table:{}", printable(table.replace('"', "").as_bytes())),
        None => format!("schema:{}", printable(object.as_bytes())),
    };
    let detail = match lines.iter().find(|line| line.text == "it exists") {
        Some(line) if line.is_primarys => "it is missing on the backup".to_owned(),
        Some(_) => "it is on the backup only".to_owned(),
        None => format!(
            "its definition differs (- primary, + backup):{}",
            diff(lines)
        ),
    };
    Difference {
        id: WHOLE_STORE,
        kind: Kind::Schema,
        name,
        detail,
    }
}

/// A function's body is one of `lines`, and shows only where the two sides differ.
fn diff(lines: &[Line<'_>]) -> String {
    let rows = Vec::from_iter(
        lines
            .iter()
            .flat_map(|line| line.text.lines().map(|row| (line.is_primarys, row))),
    );
    let is_told_better = |side: bool, row: &str| {
        rows.iter().any(|&(other, text)| {
            other == side
                && text
                    .strip_prefix(row)
                    .is_some_and(|rest| rest.starts_with(": "))
        })
    };
    let differing = rows
        .iter()
        .filter(|&&(side, row)| !rows.contains(&(!side, row)) && !is_told_better(side, row));
    let show = |&(is_primarys, row): &(bool, &str)| {
        let row = printable(&row.as_bytes()[..row.floor_char_boundary(LONGEST_LINE)]);
        format!("\n{} {row}", if is_primarys { '-' } else { '+' })
    };
    differing.take(MOST_LINES).map(show).collect()
}
