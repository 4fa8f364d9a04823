//! The replicated databases, and their servers.

use twinlog_postgres::{Error, Requirement, Usage};
use twinlog_replicator::Delivery;

use super::Subject;
use super::report::{Grade, Report};
use crate::offline;

pub(super) fn check(subject: &Subject<'_>, report: &mut Report) {
    for (installation, groups) in offline::databases(subject.local) {
        let configs = || groups.iter().map(|(_, group)| group);
        let usage = Usage {
            is_primary: subject.is_primary,
            streams: configs().any(|group| group.capture.journals_changes()),
            is_synchronous: configs().any(|group| group.delivery != Delivery::Asynchronous),
        };
        for (requirement, outcome) in installation.test(usage) {
            let (check, is_for_primaries) = match requirement {
                Requirement::Server => ("postgres", false),
                Requirement::Database => ("database", false),
                Requirement::Decoding => ("decoding", true),
                Requirement::Programs => ("pg_dump", false),
                Requirement::Neighbours => ("neighbours", false),
            };
            let verdict = match outcome {
                Ok(found) => Grade::Ok.with(found),
                Err(error) if requirement == Requirement::Neighbours => {
                    Grade::Warning.with(error.to_string())
                }
                Err(error) if is_for_primaries && subject.is_backup() => {
                    let reason = with_fix(&error);
                    Grade::Degraded.with(format!("this backup could not take over: {reason}"))
                }
                Err(error) => Grade::Fault.with(with_fix(&error)),
            };
            report.add(check, verdict);
        }
    }
}

/// Adds the fix to an error from the server or a program. The store's own errors name theirs.
fn with_fix(error: &Error) -> String {
    let fix = match error {
        Error::Unreachable { .. } => "; start the server, or correct `postgres`",
        Error::Server { .. } => "; correct `postgres`, or let its user in by pg_hba.conf",
        Error::Failed(_) => "; install the client programs of the server's own version",
        _ => "",
    };
    format!("{error}{fix}")
}
