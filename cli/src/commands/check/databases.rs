//! The replicated databases, and their servers.

use twinlog_postgres::{Error, Requirement, Usage};
use twinlog_replicator::Delivery;

use super::Subject;
use super::report::{Grade, Report};
use crate::offline;

pub(super) fn check(subject: &Subject<'_>, report: &mut Report) {
    for (installation, groups) in offline::databases(subject.local) {
        let usage = Usage {
            is_primary: subject.is_primary,
            streams: groups
                .iter()
                .any(|(_, group)| group.capture.journals_changes()),
            is_synchronous: groups
                .iter()
                .any(|(_, group)| group.delivery != Delivery::Asynchronous),
        };
        for (requirement, outcome) in installation.test(usage) {
            let (check, is_for_primaries) = match requirement {
                Requirement::Server => ("postgres", false),
                Requirement::Database => ("database", false),
                Requirement::Decoding => ("decoding", true),
                Requirement::Programs => ("pg_dump", false),
                Requirement::Neighbours => ("neighbours", false),
            };
            match outcome {
                Ok(found) => report.add(check, Grade::Ok, found),
                Err(error) if requirement == Requirement::Neighbours => {
                    report.add(check, Grade::Warning, error.to_string())
                }
                Err(error) if is_for_primaries && subject.is_primary == Some(false) => {
                    report.add(
                        check,
                        Grade::Degraded,
                        format!("this backup could not take over: {}", with_fix(&error)),
                    );
                }
                Err(error) => report.add(check, Grade::Fault, with_fix(&error)),
            }
        }
    }
}

/// twinlog's own findings come with theirs.
fn with_fix(error: &Error) -> String {
    let fix = match error {
        Error::Unreachable { .. } => "; start the server, or correct `postgres`",
        Error::Server { .. } => "; correct `postgres`, or let its user in by pg_hba.conf",
        Error::Failed(_) => "; install the client programs of the server's own version",
        _ => "",
    };
    format!("{error}{fix}")
}
