//! The kinds of value that a setting can have, in all their accepted spellings.

use std::collections::BTreeMap;
use std::net::{Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;

use super::NodeConfig;
use super::document::{Fault, Value};

pub(super) type Nodes = BTreeMap<String, NodeConfig>;

const LONGEST_DURATION: Duration = Duration::from_secs(100 * 365 * 86_400);
const LONGEST_NAME: usize = 64;
/// Beyond any disk, and small enough that sums of sizes cannot overflow.
const LARGEST_BYTES: u64 = 1 << 60;

/// Names become directory names, and parts of commands that messages suggest.
pub fn check_name(name: &str) -> Result<(), String> {
    let allowed = |c: char| c.is_alphanumeric() || matches!(c, '-' | '_' | '.');
    let begins_well = name.starts_with(char::is_alphanumeric);
    if begins_well && name.len() <= LONGEST_NAME && name.chars().all(allowed) {
        Ok(())
    } else {
        Err(format!(
            "{name:?} cannot be a name; use up to {LONGEST_NAME} letters, digits, `-`, `_` \
         and `.`, and begin with a letter or digit"
        ))
    }
}

pub fn check_address(address: &str) -> Result<(), String> {
    let is_host = |host: &str| {
        let allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
        let is_numeric = host.chars().all(|c| c.is_ascii_digit() || c == '.');
        host.chars().all(allowed) && !is_numeric
    };
    let port = match (address.parse::<SocketAddr>(), address.rsplit_once(':')) {
        (Ok(socket), _) => Some(socket.port()),
        (_, Some((host, port))) if is_host(host) => port.parse().ok(),
        _ => None,
    };
    let example = match address.parse::<Ipv6Addr>() {
        Ok(ip) => format!("[{ip}]:7450"),
        Err(_) => "192.0.2.1:7450".to_owned(),
    };
    match port {
        Some(1..) => Ok(()),
        _ => Err(format!(
            "{address:?} is not a host and a port; write it like \"{example}\""
        )),
    }
}

/// A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    let seconds = text.parse().ok();
    let seconds = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    // `M` is months to the parser, and nobody means those.
    let spelt = || humantime::parse_duration(&text.to_lowercase()).ok();
    let form = "write a duration such as 90s, 10m or 1h 30m";
    seconds
        .or_else(spelt)
        .filter(|time| *time <= LONGEST_DURATION)
        .ok_or_else(|| form.into())
}

pub(super) fn listed(names: impl IntoIterator<Item = impl ToString>) -> String {
    let names: Vec<_> = names.into_iter().map(|name| name.to_string()).collect();
    names.join(", ")
}

/// `did you mean …?`, or else the list of all choices.
pub(super) fn suggestion<'a>(given: &str, choices: impl IntoIterator<Item = &'a str>) -> String {
    let given = given.to_lowercase();
    let choices: Vec<_> = choices.into_iter().collect();
    let distance = |choice: &str| strsim::osa_distance(&given, &choice.to_lowercase());
    let is_near = |choice: &&&str| {
        distance(choice) <= choice.len().div_ceil(4)
            || (given.len() > 2 && (choice.contains(&given) || given.contains(**choice)))
    };
    let near = choices.iter().filter(is_near);
    match near.min_by_key(|choice| distance(choice)) {
        Some(choice) => format!("did you mean `{choice}`?"),
        None => format!("the choices are: {}", listed(choices)),
    }
}

impl Value<'_> {
    /// Checks `name`, which is this value's text or its key.
    pub(super) fn node_name(&self, name: &str, nodes: &Nodes) -> Result<String, Fault> {
        if nodes.contains_key(name) {
            return Ok(name.to_owned());
        }
        let advice = suggestion(name, nodes.keys().map(String::as_str));
        Err(self.fault(format!("names {name:?}, which is not a node; {advice}")))
    }

    pub(super) fn address(&self) -> Result<String, Fault> {
        let address = self.text()?.trim();
        check_address(address).map_err(|reason| self.fault(format!("is wrong: {reason}")))?;
        Ok(address.to_owned())
    }

    pub(super) fn path(&self, base: &Path) -> Result<PathBuf, Fault> {
        match self.text()? {
            text if text.trim().is_empty() => Err(self.fault("is empty; give a path")),
            text if text.contains('\0') => Err(self.fault("holds a NUL character; remove it")),
            text if text.starts_with('~') => Err(self.fault("begins with ~; give the full path")),
            text => Ok(base.join(text).components().collect()),
        }
    }

    /// One of `choices`, in any letter case.
    pub(super) fn keyword(&self, choices: &[&'static str]) -> Result<&'static str, Fault> {
        let given = self.text()?.trim();
        let found = choices.iter().find(|c| c.eq_ignore_ascii_case(given));
        found.copied().ok_or_else(|| {
            let advice = suggestion(given, choices.iter().copied());
            self.fault(format!("cannot be {given:?}; {advice}"))
        })
    }

    pub(super) fn truth(&self) -> Result<bool, Fault> {
        let quoted = || self.as_text()?.trim().to_lowercase().parse().ok();
        self.as_bool()
            .or_else(quoted)
            .ok_or_else(|| self.fault("must be true or false"))
    }

    pub(super) fn count(&self, range: RangeInclusive<usize>) -> Result<usize, Fault> {
        let quoted = || self.as_text()?.trim().parse().ok();
        let count = self.as_integer().or_else(quoted);
        let count = count.and_then(|count| usize::try_from(count).ok());
        count.filter(|count| range.contains(count)).ok_or_else(|| {
            let (least, most) = range.into_inner();
            self.fault(format!("must be a whole number from {least} to {most}"))
        })
    }

    pub(super) fn interval(&self) -> Result<Duration, Fault> {
        let text = self.as_integer().map(|seconds| seconds.to_string());
        let parsed = parse_duration(text.as_deref().map_or_else(|| self.text(), Ok)?);
        match parsed.map_err(|form| self.fault(format!("is wrong; {form}")))? {
            Duration::ZERO => Err(self.fault("is zero; give a longer time, or remove it")),
            time => Ok(time),
        }
    }

    pub(super) fn size(&self, least_bytes: u64) -> Result<u64, Fault> {
        self.bytes(self.as_text(), least_bytes, "a size, such as \"64MiB\"")
    }

    /// Bytes a second, or 0 for no limit.
    pub(super) fn rate(&self, least_bytes: u64) -> Result<u64, Fault> {
        let text = self.as_text().map(|text| text.trim().to_lowercase());
        let size = text.as_deref().map(|t| t.strip_suffix("/s").unwrap_or(t));
        let form = "bytes a second, such as \"10MiB\", or \"unlimited\"";
        match size {
            Some("unlimited") => Ok(0),
            _ => self.bytes(size, least_bytes, form),
        }
    }

    fn bytes(&self, text: Option<&str>, least_bytes: u64, form: &str) -> Result<u64, Fault> {
        let parsed = || Some(text?.trim().parse::<ByteSize>().ok()?.as_u64().into());
        let bytes = self.as_integer().or_else(parsed);
        match bytes.ok_or_else(|| self.fault(format!("must be {form}")))? {
            bytes if bytes < least_bytes.into() => Err(self.fault(format!(
                "is {bytes} bytes, and must be at least \"{}\"",
                ByteSize(least_bytes).display().iec()
            ))),
            bytes if bytes > LARGEST_BYTES.into() => {
                Err(self.fault(format!("is too large; it must be {form}")))
            }
            bytes => Ok(bytes as u64),
        }
    }
}
