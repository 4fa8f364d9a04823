//! journald's native protocol, for alerts and for the daemon's log.
//!
//! It is spoken here because the crates for it block, with no limit, on a journald that is stuck.

use std::io::{self, ErrorKind, Write};
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tracing::{Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;
use twinlog_config::LocalNode;
use twinlog_problems::{ALERTED, AlertLevel};

use super::alert::{Alert, State};
use super::outcome::Outcome;

const SOCKET: &str = "/run/systemd/journal/socket";
const TIMEOUT: Duration = Duration::from_secs(2);
/// Well within one datagram.
const LONGEST_LINE_BYTES: usize = 32 << 10;

/// As syslog numbers them.
#[derive(Clone, Copy)]
enum Priority {
    Critical = 2,
    Error = 3,
    Warning = 4,
    Notice = 5,
    Info = 6,
}

struct Entry(Vec<u8>);

impl Entry {
    fn new(node: &str, priority: Priority, message: &str) -> Self {
        let mut entry = Self(Vec::new());
        entry.add("MESSAGE", message);
        entry.add("PRIORITY", &(priority as u8).to_string());
        entry.add("SYSLOG_IDENTIFIER", "twinlog");
        entry.add("TWINLOG_NODE", node);
        entry
    }

    /// In the form that gives the length, so that no value can begin another field.
    fn add(&mut self, name: &str, value: &str) {
        let length = (value.len() as u64).to_le_bytes();
        self.0
            .extend([name.as_bytes(), b"\n", &length, value.as_bytes(), b"\n"].concat());
    }
}

/// journald's `MESSAGE_ID` for a code. Users filter by it, so it is the same in every release.
pub(super) fn message_id(code: &str) -> String {
    blake3::hash(format!("twinlog alert {code}").as_bytes()).to_hex()[..32].to_owned()
}

pub(super) fn send(alert: &Alert) -> Outcome {
    let priority = match (alert.state, alert.severity) {
        (State::Cleared, _) | (_, AlertLevel::Info) => Priority::Notice,
        (_, AlertLevel::Warning) => Priority::Warning,
        (_, AlertLevel::Error) => Priority::Error,
        (_, AlertLevel::Critical) => Priority::Critical,
    };
    let message = format!("{alert}: {}", alert.message);
    let mut entry = Entry::new(&alert.node, priority, &message);
    entry.add("MESSAGE_ID", &message_id(&alert.topic.code));
    entry.add("TWINLOG_CODE", &alert.topic.code);
    entry.add("TWINLOG_STATE", alert.state.name());
    entry.add("TWINLOG_SEVERITY", alert.severity.name());
    for (name, value) in [
        ("TWINLOG_GROUP", &alert.topic.group),
        ("TWINLOG_PEER", &alert.topic.peer),
        ("TWINLOG_OBJECT", &alert.object),
    ] {
        if let Some(value) = value {
            entry.add(name, value);
        }
    }
    let sent = UnixDatagram::unbound().and_then(|socket| {
        socket.set_write_timeout(Some(TIMEOUT))?;
        socket.send_to(&entry.0, SOCKET)
    });
    match sent.map_err(|cause| (cause.kind(), cause)) {
        Ok(_) => Outcome::Sent,
        Err((ErrorKind::NotFound, _)) => Outcome::Absent,
        Err((ErrorKind::WouldBlock, _)) => {
            Outcome::Failed(format!("journald has taken nothing for {TIMEOUT:?}"))
        }
        Err((_, cause)) => Outcome::Failed(format!("cannot write to {SOCKET}: {cause}")),
    }
}

/// Any thread may log, so a line that journald has no room for is counted and dropped.
pub struct Log {
    socket: UnixDatagram,
    node: String,
    has_alerts: bool,
    dropped_lines: AtomicU64,
}

impl Log {
    /// `None` unless systemd has connected standard error to the journal.
    pub fn in_place_of_stderr(local: &LocalNode) -> Option<Self> {
        let stderr = nix::sys::stat::fstat(io::stderr()).ok()?;
        let stream = std::env::var("JOURNAL_STREAM").ok()?;
        if stream != format!("{}:{}", stderr.st_dev, stderr.st_ino) {
            return None;
        }
        let socket = UnixDatagram::unbound().ok()?;
        socket.set_nonblocking(true).ok()?;
        Some(Self {
            socket,
            node: local.name.clone(),
            has_alerts: local.config.alerts.journald,
            dropped_lines: AtomicU64::new(0),
        })
    }

    fn write(&self, priority: Priority, line: &str) {
        let send = |priority, line: &str| {
            self.socket
                .send_to(&Entry::new(&self.node, priority, line).0, SOCKET)
        };
        let shortened = &line[..line.floor_char_boundary(LONGEST_LINE_BYTES)];
        match send(priority, shortened) {
            Ok(_) => {
                let dropped = self.dropped_lines.swap(0, Ordering::Relaxed);
                let gap = || format!("{dropped} lines of this log are lost: journald had no room");
                if dropped > 0 && send(Priority::Warning, &gap()).is_err() {
                    self.dropped_lines.fetch_add(dropped, Ordering::Relaxed);
                }
            }
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => {
                self.dropped_lines.fetch_add(1, Ordering::Relaxed);
            }
            Err(_) => _ = writeln!(io::stderr(), "<{}>{line}", priority as u8),
        }
    }
}

/// It is given one complete line in each write.
pub struct Line<'a> {
    log: &'a Log,
    /// Absent for a line that is left out.
    priority: Option<Priority>,
}

impl<'a> MakeWriter<'a> for Log {
    type Writer = Line<'a>;

    fn make_writer(&'a self) -> Line<'a> {
        Line {
            log: self,
            priority: Some(Priority::Info),
        }
    }

    fn make_writer_for(&'a self, event: &Metadata<'_>) -> Line<'a> {
        let priority = match *event.level() {
            // The alert for this problem reaches journald, so the line would repeat it.
            _ if self.has_alerts && event.target() == ALERTED => None,
            Level::ERROR => Some(Priority::Error),
            Level::WARN => Some(Priority::Warning),
            _ => Some(Priority::Info),
        };
        Line {
            log: self,
            priority,
        }
    }
}

impl Write for Line<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Some(priority) = self.priority {
            self.log
                .write(priority, String::from_utf8_lossy(bytes).trim());
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use twinlog_problems::Code;

    use super::*;

    #[test]
    fn the_manual_has_each_code_as_it_is() {
        let manual = include_str!("../../docs/alerts.md");
        let rows = Code::ALL.iter().flat_map(|&code| {
            let name = code.name();
            let severity = code.level().name();
            let after = match code.hold_down().as_secs() {
                0 => String::new(),
                seconds => format!(", {seconds} s"),
            };
            [
                format!("| `{name}` | {severity}{after} |"),
                format!("| `{name}` | `{}` |", message_id(name)),
            ]
        });
        let missing: Vec<_> = rows.filter(|row| !manual.contains(row)).collect();
        assert!(missing.is_empty(), "it lacks:\n{}", missing.join("\n"));
    }
}
