//! What the checks have found. Its JSON fields are a promise to users' programs.

use serde::Serialize;
use serde_json::json;
use twinlog_problems::{Exit, Failure, counted};

use crate::output::Output;
use crate::output::page::{BAD, DOUBTFUL, GOOD, Page, Span};

const RESULT_COLUMNS: usize = 9;
const CHECK_COLUMNS: usize = 11;

/// From the best to the worst, which decides the exit code.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Grade {
    Ok,
    /// Worth knowing, and no reason not to start.
    Warning,
    /// Replication works, but a switch might not.
    #[serde(rename = "fault")]
    Degraded,
    #[serde(rename = "fault")]
    Unreachable,
    /// The daemon would not start, would not replicate, or would not be safe.
    Fault,
}

#[derive(Serialize)]
pub(super) struct Verdict {
    pub(super) result: Grade,
    /// Unless it is ok, this ends with the fix.
    message: String,
}

impl Grade {
    pub(super) fn with(self, message: impl Into<String>) -> Verdict {
        Verdict {
            result: self,
            message: message.into(),
        }
    }
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    #[serde(flatten)]
    verdict: Verdict,
}

#[derive(Default)]
pub(super) struct Report(Vec<Finding>);

impl Report {
    pub(super) fn add(&mut self, check: &'static str, verdict: Verdict) {
        self.0.push(Finding { check, verdict });
    }

    /// Adds a fault for a failure.
    pub(super) fn require<T>(
        &mut self,
        check: &'static str,
        outcome: Result<T, Failure>,
    ) -> Option<T> {
        outcome
            .map_err(|failure| self.add(check, Grade::Fault.with(failure.message)))
            .ok()
    }

    pub(super) fn present(&self, node: &str, output: Output) -> Result<Exit, Failure> {
        let worst = self.grades().max();
        let exit = match worst {
            None | Some(Grade::Ok | Grade::Warning) => Exit::Fine,
            Some(Grade::Degraded) => Exit::Degraded,
            Some(Grade::Unreachable) => Exit::Unreachable,
            Some(Grade::Fault) => Exit::Failed,
        };
        let result = json!({ "node": node, "ok": exit == Exit::Fine, "checks": self.0 });
        output.conclude(exit, &result, self.page(node))
    }

    /// Each with the name of its check.
    pub(super) fn into_faults(self) -> impl Iterator<Item = (&'static str, String)> {
        let faults = self
            .0
            .into_iter()
            .filter(|it| it.verdict.result > Grade::Warning);
        faults.map(|it| (it.check, it.verdict.message))
    }

    fn grades(&self) -> impl Iterator<Item = Grade> {
        self.0.iter().map(|finding| finding.verdict.result)
    }

    fn page(&self, node: &str) -> Page {
        let faults = self.grades().filter(|&it| it > Grade::Warning).count() as u64;
        let warnings = self.grades().filter(|&it| it == Grade::Warning).count() as u64;
        let (headline, mut counts) = match faults {
            0 => (Span::new(GOOD, "ok:"), format!("{node} has no fault")),
            _ => (
                Span::new(BAD, "not ready:"),
                format!("{node} has {}", counted(faults, "fault", "faults")),
            ),
        };
        if warnings > 0 {
            counts += &format!(", and {}", counted(warnings, "warning", "warnings"));
        }
        let mut page = Page::default();
        page.paragraph(0, &[headline, Span::plain(counts)]);
        page.gap();
        for Finding { check, verdict } in &self.0 {
            let result = match verdict.result {
                Grade::Ok => Span::new(GOOD, "ok"),
                Grade::Warning => Span::new(DOUBTFUL, "warning"),
                _ => Span::new(BAD, "fault"),
            };
            let check = Span::plain(check);
            let labels = [(result, RESULT_COLUMNS), (check, CHECK_COLUMNS)];
            page.item(&labels, &verdict.message);
        }
        page
    }
}
