//! Which database to connect to, and how.
//!
//! As in libpq, a keyword's value comes from the connection string, or else from the service file,
//! or else from its `PG…` variable. All three are read once, when the string is parsed.

use std::collections::BTreeMap;
use std::env::{self, VarError};
use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use nix::unistd::{Uid, User};

use super::keywords::{self, KEYWORDS, Keyword, MANUAL, SslMode};
use super::sql_text::joined;
use super::syntax::{self, FORM};
use super::{passfile, service};
use crate::{Error, Result};

/// A parsed connection string. It never shows its password.
#[derive(Clone, PartialEq, Eq)]
pub struct Target {
    /// Each has passed its keyword's check, and none is empty.
    values: BTreeMap<&'static str, String>,
    has_password: bool,
    /// What is wrong with the service file, the variables, or all values together. It is reported
    /// on connecting, since every command parses every node's string, in any user's environment.
    fault: Option<String>,
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at {}", self.database(), self.server())
    }
}

impl FromStr for Target {
    /// It goes on from the setting's name.
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut values = BTreeMap::new();
        for (name, value) in syntax::pairs(text)? {
            let (name, value) = keywords::modernise(&name, &value);
            let Some(keyword) = keywords::find(name) else {
                // A password that lacks its quotes or escapes can pass for a parameter.
                let named = if text.contains("password") || text.contains('@') {
                    "an unknown parameter".to_owned()
                } else {
                    format!("the unknown parameter {name:?}")
                };
                return Err(format!("has {named}; {MANUAL} lists them all"));
            };
            if !value.is_empty() {
                keyword.check(value)?;
                values.insert(keyword.name, value.to_owned());
            }
        }
        if !values.contains_key("dbname") && !values.contains_key("service") {
            return Err(format!("names no database; {FORM}"));
        }
        let mut target = Self {
            has_password: values.contains_key("password") || values.contains_key("sslpassword"),
            values,
            fault: None,
        };
        target.fault = target.complete().err();
        Ok(target)
    }
}

/// `None` if it is unset or empty.
pub(super) fn variable(name: &str) -> Result<Option<String>, String> {
    match env::var(name) {
        Ok(value) => Ok(Some(value).filter(|value| !value.is_empty())),
        Err(VarError::NotPresent) => Ok(None),
        Err(VarError::NotUnicode(_)) => Err(format!("{name} is not UTF-8; correct or unset it")),
    }
}

/// A value as a connection string has it.
pub(crate) fn quoted(value: &str) -> String {
    format!("'{}'", value.replace('\\', "\\\\").replace('\'', "\\'"))
}

fn own_user() -> Option<User> {
    User::from_uid(Uid::effective()).ok().flatten()
}

/// The file of that name in the home directory, if it exists.
pub(super) fn in_home(name: &str) -> Option<String> {
    let file = env::home_dir()?.join(name);
    file.to_str().filter(|_| file.exists()).map(str::to_owned)
}

impl Target {
    /// Fills in what the string lacks, and checks that the values go together.
    fn complete(&mut self) -> Result<(), String> {
        let own = self.values.get("service").cloned();
        if let Some(name) = own.or(variable("PGSERVICE")?) {
            for (keyword, value) in service::read(&name)? {
                self.values.entry(keyword).or_insert(value);
            }
        }
        for keyword in &KEYWORDS {
            if let Some(name) = keyword.variable {
                self.take_variable(keyword, name)?;
            }
        }
        if variable("PGREQUIRESSL")?.is_some_and(|value| value.starts_with('1')) {
            self.values.entry("sslmode").or_insert("require".into());
        }
        keywords::check_together(self)
    }

    fn take_variable(&mut self, keyword: &Keyword, name: &str) -> Result<(), String> {
        if !self.values.contains_key(keyword.name)
            && let Some(value) = variable(name)?
        {
            let checked = keyword.check(&value);
            checked.map_err(|fault| format!("the variable {name} {fault}"))?;
            self.values.insert(keyword.name, value);
        }
        Ok(())
    }

    /// No connection may be made unless this passes.
    pub(super) fn require_usable(&self) -> Result<()> {
        match &self.fault {
            Some(fault) => Err(Error::Unsuitable(fault.clone())),
            None => Ok(()),
        }
    }

    /// Whether the two are plainly one database.
    pub fn is_same_database(&self, other: &Self) -> bool {
        (self.server(), self.database()) == (other.server(), other.database())
    }

    /// Whether the string itself holds one.
    pub fn has_password(&self) -> bool {
        self.has_password
    }

    pub(super) fn get(&self, keyword: &str) -> Option<&str> {
        self.values.get(keyword).map(String::as_str)
    }

    pub(super) fn integer(&self, keyword: &str) -> Option<i32> {
        self.get(keyword)?.trim().parse().ok()
    }

    pub(crate) fn with_database(&self, name: &str) -> Self {
        let mut other = self.clone();
        let password = self.password().map(|password| ("password", password));
        other.values.extend(password);
        other.values.insert("dbname", name.to_owned());
        other
    }

    /// As a connection string, without its secrets.
    pub fn public_text(&self) -> String {
        let public = self
            .values
            .iter()
            .filter(|(name, _)| !["password", "sslpassword", "service"].contains(name));
        joined(
            public.map(|(name, value)| format!("{name}={}", quoted(value))),
            " ",
        )
    }

    /// The environment in which libpq finds it. A variable with no value must be unset.
    pub fn variables(&self) -> Vec<(&'static str, Option<String>)> {
        let value = |keyword: &Keyword| match keyword.name {
            "service" => None,
            "host" => Some(self.host().to_owned()),
            "port" => Some(self.port().to_string()),
            "user" => Some(self.user()),
            name => self.values.get(name).cloned(),
        };
        KEYWORDS
            .iter()
            .filter_map(|keyword| Some((keyword.variable?, value(keyword))))
            .collect()
    }

    pub fn database(&self) -> String {
        self.get("dbname").unwrap_or_default().to_owned()
    }

    pub(crate) fn user(&self) -> String {
        match self.get("user") {
            Some(user) => user.to_owned(),
            None => own_user().map(|user| user.name).unwrap_or_default(),
        }
    }

    /// The name by which a certificate and the password file know the server.
    pub(super) fn host(&self) -> &str {
        match self.get("host").or(self.get("hostaddr")) {
            Some(host) => host,
            None if Path::new("/run/postgresql").is_dir() => "/run/postgresql",
            None => "/tmp",
        }
    }

    /// Where the connection goes.
    pub(super) fn address(&self) -> &str {
        self.get("hostaddr").unwrap_or_else(|| self.host())
    }

    pub(super) fn port(&self) -> u16 {
        self.get("port")
            .and_then(|port| port.parse().ok())
            .unwrap_or(5432)
    }

    /// `None` for TCP. A leading `@` stands for the abstract namespace.
    pub(super) fn socket(&self) -> Option<PathBuf> {
        let address = self.address();
        address
            .starts_with(['/', '@'])
            .then(|| Path::new(address).join(format!(".s.PGSQL.{}", self.port())))
    }

    /// For messages, and to tell servers apart.
    pub fn server(&self) -> String {
        match (self.get("service"), self.socket()) {
            // Its file may be on another node, or closed to this user.
            (Some(name), _) if self.fault.is_some() && self.get("host").is_none() => {
                format!("the service {name}")
            }
            (_, Some(socket)) => socket.display().to_string(),
            (_, None) => format!("{}:{}", self.address(), self.port()),
        }
    }

    pub(super) fn ssl_mode(&self) -> SslMode {
        match self.get("sslmode").and_then(SslMode::named) {
            Some(mode) => mode,
            None if self.get("sslrootcert") == Some("system") => SslMode::VerifyFull,
            None => SslMode::Prefer,
        }
    }

    /// The file that `keyword` names, or else `usual` in the home directory if that exists.
    pub(super) fn file(&self, keyword: &str, usual: &str) -> Option<String> {
        let named = self.get(keyword).map(str::to_owned);
        named.or_else(|| in_home(usual))
    }

    pub(super) fn password(&self) -> Option<String> {
        let given = self.get("password").map(str::to_owned);
        given.or_else(|| passfile::look_up(self))
    }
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
}
