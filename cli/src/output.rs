//! A command's results and failures, as text for people or as JSON for programs.

use std::io::{self, IsTerminal, Write};

use serde::Serialize;
use serde_json::json;
use twinlog_problems::{Exit, Failure};

use crate::page::Page;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Output {
    Text,
    Json,
}

impl Output {
    /// A command's result. As JSON it is one line.
    pub(crate) fn print(self, value: &impl Serialize, text: &str) -> Result<(), Failure> {
        self.emit(value, || harmless(text))
    }

    /// `text` may have styles, which are dropped unless a terminal wants them.
    fn emit(self, value: &impl Serialize, text: impl FnOnce() -> String) -> Result<(), Failure> {
        let line = match self {
            Self::Text => text(),
            Self::Json => harmless_json(value)?,
        };
        written(writeln!(anstream::stdout(), "{line}"))
    }

    /// As `print`, for a result whose exit code must hold even if nobody reads it.
    pub(crate) fn conclude(
        self,
        exit: Exit,
        value: &impl Serialize,
        text: &str,
    ) -> Result<Exit, Failure> {
        holding(exit, self.print(value, text))
    }

    /// As `conclude`, for text that is laid out.
    pub(crate) fn present(
        self,
        exit: Exit,
        value: &impl Serialize,
        page: &Page,
    ) -> Result<Exit, Failure> {
        holding(exit, self.emit(value, || page.styled()))
    }

    /// Text along the way, which JSON leaves out.
    pub(crate) fn narrate(self, text: &str) -> Result<(), Failure> {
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

fn holding(exit: Exit, printed: Result<(), Failure>) -> Result<Exit, Failure> {
    match printed {
        Err(failure) if failure.exit != Exit::Fine => Err(failure),
        _ => Ok(exit),
    }
}

/// Text may hold paths, configuration and a peer's words. None of it may drive the terminal, or
/// turn the rest of its line around.
fn escaped(text: &str, escape: fn(char) -> String) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control()
            || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        {
            shown += &escape(character)
        } else {
            shown.push(character)
        }
    }
    shown
}

pub(crate) fn harmless_line(text: &str) -> String {
    escaped(text, |character| character.escape_default().to_string())
}

fn harmless(text: &str) -> String {
    text.split('\n')
        .map(harmless_line)
        .collect::<Vec<_>>()
        .join("\n")
}

/// JSON itself escapes only the first 32 characters.
fn harmless_json(value: &impl Serialize) -> Result<String, Failure> {
    let line = serde_json::to_string(value)
        .map_err(|cause| Failure::failed(format!("cannot print JSON: {cause}")))?;
    Ok(escaped(&line, |character| {
        format!("\\u{:04x}", u32::from(character))
    }))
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
        .add_rows(
            rows.into_iter()
                .map(|row| row.map(|cell| harmless_line(&cell))),
        );
    table
        .column_iter_mut()
        .for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_line_ends_reach_the_terminal_as_control_characters() {
        assert_eq!(harmless("é\x1b[2J\r\n\u{9b}"), "é\\u{1b}[2J\\r\n\\u{9b}");
    }

    #[test]
    fn json_escapes_them_all_and_means_the_same() {
        let name = "a\n\u{7f}\u{9b}\u{202e}é";
        let line = harmless_json(&name).unwrap();
        assert_eq!(line, r#""a\n\u007f\u009b\u202eé""#);
        assert_eq!(serde_json::from_str::<String>(&line).unwrap(), name);
    }
}
