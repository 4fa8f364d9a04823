//! Finds what someone else has done to the tree, as can happen while the daemon is stopped.
//!
//! A changed object is marked for a new copy. A file that was added may be its owner's only copy,
//! so it is moved out of the tree and never deleted.

use std::collections::HashSet;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use twinlog_journal::{ObjectId, Sequence, Timestamp};
use twinlog_replicator::{Backlog, Error};

use super::stage::Stage;
use super::tree::Tree;
use super::walk::{Found, walk};
use crate::catalog::{Inode, SUSPECT};
use crate::change::{FileChange, Name, ROOT};
use crate::error::Context;
use crate::text::printable_path;

/// What apply itself may have changed since the last checkpoint.
#[derive(Default)]
pub(super) struct Expected {
    objects: HashSet<ObjectId>,
    names: HashSet<Name>,
}

impl Expected {
    pub(super) fn from_backlog(backlog: &Backlog, after: Sequence) -> Result<Self, Error> {
        let mut expected = Self::default();
        backlog.replay(after, |_, change| {
            expected.objects.insert(change.object);
            if let Some(FileChange::Name(change)) = FileChange::of(change) {
                expected.objects.extend(change.other());
                for place in change.places() {
                    expected.objects.insert(place.link.parent);
                    expected.names.insert(place.link.name.clone());
                }
            }
            Ok(())
        })?;
        Ok(expected)
    }
}

/// Returns a report for the operator, or `None` if all is as expected.
pub(super) fn inspect(
    tree: &mut Tree,
    stage: &Stage,
    expected: &Expected,
    aside: &Path,
) -> Result<Option<String>, Error> {
    let (root, catalog) = (Arc::clone(tree.handles.root()), &tree.catalog);
    let aside = aside.join((Timestamp::now().0 / 1_000_000_000).to_string());
    let by_inode = catalog.by_inode();
    let (mut intact, mut added) = (HashSet::new(), 0);
    let stat = root.stat().context("read", &tree.root_path)?;
    // Staging changes the root, and a resync always copies its attributes.
    if stage.exists() || catalog.get(ROOT).and_then(|known| known.inode) == Some((&stat).into()) {
        intact.insert(ROOT);
    }
    walk(&root, true, &tree.halt, |found| {
        let id = by_inode.get(&found.stat.key);
        match id.and_then(|&id| Some((id, catalog.get(id)?.inode))) {
            _ if found.within && found.name == stage.name() => return Ok(None),
            Some((id, inode)) if inode == Some(Inode::from(&found.stat)) => drop(intact.insert(id)),
            None if !expected.names.contains(found.name) => {
                let path = found.path();
                let within_tree = path.strip_prefix(&tree.root_path);
                set_aside(
                    found,
                    &aside.join(within_tree.unwrap_or(found.name.as_os_str().as_ref())),
                )?;
                added += 1;
                return Ok(None);
            }
            _ => {}
        }
        Ok(Some(false))
    })?;

    let is_changed = |id: &ObjectId| !intact.contains(id) && !expected.objects.contains(id);
    let trusted = catalog.iter().filter(|(_, known)| known.version != SUSPECT);
    let changed = Vec::from_iter(trusted.map(|(id, _)| id).filter(is_changed));
    let mut findings = Vec::new();
    if let Some(&example) = changed.iter().max() {
        findings.push(format!(
            "{} changed or missing, such as {}; these are copied from the primary again",
            changed.len(),
            printable_path(&tree.path(example))
        ));
    }
    if added > 0 {
        findings.push(format!(
            "{added} added; these are now in {}",
            aside.display()
        ));
    }
    for id in changed {
        tree.catalog.distrust(id);
    }
    let report = format!(
        "someone else has changed this backup's files: {}",
        findings.join(". ")
    );
    Ok((!findings.is_empty()).then_some(report))
}

/// `mv` also copes with another file system. It is given the directory by descriptor, because the
/// tree's own path leads to the read-only mount.
fn set_aside<T>(found: &Found<'_, T>, to: &Path) -> io::Result<()> {
    std::fs::create_dir_all(to.parent().unwrap_or(to))?;
    let descriptor = found.directory.as_fd().as_raw_fd();
    let directory = PathBuf::from(format!("/proc/{}/fd/{descriptor}", std::process::id()));
    let mut command = Command::new("mv");
    command.args(["--backup=numbered", "-T", "--"]);
    let output = command
        .arg(directory.join(found.name.as_os_str()))
        .arg(to)
        .output()?;
    match output.status.success() {
        true => Ok(()),
        false => Err(io::Error::other(format!(
            "it did not come from the primary, and cannot be moved aside; move it away by hand ({})",
            String::from_utf8_lossy(&output.stderr).trim()
        ))),
    }
}
