//! The operator's own programs, which otherwise are first missed during a switch or an outage.

use std::path::Path;

use nix::unistd::{AccessFlags, eaccess};
use twinlog_config::Config;
use twinlog_config::key_file::is_open_to_all;

use super::report::{Grade, Report};

pub(super) fn check(config: &Config, report: &mut Report) {
    let hooks = &config.hooks;
    let alerts = &config.alerts;
    for (check, role, program) in [
        ("hooks", "the stop hook", &hooks.stop),
        ("hooks", "the start hook", &hooks.start),
        ("hooks", "the fence hook", &hooks.fence),
        ("alerts", "the alert command", &alerts.command),
    ] {
        let Some(program) = program else { continue };
        let named = format!("{role}, {},", program.path.display());
        let verdict = if can_run(&program.path) {
            Grade::Ok.with(format!("{named} can be run"))
        } else {
            Grade::Degraded.with(format!(
                "{named} cannot be run; install it, make it executable, or correct its path"
            ))
        };
        report.add(check, verdict);
    }
    if let Some(email) = &alerts.email
        && let Some(smtp) = &email.smtp
        && let Some(login) = &smtp.login
    {
        let file = &login.password_file;
        let shown = file.display();
        let verdict = match eaccess(file, AccessFlags::R_OK) {
            Err(cause) => Grade::Degraded.with(format!(
                "cannot read {shown}: {}; correct password_file",
                cause.desc()
            )),
            Ok(()) if is_open_to_all(file) => Grade::Fault.with(format!(
                "every user can read the mail password; run `chmod 600 {shown}`"
            )),
            Ok(()) => {
                Grade::Ok.with("the mail password can be read; `twinlog alerts test` tries it")
            }
        };
        report.add("alerts", verdict);
    }
}

/// A bare name is looked for in `PATH`.
pub(super) fn can_run(program: &Path) -> bool {
    let is_executable = |file: &Path| file.is_file() && eaccess(file, AccessFlags::X_OK).is_ok();
    let folders = std::env::var_os("PATH").unwrap_or_default();
    (program.is_absolute() && is_executable(program))
        || std::env::split_paths(&folders).any(|folder| is_executable(&folder.join(program)))
}
