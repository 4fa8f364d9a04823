//! Shows everyone on the machine whether this node takes writes: as a file, and as a systemd target.
//!
//! The file is what `twinlog is-primary` reads for a user who may not ask the daemon, and the target cannot be
//! started without it. Both outlast the daemon, as the node's role does, and neither outlasts a boot.

use std::fs::{self, Permissions};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use twinlog_config::{LocalNode, Program, Run};
use twinlog_problems::Failure;

use crate::process::boot_id;

/// The targets name it too.
const FOLDER: &str = "/run/twinlog-primary";

#[derive(Serialize, Deserialize)]
struct Content {
    config: String,
    node: String,
    boot: String,
    target: Option<String>,
}

/// The same for each way to write the path, as far as this user can tell.
fn key(config: &Path) -> String {
    let real = config
        .canonicalize()
        .or_else(|_| std::path::absolute(config));
    real.as_deref().unwrap_or(config).to_string_lossy().into()
}

fn flags_of(config: &Path, node: Option<&str>) -> Vec<(PathBuf, Content)> {
    let config = key(config);
    let read = |entry: fs::DirEntry| {
        let content: Content = serde_json::from_slice(&fs::read(entry.path()).ok()?).ok()?;
        let is_wanted = content.config == config && node.is_none_or(|node| node == content.node);
        is_wanted.then(|| (entry.path(), content))
    };
    fs::read_dir(FOLDER)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(read)
        .collect()
}

/// With no `node`, it is about any that runs with that configuration on this machine.
pub fn is_raised(config: &Path, node: Option<&str>) -> bool {
    flags_of(config, node)
        .iter()
        .any(|(_, content)| content.boot == boot_id())
}

/// `unit` is the one that runs the daemon. It does not wait for the target.
pub(crate) fn raise(local: &LocalNode, unit: Option<&str>) {
    let unit = unit.map(|unit| unit.trim_end_matches(".service"));
    let target = unit.map(|unit| match unit.split_once('@') {
        Some((_, instance)) => format!("twinlog-primary@{instance}.target"),
        None => "twinlog-primary.target".into(),
    });
    let content = Content {
        config: key(&local.config.file),
        node: local.name.clone(),
        boot: boot_id(),
        target,
    };
    let digest =
        BuildHasherDefault::<DefaultHasher>::default().hash_one((&content.config, &content.node));
    let file = Path::new(FOLDER).join(content.target.clone().unwrap_or(format!("{digest:016x}")));
    let was_raised = is_raised(&local.config.file, Some(&local.name));
    let write = || {
        let draft = file.with_extension("new");
        fs::create_dir_all(FOLDER)?;
        fs::set_permissions(FOLDER, Permissions::from_mode(0o755))?;
        fs::write(&draft, serde_json::to_vec(&content)?)?;
        fs::set_permissions(&draft, Permissions::from_mode(0o644))?;
        fs::rename(&draft, &file)
    };
    match write() {
        // A daemon that is not root has no target, and its own user can ask it.
        Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => {}
        Err(cause) => tracing::warn!("cannot write {}: {cause}", file.display()),
        Ok(()) => {
            // To start it again would also start what the operator has stopped.
            let is_down =
                |target: &&String| !was_raised || systemctl(local, &["is-active"], target).is_err();
            let start = |target| systemctl(local, &["start", "--no-block"], target);
            if let Some(Err(failure)) = content.target.as_ref().filter(is_down).map(|it| start(it))
            {
                tracing::warn!("{}", failure.message);
            }
        }
    }
}

/// Returns once the units that are bound to the target have stopped, or fails after the hooks' timeout.
pub fn lower(local: &LocalNode) -> Result<(), Failure> {
    let mut outcome = Ok(());
    for (file, content) in flags_of(&local.config.file, Some(&local.name)) {
        let stop = |arguments| {
            content
                .target
                .iter()
                .try_for_each(|it| systemctl(local, arguments, it))
        };
        // The file goes last, so that a crash in between leaves the stop to the next daemon.
        let stopped = stop(&["stop"]);
        if let Err(cause) = fs::remove_file(&file) {
            tracing::warn!("cannot remove {}: {cause}", file.display());
        }
        // Something may have started it again meanwhile.
        outcome = outcome.and(stopped).and(stop(&["stop", "--no-block"]));
    }
    outcome
}

/// For a node that twinlog leaves. The application goes on.
pub fn forget(config: &Path, node: Option<&str>) {
    for (file, _) in flags_of(config, node) {
        let _ = fs::remove_file(file);
    }
}

fn systemctl(local: &LocalNode, arguments: &[&str], target: &str) -> Result<(), Failure> {
    let program = Program {
        path: "systemctl".into(),
        arguments: arguments
            .iter()
            .chain(&["--", target])
            .map(|&it| it.into())
            .collect(),
    };
    let run = Run {
        title: &format!("`systemctl {} {target}`", arguments[0]),
        variables: &[],
        input: &[],
        timeout: local.config.hooks.timeout,
        is_called_off: &|| false,
    };
    run.of(&program, local).map_err(Failure::failed)
}
