//! What a unit's daemon was running with. A release, and the fence at a boot, must work even if the
//! configuration is now broken.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use twinlog_config::{Config, DatabaseSyntax, LocalNode};
use twinlog_problems::{Context, Failure};
use twinlog_replicator::Error;
use twinlog_state::state_file;

use crate::state_dir::create_private;

const FOLDER: &str = "/run/twinlog";
const LASTING_FOLDER: &str = "/var/lib/twinlog-units";

/// It is stored: add no fields.
#[derive(Serialize, Deserialize)]
struct Start {
    node: String,
    file: OsString,
    text: Vec<u8>,
}

pub struct Record {
    start_file: PathBuf,
    /// It exists from a daemon's end until another is ready.
    down_file: PathBuf,
    /// As `start_file`, of the last daemon that was ready. It outlasts a release and a boot.
    ready_file: PathBuf,
}

impl Record {
    pub fn of(unit: &str) -> Result<Self, Failure> {
        if unit.is_empty() || unit.contains('/') {
            return Err(Failure::usage(format!(
                "{unit:?} is not the name of a unit; write one such as twinlog.service"
            )));
        }
        let file = |folder, ending| {
            Path::new(folder).join(format!("{}.{ending}", unit.trim_end_matches(".service")))
        };
        Ok(Self {
            start_file: file(FOLDER, "start"),
            down_file: file(FOLDER, "down"),
            ready_file: file(LASTING_FOLDER, "start"),
        })
    }

    /// The unit that has last run this node's daemon, and so may start another.
    pub fn unit_of(local: &LocalNode, syntax: DatabaseSyntax) -> Option<String> {
        let names = [FOLDER, LASTING_FOLDER]
            .into_iter()
            .flat_map(fs::read_dir)
            .flatten()
            .flatten()
            .map(|entry| entry.file_name());
        let mut units = names.filter_map(|name| {
            Some(format!(
                "{}.service",
                name.to_str()?.strip_suffix(".start")?
            ))
        });
        units.find(|unit| {
            let recorded = Self::of(unit)
                .and_then(|record| Ok(record.local_node(syntax)?.or(record.last_ready(syntax)?)));
            recorded
                .ok()
                .flatten()
                .is_some_and(|node| node.state_dir == local.state_dir)
        })
    }

    /// The record of a daemon that has worked is the better one.
    pub(super) fn note_start(&self, local: &LocalNode) {
        if !self.start_file.exists() {
            Self::store(&self.start_file, local);
        }
    }

    pub(super) fn note_ready(&self, local: &LocalNode) {
        Self::store(&self.start_file, local);
        Self::store(&self.ready_file, local);
        let _ = fs::remove_file(&self.down_file);
    }

    fn store(path: &Path, local: &LocalNode) {
        let file = &local.config.file;
        let store = || {
            path.parent().into_iter().try_for_each(create_private)?;
            let start = Start {
                node: local.name.clone(),
                file: file.into(),
                text: fs::read(file).context("read", file)?,
            };
            Ok::<_, Failure>(state_file::save(path, &start).map_err(Error::from)?)
        };
        if let Err(failure) = store() {
            tracing::warn!(
                "{}; if this daemon dies for good, run `twinlog release`",
                failure.message
            );
        }
    }

    /// `None` if no daemon has started since the last release.
    pub fn local_node(&self, syntax: DatabaseSyntax) -> Result<Option<LocalNode>, Failure> {
        Self::load(&self.start_file, syntax)
    }

    /// `None` if no daemon of this unit has ever been ready.
    pub fn last_ready(&self, syntax: DatabaseSyntax) -> Result<Option<LocalNode>, Failure> {
        Self::load(&self.ready_file, syntax)
    }

    fn load(path: &Path, syntax: DatabaseSyntax) -> Result<Option<LocalNode>, Failure> {
        let start: Option<Start> = state_file::load(path).map_err(Error::from)?;
        start
            .map(|start| {
                Config::parse(start.file.as_ref(), &start.text, syntax)?
                    .into_local(Some(&start.node))
            })
            .transpose()
    }

    /// How long no daemon has been ready, counted from the first time that this is asked.
    pub fn down_for(&self) -> Duration {
        let _ = File::create_new(&self.down_file);
        let since = fs::metadata(&self.down_file).and_then(|file| file.modified());
        since
            .ok()
            .and_then(|since| since.elapsed().ok())
            .unwrap_or_default()
    }

    /// For an uninstall.
    pub fn forget(&self) {
        self.remove();
        let _ = fs::remove_file(&self.ready_file);
        let _ = fs::remove_dir(LASTING_FOLDER);
    }

    pub fn remove(&self) {
        for file in [&self.start_file, &self.down_file] {
            let _ = fs::remove_file(file);
        }
    }
}
