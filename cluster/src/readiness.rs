//! What a node's problems mean for a switchover.

use twinlog_problems::{Code, Failure, Problem, Severity};

/// Whether a backup can be the candidate.
pub enum Readiness {
    Ready,
    /// That may pass by itself.
    NotYet(Failure),
    No(Failure),
}

/// The gravest is last.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Impact {
    None,
    /// It ends by itself.
    Passing,
    /// It ends with a repair, if one is under way.
    Repairable,
    Blocking,
    /// On the primary, it means that there is something which no backup has.
    Unreplicated,
}

fn impact(problem: &Problem) -> Impact {
    match Code::named(&problem.code) {
        _ if problem.severity == Severity::Notice => Impact::None,
        // The switchover's own drain ends these, or names them.
        Some(Code::Deadlock | Code::ApplyBlocked) => Impact::None,
        Some(Code::Syncing | Code::PeerLost | Code::OutOfOrder) => Impact::Passing,
        Some(Code::BackupChanged | Code::AuditDifferences | Code::ObjectHeld) => Impact::Repairable,
        Some(Code::Unprotected | Code::JournalingError | Code::StoreDown | Code::CaptureFailed) => {
            Impact::Unreplicated
        }
        _ => Impact::Blocking,
    }
}

fn refusal(
    Problem {
        code,
        group,
        message,
        ..
    }: &Problem,
) -> Failure {
    Failure::refused(format!("{code} in group {group}: {message}"))
}

impl Readiness {
    pub fn of(problems: &[Problem], is_repairing: bool) -> Self {
        let passing = if is_repairing {
            Impact::Repairable
        } else {
            Impact::Passing
        };
        let first_over = |bound| problems.iter().find(|it| impact(it) > bound).map(refusal);
        match (first_over(passing), first_over(Impact::None)) {
            (Some(lasting), _) => Self::No(lasting),
            (None, Some(passing)) => Self::NotYet(passing),
            (None, None) => Self::Ready,
        }
    }
}

/// Fails if the primary has something that its backups have not.
pub fn require_protected(problems: &[Problem]) -> Result<(), Failure> {
    let found = problems
        .iter()
        .find(|it| impact(it) == Impact::Unreplicated);
    found.map_or(Ok(()), |problem| Err(refusal(problem)))
}
