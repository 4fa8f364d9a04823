//! libpq's connection service files, which hold named sets of keywords.

use std::fs;
use std::path::Path;

use super::keywords::{self, MANUAL};
use super::target::{in_home, variable};

/// Where the packages of Debian, of PostgreSQL for Red Hat, and of Red Hat keep the system's file.
const SYSTEM_DIRECTORIES: [&str; 3] = ["/etc/postgresql-common", "/etc/sysconfig/pgsql", "/etc"];

type Settings = Vec<(&'static str, String)>;

/// The service's keywords and their values, from the user's file or else from the system's.
pub(super) fn read(name: &str) -> Result<Settings, String> {
    let own = variable("PGSERVICEFILE")?.or_else(|| in_home(".pg_service.conf"));
    let directories = match variable("PGSYSCONFDIR")? {
        Some(directory) => vec![directory],
        None => SYSTEM_DIRECTORIES.map(String::from).into(),
    };
    let system = directories
        .iter()
        .map(|directory| format!("{directory}/pg_service.conf"))
        .find(|file| Path::new(file).exists());
    for file in own.into_iter().chain(system) {
        let text = fs::read(&file).map_err(|cause| {
            format!("cannot read the service file {file}: {cause}; correct it, or PGSERVICEFILE")
        })?;
        if let Some(settings) = section(&file, &String::from_utf8_lossy(&text), name)? {
            return Ok(settings);
        }
    }
    Err(format!(
        "the service {name:?} is not defined; add it to ~/.pg_service.conf, or name its file in \
         PGSERVICEFILE"
    ))
}

/// `None` if the file lacks the service.
fn section(file: &str, text: &str, name: &str) -> Result<Option<Settings>, String> {
    let header = format!("[{name}]");
    let mut lines = (1..).zip(text.lines().map(str::trim));
    if !lines.any(|(_, line)| line.starts_with(&header)) {
        return Ok(None);
    }
    let mut settings = Settings::new();
    for (number, line) in lines.take_while(|(_, line)| !line.starts_with('[')) {
        if !line.is_empty() && !line.starts_with('#') {
            let setting = setting(line).map_err(|fault| format!("line {number} of {file} {fault}"));
            settings.extend(setting?);
        }
    }
    Ok(Some(settings))
}

/// `None` for an empty value. An error never quotes the line, which may hold a password.
fn setting(line: &str) -> Result<Option<(&'static str, String)>, String> {
    if line.starts_with("ldap") {
        return Err("asks for an LDAP look-up, which twinlog lacks; give the values there".into());
    }
    let known = line
        .split_once('=')
        .and_then(|(name, value)| Some((keywords::find(name)?, value)));
    match known {
        None => Err(format!(
            "is not keyword=value, with no space between; {MANUAL} lists the keywords"
        )),
        Some((keyword, _)) if keyword.name == "service" => {
            Err("names another service; copy that one's values instead".into())
        }
        Some((_, "")) => Ok(None),
        Some((keyword, value)) => {
            keyword.check(value)?;
            Ok(Some((keyword.name, value.to_owned())))
        }
    }
}
