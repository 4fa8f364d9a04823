//! `twinlog journal verify`

use std::path::Path;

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

/// The counts are of what could be read.
#[derive(Serialize)]
struct Verdict<'a> {
    name: &'a str,
    segments: u64,
    frames: u64,
    entries: u64,
    bytes: u64,
    damage: Vec<Damage>,
}

#[derive(Serialize)]
struct Damage {
    file: String,
    offset: u64,
    message: String,
}

pub(super) fn run(args: &Args, local: &LocalNode, output: Output) -> Result<Exit, Failure> {
    let mut verdicts = Vec::new();
    for group in local.choose_groups(args.group.as_deref())? {
        let verdict = verify(group, &existing_journal(local, group)?);
        verdicts.push(verdict.map_err(twinlog_replicator::Error::from)?);
    }
    let is_sound = verdicts.iter().all(|verdict| verdict.damage.is_empty());
    let mut lines: Vec<_> = verdicts.iter().map(Verdict::text).collect();
    if !is_sound {
        lines.push(ADVICE.to_owned());
    }
    let exit = if is_sound { Exit::Fine } else { Exit::Degraded };
    let result = json!({ "ok": is_sound, "groups": verdicts });
    output.conclude(exit, &result, &lines.join("\n"))
}

fn verify<'a>(name: &'a str, directory: &Path) -> Result<Verdict<'a>, Error> {
    let mut inspector = Inspector::new(directory);
    let mut damage = Vec::new();
    loop {
        match inspector.next_entries(|_, _| ()) {
            Ok(true) => {}
            Ok(false) => break,
            Err(Error::Damaged(found)) => damage.push(Damage {
                file: found.file.display().to_string(),
                offset: found.offset,
                message: found.to_string(),
            }),
            Err(error) => return Err(error),
        }
    }
    let summary = inspector.summary();
    Ok(Verdict {
        name,
        segments: summary.segments,
        frames: summary.frames,
        entries: summary.entries,
        bytes: summary.bytes,
        damage,
    })
}

impl Verdict<'_> {
    fn text(&self) -> String {
        let verdict = if self.damage.is_empty() {
            "ok"
        } else {
            "damaged"
        };
        let mut text = format!(
            "{verdict}: group {} has {} in {}, {}",
            self.name,
            counted(self.entries, "sound entry", "sound entries"),
            counted(self.segments, "segment", "segments"),
            size(self.bytes)
        );
        for found in &self.damage {
            text += &format!("\n  {}", found.message);
        }
        text
    }
}
