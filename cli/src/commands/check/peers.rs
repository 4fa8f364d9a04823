//! The other nodes: whether they answer to this key, and agree with this one.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use twinlog_daemon::protocol::{Description, Owners};
use twinlog_journal::Timestamp;
use twinlog_problems::first_few;
use twinlog_replicator::Key;

use super::Subject;
use super::report::{Grade, Report, Verdict};
use crate::commands::nodes::describe_peer;

const TIMEOUT: Duration = Duration::from_secs(4);
/// A backup's figure for its lag is wrong by as much as the clocks differ.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(2);

pub(super) fn check(subject: &Subject<'_>, key: &Key, owners: &Owners, report: &mut Report) {
    let local = subject.local;
    for peer in local.partners() {
        let address = &local.config.nodes[peer].address;
        if let Err(cause) = connect(address) {
            report.add("peer", absence(subject, peer, address, &cause));
            continue;
        }
        compare(subject, key, peer, owners, report);
    }
}

pub(super) fn compare(
    subject: &Subject<'_>,
    key: &Key,
    peer: &str,
    owners: &Owners,
    report: &mut Report,
) {
    let asked = Timestamp::now();
    match describe_peer(subject.local, key, peer, owners) {
        Ok(theirs) => {
            let skew = skew(asked, theirs.time, Timestamp::now());
            report.add("peer", agreement(subject, peer, &theirs));
            report.add("clock", clock(peer, skew));
            if !owners.users.is_empty() {
                report.add("owners", compare_owners(peer, owners, &theirs));
            }
        }
        Err(failure) => report.add(
            "peer",
            Grade::Unreachable.with(failure.because(peer).message),
        ),
    }
}

/// Tells a machine with no daemon from one that cannot be reached.
fn connect(address: &str) -> io::Result<()> {
    let mut outcome = Err(ErrorKind::NotFound.into());
    for socket in address.to_socket_addrs()? {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(&socket, TIMEOUT).map(drop));
    }
    outcome
}

fn absence(subject: &Subject<'_>, peer: &str, address: &str, cause: &io::Error) -> Verdict {
    let again = "run this again once it is, to compare keys, settings, clocks and owners";
    match cause.kind() {
        ErrorKind::ConnectionRefused if subject.is_new => Grade::Warning.with(format!(
            "the daemon of {peer} is not started yet at {address}; {again}"
        )),
        ErrorKind::ConnectionRefused => Grade::Unreachable.with(format!(
            "the daemon of {peer} is not running at {address}; start it there, as with \
                 `systemctl start twinlog`"
        )),
        _ => Grade::Unreachable.with(format!(
            "{peer} cannot be reached at {address}: {cause}; check that address, and open its \
                 port in any firewall"
        )),
    }
}

fn agreement(subject: &Subject<'_>, peer: &str, theirs: &Description) -> Verdict {
    if theirs.config_digest != subject.local.config.digest {
        let fix = "copy one file to all nodes, and restart them";
        Grade::Degraded.with(format!("{peer} runs with another configuration; {fix}"))
    } else if theirs.version != env!("CARGO_PKG_VERSION") {
        Grade::Warning.with(format!(
            "{peer} runs release {}; upgrade the older node",
            theirs.version
        ))
    } else {
        Grade::Ok.with(format!(
            "{peer} answers, with the same key and configuration"
        ))
    }
}

/// The least by which a clock that read `theirs`, at some time between the other two, is off.
fn skew(asked: Timestamp, theirs: Timestamp, answered: Timestamp) -> Duration {
    asked.since(theirs).max(theirs.since(answered))
}

fn clock(peer: &str, skew: Duration) -> Verdict {
    if skew > CLOCK_TOLERANCE {
        Grade::Degraded.with(format!(
            "that of {peer} differs by {} s; run `timedatectl set-ntp true` on both",
            skew.as_secs()
        ))
    } else {
        Grade::Ok.with(format!("that of {peer} agrees"))
    }
}

fn compare_owners(peer: &str, owners: &Owners, theirs: &Description) -> Verdict {
    let ours = owners.names();
    let mut found = Vec::new();
    for (kind, ours, theirs) in [
        ("user", &ours.users, &theirs.names.users),
        ("group", &ours.groups, &theirs.names.groups),
    ] {
        for id in ours.keys().chain(theirs.keys()).collect::<BTreeSet<_>>() {
            let [here, there] =
                [ours, theirs].map(|names| names.get(id).map_or("unknown", String::as_str));
            if here != there {
                found.push(format!("{kind} {id} is {here} here and {there} on {peer}"));
            }
        }
    }
    if found.is_empty() {
        Grade::Ok.with(format!("the files' owners have the same names on {peer}"))
    } else {
        Grade::Degraded.with(format!(
            "{}. Owners travel as numbers, so make them agree with `usermod -u` and `groupmod \
             -g`, or add what is missing",
            first_few(found)
        ))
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
