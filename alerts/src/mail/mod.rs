//! Mails alerts, through the local sendmail or an SMTP server.

mod compose;
mod smtp;

use std::path::PathBuf;

use lettre::Message;
use twinlog_config::{Email, LocalNode, Program, Run};

use super::alert::Alert;
use super::outcome::Outcome;

/// All of them in one mail. `run` has the limits of time.
pub(super) fn send(email: &Email, alerts: &[Alert], run: Run<'_>, local: &LocalNode) -> Outcome {
    match (compose::mail(email, alerts), &email.smtp) {
        (Err(cause), _) => Outcome::Failed(format!("cannot compose the mail: {cause}")),
        (Ok(mail), Some(server)) => smtp::send(server, &mail, run.timeout),
        (Ok(mail), None) => sendmail(email, &mail, run, local).into(),
    }
}

fn sendmail(email: &Email, mail: &Message, run: Run<'_>, local: &LocalNode) -> Result<(), String> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let path = std::env::split_paths(&path)
        .chain([PathBuf::from("/usr/sbin")])
        .map(|directory| directory.join("sendmail"))
        .find(|path| path.is_file())
        .ok_or("this machine has no sendmail; install one, or set `smtp` under [alerts.email]")?;
    let mut arguments = Vec::from(["-i", "-f", email.from.email.as_ref(), "--"].map(String::from));
    arguments.extend(email.to.iter().map(|to| to.email.to_string()));
    // sendmail takes local text, and makes the line ends of the wire itself.
    let text = String::from_utf8_lossy(&mail.formatted()).replace("\r\n", "\n");
    let run = Run {
        title: "the mailer",
        input: text.as_bytes(),
        ..run
    };
    run.of(&Program { path, arguments }, local)
}
