//! Which database to connect to, and how: libpq's connection strings and its ways to a password.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{env, fmt, fs};

use nix::unistd::{Uid, User};
use percent_encoding::percent_decode_str;

/// Each parameter, and the variable that stands in for it.
const PARAMETERS: [(&str, &str); 12] = [
    ("host", "PGHOST"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("application_name", "PGAPPNAME"),
];
const SSL_MODES: [&str; 6] = [
    "disable",
    "allow",
    "prefer",
    "require",
    "verify-ca",
    "verify-full",
];
const FORM: &str = "write it like \"postgresql:///shop?host=/run/postgresql&user=postgres\"";

/// A parsed connection string. It never shows its password.
#[derive(Clone, PartialEq, Eq)]
pub struct Target(pub(super) BTreeMap<&'static str, String>);

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.database(), self.server())
    }
}

impl FromStr for Target {
    /// It goes on from the setting's name.
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let schemes = ["postgresql://", "postgres://"];
        let pairs = match schemes.iter().find_map(|scheme| text.strip_prefix(scheme)) {
            Some(rest) if has_stray_at(rest) => {
                return Err(
                    "has an @ after its host; in a name or a password, write / as %2F, ? as %3F \
                     and @ as %40"
                        .into(),
                );
            }
            Some(rest) => url_pairs(rest),
            None => keyword_pairs(text),
        };
        let mut given = BTreeMap::new();
        for (key, value) in pairs.ok_or(format!("is not a connection string; {FORM}"))? {
            let Some((key, _)) = PARAMETERS.iter().find(|(known, _)| *known == key) else {
                let known = PARAMETERS.map(|(known, _)| known).join(", ");
                // A password that lacks its quotes or escapes can pass for a parameter.
                let named = match text.contains("password") || text.contains('@') {
                    true => "an unknown parameter".to_owned(),
                    false => format!("the unknown parameter {key:?}"),
                };
                return Err(format!("has {named}; the choices are: {known}"));
            };
            let fault = match (*key, &*value) {
                (_, "") => continue,
                (_, value) if value.contains('\0') => "holds a NUL character".into(),
                ("host", host) if host.contains(',') => {
                    "names several hosts; give this node's own".into()
                }
                ("port", port) if !port.parse::<u16>().is_ok_and(|port| port > 0) => {
                    "has a port that is not a number from 1 to 65535".into()
                }
                ("sslmode", mode) if !SSL_MODES.contains(&mode) => format!(
                    "has an sslmode that is not one of: {}",
                    SSL_MODES.join(", ")
                ),
                _ => {
                    given.insert(*key, value);
                    continue;
                }
            };
            return Err(fault);
        }
        match given.contains_key("dbname") {
            true => Ok(Self(given)),
            false => Err(format!("names no database; {FORM}")),
        }
    }
}

/// A bare `/` in a password would make the rest of it the database's name, which messages show.
fn has_stray_at(url: &str) -> bool {
    let before_query = url.split('?').next().unwrap_or(url);
    before_query
        .split_once('/')
        .is_some_and(|(_, path)| path.contains('@'))
}

fn url_pairs(url: &str) -> Option<Vec<(String, String)>> {
    let (url, query) = url.split_once('?').unwrap_or((url, ""));
    let (authority, database) = url.split_once('/').unwrap_or((url, ""));
    let (login, server) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (host, port) = match server.strip_prefix('[') {
        Some(rest) => rest
            .split_once(']')
            .map(|(host, port)| (host, port.trim_start_matches(':')))?,
        None => server.split_once(':').unwrap_or((server, "")),
    };
    let mut pairs = vec![
        ("user", user),
        ("password", password),
        ("host", host),
        ("port", port),
        ("dbname", database),
    ];
    for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
        pairs.push(parameter.split_once('=')?);
    }
    let decode = |text| Some(percent_decode_str(text).decode_utf8().ok()?.into_owned());
    pairs
        .into_iter()
        .map(|(key, value)| decode(key).zip(decode(value)))
        .collect()
}

fn keyword_pairs(mut text: &str) -> Option<Vec<(String, String)>> {
    let mut pairs = Vec::new();
    while !text.is_empty() {
        let (key, rest) = text.split_once('=')?;
        let (key, rest) = (key.trim(), rest.trim_start());
        let is_quoted = rest.starts_with('\'');
        let (mut characters, mut value) = (rest[usize::from(is_quoted)..].chars(), String::new());
        loop {
            match characters.next() {
                Some('\\') => value.push(characters.next()?),
                Some('\'') if is_quoted => break,
                Some(character) if is_quoted || !character.is_whitespace() => value.push(character),
                None if is_quoted => return None,
                _ => break,
            }
        }
        // Anything else may be part of a password, and must not be quoted in a message.
        key.chars()
            .all(|c| c.is_ascii_lowercase() || c == '_')
            .then_some(())?;
        pairs.push((key.to_owned(), value));
        text = characters.as_str().trim_start();
    }
    Some(pairs)
}

fn own_user() -> Option<User> {
    User::from_uid(Uid::effective()).ok().flatten()
}

impl Target {
    /// Whether the two are plainly one database.
    pub fn is_same_database(&self, other: &Self) -> bool {
        (self.server(), self.database()) == (other.server(), other.database())
    }

    /// Whether the string itself holds one.
    pub fn has_password(&self) -> bool {
        self.0.contains_key("password")
    }

    pub(crate) fn get(&self, key: &str) -> Option<String> {
        let (_, variable) = PARAMETERS.iter().find(|(known, _)| *known == key)?;
        let from_environment = || env::var(variable).ok().filter(|value| !value.is_empty());
        self.0.get(key).cloned().or_else(from_environment)
    }

    pub(crate) fn with_database(&self, name: &str) -> Self {
        let mut other = self.clone();
        other
            .0
            .extend(self.password().map(|password| ("password", password)));
        other.0.insert("dbname", name.to_owned());
        other
    }

    pub fn database(&self) -> String {
        self.get("dbname").unwrap_or_default()
    }

    pub(crate) fn user(&self) -> String {
        let own = || own_user().map(|user| user.name);
        self.get("user").or_else(own).unwrap_or_default()
    }

    pub(crate) fn host(&self) -> String {
        let usual = if Path::new("/run/postgresql").is_dir() {
            "/run/postgresql"
        } else {
            "/tmp"
        };
        self.get("host").unwrap_or_else(|| usual.into())
    }

    pub(crate) fn port(&self) -> u16 {
        self.get("port")
            .and_then(|port| port.parse().ok())
            .unwrap_or(5432)
    }

    pub(crate) fn socket(&self) -> Option<PathBuf> {
        let host = self.host();
        host.starts_with('/')
            .then(|| Path::new(&host).join(format!(".s.PGSQL.{}", self.port())))
    }

    /// For messages.
    pub fn server(&self) -> String {
        let over_tcp = || format!("{}:{}", self.host(), self.port());
        self.socket()
            .map_or_else(over_tcp, |socket| socket.display().to_string())
    }

    /// A file that `key` names, or else the one in the home directory if that exists.
    pub(crate) fn file(&self, key: &str, in_home: &str) -> Option<PathBuf> {
        let home = || {
            env::var_os("HOME")
                .map(PathBuf::from)
                .or_else(|| Some(own_user()?.dir))
        };
        let usual = || Some(home()?.join(in_home)).filter(|file| file.exists());
        self.get(key).map(PathBuf::from).or_else(usual)
    }

    pub(crate) fn password(&self) -> Option<String> {
        self.get("password").or_else(|| {
            let file = self.file("passfile", ".pgpass")?;
            if fs::metadata(&file).ok()?.permissions().mode() & 0o077 != 0 {
                tracing::warn!(
                    "{} is ignored, because others can read it; give it mode 600",
                    file.display()
                );
                return None;
            }
            self.password_in(&fs::read_to_string(file).ok()?)
        })
    }

    fn password_in(&self, passfile: &str) -> Option<String> {
        let wanted = [
            self.host(),
            self.port().to_string(),
            self.database(),
            self.user(),
        ];
        let lines = passfile.lines().filter(|line| !line.starts_with('#'));
        lines.map(passfile_fields).find_map(|mut fields| {
            let is_local = self.socket().is_some() && fields[0] == "localhost";
            let matches = |index: usize| fields[index] == "*" || fields[index] == wanted[index];
            let fits = fields.len() >= 5 && (is_local || matches(0)) && (1..4).all(matches);
            fits.then(|| fields.swap_remove(4))
        })
    }

    /// The same connection, for PostgreSQL's own programs.
    pub(crate) fn environment(&self) -> Vec<(&'static str, String)> {
        let file = |key, usual| Some(self.file(key, usual)?.display().to_string());
        let all = [
            ("PGHOST", Some(self.host())),
            ("PGPORT", Some(self.port().to_string())),
            ("PGDATABASE", Some(self.database())),
            ("PGUSER", Some(self.user())),
            ("PGPASSWORD", self.password()),
            ("PGSSLMODE", self.get("sslmode")),
            ("PGSSLROOTCERT", file("sslrootcert", ".postgresql/root.crt")),
            ("PGSSLCERT", file("sslcert", ".postgresql/postgresql.crt")),
            ("PGSSLKEY", file("sslkey", ".postgresql/postgresql.key")),
            ("PGAPPNAME", Some("twinlog".into())),
        ];
        all.into_iter()
            .filter_map(|(name, value)| Some((name, value?)))
            .collect()
    }
}

fn passfile_fields(line: &str) -> Vec<String> {
    let (mut fields, mut field, mut characters) = (Vec::new(), String::new(), line.chars());
    while let Some(character) = characters.next() {
        match character {
            ':' => fields.push(std::mem::take(&mut field)),
            '\\' => field.push(characters.next().unwrap_or('\\')),
            other => field.push(other),
        }
    }
    fields.push(field);
    fields
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_of_a_connection_string_mean_the_same() {
        let url: Target = "postgres://me:p%40ss'@[::1]:6543/my%20shop?sslmode=require"
            .parse()
            .unwrap();
        let keywords =
            r"host=::1 port = 6543 dbname='my shop' user=me password='p@ss\'' sslmode=require";
        assert_eq!(keywords.parse(), Ok(url.clone()));
        assert_eq!(url.password().unwrap(), "p@ss'");
        let local: Target = "postgresql:///shop?host=/run/x&port=1".parse().unwrap();
        assert_eq!(local.server(), "/run/x/.s.PGSQL.1");
    }

    #[test]
    fn a_bad_one_is_refused_without_showing_its_password() {
        let bad = [
            ("mysql://me:secret@host/db?a=b", "not a connection string"),
            ("postgresql://me:secret@host", "names no database"),
            ("postgresql://me:secret@host:x/db", "port"),
            ("postgresql://me:secret@a,b/db", "several hosts"),
            ("dbname=db ssl=1", "unknown parameter \"ssl\""),
            ("dbname=db password=my secret=1", "an unknown parameter"),
            ("postgresql://me:1?secret=x@host/db", "an unknown parameter"),
            (
                "postgresql:///db?password=my&secret=1",
                "an unknown parameter",
            ),
            ("postgresql://me:1/secret@host/db", "%2F"),
            ("dbname=db password='secret", "not a connection string"),
        ];
        for (text, reason) in bad {
            let message = text.parse::<Target>().unwrap_err();
            assert!(
                message.contains(reason) && !message.contains("secret"),
                "{message}"
            );
        }
    }

    #[test]
    fn the_first_line_of_a_password_file_that_fits_is_used() {
        let target: Target = "host=/run/x port=1 dbname=shop user=me".parse().unwrap();
        let file = "#*:*:*:*:no\nshort\nother:*:*:*:no\nlocalhost:1:*:me:a\\:b\n*:*:*:*:late";
        assert_eq!(target.password_in(file).unwrap(), "a:b");
    }
}
