//! A command's results and failures, as text for people or as JSON for programs.

mod escape;
pub(crate) mod page;
pub(crate) mod progress;

use std::io::{self, IsTerminal, Write};

use bytesize::ByteSize;
use serde::Serialize;
use serde_json::json;
use twinlog_problems::{Exit, Failure};

use self::escape::{harmless, harmless_json};
use self::page::Page;
pub(crate) use self::page::table;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Output {
    Text,
    Json,
}

impl Output {
    /// A command's result. As JSON it is one line. Styles are dropped unless a terminal wants them.
    pub(crate) fn print(
        self,
        value: &impl Serialize,
        text: impl Into<Page>,
    ) -> Result<(), Failure> {
        let shown = match self {
            Self::Text => text.into().styled(),
            Self::Json => harmless_json(value)?,
        };
        written(writeln!(anstream::stdout(), "{shown}"))
    }

    /// As `print`, for a result whose exit code must hold even if nobody reads it.
    pub(crate) fn conclude(
        self,
        exit: Exit,
        value: &impl Serialize,
        text: impl Into<Page>,
    ) -> Result<Exit, Failure> {
        match self.print(value, text) {
            Err(failure) if failure.exit != Exit::Fine => Err(failure),
            _ => Ok(exit),
        }
    }

    /// Text about work in progress, which JSON leaves out.
    pub(crate) fn narrate(self, text: impl Into<Page>) -> Result<(), Failure> {
        match self {
            Self::Text => self.print(&(), text),
            Self::Json => Ok(()),
        }
    }

    pub fn fail(self, failure: &Failure) -> Exit {
        if failure.exit != Exit::Fine {
            warn(&failure.message);
            if self == Self::Json {
                let _ = self.print(&failure_json(failure), "");
            }
        }
        failure.exit
    }
}

pub(crate) fn failure_json(Failure { exit, message }: &Failure) -> serde_json::Value {
    json!({ "error": message, "exit_code": *exit as u8 })
}

pub(crate) fn warn(message: &str) {
    let _ = writeln!(io::stderr(), "twinlog: {}", harmless(message));
}

/// The outcome of a write to standard output.
pub(crate) fn written(outcome: io::Result<()>) -> Result<(), Failure> {
    outcome.map_err(|cause| match cause.kind() {
        // The reader has all that it wants, as with `| head`.
        io::ErrorKind::BrokenPipe => Failure::new(Exit::Fine, ""),
        _ => Failure::failed(format!("cannot print: {cause}")),
    })
}

pub(crate) fn size(bytes: u64) -> String {
    ByteSize(bytes).display().iec().to_string()
}

pub(crate) fn local_time(time: jiff::Timestamp) -> String {
    jiff::tz::TimeZone::system()
        .to_datetime(time)
        .strftime("%F %T")
        .to_string()
}

/// One line from the user, or `None` at the end of the input.
pub(crate) fn ask(question: &str) -> Option<String> {
    let _ = write!(io::stderr(), "{} ", harmless(question));
    let answer = io::stdin().lines().next()?.ok()?;
    Some(answer.trim().to_owned())
}

/// Asks on the terminal. Without one, only `--yes` answers.
pub(crate) fn confirm(consequence: &str) -> Result<(), Failure> {
    if !io::stdin().is_terminal() {
        return Err(Failure::refused(format!(
            "nothing was done: {consequence}. Add --yes to go ahead"
        )));
    }
    let answer = ask(&format!("twinlog: {consequence}. Go ahead? [y/N]"));
    match &*answer.unwrap_or_default().to_lowercase() {
        "y" | "yes" => Ok(()),
        _ => Err(Failure::refused("nothing was done")),
    }
}
