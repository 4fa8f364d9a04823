//! `twinlog journal verify`

use serde::Serialize;
use serde_json::json;
use twinlog_config::LocalNode;
use twinlog_journal::{Error, Inspector};
use twinlog_problems::{Exit, Failure, counted};
use twinlog_replicator::{HistorySummary, Line};

use super::existing_journal;
use crate::output::{Output, size};

const ADVICE: &str = "Damaged entries are never applied. A daemon that needs them fetches them \
                      again, or resyncs. Check this node's disk.";

const HISTORY_ADVICE: &str = "A clone that needs the damaged part of the history is refused. The daemon takes a new base, \
so later instants do not. Check this node's disk.";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Check this group only
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
}

#[derive(Serialize)]
struct Damage {
    file: String,
    offset: u64,
    message: String,
}

pub(super) fn run(args: &Args, local: &LocalNode, output: Output) -> Result<Exit, Failure> {
    let mut groups = Vec::new();
    let mut lines = Vec::new();
    let mut exit = Exit::Fine;
    let mut is_journal_damaged = false;
    let mut is_history_damaged = false;
    for name in local.choose_groups(args.group.as_deref())? {
        let mut inspector = Inspector::new(&existing_journal(local, name)?);
        let mut damage = find_damage(&mut inspector).map_err(twinlog_replicator::Error::from)?;
        let mut history = HistorySummary::default();
        for line in Line::all(&local.group_directory(name))? {
            line.verify(&mut history)?;
        }
        is_journal_damaged |= !damage.is_empty();
        is_history_damaged |= !history.damage.is_empty();
        for found in history.damage {
            damage.push(Damage {
                file: found.file.display().to_string(),
                offset: found.offset,
                message: format!("in the history, {}", found.message),
            });
        }
        // The counts are of what could be read.
        let read = inspector.summary();
        let verdict = if damage.is_empty() { "ok" } else { "damaged" };
        lines.push(format!(
            "{verdict}: group {name} has {} in {}, {}",
            counted(read.entries, "sound entry", "sound entries"),
            counted(read.segments, "segment", "segments"),
            size(read.bytes)
        ));
        if history.bases > 0 {
            lines.push(format!(
                "  and a history of {} and {}",
                counted(history.bases, "base", "bases"),
                counted(history.segments, "segment", "segments")
            ));
        }
        for found in &damage {
            lines.push(format!("  {}", found.message));
            exit = Exit::Degraded;
        }
        groups.push(json!({
            "name": name,
            "segments": read.segments,
            "frames": read.frames,
            "entries": read.entries,
            "bytes": read.bytes,
            "history": { "bases": history.bases, "segments": history.segments },
            "damage": damage,
        }));
    }
    lines.extend(is_journal_damaged.then(|| ADVICE.to_owned()));
    lines.extend(is_history_damaged.then(|| HISTORY_ADVICE.to_owned()));
    let result = json!({ "ok": exit == Exit::Fine, "groups": groups });
    output.conclude(exit, &result, lines.join("\n"))
}

/// Reads the journal to its end.
fn find_damage(inspector: &mut Inspector) -> Result<Vec<Damage>, Error> {
    let mut damage = Vec::new();
    loop {
        match inspector.next_entries(|_, _| ()) {
            Ok(true) => {}
            Ok(false) => return Ok(damage),
            Err(Error::Damaged(found)) => damage.push(Damage {
                file: found.file.display().to_string(),
                offset: found.offset,
                message: found.to_string(),
            }),
            Err(error) => return Err(error),
        }
    }
}
