//! Refuses a directory that holds files of its own. A first copy would wipe them.

use std::path::Path;

use twinlog_journal::Sequence;
use twinlog_replicator::Error;

use super::Header;
use crate::catalog::{Catalog, Object, SUSPECT};
use crate::change::{Kind, Name, ROOT};
use crate::disk::Handle;
use crate::error::Context;
use crate::text::printable_path;

/// Accepts the directory that the catalog describes, or an empty one, which it enters as the root.
pub(super) fn require_own_tree(
    path: &Path,
    root: &Handle,
    header: &Header,
    catalog: &mut Catalog,
) -> Result<(), Error> {
    let stat = root.stat().context("read", path)?;
    let known = catalog.get(ROOT).and_then(|known| known.inode);
    if header.position > Sequence::NONE && known.is_some_and(|inode| inode.key == stat.key) {
        return Ok(());
    }
    // Every new ext4 file system has one.
    let lost_and_found = Name::own("lost+found");
    let child = root.child(&lost_and_found);
    let is_bare = child.and_then(|found| found.is_empty()).unwrap_or(false);
    let mut names = root.names().context("list", path)?;
    names.retain(|name| *name != header.stage && !(is_bare && *name == lost_and_found));
    if let Some(name) = names.first() {
        return Err(Error::Refused(format!(
            "{} is not empty: it holds {}, and is left as it is. A backup with no state starts \
             from an empty directory, so move everything away, or correct `path`",
            path.display(),
            printable_path(name.as_os_str().as_ref())
        )));
    }
    if is_bare {
        let removed = root.unlink(&lost_and_found, Kind::Directory);
        removed.context("remove lost+found from", path)?;
    }
    catalog.insert(ROOT, Object::found(&stat, SUSPECT));
    Ok(())
}
