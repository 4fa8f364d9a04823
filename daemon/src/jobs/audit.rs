//! An audit at the operator's word, on a backup.

use twinlog_auditor::{Auditor, Report, Request};
use twinlog_replicator::Error;

use super::Sink;
use crate::protocol::Audited;

pub(super) fn run(auditor: &Auditor, request: &Request, sink: &mut Sink<'_>) -> Result<(), Error> {
    let group = auditor.applier().group();
    let Report {
        audited,
        skipped,
        findings,
        failures,
        refusal,
    } = auditor.audit(request, &mut sink.progress(auditor.applier()))?;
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
