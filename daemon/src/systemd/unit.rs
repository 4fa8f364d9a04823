//! Whether another daemon is about to follow the one that has ended.

use std::process::{Command, Stdio};
use std::time::Duration;

/// How long the application waits for daemons that die as they start.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

fn systemctl(arguments: &[&str], unit: &str) -> Option<String> {
    let output = Command::new("systemctl")
        .args(arguments)
        .args(["--", unit])
        .stdin(Stdio::null())
        .output()
        .ok()?;
    output
        .status
        .success()
        .then(|| String::from_utf8_lossy(&output.stdout).into_owned())
}

pub fn stays_down(unit: &str, down_for: Duration) -> bool {
    // Set for a command of the unit itself, which runs before systemd decides on a restart.
    let result = std::env::var("SERVICE_RESULT").ok();
    // A daemon that gives up in good order would do so again.
    if result
        .as_deref()
        .is_some_and(|result| result == "exit-code" || down_for > LONGEST_PAUSE)
    {
        return true;
    }
    let asked = || {
        let jobs = systemctl(&["list-jobs", "--no-legend", "--full"], unit)?;
        let facts = systemctl(&["show", "--property=ActiveState,Restart"], unit)?;
        let is_any = |wanted: &[&str]| facts.lines().any(|fact| wanted.contains(&fact));
        Some(
            match jobs
                .split_whitespace()
                .find(|word| ["start", "restart", "stop"].contains(word))
            {
                Some(job) => job == "stop",
                None => {
                    is_any(&["ActiveState=inactive", "ActiveState=failed"])
                        || (result.is_some() && is_any(&["Restart=no"]))
                }
            },
        )
    };
    asked().unwrap_or(result.is_none())
}
