//! What a unit's daemon was running with. A release must work even if the configuration is now broken.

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
}

impl Record {
    pub fn of(unit: &str) -> Result<Self, Failure> {
        if unit.is_empty() || unit.contains('/') {
            return Err(Failure::usage(format!(
                "{unit:?} is not the name of a unit; write one such as twinlog.service"
            )));
        }
        let file = |ending| {
            Path::new(FOLDER).join(format!("{}.{ending}", unit.trim_end_matches(".service")))
        };
        Ok(Self {
            start_file: file("start"),
            down_file: file("down"),
        })
    }

    /// The unit that has run this node's daemon since the last release, and so may start another.
    pub fn unit_of(local: &LocalNode, syntax: DatabaseSyntax) -> Option<String> {
        let names = fs::read_dir(FOLDER)
            .ok()?
            .flatten()
            .map(|entry| entry.file_name());
        let mut units = names.filter_map(|name| {
            Some(format!(
                "{}.service",
                name.to_str()?.strip_suffix(".start")?
            ))
        });
        units.find(|unit| {
            let recorded = Self::of(unit).and_then(|record| record.local_node(syntax));
            recorded
                .ok()
                .flatten()
                .is_some_and(|node| node.state_dir == local.state_dir)
        })
    }

    /// The record of a daemon that has worked is the better one.
    pub(super) fn note_start(&self, local: &LocalNode) {
        if !self.start_file.exists() {
            self.store(local);
        }
    }

    pub(super) fn note_ready(&self, local: &LocalNode) {
        self.store(local);
        let _ = fs::remove_file(&self.down_file);
    }

    fn store(&self, local: &LocalNode) {
        let file = &local.config.file;
        let store = || {
            create_private(Path::new(FOLDER))?;
            let start = Start {
                node: local.name.clone(),
                file: file.into(),
                text: fs::read(file).context("read", file)?,
            };
            Ok::<_, Failure>(state_file::save(&self.start_file, &start).map_err(Error::from)?)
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
        let start: Option<Start> = state_file::load(&self.start_file).map_err(Error::from)?;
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

    pub fn remove(&self) {
        for file in [&self.start_file, &self.down_file] {
            let _ = fs::remove_file(file);
        }
    }
}
