//! A status for people: the verdict, the nodes, the groups, and then what to do.

use anstyle::Style;
use bytesize::ByteSize;
use twinlog_replicator::{BackupStatus, CycleState};

use super::{Group, Health, Problem, Role, Status};
use crate::page::Align::{Left, Right};
use crate::page::{BAD, BOLD, DOUBTFUL, FAINT, GOOD, PLAIN, Page, Span};

impl Health {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Degraded => "degraded",
            Self::Failed => "failed",
        }
    }

    fn style(self) -> Style {
        match self {
            Self::Ok => GOOD,
            Self::Degraded => DOUBTFUL,
            Self::Failed => BAD,
        }
    }
}

impl Status {
    /// The verdict, and the code of each problem, on one line.
    pub(crate) fn headline(&self) -> String {
        let mut codes = Vec::new();
        for problem in &self.problems {
            if !codes.contains(&&*problem.code) {
                codes.push(&problem.code);
            }
        }
        let codes = (!codes.is_empty()).then(|| format!(" ({})", codes.join(", ").escape_debug()));
        format!(
            "{}: {}{}",
            self.health.name(),
            self.standing(),
            codes.unwrap_or_default()
        )
    }

    pub(crate) fn page(&self) -> Page {
        self.page_around(|page| self.groups_table(page))
    }

    pub(crate) fn text(&self) -> String {
        self.page().plain()
    }

    /// One line for each problem, each beginning with a line break.
    pub(crate) fn problem_lines(&self) -> String {
        let line = |problem: &Problem| format!("\n  {}", problem.line());
        self.problems.iter().map(line).collect()
    }

    /// `groups` adds their table.
    pub(super) fn page_around(&self, groups: impl FnOnce(&mut Page)) -> Page {
        let mut page = Page::default();
        self.verdict(&mut page);
        page.gap();
        self.nodes_table(&mut page);
        if !self.groups.is_empty() {
            page.gap();
            groups(&mut page);
        }
        // Before the open transactions, of which there may be screens.
        section(&mut page, "Problems:", &self.problems, |page, problem| {
            problem.describe(page, self.health.style());
            problem.advise(page, &self.node);
        });
        section(&mut page, "Notices:", &self.notices, |page, notice| {
            notice.describe(page, BOLD)
        });
        let cycles: Vec<_> = self.groups.iter().flat_map(Group::cycle_lines).collect();
        section(&mut page, "Open transactions:", &cycles, |page, line| {
            page.item(&[(Span::plain("  -"), 4)], &[Span::plain(line)]);
        });
        page
    }

    fn standing(&self) -> String {
        let role = match self.role {
            Role::Primary => "is the primary".to_owned(),
            Role::Backup => format!("is a backup of {}", self.primary),
            Role::Fenced => "is fenced".to_owned(),
            Role::Diverged => format!("has diverged from {}", self.primary),
        };
        format!("{} {role}, epoch {}", self.node, self.epoch)
    }

    fn verdict(&self, page: &mut Page) {
        let health = Span::new(self.health.style(), format!("{}:", self.health.name()));
        page.paragraph(0, &[health, Span::plain(self.standing())]);
        let readiness = match (&self.switch_blockers[..], &self.problems[..]) {
            ([], _) => "ready to switch".to_owned(),
            ([only], []) if self.notices.is_empty() => format!("not ready to switch: {only}"),
            _ => "not ready to switch, because of what is listed below".to_owned(),
        };
        page.paragraph(0, &[Span::plain(readiness)]);
        if let Some(loss) = self.failover_loss_seconds {
            let mut outlook = format!("a failover now would lose {} of changes", seconds(loss));
            let drain = self.drain_seconds.map(seconds);
            outlook.extend(drain.map(|drain| format!(", and need {drain} to drain")));
            page.paragraph(0, &[Span::plain(outlook)]);
        }
    }

    fn nodes_table(&self, page: &mut Page) {
        let backups = self.groups.iter().flat_map(|group| &group.backups);
        let mut names = vec![&self.primary];
        for name in backups.map(|backup| &backup.node).chain([&self.node]) {
            if !names.contains(&name) {
                names.push(name);
            }
        }
        let rows = names.into_iter().map(|name| {
            let role = match self.role {
                Role::Fenced if *name == self.node => Span::new(BAD, "fenced"),
                Role::Diverged if *name == self.node => Span::new(BAD, "diverged"),
                _ if *name == self.primary => Span::plain("primary"),
                _ => Span::plain("backup"),
            };
            [Span::plain(name), role, self.link(name)]
        });
        page.table([("NODE", Left), ("ROLE", Left), ("LINK", Left)], rows);
    }

    fn link(&self, node: &str) -> Span {
        // A backup knows of the primary by its own link.
        let fed = if node == self.primary {
            &self.node
        } else {
            node
        };
        let all = self.groups.iter().flat_map(|group| &group.backups);
        let links: Vec<_> = all.filter(|backup| backup.node == fed).collect();
        let feeder = links.iter().find_map(|link| {
            link.fed_by
                .as_ref()
                .filter(|feeder| **feeder != self.primary)
        });
        match feeder {
            _ if node == self.node => Span::new(FAINT, "this node"),
            _ if links.is_empty() => Span::plain("?"),
            _ if links.iter().any(|link| !link.connected) => Span::new(BAD, "down"),
            Some(feeder) => Span::new(GOOD, format!("up, through {feeder}")),
            None => Span::new(GOOD, "up"),
        }
    }

    fn groups_table(&self, page: &mut Page) {
        let rows = self.rows().map(|(group, backup)| {
            [
                Span::plain(&group.name),
                backup_name(backup),
                Span::plain(figure(backup, |backup| backup.unshipped_entries.map(count))),
                Span::plain(figure(backup, |backup| backup.unapplied_entries.map(count))),
                Span::plain(figure(backup, |backup| backup.lag_seconds.map(seconds))),
                Span::plain(ByteSize(group.journal_bytes).display().iec().to_string()),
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
}

fn section<T>(page: &mut Page, heading: &str, items: &[T], add: impl Fn(&mut Page, &T)) {
    if !items.is_empty() {
        page.gap();
        page.paragraph(0, &[Span::new(BOLD, heading)]);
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

impl Group {
    fn cycle_lines(&self) -> impl Iterator<Item = String> {
        self.open_cycles.iter().map(|open| {
            let state = match open.state {
                CycleState::Open => "open",
                CycleState::Deadlocked => "deadlocked",
            };
            let holder = open.holder.as_ref().map(|holder| format!("; {holder}"));
            let applied = open.applied_entries;
            let all = open.entries;
            format!(
                "{} ({}): {state}, {applied} of {all} entries applied{}",
                open.id,
                self.name,
                holder.unwrap_or_default()
            )
        })
    }
}

impl Problem {
    fn describe(&self, page: &mut Page, style: Style) {
        page.paragraph(
            2,
            &[Span::new(style, &self.code), Span::plain(self.place())],
        );
        page.paragraph(4, &[Span::plain(&self.message)]);
    }

    /// A message that names its own command knows the case better than its code does.
    fn advise(&self, page: &mut Page, reader: &str) {
        if self.message.contains("`twinlog ") {
            return;
        }
        let (command, is_local) = match &*self.code {
            "audit-differences" | "backup-changed" | "journaling-error" => {
                ("audit --repair", false)
            }
            "held-retry" | "object-held" | "object-spilled" | "unprotected" => ("objects", false),
            "apply-blocked" | "deadlock" | "lag" | "sync-degraded" => ("status --watch", false),
            "gap" | "syncing" => ("wait", false),
            "journal-damaged" => ("journal verify", true),
            _ => ("check", true),
        };
        let place = (is_local && self.node != reader).then(|| format!(" on {}", self.node));
        let advice = format!("next: `twinlog {command}`{}", place.unwrap_or_default());
        page.paragraph(4, &[Span::plain(advice)]);
    }
}
