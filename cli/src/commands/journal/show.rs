//! `twinlog journal show`

use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::Serialize;
use twinlog_files::Narrator;
use twinlog_journal::{Body, Entry, Error, Inspector, Mark, Position};

use super::existing_journal;
use super::moment::Moment;
use crate::config::LocalNode;
use crate::failure::{Exit, Failure};
use crate::output::{Output, warn};
use crate::pattern::{Pattern, object_name};

const FOLLOW_POLL: Duration = Duration::from_millis(100);

#[derive(clap::Args, Default)]
pub(crate) struct Args {
    /// Only changes to these objects, such as file:uploads or 'file:**/*.png'
    object: Option<Pattern>,
    /// Begin at a position (1:4200), a time ("2030-01-31 14:05") or an age (10m)
    #[arg(long, visible_alias = "since", value_name = "POSITION|TIME")]
    from: Option<Moment>,
    /// End at one
    #[arg(long, visible_alias = "until", value_name = "POSITION|TIME")]
    to: Option<Moment>,
    /// Keep printing entries as they are written
    #[arg(long, short, conflicts_with = "to")]
    follow: bool,
    /// Needed if this node carries several groups
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
}

impl Args {
    pub(in crate::commands) fn of_object(object: Option<Pattern>) -> Self {
        Self {
            object,
            ..Self::default()
        }
    }

    fn wants(&self, position: Position, time: Timestamp, paths: &[PathBuf]) -> bool {
        let is_about = |pattern: &Pattern| paths.iter().any(|path| pattern.matches(path));
        self.from
            .is_none_or(|from| from.place(position, time).is_ge())
            && self.to.is_none_or(|to| to.place(position, time).is_le())
            && self.object.as_ref().is_none_or(is_about)
    }
}

/// One entry. Its JSON fields are a promise to users' programs.
#[derive(Serialize)]
struct Line<'a> {
    group: &'a str,
    position: String,
    epoch: u32,
    sequence: u64,
    time: String,
    operation: &'static str,
    object: Option<String>,
    /// The second name of a rename or an exchange.
    to: Option<String>,
    detail: String,
}

struct Printer<'a> {
    args: &'a Args,
    group: &'a str,
    narrator: Narrator,
    zone: TimeZone,
    output: Output,
}

pub(in crate::commands) fn run(
    args: &Args,
    local: &LocalNode,
    output: Output,
) -> Result<Exit, Failure> {
    let group = match local.choose_groups(args.group.as_deref())?[..] {
        [only] => only,
        ref all => {
            let message = format!("give --group with one of: {}", all.join(", "));
            return Err(Failure::usage(message));
        }
    };
    let directory = existing_journal(local, group)?;
    let mut printer = Printer {
        narrator: prepare_narrator(&local.group_directory(group), &directory),
        zone: TimeZone::system(),
        args,
        group,
        output,
    };
    let (mut inspector, mut exit) = (Inspector::new(&directory), Exit::Fine);
    loop {
        let mut printed = Ok(());
        let more = inspector.next_entries(|position, entry| {
            if printed.is_ok() {
                printed = printer.print(position, entry);
            }
        });
        printed?;
        match more {
            Ok(true) => {}
            Ok(false) if args.follow => std::thread::sleep(FOLLOW_POLL),
            Ok(false) => return Ok(exit),
            Err(Error::Damaged(damage)) => {
                warn(&format!("{damage}; entries are left out here"));
                exit = Exit::Degraded;
            }
            Err(error) => return Err(twinlog_replicator::Error::from(error).into()),
        }
    }
}

/// Entries name objects by id. A first reading finds the names of those that have since gone.
fn prepare_narrator(group_directory: &Path, journal: &Path) -> Narrator {
    let (mut narrator, mut inspector) = (Narrator::new(group_directory), Inspector::new(journal));
    let mut preview = |_, entry: &Entry<'_>| narrator.preview(&entry.body);
    // The second reading reports any error.
    while let Ok(true) | Err(Error::Damaged(_)) = inspector.next_entries(&mut preview) {}
    narrator
}

impl Printer<'_> {
    fn print(&mut self, position: Position, entry: &Entry<'_>) -> Result<(), Failure> {
        let (operation, paths, detail) = match self.narrator.tell(&entry.body) {
            Some(told) => (told.operation, told.paths, told.detail),
            None => {
                let (operation, detail) = describe_other(&entry.body);
                (operation, Vec::new(), detail.to_owned())
            }
        };
        let time = Timestamp::from_nanosecond(entry.time.0.into()).unwrap_or_default();
        if !self.args.wants(position, time, &paths) {
            return Ok(());
        }
        let mut names = paths.iter().map(|path| object_name(path));
        let line = Line {
            group: self.group,
            position: position.to_string(),
            epoch: position.epoch.0,
            sequence: position.sequence.0,
            time: time.to_string(),
            object: names.next(),
            to: names.next(),
            operation,
            detail,
        };
        let objects = Vec::from_iter(line.object.iter().chain(&line.to).map(String::as_str));
        let time = self.zone.to_datetime(time).strftime("%F %T%.3f");
        let about = [objects.join(" -> "), line.detail.clone()].join("  ");
        let text = format!(
            "{:<8} {time}  {operation:<10} {}",
            line.position,
            about.trim()
        );
        self.output.print(&line, &text)
    }
}

fn describe_other(body: &Body<'_>) -> (&'static str, &'static str) {
    match body {
        Body::Mark(Mark::Gap) => ("gap", "changes may have gone unseen, so backups resync"),
        Body::Mark(Mark::Barrier) => ("barrier", "a copy or a wait needed a place in the order"),
        Body::Mark(Mark::Resumed) => ("resumed", "entries before this one were lost"),
        _ => ("unknown", "a later release wrote it"),
    }
}
