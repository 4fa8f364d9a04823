//! The terminal's alternate screen, which is given back however its owner ends.

use std::io::{self, IsTerminal, Write};

use anstream::{AutoStream, ColorChoice};

use crate::output::page::Page;

/// These also hide the cursor, and have long lines cut rather than wrapped.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[?7h\x1b[?25h\x1b[?1049l";
const HOME: &str = "\x1b[H";
const CLEAR_LINE: &str = "\x1b[2K";
const CLEAR_BELOW: &str = "\x1b[J";

pub(super) struct Screen(());

fn send(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes())?;
    stdout.flush()
}

impl Screen {
    /// `None` unless the output is a terminal that can move its cursor.
    pub(super) fn enter() -> Option<Self> {
        let is_able = std::env::var_os("TERM").is_some_and(|name| name != "dumb");
        if !is_able || !io::stdout().is_terminal() {
            return None;
        }
        send(ENTER).ok()?;
        Some(Self(()))
    }

    /// What does not fit is left out, so that the verdict stays in view.
    pub(super) fn draw(&self, page: &Page, footer: &str) -> io::Result<()> {
        let text = match AutoStream::choice(&io::stdout()) {
            ColorChoice::Never => page.plain(),
            _ => page.styled(),
        };
        let (rows, _) = console::Term::stdout().size();
        let shown = text.lines().take(usize::from(rows).saturating_sub(2));
        let lines: Vec<_> = shown.chain(["", footer]).collect();
        let body = lines.join(&format!("\n{CLEAR_LINE}"));
        send(&format!("{HOME}{CLEAR_LINE}{body}{CLEAR_BELOW}"))
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // The terminal may be gone.
        let _ = send(LEAVE);
    }
}
