//! The errors of a change that the backup does not take.

use twinlog_journal::ObjectId;

use crate::Error;
use crate::catalog::Table;

pub(super) fn misshapen() -> Error {
    Error::Mismatch("a change does not have its shape on the backup".into())
}

pub(super) fn rejected(error: Error) -> Error {
    error.on_rejection(|reason| Error::Mismatch(format!("the backup rejects a change ({reason})")))
}

/// Makes a lasting failure that of one table, which is then held.
pub(super) fn blame(id: ObjectId, table: &Table) -> impl Fn(Error) -> Error {
    move |error| {
        let reason = match rejected(error) {
            Error::Mismatch(reason) | Error::Failed(reason) => reason,
            other => return other,
        };
        let name = table.object_name().to_string();
        Error::Table { id, name, reason }
    }
}
