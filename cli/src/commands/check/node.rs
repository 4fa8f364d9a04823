//! The node's own files, and its daemon.

use std::net::TcpListener;
use std::path::Path;

use nix::sys::statvfs::statvfs;
use nix::unistd::{AccessFlags, eaccess};
use twinlog_config::LocalNode;
use twinlog_config::key_file::{self, is_open_to_all};
use twinlog_daemon::{Client, read_role};
use twinlog_problems::{Failure, counted};
use twinlog_replicator::Key;

use super::Subject;
use super::report::{Grade, Report, Verdict};
use crate::commands::nodes::describe_own;
use crate::offline;
use crate::output::size;

pub(super) fn configuration(local: &LocalNode, report: &mut Report) {
    let config = &local.config;
    let node = &local.name;
    let file = config.file.display();
    let mut databases = config.all_groups().flat_map(|group| &group.postgres);
    let has_password = databases.any(|database| database.has_password);
    let verdict = match local.groups().count() as u64 {
        0 => Grade::Fault.with(format!(
            "{node} carries no group; add it to the `nodes` of one"
        )),
        _ if has_password && is_open_to_all(&config.file) => Grade::Fault.with(format!(
            "every user can read the password in it; run `chmod 600 {file}`"
        )),
        groups => {
            let groups = counted(groups, "group", "groups");
            Grade::Ok.with(format!("{file} gives {node} {groups}"))
        }
    };
    report.add("config", verdict);
}

pub(super) fn key(local: &LocalNode, report: &mut Report) -> Option<Key> {
    let key = report.require("key", key_file::read(&local.config.key_file))?;
    key_exposure(local, report);
    Some(key)
}

pub(super) fn key_exposure(local: &LocalNode, report: &mut Report) {
    let file = &local.config.key_file;
    let verdict = match key_file::exposure(file) {
        Some(exposure) => Grade::Fault.with(exposure),
        None => Grade::Ok.with(format!("{} is closed to other users", file.display())),
    };
    report.add("key", verdict);
}

pub(super) async fn state<'a>(local: &'a LocalNode, report: &mut Report) -> Subject<'a> {
    let usable = state_directory(local).and_then(|verdict| {
        report.add("state", verdict);
        read_role(local)
    });
    let role = report.require("state", usable);
    let is_running = role.is_some() && Client(local).is_running().await;
    if is_running {
        report.add("daemon", running_daemon(local).await);
    } else if role.is_some() {
        addresses(local, report);
    }
    Subject {
        local,
        is_running,
        is_new: matches!(role, Some(None)),
        is_primary: role.and_then(|role| match role {
            Some(role) => offline::is_primary(&role),
            None => Some(local.name == local.config.first_primary),
        }),
    }
}

fn state_directory(local: &LocalNode) -> Result<Verdict, Failure> {
    let shown = local.state_dir.display();
    let nearest = local.state_dir.ancestors().find(|path| path.exists());
    let nearest = nearest.unwrap_or(Path::new("/"));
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

    let found = format!("{shown} has {} free", size(free));
    if free < limits {
        return Ok(Grade::Warning.with(format!(
            "{found}, and a backlog may take {}; make room, or lower journal_limit",
            size(limits)
        )));
    }
    Ok(Grade::Ok.with(found))
}

async fn running_daemon(local: &LocalNode) -> Verdict {
    match describe_own(local).await {
        Err(failure) => Grade::Unreachable.with(failure.message),
        Ok(own) if own.config_digest != local.config.digest => Grade::Degraded
            .with("it was started with other settings than the file has now; restart it"),
        Ok(own) if own.version != env!("CARGO_PKG_VERSION") => {
            Grade::Warning.with(format!("it still runs release {}; restart it", own.version))
        }
        Ok(_) => Grade::Ok.with("it is running"),
    }
}

fn addresses(local: &LocalNode, report: &mut Report) {
    let http = &local.config.nodes[&local.name].http;
    for address in [&local.address].into_iter().chain(http) {
        let verdict = match TcpListener::bind(address) {
            Ok(_) => Grade::Ok.with(format!("it is not running, and can listen on {address}")),
            Err(cause) => Grade::Fault.with(format!(
                "cannot listen on {address}: {cause}; give {} an address of this machine with \
                     a free port, or correct --node",
                local.name
            )),
        };
        report.add("daemon", verdict);
    }
}
