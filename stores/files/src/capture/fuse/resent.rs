//! Calls that a daemon may have carried out just before it died.
//!
//! The kernel holds a directory's lock throughout a call, and has checked the name. So when a call that is
//! sent again finds its work done, it did that itself. Writes and the like can simply be repeated.

use std::io;

use crate::capture::handoff::RequestId;

/// For a call that makes something, which `find` then looks up.
pub(super) fn unless_done<T>(
    request: RequestId,
    made: io::Result<T>,
    find: impl FnOnce() -> io::Result<T>,
) -> io::Result<T> {
    match made {
        Err(error) if request.is_resent() && error.raw_os_error() == Some(libc::EEXIST) => find(),
        other => other,
    }
}

/// For a call that takes something away.
pub(super) fn unless_gone(request: RequestId, taken: io::Result<()>) -> io::Result<()> {
    match taken {
        Err(error)
            if request.is_resent()
                && matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODATA)) =>
        {
            Ok(())
        }
        other => other,
    }
}
