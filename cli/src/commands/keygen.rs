//! `twinlog keygen`

use std::path::PathBuf;

use serde_json::json;
use twinlog_config::{Config, default_key_file};
use twinlog_problems::{Exit, Failure};

use crate::global::{Global, ensure_key};
use crate::offline::DATABASE_SYNTAX;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Where to write it [default: key_file, or twinlog.key beside the configuration]
    file: Option<PathBuf>,
}

pub(super) fn run(args: Args, global: &Global) -> Result<Exit, Failure> {
    let file = match args.file {
        Some(file) => file,
        None if global.config.exists() => Config::load(&global.config, DATABASE_SYNTAX)?.key_file,
        None => default_key_file(&global.config),
    };
    let created = ensure_key(&file)?;
    let shown = file.display().to_string();
    let text = if created {
        format!("wrote {shown}; copy it to every other node, and keep it secret")
    } else {
        format!("{shown} already holds a key, and is left as it is")
    };
    let result = json!({ "key_file": shown, "created": created });
    global.output().conclude(Exit::Fine, &result, &text)
}
