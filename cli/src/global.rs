//! The options of every command, and the configuration and key that they lead to.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use twinlog_config::{Config, LocalNode, key_file};
use twinlog_daemon::{Setup, Stores};
use twinlog_problems::{Context, Failure};
use twinlog_replicator::Key;

use crate::offline::DATABASE_SYNTAX;
use crate::output::{Output, warn};

#[derive(clap::Args)]
#[command(next_help_heading = "Options of every command")]
pub(crate) struct Global {
    /// The configuration file, the same on every node
    #[arg(long, global = true, value_name = "FILE", env = "TWINLOG_CONFIG")]
    #[arg(default_value = "/etc/twinlog/twinlog.toml")]
    pub(crate) config: PathBuf,
    /// This node's name in that file [default: the host name]
    #[arg(long, global = true, value_name = "NAME", env = "TWINLOG_NODE")]
    pub(crate) node: Option<String>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

impl Global {
    pub(crate) fn output(&self) -> Output {
        if self.json {
            Output::Json
        } else {
            Output::Text
        }
    }

    /// All that a daemon is given.
    pub(crate) fn setup(&self, stores: Arc<dyn Stores>) -> Result<Setup, Failure> {
        let local = self.local_node()?;
        let key = load_key(&local.config.key_file)?;
        Ok(Setup { local, key, stores })
    }

    pub(crate) fn local_node(&self) -> Result<LocalNode, Failure> {
        Config::load(&self.config, DATABASE_SYNTAX)?.into_local(self.node.as_deref())
    }
}

/// Warns of a key that other users can read.
fn load_key(path: &Path) -> Result<Key, Failure> {
    let key = key_file::read(path)?;
    if let Some(exposure) = key_file::exposure(path) {
        warn(&exposure);
    }
    Ok(key)
}

/// Writes a key unless one is there, because the other nodes depend on that. True if it wrote one.
pub(crate) fn ensure_key(path: &Path) -> Result<bool, Failure> {
    if path.try_exists().context("read", path)? {
        return load_key(path).map(|_| false);
    }
    let pem = Key::generate().context("make a key for", path)?;
    key_file::create_atomically(path, &pem, 0o600).map(|()| true)
}
