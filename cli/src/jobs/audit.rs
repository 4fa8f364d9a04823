//! An audit at the operator's word, on a backup.

use serde::{Deserialize, Serialize};
use twinlog_auditor::{Auditor, Finding, Report, Request};
use twinlog_replicator::Error;

use super::Sink;

/// A report in pieces, since it may have millions of findings.
#[derive(Serialize, Deserialize)]
pub(crate) enum Audited {
    Counts { audited: u64, skipped: u64 },
    Finding { group: String, finding: Finding },
    Failure(String),
    Refusal(String),
}

pub(super) fn run(auditor: &Auditor, request: &Request, sink: &mut Sink<'_>) -> Result<(), Error> {
    let group = auditor.lane().group();
    let Report {
        audited,
        skipped,
        findings,
        failures,
        refusal,
    } = auditor.audit(request, &mut sink.progress(auditor.lane()))?;
    let findings = findings.into_iter().map(|finding| Audited::Finding {
        group: group.to_owned(),
        finding,
    });
    let mut pieces = findings
        .chain(failures.into_iter().map(Audited::Failure))
        .chain(refusal.map(Audited::Refusal));
    sink.item(&Audited::Counts { audited, skipped })?;
    pieces.try_for_each(|piece| sink.item(&piece))
}
