//! `twinlog init`

mod prompts;

use std::fs;
use std::path::Path;
use std::str::FromStr;
use twinlog_config::parse_duration;

use serde_json::json;
use twinlog_config::{Config, check_address, check_name, key_file};
use twinlog_problems::{Context, Exit, Failure};

use crate::global::{Global, ensure_key};
use crate::offline::DATABASE_SYNTAX;

const DEFAULT_PORT: u16 = 7450;
const EXAMPLE: &str = "\
On a terminal, it asks for what is left out.

Example:
  twinlog init --primary alpha=192.0.2.1 --backup beta=192.0.2.2 --path /srv/shop";

#[derive(clap::Args)]
#[command(after_help = EXAMPLE)]
pub(crate) struct Args {
    /// The node that has the data now. The port is 7450 unless given
    #[arg(long, value_name = "NAME=ADDRESS")]
    pub(super) primary: Option<NodeAddress>,
    /// A node that is to keep a copy; repeat it for more
    #[arg(long, value_name = "NAME=ADDRESS")]
    pub(super) backup: Vec<NodeAddress>,
    /// The directory to replicate; repeat it as NAME=DIR where nodes differ
    #[arg(long, value_name = "[NAME=]DIR")]
    pub(super) path: Vec<String>,
    /// The database to replicate, such as 'postgresql:///shop?user=postgres', likewise
    #[arg(long, value_name = "[NAME=]CONNECTION")]
    pub(super) postgres: Vec<String>,
    /// Where journals and state are kept, likewise [default: /var/lib/twinlog]
    #[arg(long, value_name = "[NAME=]DIR")]
    pub(super) state_dir: Vec<String>,
    /// How far back each backup can clone, such as 24h. It keeps a second copy and the journal for that
    #[arg(long, value_name = "DURATION", value_parser = window)]
    pub(super) restore_window: Option<String>,
    /// The group's name
    #[arg(long, value_name = "NAME", default_value = "main", value_parser = name)]
    pub(super) group: String,
}

#[derive(Clone)]
pub(super) struct NodeAddress {
    pub(super) name: String,
    pub(super) address: String,
}

fn name(text: &str) -> Result<String, String> {
    check_name(text).map(|()| text.to_owned())
}

fn window(text: &str) -> Result<String, String> {
    match parse_duration(text)? {
        std::time::Duration::ZERO => Err("give a longer time, or none".into()),
        _ => Ok(text.trim().to_owned()),
    }
}

impl FromStr for NodeAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let form = "write the node's name and address, such as alpha=192.0.2.1";
        let (node, given) = text.split_once('=').ok_or(form)?;
        let with_port = format!("{given}:{DEFAULT_PORT}");
        let address = match check_address(&with_port) {
            Ok(()) => with_port,
            Err(_) => check_address(given).map(|()| given.to_owned())?,
        };
        let name = name(node)?;
        Ok(Self { name, address })
    }
}

pub(super) fn run(args: Args, global: &Global) -> Result<Exit, Failure> {
    let config = write(&prompts::complete(args, &global.config)?, &global.config)?;
    let file = config.file.display();
    let key_file = config.key_file.display();
    let text = format!(
        "wrote {file} and {key_file}\n\
         Copy both to every other node, and run `twinlog check` on each."
    );
    let result = json!({ "config": file.to_string(), "key_file": key_file.to_string() });
    global.output().conclude(Exit::Fine, &result, &text)
}

/// Writes the configuration and its key. Neither ever replaces an existing file.
pub(super) fn write(args: &Args, file: &Path) -> Result<Config, Failure> {
    let text = args.render()?;
    let config = Config::parse(file, text.as_bytes(), DATABASE_SYNTAX)
        .map_err(|failure| failure.because("nothing was written, since it would be wrong"))?;
    let exists = file.try_exists().context("read", file)?;
    if exists && fs::read(file).context("read", file)? != text.as_bytes() {
        return Err(already_exists(file));
    }
    ensure_key(&config.key_file)?;
    if !exists {
        // A connection string may hold a password.
        let is_secret = !args.postgres.is_empty();
        let mode = if is_secret { 0o600 } else { 0o644 };
        key_file::create_atomically(file, &text, mode)?;
    }
    Ok(config)
}

fn already_exists(file: &Path) -> Failure {
    Failure::refused(format!(
        "{} already exists, and is left as it is; edit it, or remove it first",
        file.display()
    ))
}

fn quoted(text: &str) -> String {
    toml::Value::from(text).to_string()
}

fn key(name: &str) -> String {
    if name.is_ascii() && !name.contains('.') {
        name.to_owned()
    } else {
        quoted(name)
    }
}

impl Args {
    fn nodes(&self) -> impl Iterator<Item = &NodeAddress> {
        self.primary.iter().chain(&self.backup)
    }

    /// What `--flag` gives to a node, as a TOML value.
    fn value(&self, flag: &str, given: &[String], node: &str) -> Result<Option<String>, Failure> {
        let is_directory = flag != "postgres";
        let mut own = Vec::new();
        let mut common = Vec::new();
        for text in given {
            match text.split_once('=').filter(|(name, _)| !name.contains('/')) {
                Some((name, value)) if name == node => own.push(value),
                Some((name, _)) if self.nodes().any(|known| known.name == name) => {}
                Some((name, _)) if is_directory => {
                    return Err(Failure::usage(format!(
                        "--{flag} names {name:?}, which is not a node; if that is part of the \
                         path, write ./{text}"
                    )));
                }
                Some((name, rest)) if rest.starts_with("postgresql://") => {
                    return Err(Failure::usage(format!(
                        "--{flag} names {name:?}, which is not a node"
                    )));
                }
                _ => common.push(&**text),
            }
        }
        if own.len() > 1 || common.len() > 1 {
            let advice = "give it once, and add further groups to the file";
            return Err(Failure::usage(format!(
                "--{flag} is given twice for {node}; {advice}"
            )));
        }
        match own.first().or(common.first()) {
            Some(path) if is_directory => {
                let absolute = std::path::absolute(path).ok();
                let unusable =
                    || Failure::usage(format!("--{flag} cannot be {path:?}; give a full path"));
                let text = absolute.as_deref().and_then(Path::to_str);
                Ok(Some(quoted(text.ok_or_else(unusable)?)))
            }
            other => Ok(other.map(|text| quoted(text))),
        }
    }

    /// The group's line for a store, if it has that store.
    fn store_line(&self, flag: &str, given: &[String]) -> Result<String, Failure> {
        if given.is_empty() {
            return Ok(String::new());
        }
        let mut values = Vec::new();
        for NodeAddress { name, .. } in self.nodes() {
            let lacking = || Failure::usage(format!("{name} has no {flag}; add --{flag} {name}=…"));
            let value = self.value(flag, given, name)?.ok_or_else(lacking)?;
            values.push((key(name), value));
        }
        if values.iter().all(|(_, value)| *value == values[0].1) {
            return Ok(format!("{flag} = {}\n", values[0].1));
        }
        let pair = |(node, value)| format!("{node} = {value}");
        let pairs: Vec<_> = values.into_iter().map(pair).collect();
        Ok(format!("{flag} = {{ {} }}\n", pairs.join(", ")))
    }

    fn render(&self) -> Result<String, Failure> {
        let primary = self
            .primary
            .as_ref()
            .expect("the prompts have asked for it");
        let mut text = format!(
            "# The same file on every node. A change takes effect at a restart.\n\
             first_primary = {}\n",
            quoted(&primary.name)
        );
        for NodeAddress { name, address } in self.nodes() {
            if self.nodes().filter(|other| other.name == *name).count() > 1 {
                return Err(Failure::usage(format!(
                    "two nodes are named {name}; rename one"
                )));
            }
            text += &format!("\n[nodes.{}]\naddress = {}\n", key(name), quoted(address));
            if let Some(state_dir) = self.value("state-dir", &self.state_dir, name)? {
                text += &format!("state_dir = {state_dir}\n");
            }
        }
        text += &format!("\n[groups.{}]\n", key(&self.group));
        text += &self.store_line("path", &self.path)?;
        text += &self.store_line("postgres", &self.postgres)?;
        Ok(match &self.restore_window {
            Some(window) => text + &format!("restore_window = {}\n", quoted(window)),
            None => {
                text + "# With this, each backup can go back in time, to undo a mistake:\n\
                        # restore_window = \"24h\"\n"
            }
        })
    }
}
