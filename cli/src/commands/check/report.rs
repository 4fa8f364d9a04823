//! What the checks have found. Its JSON fields are a promise to users' programs.

use serde::Serialize;
use serde_json::json;
use twinlog_problems::{Exit, Failure, counted};

use crate::output::Output;
use crate::page::{BAD, DOUBTFUL, GOOD, Page, Span};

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
struct Finding {
    check: &'static str,
    result: Grade,
    /// Unless it is ok, this ends with the fix.
    message: String,
}

#[derive(Default)]
pub(super) struct Report(Vec<Finding>);

impl Report {
    pub(super) fn add(&mut self, check: &'static str, result: Grade, message: impl Into<String>) {
        let message = message.into();
        self.0.push(Finding {
            check,
            result,
            message,
        });
    }

    /// Adds a fault for a failure.
    pub(super) fn require<T>(
        &mut self,
        check: &'static str,
        outcome: Result<T, Failure>,
    ) -> Option<T> {
        outcome
            .map_err(|failure| self.add(check, Grade::Fault, failure.message))
            .ok()
    }

    pub(super) fn present(&self, node: &str, output: Output) -> Result<Exit, Failure> {
        let worst = self.0.iter().map(|finding| finding.result).max();
        let exit = match worst {
            None | Some(Grade::Ok | Grade::Warning) => Exit::Fine,
            Some(Grade::Degraded) => Exit::Degraded,
            Some(Grade::Unreachable) => Exit::Unreachable,
            Some(Grade::Fault) => Exit::Failed,
        };
        let result = json!({ "node": node, "ok": exit == Exit::Fine, "checks": self.0 });
        output.present(exit, &result, &self.page(node))
    }

    fn page(&self, node: &str) -> Page {
        let count = |fits: fn(Grade) -> bool| {
            self.0.iter().filter(|finding| fits(finding.result)).count() as u64
        };
        let faults = count(|grade| grade > Grade::Warning);
        let warnings = count(|grade| grade == Grade::Warning);
        let (verdict, mut tally) = match faults {
            0 => (Span::new(GOOD, "ok:"), format!("{node} has no fault")),
            _ => (
                Span::new(BAD, "not ready:"),
                format!("{node} has {}", counted(faults, "fault", "faults")),
            ),
        };
        tally.extend(
            (warnings > 0).then(|| format!(", and {}", counted(warnings, "warning", "warnings"))),
        );
        let mut page = Page::default();
        page.paragraph(0, &[verdict, Span::plain(tally)]);
        page.gap();
        for Finding {
            check,
            result,
            message,
        } in &self.0
        {
            let result = match result {
                Grade::Ok => Span::new(GOOD, "ok"),
                Grade::Warning => Span::new(DOUBTFUL, "warning"),
                _ => Span::new(BAD, "fault"),
            };
            page.item(
                &[
                    (result, RESULT_COLUMNS),
                    (Span::plain(check), CHECK_COLUMNS),
                ],
                &[Span::plain(message)],
            );
        }
        page
    }
}
