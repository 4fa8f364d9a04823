//! Gives objects their names on the disk, whatever has those names now.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::process::Command;

use twinlog_journal::{ObjectId, Timestamp};

use super::tree::Tree;
use crate::catalog::Inode;
use crate::change::{Description, Kind, Link, Name};
use crate::disk::{Handle, NewNode};

/// How something that is not the primary's is kept.
#[derive(Clone, Copy)]
pub(super) enum Keeping {
    Move,
    Copy,
}

impl Tree {
    /// Runs a step that needs a free name. If the name is taken, the way is cleared.
    pub(super) fn with_free_name<T>(
        &self,
        link: &Link,
        step: impl Fn(&Handle) -> io::Result<T>,
    ) -> io::Result<T> {
        let directory = self.handles.open(&self.catalog, link.parent)?;
        match self.room.wait_for(|| step(&directory)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                self.clear_way(&directory, link)?
            }
            other => return other,
        }
        self.room.wait_for(|| step(&directory))
    }

    pub(super) fn clear_way(&self, directory: &Handle, link: &Link) -> io::Result<()> {
        let stat = directory.stat_child(&link.name)?;
        if self.is_neighbours(stat.key) {
            Err(io::Error::new(
                io::ErrorKind::ResourceBusy,
                "another group still has its name on this backup",
            ))
        } else if self.site.holders(stat.key).has(self.group) {
            Err(io::ErrorKind::AlreadyExists.into())
        } else if self.site.is_relic(stat.key) && stat.kind != Kind::Directory {
            self.site
                .keeping_mtime(directory, || directory.unlink(&link.name, stat.kind))
        } else {
            self.set_aside(Keeping::Move, directory, link, &self.folder_aside())
        }
    }

    /// Makes an object with no content, and keeps it open. A directory that another group has
    /// made, or has left, is taken as it is; with `takes_any`, so is any other.
    pub(super) fn create(
        &mut self,
        id: ObjectId,
        link: &Link,
        description: &Description,
        is_carried: bool,
        takes_any: bool,
    ) -> io::Result<Inode> {
        let make = |directory: &Handle| match directory
            .create(&link.name, NewNode::private(description))
        {
            Err(error)
                if error.kind() == io::ErrorKind::AlreadyExists
                    && description.kind == Kind::Directory =>
            {
                let found = directory.stat_child(&link.name)?;
                let is_free = self.is_foreign(found.key) || takes_any;
                match found.kind == Kind::Directory
                    && is_free
                    && !self.site.holders(found.key).has(self.group)
                {
                    true => Ok((directory.child(&link.name)?, Some(found.key))),
                    false => Err(error),
                }
            }
            made => Ok((made?, None)),
        };
        let (handle, taken) = self.with_free_name(link, make)?;
        if is_carried || taken.is_none() {
            self.room
                .wait_for(|| handle.conform(description))
                .inspect_err(|_| {
                    // It holds nothing yet, and would be in the way of its copy.
                    let directory = self
                        .handles
                        .open(&self.catalog, link.parent)
                        .ok()
                        .filter(|_| taken.is_none());
                    drop(directory.map(|directory| directory.unlink(&link.name, description.kind)));
                })?;
        }
        if is_carried && taken.is_some_and(|key| self.site.is_relic(key)) {
            self.unswept.insert(id);
            self.roster.start(
                id,
                twinlog_replicator::ObjectName::File(self.catalog.path_of(link)).to_string(),
                Vec::new(),
            );
        }
        Ok(Inode::from(&self.handles.keep(id, handle).stat()?))
    }

    /// For what is found now.
    pub(super) fn folder_aside(&self) -> PathBuf {
        self.aside
            .join((Timestamp::now().0 / 1_000_000_000).to_string())
    }

    /// `mv` and `cp` cope with another file system. They are given the directory by descriptor,
    /// because the tree's path leads to the read-only mount.
    pub(super) fn set_aside(
        &self,
        how: Keeping,
        directory: &Handle,
        link: &Link,
        folder: &Path,
    ) -> io::Result<()> {
        let to = folder.join(self.catalog.path_of(link));
        match how {
            Keeping::Move => self
                .site
                .keeping_mtime(directory, || keep(how, directory, &link.name, &to))?,
            Keeping::Copy => keep(how, directory, &link.name, &to)?,
        }
        tracing::warn!(
            "{} did not come from the primary, and is kept in {}",
            twinlog_replicator::printable_path(&self.path_of(link)),
            folder.display()
        );
        Ok(())
    }
}

fn keep(how: Keeping, directory: &Handle, name: &Name, to: &Path) -> io::Result<()> {
    let folder = to.parent().unwrap_or(to);
    std::fs::create_dir_all(folder)?;
    let directory = PathBuf::from(format!(
        "/proc/{}/fd/{}",
        std::process::id(),
        directory.as_fd().as_raw_fd()
    ));
    let (program, options): (_, &[_]) = match how {
        Keeping::Move => ("mv", &[]),
        Keeping::Copy => ("cp", &["-a"]),
    };
    let mut command = Command::new(program);
    command
        .args(options)
        .args(["--backup=numbered", "-T", "--"]);
    let output = command
        .arg(directory.join(name.as_os_str()))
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
