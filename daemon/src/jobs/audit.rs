//! An audit at the operator's word, on a backup.

use twinlog_auditor::{Auditor, Request};
use twinlog_replicator::Error;

use super::Sink;
use crate::protocol::Audited;

pub(super) fn run(auditor: &Auditor, request: &Request, sink: &mut Sink<'_>) -> Result<(), Error> {
    let applier = auditor.applier();
    let report = auditor.audit(request, &mut sink.progress(applier))?;
    sink.item(&Audited::Counts {
        audited: report.audited,
        skipped: report.skipped,
    })?;
    for finding in report.findings {
        let group = applier.group().to_owned();
        sink.item(&Audited::Finding { group, finding })?;
    }
    let failures = report.failures.into_iter().map(Audited::Failure);
    let mut rest = failures.chain(report.refusal.map(Audited::Refusal));
    rest.try_for_each(|piece| sink.item(&piece))
}
