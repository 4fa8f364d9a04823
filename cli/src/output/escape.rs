//! Escapes the characters that a terminal would obey.

use serde::Serialize;
use twinlog_problems::Failure;

/// Text may hold paths, configuration and a peer's messages. None of it may drive the terminal, or
/// reverse the rest of its line with a bidirectional override.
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

pub(super) fn harmless_line(text: &str) -> String {
    escaped(text, |character| character.escape_default().to_string())
}

pub(super) fn harmless(text: &str) -> String {
    let lines: Vec<_> = text.split('\n').map(harmless_line).collect();
    lines.join("\n")
}

/// JSON itself escapes only the first 32 characters.
pub(super) fn harmless_json(value: &impl Serialize) -> Result<String, Failure> {
    let line = serde_json::to_string(value)
        .map_err(|cause| Failure::failed(format!("cannot print JSON: {cause}")))?;
    Ok(escaped(&line, |character| {
        format!("\\u{:04x}", u32::from(character))
    }))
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
