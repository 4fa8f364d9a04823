//! Finds what someone else has done to the tree, as can happen while the daemon is stopped.
//!
//! A changed object is marked for a new copy. What they added or wrote may be their only copy, so
//! it is kept outside the tree.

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
use crate::change::{FileChange, Kind, Name, ROOT};
use crate::disk::Stat;
use crate::error::Context;
use crate::text::printable_path;

/// What apply itself may have changed since the last checkpoint.
#[derive(Default)]
pub(super) struct Expected {
    anything: bool,
    objects: HashSet<ObjectId>,
    names: HashSet<Name>,
    /// Apply is known to have changed nothing after this.
    idle_since: Option<Timestamp>,
}

impl Expected {
    pub(super) fn anything_before(idle_since: Timestamp) -> Self {
        Self {
            anything: true,
            idle_since: Some(idle_since),
            ..Self::default()
        }
    }

    pub(super) fn from_backlog(
        backlog: &Backlog,
        after: Sequence,
        idle_since: Option<Timestamp>,
    ) -> Result<Self, Error> {
        let mut expected = Self {
            idle_since,
            ..Self::default()
        };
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

    fn is_too_late(&self, stat: &Stat) -> bool {
        self.idle_since.is_some_and(|since| stat.ctime > since)
    }

    fn has_object(&self, id: ObjectId) -> bool {
        self.anything || self.objects.contains(&id)
    }

    fn has_name(&self, name: &Name) -> bool {
        self.anything || self.names.contains(name)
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
    let (mut seen, mut changed, mut kept) = (HashSet::from([ROOT]), HashSet::new(), 0);
    let is_changed = |id, stat: &Stat| {
        catalog.get(id).and_then(|known| known.inode) != Some(Inode::from(stat))
            && (!expected.has_object(id) || expected.is_too_late(stat))
    };
    // Staging changes the root, and a resync always copies its attributes.
    if !stage.exists() && is_changed(ROOT, &root.stat().context("read", &tree.root_path)?) {
        changed.insert(ROOT);
    }
    let mut keep = |how: &[&str], found: &Found<'_, bool>| {
        let path = found.path();
        let within_tree = path.strip_prefix(&tree.root_path);
        kept += 1;
        set_aside(
            how,
            found,
            &aside.join(within_tree.unwrap_or(found.name.as_os_str().as_ref())),
        )
    };
    let walked = walk(&root, true, |found| {
        let stat = &found.stat;
        match by_inode.get(&stat.key) {
            _ if tree.halt.check().is_err() => return Err(io::ErrorKind::Interrupted.into()),
            _ if found.within && found.name == stage.name() => return Ok(None),
            Some(&id) if seen.insert(id) && is_changed(id, stat) => {
                changed.insert(id);
                let is_rewritten = catalog
                    .get(id)
                    .is_some_and(|known| known.mtime != stat.mtime);
                if stat.kind == Kind::File && is_rewritten {
                    keep(&["cp", "-a"], found)?;
                }
            }
            None if !expected.has_name(found.name) || expected.is_too_late(stat) => {
                return keep(&["mv"], found).map(|()| None);
            }
            _ => {}
        }
        Ok(Some(false))
    });
    tree.halt.check().and(walked)?;

    let is_missing = |id: &ObjectId| !seen.contains(id) && !expected.has_object(*id);
    let trusted = catalog.iter().filter(|(_, known)| known.version != SUSPECT);
    changed.extend(trusted.map(|(id, _)| id).filter(is_missing));
    // That is how a first copy finds its root.
    changed.retain(|&id| id != ROOT || catalog.get(id).is_some_and(|o| o.version != SUSPECT));
    let mut findings = Vec::new();
    if let Some(&example) = changed.iter().max() {
        findings.push(format!(
            "{} changed or missing, such as {}; these are copied from the primary again",
            changed.len(),
            printable_path(&tree.path(example))
        ));
    }
    if kept > 0 {
        findings.push(format!(
            "{kept} added or rewritten; these are kept in {}",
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

/// `mv` and `cp` cope with another file system. They are given the directory by descriptor,
/// because the tree's own path leads to the read-only mount.
fn set_aside<T>(how: &[&str], found: &Found<'_, T>, to: &Path) -> io::Result<()> {
    let folder = to.parent().unwrap_or(to);
    std::fs::create_dir_all(folder)?;
    let descriptor = found.directory.as_fd().as_raw_fd();
    let directory = PathBuf::from(format!("/proc/{}/fd/{descriptor}", std::process::id()));
    let mut command = Command::new(how[0]);
    command
        .args(&how[1..])
        .args(["--backup=numbered", "-T", "--"]);
    let output = command
        .arg(directory.join(found.name.as_os_str()))
        .arg(to)
        .output()?;
    if !output.status.success() {
        // Every retry would leave another partial copy.
        let _ = std::fs::remove_file(to);
        return Err(io::Error::other(format!(
            "it holds what did not come from the primary, and cannot be set aside; \
             stop the daemon and move it away by hand ({})",
            String::from_utf8_lossy(&output.stderr).trim()
        )));
    }
    Ok(rustix::fs::syncfs(std::fs::File::open(folder)?)?)
}
