//! The node's own files, and its daemon.

use std::net::TcpListener;
use std::path::Path;

use bytesize::ByteSize;
use nix::sys::statvfs::statvfs;
use nix::unistd::{AccessFlags, eaccess};
use twinlog_config::LocalNode;
use twinlog_daemon::{Client, read_role};
use twinlog_problems::{Failure, counted};
use twinlog_replicator::Key;

use super::Subject;
use super::report::{Grade, Report};
use crate::commands::nodes::describe_own;
use crate::key_file::{self, is_open_to_all};
use crate::offline;

pub(super) fn configuration(local: &LocalNode, report: &mut Report) {
    let config = &local.config;
    let file = local.config.file.display();
    let mut groups = config.groups.values().flat_map(|nodes| nodes.values());
    let has_password = groups.any(|group| {
        group
            .postgres
            .as_ref()
            .is_some_and(|target| target.has_password)
    });
    let (grade, message) = match local.groups().count() as u64 {
        0 => (
            Grade::Fault,
            format!(
                "{} carries no group; add it to the `nodes` of one",
                local.name
            ),
        ),
        _ if has_password && is_open_to_all(&config.file) => (
            Grade::Fault,
            format!("every user can read the password in it; run `chmod 600 {file}`"),
        ),
        groups => (
            Grade::Ok,
            format!(
                "{file} gives {} {}",
                local.name,
                counted(groups, "group", "groups")
            ),
        ),
    };
    report.add("config", grade, message);
}

pub(super) fn key(local: &LocalNode, report: &mut Report) -> Option<Key> {
    let file = &local.config.key_file;
    let key = report.require("key", key_file::read(file))?;
    match key_file::exposure(file) {
        Some(exposure) => report.add("key", Grade::Fault, exposure),
        None => report.add(
            "key",
            Grade::Ok,
            format!("{} is closed to other users", file.display()),
        ),
    }
    Some(key)
}

pub(super) async fn state<'a>(local: &'a LocalNode, report: &mut Report) -> Subject<'a> {
    let usable = state_directory(local, report).and_then(|()| read_role(local));
    let role = report.require("state", usable);
    let is_running = role.is_some() && Client(local).is_running().await;
    if is_running {
        running_daemon(local, report).await;
    } else if role.is_some() {
        addresses(local, report);
    }
    Subject {
        local,
        is_running,
        is_new: matches!(role, Some(None)),
        is_primary: role.and_then(|role| {
            role.as_ref().map_or(
                Some(local.name == local.config.first_primary),
                offline::is_primary,
            )
        }),
    }
}

fn state_directory(local: &LocalNode, report: &mut Report) -> Result<(), Failure> {
    let shown = local.state_dir.display();
    let nearest = local
        .state_dir
        .ancestors()
        .find(|path| path.exists())
        .unwrap_or(Path::new("/"));
    if !nearest.is_dir() {
        return Err(Failure::failed(format!(
            "{} is not a directory; correct state_dir",
            nearest.display()
        )));
    }
    let space =
        eaccess(nearest, AccessFlags::all() - AccessFlags::F_OK).and_then(|()| statvfs(nearest));
    let space = space.map_err(|cause| {
        Failure::failed(format!(
            "cannot write {shown}: {}; run twinlog as root, or set state_dir",
            cause.desc()
        ))
    })?;
    let free = space
        .blocks_available()
        .saturating_mul(space.fragment_size());
    let limits = local
        .groups()
        .map(|(_, group)| group.journal_limit_bytes)
        .fold(0, u64::saturating_add);
    let size = |bytes| ByteSize(bytes).display().iec();
    let found = format!("{shown} has {} free", size(free));
    if free < limits {
        report.add(
            "state",
            Grade::Warning,
            format!(
                "{found}, and a backlog may take {}; make room, or lower journal_limit",
                size(limits)
            ),
        )
    } else {
        report.add("state", Grade::Ok, found)
    }
    Ok(())
}

async fn running_daemon(local: &LocalNode, report: &mut Report) {
    let (grade, message) = match describe_own(local).await {
        Err(failure) => (Grade::Unreachable, failure.message),
        Ok(own) if own.config_digest != local.config.digest => (
            Grade::Degraded,
            "it was started with other settings than the file has now; restart it".into(),
        ),
        Ok(own) if own.version != env!("CARGO_PKG_VERSION") => (
            Grade::Warning,
            format!("it still runs release {}; restart it", own.version),
        ),
        Ok(_) => (Grade::Ok, "it is running".into()),
    };
    report.add("daemon", grade, message);
}

fn addresses(local: &LocalNode, report: &mut Report) {
    let http = &local.config.nodes[&local.name].http;
    for address in [&local.address].into_iter().chain(http) {
        match TcpListener::bind(address) {
            Ok(_) => report.add(
                "daemon",
                Grade::Ok,
                format!("it is not running, and can listen on {address}"),
            ),
            Err(cause) => report.add(
                "daemon",
                Grade::Fault,
                format!(
                    "cannot listen on {address}: {cause}; give {} an address of this machine with \
                     a free port, or correct --node",
                    local.name
                ),
            ),
        }
    }
}
