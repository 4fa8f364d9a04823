//! The schema and the roles, as PostgreSQL's own programs write them.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::unistd::{Uid, User};

use crate::client::Connection;
use crate::{Error, Target};

const ENTRY: &str = "\n--\n-- Name: ";

pub(super) struct Dumper<'a> {
    target: &'a Target,
    os_user: Option<User>,
    /// Empty, they are looked for in `PATH`.
    programs: PathBuf,
    encoding: String,
}

impl<'a> Dumper<'a> {
    /// It prefers the programs of the server's own version.
    pub(super) fn new(target: &'a Target, connection: &mut Connection) -> Result<Self, Error> {
        let major = connection.version / 10_000;
        let usual = [
            format!("/usr/lib/postgresql/{major}/bin"),
            format!("/usr/pgsql-{major}/bin"),
        ];
        let named = connection.text("SELECT setting FROM pg_config WHERE name = 'BINDIR'")?;
        // The server must not be able to choose what root runs.
        let is_trusted = |path: &Path| {
            let is_ours = |uid| uid == 0 || uid == Uid::effective().as_raw();
            path.metadata()
                .is_ok_and(|found| is_ours(found.uid()) && found.mode() & 0o002 == 0)
        };
        let is_usable = |directory: &PathBuf| match &connection.os_user {
            Some(user) if !user.uid.is_root() => directory.join("pg_dump").exists(),
            _ => is_trusted(directory) && is_trusted(&directory.join("pg_dump")),
        };
        let programs = usual
            .into_iter()
            .chain(named)
            .map(PathBuf::from)
            .find(is_usable);
        Ok(Self {
            programs: programs.unwrap_or_default(),
            os_user: connection.os_user.clone(),
            encoding: connection.text("SHOW client_encoding")?.unwrap_or_default(),
            target,
        })
    }

    /// `section` is `pre-data` or `post-data`.
    pub(super) fn schema(&self, section: &str, snapshot: &str) -> Result<String, Error> {
        let own = [
            format!("--section={section}"),
            format!("--snapshot={snapshot}"),
        ];
        let fixed = [
            "--schema-only",
            // No large objects. Its long name differs between versions.
            "-B",
            "--exclude-schema=twinlog",
            "--no-subscriptions",
            "--no-tablespaces",
            // Under the usual deadlock_timeout, so that a migration is never the one to fail.
            "--lock-wait-timeout=500",
        ];
        let script = self.run("pg_dump", own.iter().map(String::as_str).chain(fixed))?;
        // What is journaled, and whether this node is fenced, are no part of the schema.
        let is_own = |entry: &&str| {
            let title = entry.lines().next().unwrap_or_default();
            (title.starts_with("twinlog_") && title.contains("; Type: PUBLICATION"))
                || title.contains("twinlog_fence; Type: ")
        };
        let script = Vec::from_iter(script.split(ENTRY).filter(|entry| !is_own(entry))).join(ENTRY);
        // The backup may keep objects of its own in a schema, which is then not dropped.
        Ok(script.replace(
            "\n--\n\nCREATE SCHEMA ",
            "\n--\n\nCREATE SCHEMA IF NOT EXISTS ",
        ))
    }

    pub(super) fn roles(&self) -> Result<Vec<String>, Error> {
        let database = format!("--database={}", self.target.database());
        Ok(statements(
            &self.run("pg_dumpall", ["--roles-only", &database])?,
        ))
    }

    fn run<'b>(
        &self,
        program: &str,
        arguments: impl IntoIterator<Item = &'b str>,
    ) -> Result<String, Error> {
        let mut command = Command::new(self.programs.join(program));
        command
            .args(arguments)
            .args(["--no-password", "--encoding", &self.encoding]);
        command
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.envs(self.target.environment()).stdin(Stdio::null());
        if let Some(user) = &self.os_user {
            command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
        }
        let output = command.output().map_err(|cause| {
            Error::Unsuitable(format!(
                "cannot run {program}: {cause}; install PostgreSQL's client programs, as with \
                 `apt install postgresql-client`"
            ))
        })?;
        if !output.status.success() {
            let complaint = String::from_utf8_lossy(&output.stderr)
                .trim()
                .replace(char::is_control, " ");
            return Err(Error::Failed(format!("{program} failed: {complaint}")));
        }
        let script = String::from_utf8(output.stdout);
        let script = script.map_err(|_| {
            Error::Unsuitable("the schema holds text that is not UTF-8; correct that text".into())
        })?;
        Ok(for_any_server(&script))
    }
}

/// Whether both programs are there, are new enough and are let in.
pub(crate) fn require_dumper(target: &Target, connection: &mut Connection) -> Result<(), Error> {
    let dumper = Dumper::new(target, connection)?;
    dumper.run("pg_dump", ["--schema-only", "--exclude-schema=*"])?;
    dumper.roles().map(drop)
}

/// For people to read.
pub(crate) fn dump_schema(target: &Target, connection: &mut Connection) -> Result<String, Error> {
    Dumper::new(target, connection)?.run("pg_dump", ["--schema-only", "--exclude-schema=twinlog"])
}

/// Removes the lines that are for psql, or that differ between two dumps of the same schema.
fn for_any_server(script: &str) -> String {
    let (head, body) = script.split_at(script.find("\nSET client_encoding").unwrap_or(0));
    match head
        .lines()
        .find_map(|line| line.strip_prefix("\\restrict "))
    {
        Some(key) => body.replace(&format!("\\unrestrict {key}"), ""),
        None => body.to_owned(),
    }
}

/// Splits a dump of roles, which has quotes and comment lines but no function bodies.
fn statements(script: &str) -> Vec<String> {
    let (mut all, mut current, mut quote) = (Vec::new(), String::new(), None);
    for line in script.split_inclusive('\n') {
        if current.is_empty() && (line.starts_with("--") || line.trim().is_empty()) {
            continue;
        }
        for character in line.chars().filter(|c| matches!(c, '\'' | '"')) {
            quote = match quote {
                None => Some(character),
                Some(open) => Some(open).filter(|&open| open != character),
            };
        }
        current += line;
        if quote.is_none() && line.trim_end().ends_with(';') {
            all.push(std::mem::take(&mut current).trim_end().to_owned());
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dump_is_split_only_outside_its_quotes() {
        let dump = "-- a dump\n\\restrict k3y\nSET client_encoding = 'UTF8';\n\n-- it's roles\n\
                    CREATE ROLE \"o'x\";\nCOMMENT ON ROLE a IS 'one;\n-- it''s two';\n\\unrestrict k3y\n";
        let expected = [
            "SET client_encoding = 'UTF8';",
            "CREATE ROLE \"o'x\";",
            "COMMENT ON ROLE a IS 'one;\n-- it''s two';",
        ];
        assert_eq!(statements(&for_any_server(dump)), expected);
    }
}
