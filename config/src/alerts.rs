//! Where alerts go.

use std::path::{Path, PathBuf};
use std::time::Duration;

use lettre::Address;
use lettre::message::{Mailbox, Mailboxes};
use twinlog_problems::{AlertLevel, Code};

use super::document::{Fault, Value};
use super::section::section;
use super::values::suggestion;
use super::{Program, check_address};

const LAG: Duration = Duration::from_secs(60);
const TIMEOUT: Duration = Duration::from_secs(30);

pub struct AlertConfig {
    pub command: Option<Program>,
    /// For the command, for sendmail, and for each answer of a mail server.
    pub timeout: Duration,
    pub journald: bool,
    pub email: Option<Email>,
    pub(super) lag: Duration,
}

/// Passes what is at least as severe as `least`, and whatever has one of `codes`.
#[derive(Debug, Default, PartialEq)]
pub struct Filter {
    pub least: Option<AlertLevel>,
    pub codes: Vec<Code>,
}

#[derive(Debug, PartialEq)]
pub struct Email {
    pub to: Vec<Mailbox>,
    pub from: Mailbox,
    pub events: Filter,
    /// Absent, the local sendmail is used.
    pub smtp: Option<Smtp>,
}

#[derive(Debug, PartialEq)]
pub struct Smtp {
    pub host: String,
    pub port: u16,
    pub tls: Tls,
    pub ca_file: Option<PathBuf>,
    pub login: Option<Login>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tls {
    FromTheStart,
    Required,
    WhereOffered,
    Never,
}

#[derive(Debug, PartialEq)]
pub struct Login {
    pub user: String,
    pub password_file: PathBuf,
}

section! { AlertKeys, "under [alerts]": command, timeout, lag, journald, email }

section! {
    EmailKeys, "under [alerts.email]":
    to, from, events, smtp, starttls, ca_file, user, password_file
}

impl AlertConfig {
    pub(super) fn read(
        keys: &AlertKeys<'_>,
        email: Option<&EmailKeys<'_>>,
        base: &Path,
    ) -> Result<Self, Fault> {
        Ok(Self {
            command: keys.command.read(|value| Program::read(value, base))?,
            timeout: keys.timeout.read(Value::interval)?.unwrap_or(TIMEOUT),
            journald: keys.journald.read(Value::truth)?.unwrap_or(true),
            lag: keys.lag.read(Value::interval)?.unwrap_or(LAG),
            email: email.map(|email| Email::read(email, base)).transpose()?,
        })
    }
}

impl Email {
    fn read(keys: &EmailKeys<'_>, base: &Path) -> Result<Self, Fault> {
        let from = keys.from.read(|value| match &mailboxes(value)?[..] {
            [only] => Ok(only.clone()),
            _ => Err(value.fault("has several addresses; give one")),
        })?;
        Ok(Self {
            to: mailboxes(keys.to.require("to = [\"ops@example.org\"]")?)?,
            from: from.unwrap_or_else(own_mailbox),
            events: keys.events.read(filter)?.unwrap_or(Filter {
                least: Some(AlertLevel::Warning),
                codes: Vec::new(),
            }),
            smtp: Smtp::read(keys, base)?,
        })
    }
}

fn own_mailbox() -> Mailbox {
    let host = nix::unistd::gethostname().unwrap_or_default();
    let address = Address::new("twinlog", host.to_string_lossy())
        .or_else(|_| Address::new("twinlog", "localhost"));
    address.expect("that is an address").into()
}

/// A bare name, such as `root`, is a user of this machine.
fn mailboxes(value: &Value<'_>) -> Result<Vec<Mailbox>, Fault> {
    let mut all = Vec::new();
    for item in value.one_or_more()? {
        let text = item.text()?.trim();
        let parsed = text.parse::<Mailboxes>().ok().or_else(|| {
            let user = Address::new(text, "localhost").ok()?;
            Some(Mailbox::from(user).into())
        });
        // Other addresses would need an extension that few servers have.
        let is_plain = |mailbox: &Mailbox| mailbox.email.to_string().is_ascii();
        let parsed =
            parsed.filter(|found| found.iter().all(is_plain) && !text.contains(char::is_control));
        all.extend(parsed.ok_or_else(|| {
            item.fault(format!(
                "cannot be {text:?}; write an address such as \"ops@example.org\""
            ))
        })?);
    }
    if all.is_empty() {
        Err(value.fault("is empty; give an address such as \"ops@example.org\""))
    } else {
        Ok(all)
    }
}

fn filter(value: &Value<'_>) -> Result<Filter, Fault> {
    let mut filter = Filter::default();
    let items = value.one_or_more()?;
    if items.is_empty() {
        return Err(value.fault("is empty, so nothing would be mailed; give codes or a severity"));
    }
    for item in items {
        let word = item.text()?.trim().to_lowercase();
        let severity = AlertLevel::ALL
            .into_iter()
            .find(|known| known.name() == word);
        if severity.is_some() {
            filter.least = filter.least.into_iter().chain(severity).min();
        } else if let Some(code) = Code::named(&word) {
            filter.codes.push(code);
        } else {
            let codes = Code::ALL.iter().map(|code| code.name());
            let levels = AlertLevel::ALL.into_iter().map(AlertLevel::name);
            let advice = suggestion(&word, levels.chain(codes));
            return Err(item.fault(format!(
                "has {word:?}, which is no severity or code; {advice}"
            )));
        }
    }
    Ok(filter)
}

impl Smtp {
    fn read(keys: &EmailKeys<'_>, base: &Path) -> Result<Option<Self>, Fault> {
        let Some(url) = &keys.smtp.value else {
            let strays = [
                &keys.starttls,
                &keys.ca_file,
                &keys.user,
                &keys.password_file,
            ];
            return match strays.iter().find_map(|key| key.value.as_ref()) {
                Some(stray) => Err(stray.fault(
                    "needs a server; add a line such as: smtp = \"smtp://mail.example.org:587\"",
                )),
                None => Ok(None),
            };
        };
        let (is_smtps, host, port) = server(url)?;
        let tls = match (&keys.starttls.value, is_smtps) {
            (None, true) => Tls::FromTheStart,
            (None, false) => Tls::WhereOffered,
            (Some(value), true) => return Err(value.fault("does not go with smtps://; remove it")),
            (Some(value), false) => match value.keyword(&["auto", "always", "never"])? {
                "always" => Tls::Required,
                "never" => Tls::Never,
                _ => Tls::WhereOffered,
            },
        };
        let mut login = None;
        if keys.user.value.is_some() || keys.password_file.value.is_some() {
            let user = keys.user.require("user = \"twinlog\"")?.text()?;
            let example = "password_file = \"smtp.password\"";
            login = Some(Login {
                user: user.trim().to_owned(),
                password_file: keys.password_file.require(example)?.path(base)?,
            });
        }
        let ca_file = keys.ca_file.read(|value| value.path(base))?;
        Ok(Some(Self {
            host,
            port,
            tls,
            ca_file,
            login,
        }))
    }
}

/// Whether it is `smtps`, the host and the port. No complaint quotes the value, which may hold a password.
fn server(url: &Value<'_>) -> Result<(bool, String, u16), Fault> {
    let text = url.text()?.trim().to_lowercase();
    if text.contains('@') {
        return Err(
            url.fault("holds a user or a password; give those as `user` and `password_file`")
        );
    }
    let parse = || {
        let (is_smtps, address, usual_port) = match text.trim_end_matches('/').split_once("://")? {
            ("smtp", address) => (false, address, 25),
            ("smtps", address) => (true, address, 465),
            _ => return None,
        };
        let address = [address.to_owned(), format!("{address}:{usual_port}")]
            .into_iter()
            .find(|address| check_address(address).is_ok())?;
        let (host, port) = address.rsplit_once(':')?;
        let host = host.trim_matches(['[', ']']).to_owned();
        Some((is_smtps, host, port.parse().ok()?))
    };
    parse().ok_or_else(|| {
        url.fault(
            "is not a mail server; write it like \"smtp://mail.example.org:587\", or with smtps://",
        )
    })
}
