//! Copies a file's content to any file system.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use twinlog_replicator::Error;

use crate::disk::Handle;

/// It shares the blocks where the file system can, and keeps holes. The source may be changing. `account` is told of
/// what is about to be written, and its error is the outer one.
pub(super) fn copy_content(
    source: &Handle,
    target: &File,
    account: impl Fn(u64) -> Result<(), Error>,
) -> Result<io::Result<()>, Error> {
    let size = match source.reader().and_then(File::metadata) {
        Ok(found) => found.len(),
        Err(error) => return Ok(Err(error)),
    };
    if source
        .reader()
        .is_ok_and(|file| rustix::fs::ioctl_ficlone(target, file).is_ok())
    {
        return account(0).map(Ok);
    }
    for piece in source.pieces(0..size) {
        account(piece.as_ref().map_or(0, |(_, data)| data.len() as u64))?;
        if let Err(error) = piece.and_then(|(offset, data)| target.write_all_at(&data, offset)) {
            return Ok(Err(error));
        }
    }
    Ok(target.set_len(size))
}
