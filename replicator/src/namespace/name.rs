//! What objects are called, and how any name is shown.

use std::fmt::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::StoreKind;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ObjectName {
    /// From the top of the group's directory, which is `file:.`.
    File(PathBuf),
    /// Each as `SCHEMA.NAME`.
    Table {
        name: String,
        /// A pattern for any of these stands for the table too.
        partition_of: Vec<String>,
    },
}

impl ObjectName {
    pub fn table(name: String) -> Self {
        let partition_of = Vec::new();
        Self::Table { name, partition_of }
    }

    pub fn store(&self) -> StoreKind {
        match self {
            Self::File(_) => StoreKind::Files,
            Self::Table { .. } => StoreKind::Tables,
        }
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) if path.as_os_str().is_empty() => f.write_str("file:."),
            Self::File(path) => write!(f, "file:{}", printable_path(path)),
            Self::Table { name, .. } => write!(f, "table:{}", printable(name.as_bytes())),
        }
    }
}

/// Any bytes as one line that a terminal will only display. No two inputs give the same text.
pub fn printable(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        // Quotes need no escape here.
        for piece in chunk.valid().split_inclusive(['"', '\'']) {
            let plain = piece.trim_end_matches(['"', '\'']);
            let _ = write!(text, "{}{}", plain.escape_debug(), &piece[plain.len()..]);
        }
        for byte in chunk.invalid() {
            let _ = write!(text, "\\x{byte:02x}");
        }
    }
    text
}

pub fn printable_path(path: &Path) -> String {
    printable(path.as_os_str().as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_and_stray_bytes_are_spelt_out() {
        let shown = printable(b"caf\xc3\xa9 'a'\r\n\x1b[2J\xff\\n\xe2\x80\xae");
        assert_eq!(shown, r"café 'a'\r\n\u{1b}[2J\xff\\n\u{202e}");
        assert_eq!(printable("cafe\u{301}".as_bytes()), "cafe\u{301}");
    }
}
