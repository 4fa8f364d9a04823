//! Changes and names, as text for people.

use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use twinlog_journal::Change;

use crate::change::{ContentChange, FileChange, Link, NameChange};

pub struct ChangeSummary {
    pub operation: &'static str,
    pub detail: String,
    /// The names that the change gives or takes, each without its directory.
    pub names: Vec<Vec<u8>>,
}

/// `None` if this is not a change to a file.
pub fn summarize(change: &Change<'_>) -> Option<ChangeSummary> {
    let (mut names, change) = (Vec::new(), FileChange::of(change)?);
    let (operation, detail) = match &change {
        FileChange::Name(change) => {
            let name = |link: &Link| link.name.as_os_str().as_bytes().to_vec();
            names.extend(change.places().map(|place| name(&place.link)));
            summarize_name(change)
        }
        FileChange::Content(change) => summarize_content(change),
    };
    Some(ChangeSummary {
        operation,
        detail,
        names,
    })
}

fn summarize_name(change: &NameChange) -> (&'static str, String) {
    let show = |link: &Link| {
        let name = printable(link.name.as_os_str().as_bytes());
        format!("#{}/{name}", link.parent)
    };
    let places: Vec<_> = change.places().map(|place| show(&place.link)).collect();
    match change {
        NameChange::Create { description, .. } => {
            let kind = format!("{:?}", description.kind).to_lowercase();
            let mode = description.mode;
            ("create", format!("{} ({kind}, {mode:04o})", places[0]))
        }
        NameChange::Link(_) => ("link", places.concat()),
        NameChange::Unlink(_) => ("unlink", places.concat()),
        NameChange::Rename { .. } => ("rename", places.join(" to ")),
        NameChange::Exchange { .. } => ("exchange", places.join(" with ")),
    }
}

fn summarize_content(change: &ContentChange<'_>) -> (&'static str, String) {
    match *change {
        ContentChange::Write { offset, data, .. } => {
            ("write", format!("{} bytes at {offset}", data.len()))
        }
        ContentChange::Truncate { size, .. } => ("truncate", format!("to {size} bytes")),
        ContentChange::Allocate {
            flags,
            offset,
            length,
            ..
        } => {
            let detail = format!("{length} bytes at {offset}, flags {flags:#x}");
            ("allocate", detail)
        }
        ContentChange::Attributes { owner, mode, .. } => {
            let owner = owner.map(|owner| format!(", owner {}:{}", owner.uid, owner.gid));
            let owner = owner.unwrap_or_default();
            ("attributes", format!("mode {mode:04o}{owner}"))
        }
        ContentChange::Xattr { name, value, .. } => match value {
            Some(_) => ("set-xattr", printable(name)),
            None => ("remove-xattr", printable(name)),
        },
    }
}

/// Any bytes as one line that a terminal will only display. No two inputs give the same text.
pub fn printable(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '"' | '\'' => text.push(character),
                _ => text.extend(character.escape_debug()),
            }
        }
        for byte in chunk.invalid() {
            let _ = write!(text, "\\x{byte:02x}");
        }
    }
    text
}

pub(crate) fn printable_path(path: &Path) -> String {
    printable(path.as_os_str().as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_and_stray_bytes_are_spelt_out() {
        let shown = printable(b"caf\xc3\xa9 'a'\r\n\x1b[2J\xff\\n\xe2\x80\xae");
        assert_eq!(shown, r"café 'a'\r\n\u{1b}[2J\xff\\n\u{202e}");
    }
}
