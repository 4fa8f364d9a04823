//! What the kernel offers, and what this user may do with it.

use std::fs::{self, File};

use twinlog_journal::ReadMethod;

use super::Subject;
use super::programs::can_run;
use super::report::{Grade, Report, Verdict};
use crate::offline;

/// The release that added the call that makes a backup's mount read-only.
const OLDEST: (u32, u32) = (5, 12);
/// The first release that sends a new daemon the requests that the last one left unanswered.
const RESENDS: (u32, u32) = (6, 9);
const CAP_SYS_ADMIN: u64 = 1 << 21;
const SELINUX: &str = "\
    SELinux is enforcing, and files have the type fusefs_t on twinlog's mount instead \
    of their own labels, so a confined application is denied them; allow it that type \
    (for httpd, `setsebool -P httpd_use_fusefs on`), or write `capture = \"snapshot\"`";

/// False if no directory needs a mount.
pub(super) fn check_mounting(subject: &Subject<'_>, report: &mut Report) -> bool {
    let directories = offline::directories(subject.local);
    let is_journaled = directories
        .iter()
        .any(|(_, groups)| groups[0].1.capture.journals_changes());
    if is_journaled {
        let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        report.add("kernel", judge_release(release.trim()));
        // A backup needs it only once it takes over.
        let lack = if subject.is_backup() {
            Grade::Degraded
        } else {
            Grade::Fault
        };
        report.add("fuse", mounts(lack));
    }
    is_journaled
}

pub(super) fn check(subject: &Subject<'_>, report: &mut Report) {
    if check_mounting(subject, report) {
        report.add("syncfs", syncfs());
        if is_selinux_enforcing() {
            report.add("selinux", Grade::Warning.with(SELINUX));
        }
    }
    let verdict = match ReadMethod::detect() {
        ReadMethod::IoUring => Grade::Ok.with("it reads the journals"),
        ReadMethod::Pread => Grade::Warning.with(
            "it is forbidden here, so pread reads the journals; to allow it, see \
             `sysctl kernel.io_uring_disabled` and any seccomp filter",
        ),
    };
    report.add("io_uring", verdict);
}

fn judge_release(release: &str) -> Verdict {
    let mut numbers = release
        .split(|c: char| !c.is_ascii_digit())
        .map(|number| number.parse().unwrap_or(0));
    let version = (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0));
    if version < OLDEST {
        Grade::Fault.with(format!(
            "Linux {release} is too old for a directory; install 5.12 or later"
        ))
    } else if version < RESENDS {
        Grade::Warning.with(format!(
            "Linux {release} fails the application's file calls when the daemon restarts; install \
             6.9 or later to have them wait"
        ))
    } else {
        Grade::Ok.with(format!("Linux {release} lets the mount outlive the daemon"))
    }
}

fn mounts(lack: Grade) -> Verdict {
    if let Err(cause) = File::options().read(true).write(true).open("/dev/fuse") {
        let fix = "run twinlog as root after `modprobe fuse`, give a container that device, or \
                   write `capture = \"snapshot\"`";
        return lack.with(format!("cannot open /dev/fuse: {cause}; {fix}"));
    }
    let has_helper = can_run("fusermount3".as_ref()) || can_run("fusermount".as_ref());
    match (may_mount(), has_helper) {
        (true, _) => Grade::Ok.with("/dev/fuse opens, and this user may mount"),
        (false, true) => Grade::Warning.with(
            "this user mounts through fusermount, so only its own files are served, and a backup \
             stays writable; run twinlog as root",
        ),
        (false, false) => lack.with(
            "this user may not mount; run twinlog as root with CAP_SYS_ADMIN, or `apt install \
             fuse3`",
        ),
    }
}

/// A user who may not mount cannot ask the kernel, and that user's daemon would be refused anyway.
fn syncfs() -> Verdict {
    if twinlog_files::passes_syncfs_on().unwrap_or(false) {
        return Grade::Ok.with("the kernel passes it on to twinlog's mount");
    }
    Grade::Warning.with(
        "the kernel does not pass it on to twinlog's mount, so `sync -f` there succeeds before \
         the data is durable; if the application relies on it, have it use `fsync` or plain \
         `sync`, or write `capture = \"snapshot\"`",
    )
}

fn is_selinux_enforcing() -> bool {
    fs::read_to_string("/sys/fs/selinux/enforce").is_ok_and(|mode| mode.trim() == "1")
}

fn may_mount() -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let effective = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    effective
        .and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok())
        .is_some_and(|set| set & CAP_SYS_ADMIN != 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_is_compared_by_its_numbers() {
        for (release, grade) in [
            ("5.4.0-216-generic", Grade::Fault),
            ("5.12", Grade::Warning),
            ("6.8.12-amd64", Grade::Warning),
            ("6.9-rc1", Grade::Ok),
            ("6.12.43+deb13", Grade::Ok),
        ] {
            assert!(judge_release(release).result == grade, "{release}");
        }
    }
}
