//! Finds the statements in the text that a client has sent, or in a dump. It does no I/O.
//!
//! It knows just enough SQL to tell where statements end, and which of them fire event triggers.

use std::ops::Range;

/// The kinds of object that all databases of a server share.
const SHARED_KINDS: [&str; 7] = [
    "DATABASE",
    "EVENT",
    "GROUP",
    "PARAMETER",
    "ROLE",
    "SYSTEM",
    "TABLESPACE",
];

/// Words in capitals, and each other token as its first character. Quoted text is `'` or `"`.
#[derive(Default)]
pub(crate) struct Statement {
    text: String,
    /// Those outside parentheses, with their places.
    tokens: Vec<(String, Range<usize>)>,
}

/// What a backslash is within quotes. `standard_conforming_strings = off` makes it an escape in any string.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Backslash {
    Plain,
    Escapes,
}

fn is_word_part(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'$' || !byte.is_ascii()
}

fn quoted_length(rest: &[u8], backslash: Backslash) -> Option<usize> {
    let mut at = 1;
    loop {
        match *rest.get(at)? {
            b'\\' if backslash == Backslash::Escapes => at += 2,
            byte if byte == rest[0] && rest.get(at + 1) == Some(&byte) => at += 2,
            byte if byte == rest[0] => return Some(at + 1),
            _ => at += 1,
        }
    }
}

fn comment_length(rest: &[u8]) -> Option<usize> {
    let mut at = 2;
    let mut depth = 1;
    while depth > 0 {
        match rest.get(at..at + 2)? {
            b"/*" => (at, depth) = (at + 2, depth + 1),
            b"*/" => (at, depth) = (at + 2, depth - 1),
            _ => at += 1,
        }
    }
    Some(at)
}

/// The length of the next token, and its name unless it is space or a comment. `None` if it is
/// never closed.
fn next_token(rest: &str, backslash: Backslash) -> Option<(usize, Option<String>)> {
    let bytes = rest.as_bytes();
    let word = |from: usize, also: fn(u8) -> bool| {
        from + bytes[from..]
            .iter()
            .take_while(|&&byte| is_word_part(byte) && also(byte))
            .count()
    };
    let literal = |length| (length, Some("'".to_owned()));
    Some(match bytes {
        [first, ..] if first.is_ascii_whitespace() => (1, None),
        [b'-', b'-', ..] => (rest.find(['\n', '\r']).unwrap_or(rest.len()), None),
        [b'/', b'*', ..] => (comment_length(bytes)?, None),
        [b'"', ..] => (quoted_length(bytes, Backslash::Plain)?, Some("\"".into())),
        [b'\'', ..] => literal(quoted_length(bytes, backslash)?),
        [b'e' | b'E', b'\'', ..] => literal(1 + quoted_length(&bytes[1..], Backslash::Escapes)?),
        [b'$', ..] => match word(1, |byte| byte != b'$') {
            end if bytes.get(end) == Some(&b'$') && !bytes[1].is_ascii_digit() => {
                literal(2 * (end + 1) + rest[end + 1..].find(&rest[..=end])?)
            }
            end => (end, Some("$".into())),
        },
        [first, ..] if is_word_part(*first) => {
            let end = word(0, |_| true);
            (end, Some(rest[..end].to_ascii_uppercase()))
        }
        _ => (1, Some(rest[..1].into())),
    })
}

pub(crate) fn split(source: &str, backslash: Backslash) -> Option<Vec<Statement>> {
    let mut all = Vec::new();
    let mut current = Statement::default();
    let mut at = 0;
    let mut start = 0;
    let mut end = 0;
    let mut parentheses = 0_i64;
    let mut blocks = 0_u32;
    while at < source.len() {
        let (length, name) = next_token(&source[at..], backslash)?;
        let place = at..at + length;
        at = place.end;
        let Some(name) = name else { continue };
        match &*name {
            ";" if parentheses == 0 && blocks == 0 => {
                current.text = source[start..end.max(start)].to_owned();
                all.push(std::mem::take(&mut current));
                start = at;
                continue;
            }
            "(" => parentheses += 1,
            ")" => parentheses -= 1,
            _ if parentheses > 0 => {}
            // The body of a function in the standard's form.
            "ATOMIC" if current.word(0) == "CREATE" && current.last_word() == "BEGIN" => {
                blocks += 1
            }
            "CASE" if blocks > 0 => blocks += 1,
            "END" => blocks = blocks.saturating_sub(1),
            _ => {}
        }
        end = place.end;
        if parentheses == 0 {
            current
                .tokens
                .push((name, place.start - start..place.end - start));
        }
    }
    current.text = source[start..end.max(start)].to_owned();
    all.push(current);
    all.retain(|statement| !statement.tokens.is_empty());
    Some(all)
}

/// Splits a dump just before each comment that `is_boundary`. What looks like one within quotes is none.
pub(super) fn split_at_comments(
    dump: &str,
    is_boundary: impl Fn(&str) -> bool,
) -> Option<Vec<&str>> {
    let mut parts = Vec::new();
    let mut start = 0;
    let mut at = 0;
    while at < dump.len() {
        let (length, name) = next_token(&dump[at..], Backslash::Plain)?;
        if name.is_none() && is_boundary(&dump[at..at + length]) {
            parts.push(&dump[start..at]);
            start = at;
        }
        at += length;
    }
    parts.push(&dump[start..]);
    Some(parts)
}

/// The statements that a function has run, from the context of an error.
pub(crate) fn split_context(context: &str, backslash: Backslash) -> Option<Vec<Statement>> {
    let rest = context.strip_prefix("SQL statement \"")?;
    // Its quotes are not escaped, so it ends at the first that leaves nothing open.
    let mut ends = rest
        .match_indices("\"\nPL/")
        .map(|(at, _)| at)
        .chain(rest.strip_suffix('"').map(str::len));
    ends.find_map(|end| split(&rest[..end], backslash))
}

impl Statement {
    /// From its first token on.
    pub(crate) fn text(&self) -> &str {
        self.split_before(0).1
    }

    /// The text before a token, and the rest.
    pub(crate) fn split_before(&self, index: usize) -> (&str, &str) {
        let start = |index: usize| self.tokens.get(index).map_or(0, |(_, place)| place.start);
        (
            &self.text[start(0).min(start(index))..start(index)],
            &self.text[start(index)..],
        )
    }

    /// Where one token is followed by another. Parentheses and what they hold are the token `)`.
    pub(crate) fn position_of_pair(&self, first: &str, second: &str) -> Option<usize> {
        (0..self.tokens.len()).find(|&at| self.word(at) == first && self.word(at + 1) == second)
    }

    pub(crate) fn word(&self, index: usize) -> &str {
        self.tokens.get(index).map_or("", |(name, _)| name)
    }

    fn last_word(&self) -> &str {
        self.tokens.last().map_or("", |(name, _)| name)
    }

    pub(crate) fn position(&self, wanted: &str) -> Option<usize> {
        self.tokens.iter().position(|(name, _)| name == wanted)
    }

    /// Objects that all databases share fire no trigger.
    fn is_counted(&self) -> bool {
        let is_shared = |at: usize| match self.word(at) {
            "USER" => self.word(at + 1) != "MAPPING",
            kind => SHARED_KINDS.contains(&kind),
        };
        match self.word(0) {
            "CREATE" | "ALTER" | "DROP" => !is_shared(1),
            "COMMENT" | "SECURITY" => self.position("ON").is_some_and(|at| !is_shared(at + 1)),
            // A table may be called `role`.
            "GRANT" | "REVOKE" => self.position("ON").is_some_and(|at| {
                !is_shared(at + 1) || ["TO", "FROM", ",", "."].contains(&self.word(at + 2))
            }),
            first => ["IMPORT", "REFRESH"].contains(&first),
        }
    }

    fn has_tag(&self, tag: &str) -> bool {
        let mut words = tag.split(' ');
        words.next() == Some(self.word(0))
            && words
                .next()
                .is_none_or(|second| self.position(second).is_some_and(|at| at < 6))
    }

    /// In a form that can run within a transaction.
    fn replayable(&self) -> String {
        let last = self.tokens.len() - 1;
        // Its rows are copied, since its query might give others.
        if (self.word(0), self.word(1)) == ("CREATE", "MATERIALIZED") {
            return match (self.word(last - 1), self.word(last)) {
                ("NO", "DATA") => self.text().to_owned(),
                ("WITH", "DATA") => format!("{}NO DATA", self.split_before(last).0),
                _ => format!("{} WITH NO DATA", self.text()),
            };
        }
        let is_detach = self
            .position("DETACH")
            .is_some_and(|at| self.word(at + 1) == "PARTITION" && at + 2 < last);
        let (at, replacement) = match (self.word(0), self.position("CONCURRENTLY")) {
            ("CREATE", Some(at @ ..=3)) => (at, ""),
            // One that a failed build has left is not on the backup.
            ("DROP", Some(2)) if self.word(3) != "IF" => (2, "IF EXISTS"),
            ("DROP", Some(2)) => (2, ""),
            ("ALTER", _)
                if is_detach && ["CONCURRENTLY", "FINALIZE"].contains(&self.word(last)) =>
            {
                (last, "")
            }
            _ => return self.text.trim().to_owned(),
        };
        let place = &self.tokens[at].1;
        let before = &self.text[..place.start];
        let after = &self.text[place.end..];
        format!("{before}{replacement}{after}").trim().to_owned()
    }
}

/// `ordinal` statements have fired before it, perhaps in earlier runs of the same text.
pub(crate) fn choose(all: &[Statement], ordinal: usize, tag: &str) -> Option<String> {
    let counted: Vec<_> = all.iter().filter(|one| one.is_counted()).collect();
    let chosen = counted.get(ordinal.checked_rem(counted.len())?)?;
    (chosen.has_tag(tag) && tag != "IMPORT FOREIGN SCHEMA").then(|| chosen.replayable())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(source: &str, ordinal: usize, tag: &str) -> Option<String> {
        choose(&split(source, Backslash::Plain)?, ordinal, tag)
    }

    #[test]
    fn a_statement_ends_only_at_a_bare_semicolon() {
        for statement in [
            "CREATE TABLE \"a;\"\"\" (é text DEFAULT ';''\\', a$b$ int)",
            "CREATE TABLE /* ; /* ' */ ; */ t (a text DEFAULT E'\\';') -- ;'\n WITH (fillfactor = 50)",
            "CREATE FUNCTION f(int) RETURNS int LANGUAGE sql AS $a$ SELECT $1; $$ ' $a$",
            "CREATE FUNCTION f(int) RETURNS int BEGIN ATOMIC SELECT CASE WHEN $1 > 0 THEN 1 END; SELECT 2; END",
            "CREATE RULE r AS ON INSERT TO t DO (SELECT 1; SELECT 2)",
        ] {
            let source = format!("BEGIN; DROP TABLE x;; {statement} ; END; DROP VIEW y -- last");
            assert_eq!(chosen(&source, 1, "CREATE").as_deref(), Some(statement));
            assert_eq!(
                chosen(&source, 2, "DROP VIEW").as_deref(),
                Some("DROP VIEW y")
            );
            for length in (0..source.len()).filter(|&length| source.is_char_boundary(length)) {
                assert_ne!(
                    chosen(&source[..length], 1, "ALTER TABLE").as_deref(),
                    Some(statement)
                );
            }
        }
    }

    #[test]
    fn statements_that_fire_no_trigger_are_not_counted() {
        let source = "CREATE ROLE a; GRANT a TO b; COMMENT ON ROLE a IS ''; GRANT ALL ON DATABASE d TO a; ALTER USER a LOGIN; \
            SELECT 1; GRANT ALL ON role TO a; DROP USER MAPPING FOR a SERVER s";
        assert_eq!(
            chosen(source, 0, "GRANT").as_deref(),
            Some("GRANT ALL ON role TO a")
        );
        assert!(chosen(source, 1, "DROP USER MAPPING").is_some());
        assert_eq!(chosen(source, 1, "DROP TABLE"), None);
    }

    #[test]
    fn concurrent_forms_become_plain_and_a_context_yields_its_statement() {
        for (source, plain) in [
            (
                "create unique index concurrently i on t (a)",
                "create unique index  i on t (a)",
            ),
            ("DROP INDEX CONCURRENTLY i", "DROP INDEX IF EXISTS i"),
            (
                "ALTER TABLE t DETACH PARTITION p CONCURRENTLY",
                "ALTER TABLE t DETACH PARTITION p",
            ),
            (
                "create materialized view v as select 1 with data",
                "create materialized view v as select 1 with NO DATA",
            ),
            (
                "CREATE MATERIALIZED VIEW v AS SELECT data FROM t -- all",
                "CREATE MATERIALIZED VIEW v AS SELECT data FROM t WITH NO DATA",
            ),
            (
                "ALTER TABLE t DETACH PARTITION finalize",
                "ALTER TABLE t DETACH PARTITION finalize",
            ),
        ] {
            assert_eq!(
                chosen(source, 0, &source.split(' ').next().unwrap().to_uppercase()).as_deref(),
                Some(plain)
            );
        }
        let statement = "COMMENT ON TABLE \"t\" IS '\"\nPL/pgSQL'";
        let all = split_context(
            &format!("SQL statement \"{statement}\"\nPL/pgSQL function f() line 1"),
            Backslash::Plain,
        );
        assert_eq!(
            choose(&all.unwrap(), 7, "COMMENT").as_deref(),
            Some(statement)
        );
    }
}
