//! Asks on a terminal for what the flags of `init` have left out.

use std::io::{self, IsTerminal};
use std::path::Path;

use twinlog_postgres::Target;
use twinlog_problems::Failure;

use super::{Args, NodeAddress, already_exists, name};
use crate::output::{ask, warn};

pub(super) fn complete(mut args: Args, file: &Path) -> Result<Args, Failure> {
    let has_store = !(args.path.is_empty() && args.postgres.is_empty());
    let lacking = [
        (args.primary.is_none(), "--primary NAME=ADDRESS"),
        (args.backup.is_empty(), "--backup NAME=ADDRESS"),
        (!has_store, "--path DIR or --postgres CONNECTION"),
    ];
    let lacking: Vec<_> = lacking
        .into_iter()
        .filter_map(|(lacks, flag)| lacks.then_some(flag))
        .collect();
    if !lacking.is_empty() && !io::stdin().is_terminal() {
        let flags = lacking.join(", and ");
        return Err(Failure::usage(format!(
            "nothing was written; give {flags}, or run this on a terminal to be asked"
        )));
    } else if !lacking.is_empty() && file.exists() {
        return Err(already_exists(file));
    }
    if args.primary.is_none() {
        let role = "the primary, which has the data now";
        args.primary = Some(node(role, host_name(), None)?);
    }
    if args.backup.is_empty() {
        args.backup = vec![node("the backup", None, args.primary.as_ref())?];
    }
    if !has_store {
        (args.path, args.postgres) = stores()?;
    }
    if !lacking.is_empty() && args.restore_window.is_none() {
        let question = "How far back should a backup be able to go, to undo a mistake, such as 24h? That takes a second copy [none]:";
        args.restore_window = until_valid(question, |answer| match answer {
            "" | "none" | "off" => Ok(None),
            _ => super::window(answer).map(Some),
        })?;
    }
    Ok(args)
}

/// Asks until `read` takes the answer.
fn until_valid<T>(question: &str, read: impl Fn(&str) -> Result<T, String>) -> Result<T, Failure> {
    loop {
        let answer = ask(question)
            .ok_or_else(|| Failure::usage("nothing was written, since the input has ended"))?;
        match read(&answer) {
            Ok(value) => return Ok(value),
            Err(reason) => warn(&reason),
        }
    }
}

fn host_name() -> Option<String> {
    let host = nix::unistd::gethostname().ok()?;
    name(host.to_str()?.split('.').next()?).ok()
}

fn node(
    role: &str,
    usual: Option<String>,
    other: Option<&NodeAddress>,
) -> Result<NodeAddress, Failure> {
    let offer = usual.as_ref().map(|usual| format!(" [{usual}]"));
    let question = format!("Host name of {role}{}:", offer.unwrap_or_default());
    let name = until_valid(&question, |answer| match &usual {
        Some(usual) if answer.is_empty() => Ok(usual.clone()),
        _ if other.is_some_and(|other| other.name == answer) => {
            Err(format!("{answer} is the primary; name another node"))
        }
        _ => name(answer),
    })?;
    let question = format!("Address at which other nodes reach {name}, as HOST or HOST:PORT:");
    until_valid(&question, |answer| format!("{name}={answer}").parse())
}

/// The values of `--path` and `--postgres`.
fn stores() -> Result<(Vec<String>, Vec<String>), Failure> {
    loop {
        let path = until_valid("Directory to replicate [none]:", directory)?;
        let question = "Database to replicate, as a name or a connection string [none]:";
        let postgres = until_valid(question, database)?;
        if path.is_some() || postgres.is_some() {
            return Ok((path.into_iter().collect(), postgres.into_iter().collect()));
        }
        warn("there would be nothing to replicate; give a directory, a database or both");
    }
}

fn directory(answer: &str) -> Result<Option<String>, String> {
    match answer {
        "" => Ok(None),
        _ if answer.starts_with('/') => Ok(Some(answer.to_owned())),
        _ => Err("give the full path, such as /srv/shop".into()),
    }
}

/// A bare name is a database on the node's own server, as Debian sets that up.
fn database(answer: &str) -> Result<Option<String>, String> {
    let is_bare = answer
        .chars()
        .all(|c| c.is_alphanumeric() || "_-.".contains(c));
    match answer {
        "" => Ok(None),
        _ if is_bare => Ok(Some(format!(
            "postgresql:///{answer}?host=/run/postgresql&user=postgres"
        ))),
        _ => match answer.parse::<Target>() {
            Ok(_) => Ok(Some(answer.to_owned())),
            Err(reason) => Err(format!("that {reason}")),
        },
    }
}
