//! All that a command prints goes through here, as text for people or as JSON for programs.

use std::io::{self, IsTerminal, Write};

use serde::Serialize;
use serde_json::json;

use crate::failure::{Exit, Failure};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Output {
    Text,
    Json,
}

impl Output {
    /// A command's result. As JSON it is one line.
    pub(crate) fn print(self, value: &impl Serialize, text: &str) -> Result<(), Failure> {
        let line = match self {
            Self::Text => harmless(text),
            Self::Json => serde_json::to_string(value)
                .map_err(|cause| Failure::failed(format!("cannot print JSON: {cause}")))?,
        };
        writeln!(io::stdout(), "{line}").map_err(|cause| match cause.kind() {
            // The reader has all that it wants, as with `| head`.
            io::ErrorKind::BrokenPipe => Failure::new(Exit::Fine, ""),
            _ => Failure::failed(format!("cannot print: {cause}")),
        })
    }

    /// As `print`, for a result whose exit code must hold even if nobody reads it.
    pub(crate) fn conclude(
        self,
        exit: Exit,
        value: &impl Serialize,
        text: &str,
    ) -> Result<Exit, Failure> {
        match self.print(value, text) {
            Err(failure) if failure.exit != Exit::Fine => Err(failure),
            _ => Ok(exit),
        }
    }

    /// Text along the way, which JSON leaves out.
    pub(crate) fn narrate(self, text: &str) -> Result<(), Failure> {
        match self {
            Self::Text => self.print(&(), text),
            Self::Json => Ok(()),
        }
    }

    pub(crate) fn fail(self, Failure { exit, message }: &Failure) -> Exit {
        if *exit != Exit::Fine {
            warn(message);
            if self == Self::Json {
                let _ = self.print(&json!({ "error": message, "exit_code": *exit as u8 }), "");
            }
        }
        *exit
    }
}

pub(crate) fn warn(message: &str) {
    let _ = writeln!(io::stderr(), "twinlog: {}", harmless(message));
}

/// Text may hold paths, configuration and a peer's words. None of it may drive the terminal.
fn harmless(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match character.is_control() && character != '\n' {
            true => shown.extend(character.escape_debug()),
            false => shown.push(character),
        }
    }
    shown
}

/// Columns that line up, with no borders.
pub(crate) fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = comfy_table::Table::new();
    table
        .load_style(comfy_table::presets::NOTHING)
        .set_header(header)
        .add_rows(rows);
    table
        .column_iter_mut()
        .for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

/// A time that a daemon has recorded.
pub(crate) fn instant(time: twinlog_journal::Timestamp) -> jiff::Timestamp {
    jiff::Timestamp::from_nanosecond(time.0.into()).unwrap_or_default()
}

pub(crate) fn local_time(time: jiff::Timestamp) -> String {
    jiff::tz::TimeZone::system()
        .to_datetime(time)
        .strftime("%F %T")
        .to_string()
}

/// Asks on the terminal. Without one, only `--yes` answers.
pub(crate) fn confirm(consequence: &str) -> Result<(), Failure> {
    if !io::stdin().is_terminal() {
        return Err(Failure::refused(format!(
            "nothing was done: {consequence}. Add --yes to go ahead"
        )));
    }
    let mut answer = String::new();
    let _ = write!(
        io::stderr(),
        "twinlog: {}. Go ahead? [y/N] ",
        harmless(consequence)
    );
    let _ = io::stdin().read_line(&mut answer);
    match &*answer.trim().to_lowercase() {
        "y" | "yes" => Ok(()),
        _ => Err(Failure::refused("nothing was done")),
    }
}

/// `1 entry`, `2 entries`.
pub(crate) fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_line_ends_reach_the_terminal_as_control_characters() {
        assert_eq!(harmless("é\x1b[2J\r\n\u{9b}"), "é\\u{1b}[2J\\r\n\\u{9b}");
    }
}
