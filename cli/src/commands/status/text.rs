//! A status for people: the verdict, the nodes, the groups, and then what to do.

use anstyle::Style;
use jiff::SignedDuration;
use twinlog_daemon::status::{Group, Health, Problem, Role, Status};
use twinlog_problems::counted;
use twinlog_problems::rounded_up;
use twinlog_replicator::{BackupStatus, CycleState};

use crate::output::local_time;
use crate::output::page::Align::{Left, Right};
use crate::output::page::{BAD, BOLD, DOUBTFUL, FAINT, GOOD, PLAIN, Page, Span};
use crate::output::size;

const BAR_WIDTH: usize = 20;

fn style(health: Health) -> Style {
    match health {
        Health::Ok => GOOD,
        Health::Degraded => DOUBTFUL,
        Health::Failed => BAD,
    }
}

pub(crate) fn page(status: &Status) -> Page {
    page_around(status, |page| groups_table(status, page))
}

pub(crate) fn plain(status: &Status) -> String {
    page(status).plain()
}

/// One line for each problem, each beginning with a line break.
pub(crate) fn problem_lines(status: &Status) -> String {
    let line = |problem: &Problem| format!("\n  {}", problem.line());
    status.problems.iter().map(line).collect()
}

/// `groups` adds their table.
pub(super) fn page_around(status: &Status, groups: impl FnOnce(&mut Page)) -> Page {
    let mut page = Page::default();
    verdict(status, &mut page);
    page.gap();
    nodes_table(status, &mut page);
    if !status.groups.is_empty() {
        page.gap();
        groups(&mut page);
    }
    let copies: Vec<_> = status.rows().filter_map(copy_line).collect();
    section(&mut page, "Copying:", &copies, |page, line| {
        page.text(2, PLAIN, line);
    });
    section(
        &mut page,
        "Going back:",
        &history_lines(status),
        |page, line| {
            page.text(2, PLAIN, line);
        },
    );
    // Before the open transactions, of which there may be screens.
    section(&mut page, "Problems:", &status.problems, |page, problem| {
        describe(problem, page, style(status.health));
        advise(problem, page, &status.node);
    });
    section(&mut page, "Notices:", &status.notices, |page, notice| {
        describe(notice, page, BOLD)
    });
    let cycles: Vec<_> = status.groups.iter().flat_map(cycle_lines).collect();
    section(&mut page, "Open transactions:", &cycles, |page, line| {
        page.item(&[(Span::plain("  -"), 4)], line);
    });
    page
}

fn history_lines(status: &Status) -> Vec<String> {
    let mut lines = Vec::new();
    for group in &status.groups {
        let Some(bytes) = group.history_bytes else {
            continue;
        };
        lines.push(match group.restorable_from {
            Some(start) => format!(
                "{} can be cloned as of any time since {} ({} of history)",
                group.name,
                local_time(start + SignedDuration::from_secs(1)),
                size(bytes)
            ),
            None => format!("{} has no history yet", group.name),
        });
        if let Some(last) = group.unrestorable.last() {
            let span = match last.to {
                Some(end) => format!(
                    "for {:.1} s from",
                    end.duration_since(last.from).as_secs_f64()
                ),
                None => "since".into(),
            };
            let count = counted(group.unrestorable.len() as u64, "resync", "resyncs");
            lines.push(format!(
                "except perhaps during {count}; the last {span} {}",
                local_time(last.from)
            ));
        }
    }
    lines.extend(status.last_rehearsal.map(|last| {
        format!(
            "the last rehearsal {} at {}",
            if last.passed { "passed" } else { "failed" },
            local_time(last.time)
        )
    }));
    lines
}

fn copy_line((group, backup): (&Group, Option<&BackupStatus>)) -> Option<String> {
    let backup = backup?;
    let copy = backup.copy?;
    let share = |whole: u64| {
        let share = u128::from(copy.done_bytes) * u128::from(whole);
        (share / u128::from(copy.total_bytes.max(1))).min(whole.into()) as usize
    };
    let mut line = format!(
        "{} to {} [{:-<BAR_WIDTH$}] {}% of {}",
        group.name,
        backup.node,
        "#".repeat(share(BAR_WIDTH as u64)),
        share(100),
        size(copy.total_bytes)
    );
    if let Some(remaining) = copy.remaining_seconds {
        line += &format!(", about {} left", seconds(remaining as f64));
    }
    Some(line)
}

fn verdict(status: &Status, page: &mut Page) {
    let health = Span::new(style(status.health), format!("{}:", status.health.name()));
    page.paragraph(0, &[health, Span::plain(status.standing())]);
    let readiness = match (&status.switch_blockers[..], &status.problems[..]) {
        ([], _) => "ready to switch".to_owned(),
        ([only], []) if status.notices.is_empty() => format!("not ready to switch: {only}"),
        _ => "not ready to switch, because of what is listed below".to_owned(),
    };
    page.text(0, PLAIN, readiness);
    if let Some(loss) = status.failover_loss_seconds {
        let mut outlook = format!(
            "a failover now would lose at most {} of changes",
            rounded_up(loss)
        );
        if let Some(drain) = status.drain_seconds {
            outlook += &format!(", and need {} to drain", seconds(drain));
        }
        page.text(0, PLAIN, outlook);
    }
}

fn nodes_table(status: &Status, page: &mut Page) {
    let backups = status.groups.iter().flat_map(|group| &group.backups);
    let mut names = vec![&status.primary];
    for name in backups.map(|backup| &backup.node).chain([&status.node]) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    let rows = names.into_iter().map(|name| {
        let role = match status.role {
            Role::Fenced if *name == status.node => Span::new(BAD, "fenced"),
            Role::Diverged if *name == status.node => Span::new(BAD, "diverged"),
            _ if *name == status.primary => Span::plain("primary"),
            _ => Span::plain("backup"),
        };
        [Span::plain(name), role, link(status, name)]
    });
    page.table([("NODE", Left), ("ROLE", Left), ("LINK", Left)], rows);
}

fn link(status: &Status, node: &str) -> Span {
    // A backup knows of the primary by its own link.
    let fed = if node == status.primary {
        &status.node
    } else {
        node
    };
    let all = status.groups.iter().flat_map(|group| &group.backups);
    let links: Vec<_> = all.filter(|backup| backup.node == fed).collect();
    let mut feeders = links.iter().filter_map(|link| link.fed_by.as_ref());
    let feeder = feeders.find(|feeder| **feeder != status.primary);
    match feeder {
        _ if node == status.node => Span::new(FAINT, "this node"),
        _ if links.is_empty() => Span::plain("?"),
        _ if links.iter().any(|link| !link.connected) => Span::new(BAD, "down"),
        Some(feeder) => Span::new(GOOD, format!("up, through {feeder}")),
        None => Span::new(GOOD, "up"),
    }
}

fn groups_table(status: &Status, page: &mut Page) {
    let rows = status.rows().map(|(group, backup)| {
        [
            Span::plain(&group.name),
            backup_name(backup),
            Span::plain(figure(backup, |backup| backup.unshipped_entries.map(count))),
            Span::plain(figure(backup, |backup| backup.unapplied_entries.map(count))),
            Span::plain(figure(backup, |backup| backup.lag_seconds.map(seconds))),
            Span::plain(size(group.journal_bytes)),
            Span::plain(&group.reader),
        ]
    });
    let columns = [
        ("GROUP", Left),
        ("BACKUP", Left),
        ("UNSHIPPED", Right),
        ("UNAPPLIED", Right),
        ("LAG", Right),
        ("JOURNAL", Right),
        ("READER", Left),
    ];
    page.table(columns, rows);
}

fn section<T>(page: &mut Page, heading: &str, items: &[T], add: impl Fn(&mut Page, &T)) {
    if !items.is_empty() {
        page.gap();
        page.text(0, BOLD, heading);
        items.iter().for_each(|item| add(page, item));
    }
}

pub(super) fn backup_name(backup: Option<&BackupStatus>) -> Span {
    match backup {
        Some(backup) => Span::new(if backup.connected { PLAIN } else { BAD }, &backup.node),
        None => Span::new(FAINT, "none"),
    }
}

/// `-` where there is no backup, and `?` for what this node cannot know.
pub(super) fn figure(
    backup: Option<&BackupStatus>,
    of: impl Fn(&BackupStatus) -> Option<String>,
) -> String {
    backup.map_or("-".into(), |backup| of(backup).unwrap_or("?".into()))
}

/// Exact for as long as it fits its column.
pub(super) fn count(entries: u64) -> String {
    match entries {
        ..10_000_000 => entries.to_string(),
        _ => format!("{} M", entries / 1_000_000),
    }
}

pub(super) fn seconds(seconds: f64) -> String {
    match seconds {
        ..100.0 => format!("{seconds:.1} s"),
        ..6000.0 => format!("{:.0} min", seconds / 60.0),
        _ => format!("{:.1} h", seconds / 3600.0),
    }
}

fn cycle_lines(group: &Group) -> impl Iterator<Item = String> {
    group.open_cycles.iter().map(|open| {
        let state = match open.state {
            CycleState::Open => "open",
            CycleState::Deadlocked => "deadlocked",
        };
        let mut line = format!(
            "{} ({}): {state}, {} of {} entries applied",
            open.id, group.name, open.applied_entries, open.entries
        );
        line.extend(open.holder.as_ref().map(|holder| format!("; {holder}")));
        line
    })
}

fn describe(problem: &Problem, page: &mut Page, style: Style) {
    let code = Span::new(style, &problem.code);
    page.paragraph(2, &[code, Span::plain(problem.place())]);
    page.text(4, PLAIN, &problem.message);
}

/// A message that names its own command knows the case better than its code does.
fn advise(problem: &Problem, page: &mut Page, reader: &str) {
    if problem.message.contains("`twinlog ") {
        return;
    }
    let (command, is_local) = match &*problem.code {
        "audit-differences" | "backup-changed" | "journaling-error" => ("audit --repair", false),
        "held-retry" | "object-held" | "object-spilled" | "unprotected" => ("objects", false),
        "apply-blocked" | "deadlock" | "lag" | "sync-degraded" => ("status --watch", false),
        "gap" | "syncing" => ("wait", false),
        "journal-damaged" => ("journal verify", true),
        "history-failed" => ("journal verify", true),
        "restore-limit" => ("status", true),
        _ => ("check", true),
    };
    let mut advice = format!("next: `twinlog {command}`");
    if is_local && problem.node != reader {
        advice += &format!(" on {}", problem.node);
    }
    page.text(4, PLAIN, advice);
}
