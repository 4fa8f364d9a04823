//! Visits what is really on the disk, whatever the catalog says.

use std::io;
use std::sync::Arc;

use twinlog_replicator::Error;

use super::{Handle, Stat};
use crate::change::{Kind, Name};
use crate::error::Context;

/// One name in a directory.
pub(crate) struct Found<'a, T> {
    pub(crate) directory: &'a Arc<Handle>,
    /// What the visit of that directory returned.
    pub(crate) within: T,
    pub(crate) name: &'a Name,
    pub(crate) stat: Stat,
}

/// Visits all below `top`, parents first. A directory is entered if `visit` returns a value for it,
/// even if `visit` has moved it.
pub(crate) fn walk<T: Copy>(
    top: &Arc<Handle>,
    within: T,
    mut visit: impl FnMut(&Found<'_, T>) -> io::Result<Option<T>>,
) -> Result<(), Error> {
    let enter = |directory: Arc<Handle>, within| {
        let names = directory.names();
        let names = names.with_path("list", || directory.path().unwrap_or_default())?;
        Ok::<_, Error>((directory, within, names))
    };
    let mut levels = vec![enter(Arc::clone(top), within)?];
    while let Some((directory, within, names)) = levels.last_mut() {
        let Some(name) = &names.pop() else {
            levels.pop();
            continue;
        };
        let directory = &*directory;
        let within = *within;
        let mut step = || {
            let stat = directory.stat_child(name)?;
            let child = match stat.kind {
                Kind::Directory => Some(directory.child(name)?),
                _ => None,
            };
            let found = Found {
                directory,
                within,
                name,
                stat,
            };
            io::Result::Ok(child.zip(visit(&found)?))
        };
        let path = || directory.path().unwrap_or_default().join(name.as_os_str());
        if let Some((child, within)) = step().with_path("check", path)? {
            levels.push(enter(Arc::new(child), within)?);
        }
    }
    Ok(())
}
