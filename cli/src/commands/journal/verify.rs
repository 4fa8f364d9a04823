//! `twinlog journal verify`

use serde::Serialize;
use serde_json::json;
use twinlog_config::LocalNode;
use twinlog_journal::{Error, Inspector};
use twinlog_problems::{Exit, Failure, counted};

use super::existing_journal;
use crate::output::{Output, size};

const ADVICE: &str = "Damaged entries are never applied. A daemon that needs them fetches them \
                      again, or resyncs. Check this node's disk.";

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
    for name in local.choose_groups(args.group.as_deref())? {
        let mut inspector = Inspector::new(&existing_journal(local, name)?);
        let damage = find_damage(&mut inspector).map_err(twinlog_replicator::Error::from)?;
        // The counts are of what could be read.
        let read = inspector.summary();
        let verdict = if damage.is_empty() { "ok" } else { "damaged" };
        lines.push(format!(
            "{verdict}: group {name} has {} in {}, {}",
            counted(read.entries, "sound entry", "sound entries"),
            counted(read.segments, "segment", "segments"),
            size(read.bytes)
        ));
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
            "damage": damage,
        }));
    }
    if exit != Exit::Fine {
        lines.push(ADVICE.to_owned());
    }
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
