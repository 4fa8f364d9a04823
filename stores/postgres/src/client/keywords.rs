//! Every connection keyword of libpq 18, with the values that twinlog honours.
//!
//! Any other value is refused. No message quotes one, since it could be part of a password.

use std::net::IpAddr;

use self::Takes::{Address, AuthMethods, Host, Integer, Limited, OneOf, Port, Text, TlsVersion};
use super::Target;
use super::authentication::Methods;
use super::tls::{TLS_VERSIONS, USUAL_OLDEST_TLS, tls_version_index};

pub(super) const MANUAL: &str = "docs/connecting.md";

const SSL_MODES: [&str; 6] = [
    "disable",
    "allow",
    "prefer",
    "require",
    "verify-ca",
    "verify-full",
];

/// From the weakest to the strictest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

impl SslMode {
    pub(super) fn named(name: &str) -> Option<Self> {
        use SslMode::{Allow, Disable, Prefer, Require, VerifyCa, VerifyFull};
        let all = [Disable, Allow, Prefer, Require, VerifyCa, VerifyFull];
        all.into_iter().find(|mode| mode.name() == name)
    }

    pub(super) fn name(self) -> &'static str {
        SSL_MODES[self as usize]
    }
}

pub(super) struct Keyword {
    pub(super) name: &'static str,
    /// The environment variable that stands in for it.
    pub(super) variable: Option<&'static str>,
    takes: Takes,
}

enum Takes {
    Text,
    Integer,
    Host,
    Address,
    Port,
    TlsVersion,
    AuthMethods,
    OneOf(&'static [&'static str]),
    /// libpq takes more than these values. The text says why twinlog does not.
    Limited(&'static [&'static str], &'static str),
}

const fn keyword(name: &'static str, variable: &'static str, takes: Takes) -> Keyword {
    Keyword {
        name,
        variable: if variable.is_empty() {
            None
        } else {
            Some(variable)
        },
        takes,
    }
}

const NO_GSSAPI: &str = "twinlog has no GSSAPI";
const NO_OAUTH: &str = "twinlog has no OAuth";
const NO_SCRAM_KEYS: &str = "twinlog needs the password itself";

#[rustfmt::skip]
pub(super) static KEYWORDS: [Keyword; 50] = [
    keyword("service", "PGSERVICE", Text),
    keyword("host", "PGHOST", Host),
    keyword("hostaddr", "PGHOSTADDR", Address),
    keyword("port", "PGPORT", Port),
    keyword("dbname", "PGDATABASE", Text),
    keyword("target_session_attrs", "PGTARGETSESSIONATTRS",
        Limited(&["any", "primary", "read-write", "prefer-standby"], "twinlog needs a server that takes writes")),
    keyword("load_balance_hosts", "PGLOADBALANCEHOSTS",
        Limited(&["disable"], "each node has one server")),

    keyword("user", "PGUSER", Text),
    keyword("password", "PGPASSWORD", Text),
    keyword("passfile", "PGPASSFILE", Text),
    keyword("require_auth", "PGREQUIREAUTH", AuthMethods),
    keyword("channel_binding", "PGCHANNELBINDING", OneOf(&["disable", "prefer", "require"])),
    keyword("requirepeer", "PGREQUIREPEER", Text),
    keyword("scram_client_key", "", Limited(&[], NO_SCRAM_KEYS)),
    keyword("scram_server_key", "", Limited(&[], NO_SCRAM_KEYS)),
    keyword("gssencmode", "PGGSSENCMODE", Limited(&["disable", "prefer"], NO_GSSAPI)),
    keyword("gssdelegation", "PGGSSDELEGATION", Limited(&["0"], NO_GSSAPI)),
    keyword("gsslib", "PGGSSLIB", Limited(&[], NO_GSSAPI)),
    keyword("krbsrvname", "PGKRBSRVNAME", Limited(&["postgres"], NO_GSSAPI)),
    keyword("oauth_issuer", "", Limited(&[], NO_OAUTH)),
    keyword("oauth_client_id", "", Limited(&[], NO_OAUTH)),
    keyword("oauth_client_secret", "", Limited(&[], NO_OAUTH)),
    keyword("oauth_scope", "", Limited(&[], NO_OAUTH)),

    keyword("sslmode", "PGSSLMODE", OneOf(&SSL_MODES)),
    keyword("sslnegotiation", "PGSSLNEGOTIATION", OneOf(&["postgres", "direct"])),
    keyword("sslrootcert", "PGSSLROOTCERT", Text),
    keyword("sslcrl", "PGSSLCRL", Text),
    keyword("sslcrldir", "PGSSLCRLDIR", Text),
    keyword("sslcert", "PGSSLCERT", Text),
    keyword("sslkey", "PGSSLKEY", Text),
    keyword("sslpassword", "", Text),
    keyword("sslcertmode", "PGSSLCERTMODE",
        Limited(&["disable", "allow"], "twinlog cannot tell whether a server asked for its certificate")),
    keyword("sslsni", "PGSSLSNI", OneOf(&["0", "1"])),
    keyword("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION", TlsVersion),
    keyword("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION", TlsVersion),
    keyword("sslcompression", "PGSSLCOMPRESSION", Limited(&["0"], "PostgreSQL does not compress TLS")),
    keyword("sslkeylogfile", "", Limited(&[], "twinlog never writes its TLS keys out")),

    keyword("connect_timeout", "PGCONNECT_TIMEOUT", Integer),
    keyword("keepalives", "", Integer),
    keyword("keepalives_idle", "", Integer),
    keyword("keepalives_interval", "", Integer),
    keyword("keepalives_count", "", Integer),
    keyword("tcp_user_timeout", "", Integer),

    keyword("options", "PGOPTIONS", Text),
    keyword("application_name", "PGAPPNAME", Text),
    keyword("fallback_application_name", "", Text),
    // Each session sets its own encoding, so that values arrive unchanged.
    keyword("client_encoding", "PGCLIENTENCODING", Text),
    keyword("replication", "",
        Limited(&["0", "false", "no", "off"], "twinlog opens its replication connections itself")),
    keyword("min_protocol_version", "PGMINPROTOCOLVERSION", Limited(&["3.0"], "twinlog speaks protocol 3.0")),
    keyword("max_protocol_version", "PGMAXPROTOCOLVERSION", OneOf(&["3.0", "3.2", "latest"])),
];

pub(super) fn find(name: &str) -> Option<&'static Keyword> {
    KEYWORDS.iter().find(|keyword| keyword.name == name)
}

/// Turns `requiressl`, which libpq still takes, into `sslmode`.
pub(super) fn modernise<'a>(name: &'a str, value: &'a str) -> (&'a str, &'a str) {
    match name {
        "requiressl" if value.starts_with('1') => ("sslmode", "require"),
        "requiressl" => ("sslmode", "prefer"),
        _ => (name, value),
    }
}

impl Keyword {
    /// An error goes on from the name of whatever gave the value.
    pub(super) fn check(&self, value: &str) -> Result<(), String> {
        let name = self.name;
        let is_not = |wanted: &str| format!("has a value for {name} that is not {wanted}");
        let not_one_of = |choices: &[&str]| is_not(&format!("one of: {}", choices.join(", ")));
        Err(match self.takes {
            _ if value.contains('\0') => "holds a NUL character".into(),
            Host | Address if value.contains(',') => {
                "names several hosts; give this node's own".into()
            }
            Address if value.parse::<IpAddr>().is_err() => is_not("an IP address"),
            Port if !value.parse::<u16>().is_ok_and(|port| port > 0) => {
                "has a port that is not a number from 1 to 65535".into()
            }
            Integer if value.trim().parse::<i32>().is_err() => is_not("a whole number"),
            TlsVersion if tls_version_index(value).is_none() => {
                not_one_of(&TLS_VERSIONS.map(|(name, _)| name))
            }
            AuthMethods => return Methods::parse(value).map(drop),
            OneOf(choices) if !choices.contains(&value) => not_one_of(choices),
            Limited([], reason) => format!("sets {name}, but {reason}; remove it"),
            Limited(choices, reason) if !choices.contains(&value) => format!(
                "has an unsupported value for {name}: {reason}; remove it, or use: {}",
                choices.join(", ")
            ),
            _ => return Ok(()),
        })
    }
}

/// Refuses values that contradict each other, wherever each came from.
pub(super) fn check_together(target: &Target) -> Result<(), String> {
    let mode = target.ssl_mode();
    let version = |keyword| target.get(keyword).and_then(tls_version_index);
    let oldest = version("ssl_min_protocol_version").unwrap_or(USUAL_OLDEST_TLS);
    let lacks_name = target.get("hostaddr").is_some() && target.get("host").is_none();
    Err(if target.get("dbname").is_none() {
        "the service names no database; add dbname to it, or to the connection string".into()
    } else if target.get("sslrootcert") == Some("system") && mode != SslMode::VerifyFull {
        format!(
            "sslmode {} is too weak for sslrootcert=system, since anyone can get a certificate \
             from a public authority; use sslmode=verify-full",
            mode.name()
        )
    } else if target.get("sslnegotiation") == Some("direct") && mode < SslMode::Require {
        format!(
            "sslmode {} is too weak for sslnegotiation=direct; use sslmode=require or stricter",
            mode.name()
        )
    } else if version("ssl_max_protocol_version").is_some_and(|newest| newest < oldest) {
        "ssl_max_protocol_version is below ssl_min_protocol_version; raise it".into()
    } else if mode == SslMode::VerifyFull && lacks_name {
        "sslmode verify-full has no name to check; give host as well as hostaddr".into()
    } else {
        return Ok(());
    })
}
