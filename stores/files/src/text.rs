//! Names are bytes. This is how they are shown.

use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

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
        assert_eq!(printable("cafe\u{301}".as_bytes()), "cafe\u{301}");
    }
}
