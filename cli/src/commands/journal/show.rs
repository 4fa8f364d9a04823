//! `twinlog journal show`

use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::Serialize;
use twinlog_config::LocalNode;
use twinlog_files::Describer;
use twinlog_journal::{Body, CycleId, Entry, Error, Inspector, Mark, Position, Sequence};
use twinlog_problems::{Exit, Failure};
use twinlog_replicator::state_file::decode;
use twinlog_replicator::{Holder, ObjectName, Pattern, SavedFile, StoreKind};

use super::existing_journal;
use crate::commands::moment::Moment;
use crate::output::{Output, warn};

const FOLLOW_POLL: Duration = Duration::from_millis(100);

#[derive(clap::Args, Default)]
pub(crate) struct Args {
    /// Only changes to these objects, such as file:uploads, 'file:**/*.png' or table:public.orders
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

    fn wants(&self, position: Position, time: Timestamp, objects: &[ObjectName]) -> bool {
        let is_about = |pattern: &Pattern| objects.iter().any(|object| pattern.matches(object));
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
    /// The transaction's id on the primary.
    cycle: Option<u64>,
    detail: String,
}

struct Printer<'a> {
    args: &'a Args,
    group: &'a str,
    files: Describer,
    tables: twinlog_postgres::Describer,
    zone: TimeZone,
    print: &'a mut dyn FnMut(&Line<'_>, &str) -> Result<(), Failure>,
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
    show(args, local, group, &mut |line, text| {
        output.print(line, text)
    })
}

/// Writes the entries that follow `after` into a file, and finishes that.
pub(crate) fn save(
    local: &LocalNode,
    group: &str,
    after: Sequence,
    mut file: SavedFile<'_>,
) -> Result<(), Failure> {
    show(&Args::default(), local, group, &mut |line, text| {
        if line.sequence > after.0 {
            file.write(format!("{text}\n").as_bytes())?;
        }
        Ok(())
    })?;
    Ok(file.finish()?)
}

fn show(
    args: &Args,
    local: &LocalNode,
    group: &str,
    print: &mut dyn FnMut(&Line<'_>, &str) -> Result<(), Failure>,
) -> Result<Exit, Failure> {
    let directory = existing_journal(local, group)?;
    let mut printer = Printer {
        tables: twinlog_postgres::Describer::new(&local.group_directory(group)),
        files: prepare_describer(local, group, &directory),
        zone: TimeZone::system(),
        args,
        group,
        print,
    };
    let mut inspector = Inspector::new(&directory);
    let mut exit = Exit::Fine;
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
fn prepare_describer(local: &LocalNode, group: &str, journal: &Path) -> Describer {
    // One of the groups that share a directory has the catalog for all of them.
    let sharers = local
        .stores(StoreKind::Files)
        .into_iter()
        .filter(|store| store.iter().any(|(name, _)| *name == group));
    let others = sharers
        .flatten()
        .map(|(name, _)| name)
        .filter(|name| *name != group);
    let directories = [group]
        .into_iter()
        .chain(others)
        .map(|name| local.group_directory(name))
        .collect();
    let mut describer = Describer::new(directories);
    let mut inspector = Inspector::new(journal);
    let mut preview = |_, entry: &Entry<'_>| describer.preview(&entry.body);
    // The second reading reports any error.
    while let Ok(true) | Err(Error::Damaged(_)) = inspector.next_entries(&mut preview) {}
    describer
}

impl Printer<'_> {
    /// The operation, its objects and a detail.
    fn tell(&mut self, body: &Body<'_>) -> (&'static str, Vec<ObjectName>, String) {
        if let Some(told) = self.files.describe(body) {
            return (
                told.operation,
                told.paths.into_iter().map(ObjectName::File).collect(),
                told.detail,
            );
        }
        if let Some(told) = self.tables.describe(body) {
            return (
                told.operation,
                told.tables.into_iter().map(ObjectName::table).collect(),
                told.detail,
            );
        }
        let (operation, detail) = match *body {
            Body::Mark(Mark::Gap(store) | Mark::Downtime { store, .. }) => {
                let objects = StoreKind::of(store).map_or("a store", StoreKind::objects);
                (
                    "gap",
                    format!("changes to {objects} may have gone unseen, so backups resync"),
                )
            }
            Body::Mark(Mark::Barrier) => (
                "barrier",
                "a copy or a wait needed a place in the order".into(),
            ),
            Body::Mark(Mark::Resumed) => ("resumed", "entries before this one were lost".into()),
            Body::Mark(Mark::Heartbeat { store, as_of }) => {
                let objects = StoreKind::of(store).map_or("a store", StoreKind::objects);
                (
                    "heartbeat",
                    format!("{objects} are journaled as of {:.3}", as_of.instant()),
                )
            }
            Body::Mark(Mark::ConsistencyPoint { .. }) => (
                "consistency-point",
                "the tables have passed earlier removals of files".into(),
            ),
            Body::Mark(Mark::Settled(time)) => (
                "heartbeat",
                format!(
                    "all that is protected is journaled as of {:.3}",
                    time.instant()
                ),
            ),
            Body::Mark(Mark::Departure) => ("departure", "objects move to another group".into()),
            Body::Mark(Mark::Discard(discard)) => (
                "discard",
                format!(
                    "a failover has left out the files' changes after entry {}, and the tables' after {}",
                    discard.files_after, discard.tables_after
                ),
            ),
            Body::Mark(Mark::Abandon(_)) => (
                "abandon",
                "open transactions are journaled anew from here".into(),
            ),
            Body::Takeover { .. } => ("takeover", "a new primary names its tables".into()),
            Body::Label(name) => ("mark", twinlog_replicator::printable(name.as_bytes())),
            Body::Commit { .. } => ("commit", String::new()),
            Body::Rollback { cycle, .. } if cycle.savepoint.is_none() => {
                ("rollback", String::new())
            }
            Body::Rollback { .. } => ("rollback", "to a savepoint".into()),
            Body::Holder { holder, .. } => (
                "holder",
                decode::<Holder>(holder)
                    .map(|holder| holder.to_string())
                    .unwrap_or_default(),
            ),
            _ => ("unknown", "a later release wrote it".into()),
        };
        (operation, Vec::new(), detail)
    }

    fn print(&mut self, position: Position, entry: &Entry<'_>) -> Result<(), Failure> {
        let (operation, objects, detail) = self.tell(&entry.body);
        let time = entry.time.instant();
        if !self.args.wants(position, time, &objects) {
            return Ok(());
        }
        let names: Vec<_> = objects.iter().map(ObjectName::to_string).collect();
        let is_move = matches!(objects[..], [ObjectName::File(_), _]);
        let line = Line {
            group: self.group,
            position: position.to_string(),
            epoch: position.epoch.0,
            sequence: position.sequence.0,
            time: time.to_string(),
            object: names.first().cloned(),
            to: names.get(1).filter(|_| is_move).cloned(),
            cycle: cycle_of(&entry.body).map(|id| id.0),
            operation,
            detail,
        };
        let cycle = line
            .cycle
            .map(|id| format!("transaction {id}"))
            .unwrap_or_default();
        let mut about = vec![
            names.join(if is_move { " -> " } else { ", " }),
            cycle,
            line.detail.clone(),
        ];
        about.retain(|part| !part.is_empty());
        let time = self.zone.to_datetime(time).strftime("%F %T%.3f");
        let text = format!(
            "{:<8} {time}  {operation:<10} {}",
            line.position,
            about.join("  ")
        );
        (self.print)(&line, &text)
    }
}

fn cycle_of(body: &Body<'_>) -> Option<CycleId> {
    match *body {
        Body::Change(change) => change.cycle.map(|cycle| cycle.id),
        Body::Commit { cycle, .. } | Body::Holder { cycle, .. } => Some(cycle),
        Body::Rollback { cycle, .. } => Some(cycle.id),
        _ => None,
    }
}
