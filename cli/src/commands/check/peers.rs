//! The other nodes: whether they answer to this key, and agree with this one.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use twinlog_daemon::protocol::{Description, Owners};
use twinlog_journal::Timestamp;
use twinlog_problems::first_few;
use twinlog_replicator::Key;

use super::Subject;
use super::report::{Grade, Report};
use crate::commands::nodes::describe_peer;

const TIMEOUT: Duration = Duration::from_secs(4);
/// A backup's figure for its lag is wrong by as much as the clocks differ.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(2);

pub(super) fn check(subject: &Subject<'_>, key: &Key, owners: &Owners, report: &mut Report) {
    let local = subject.local;
    for peer in local.partners() {
        let address = &local.config.nodes[peer].address;
        if let Err(cause) = knock(address) {
            let (grade, message) = absence(subject, peer, address, &cause);
            report.add("peer", grade, message);
            continue;
        }
        let asked = Timestamp::now();
        match describe_peer(local, key, peer, owners) {
            Ok(theirs) => {
                let skew = skew(asked, theirs.time, Timestamp::now());
                let (grade, message) = agreement(subject, peer, &theirs);
                report.add("peer", grade, message);
                clock(peer, skew, report);
                compare_owners(peer, owners, &theirs, report);
            }
            Err(failure) => report.add("peer", Grade::Unreachable, failure.because(peer).message),
        }
    }
}

/// Tells a machine with no daemon from one that cannot be reached.
fn knock(address: &str) -> io::Result<()> {
    let mut outcome = Err(ErrorKind::NotFound.into());
    for socket in address.to_socket_addrs()? {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(&socket, TIMEOUT).map(drop));
    }
    outcome
}

fn absence(subject: &Subject<'_>, peer: &str, address: &str, cause: &io::Error) -> (Grade, String) {
    let again = "run this again once it is, to compare keys, settings, clocks and owners";
    match cause.kind() {
        ErrorKind::ConnectionRefused if subject.is_new => (
            Grade::Warning,
            format!("the daemon of {peer} is not started yet at {address}; {again}"),
        ),
        ErrorKind::ConnectionRefused => (
            Grade::Unreachable,
            format!(
                "the daemon of {peer} is not running at {address}; start it there, as with \
                 `systemctl start twinlog`"
            ),
        ),
        _ => (
            Grade::Unreachable,
            format!(
                "{peer} cannot be reached at {address}: {cause}; check that address, and open its \
                 port in any firewall"
            ),
        ),
    }
}

fn agreement(subject: &Subject<'_>, peer: &str, theirs: &Description) -> (Grade, String) {
    if theirs.config_digest != subject.local.config.digest {
        let fix = "copy one file to all nodes, and restart them";
        (
            Grade::Degraded,
            format!("{peer} runs with another configuration; {fix}"),
        )
    } else if theirs.version != env!("CARGO_PKG_VERSION") {
        (
            Grade::Warning,
            format!(
                "{peer} runs release {}; upgrade the older node",
                theirs.version
            ),
        )
    } else {
        (
            Grade::Ok,
            format!("{peer} answers, with the same key and configuration"),
        )
    }
}

/// The least by which a clock that read `theirs`, at some time between the other two, is off.
fn skew(asked: Timestamp, theirs: Timestamp, answered: Timestamp) -> Duration {
    asked.since(theirs).max(theirs.since(answered))
}

fn clock(peer: &str, skew: Duration, report: &mut Report) {
    if skew > CLOCK_TOLERANCE {
        report.add(
            "clock",
            Grade::Degraded,
            format!(
                "that of {peer} differs by {} s; run `timedatectl set-ntp true` on both",
                skew.as_secs()
            ),
        )
    } else {
        report.add("clock", Grade::Ok, format!("that of {peer} agrees"))
    }
}

fn compare_owners(peer: &str, owners: &Owners, theirs: &Description, report: &mut Report) {
    if owners.users.is_empty() {
        return;
    }
    let ours = owners.names();
    let differing = |kind: &str, ours: &BTreeMap<u32, String>, theirs: &BTreeMap<u32, String>| {
        let differs = ours
            .iter()
            .filter(|(id, name)| theirs.get(id) != Some(name));
        differs
            .map(|(id, name)| {
                let there = theirs.get(id).map_or("unknown", String::as_str);
                format!("{kind} {id} is {name} here and {there} on {peer}")
            })
            .collect::<Vec<_>>()
    };
    let found = [
        differing("user", &ours.users, &theirs.names.users),
        differing("group", &ours.groups, &theirs.names.groups),
    ]
    .concat();
    if found.is_empty() {
        report.add(
            "owners",
            Grade::Ok,
            format!("the files' owners have the same names on {peer}"),
        )
    } else {
        report.add(
            "owners",
            Grade::Degraded,
            format!(
                "{}. Owners travel as numbers, so make them agree with `usermod -u` and `groupmod \
             -g`, or add what is missing",
                first_few(found)
            ),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_answer_is_not_taken_for_a_wrong_clock() {
        let at = |seconds: i64| Timestamp(seconds * 1_000_000_000);
        let seconds = |theirs| skew(at(100), at(theirs), at(110)).as_secs();
        assert_eq!([40, 101, 109, 115].map(seconds), [60, 0, 0, 5]);
    }
}
