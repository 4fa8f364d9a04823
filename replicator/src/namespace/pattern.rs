//! Objects as users write them: `file:RELATIVE/PATH` and `table:SCHEMA.NAME`, with globs.

use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;

use globset::{GlobBuilder, GlobMatcher};
use serde::{Deserialize, Serialize};

use super::{ObjectName, printable};
use crate::StoreKind;

/// The longest path, with every byte escaped. The glob of a much longer one could not be compiled.
const MAX_BYTES: usize = 16 << 10;
/// Nor could one whose braces are nested deeper.
const MAX_NESTING: usize = 32;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Pattern {
    store: StoreKind,
    /// So that any name which twinlog has shown can be given back to it.
    literal: String,
    glob: Option<GlobMatcher>,
}

/// Of the groups in a glob's regular expression. Other parentheses are escaped there, or are within a class.
fn nesting(regex: &str) -> usize {
    let mut depth = 0_usize;
    let mut deepest = 0;
    let mut in_class = false;
    let mut bytes = regex.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()),
            b'[' | b']' => in_class = byte == b'[',
            b'(' if !in_class => depth += 1,
            b')' if !in_class => depth = depth.saturating_sub(1),
            _ => {}
        }
        deepest = deepest.max(depth);
    }
    deepest
}

impl FromStr for Pattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.len() > MAX_BYTES {
            return Err("write one of at most 16 KiB");
        }
        let form = "write file:PATH, with a path from the top of the group's directory, or \
                    table:SCHEMA.NAME";
        let (store, literal) = match text.split_once(':') {
            Some(("table", name)) if name.contains(['.', '*']) => {
                (StoreKind::Tables, name.to_owned())
            }
            // With no path, as from a shell variable that is not set, it must not mean everything.
            Some(("file", path)) if !path.is_empty() => {
                let parts = Path::new(path)
                    .components()
                    .filter(|part| *part != Component::CurDir);
                if !parts
                    .clone()
                    .all(|part| matches!(part, Component::Normal(_)))
                {
                    return Err(form);
                }
                (
                    StoreKind::Files,
                    PathBuf::from_iter(parts).display().to_string(),
                )
            }
            _ => return Err(form),
        };
        let is_glob = literal.contains(['*', '?', '[', '{', '\\']);
        let glob = GlobBuilder::new(&literal)
            .literal_separator(store == StoreKind::Files)
            .build();
        let glob = glob
            .ok()
            .filter(|glob| is_glob && nesting(glob.regex()) <= MAX_NESTING)
            .map(|glob| glob.compile_matcher());
        Ok(Self {
            store,
            literal,
            glob,
        })
    }
}

impl TryFrom<String> for Pattern {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> Self {
        pattern.to_string()
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.store, &*self.literal) {
            (StoreKind::Files, "") => f.write_str("file:."),
            (StoreKind::Files, path) => write!(f, "file:{path}"),
            (StoreKind::Tables, name) => write!(f, "table:{name}"),
        }
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        (self.store, &self.literal) == (other.store, &other.literal)
    }
}

impl Pattern {
    pub fn store(&self) -> StoreKind {
        self.store
    }

    /// A directory stands for its subtree, and a partitioned table for its partitions.
    pub fn matches(&self, object: &ObjectName) -> bool {
        object.store() == self.store
            && match object {
                ObjectName::File(path) => path.ancestors().any(|path| self.fits(path)),
                ObjectName::Table { name, partition_of } => partition_of
                    .iter()
                    .chain([name])
                    .any(|name| self.fits(Path::new(name))),
            }
    }

    /// No patterns at all stand for everything.
    pub fn any_wants(patterns: &[Self], object: &ObjectName) -> bool {
        patterns.is_empty() || patterns.iter().any(|pattern| pattern.matches(object))
    }

    fn fits(&self, name: &Path) -> bool {
        let bytes = name.as_os_str().as_bytes();
        let is_spelt = if self.literal.contains('\\') {
            printable(bytes) == self.literal
        } else {
            bytes == self.literal.as_bytes()
        };
        is_spelt
            || self
                .glob
                .as_ref()
                .is_some_and(|glob| !bytes.is_empty() && glob.is_match(name))
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;

    use super::*;

    fn matches(pattern: &str, path: &[u8]) -> bool {
        let pattern: Pattern = pattern.parse().unwrap();
        pattern.matches(&ObjectName::File(OsStr::from_bytes(path).into()))
    }

    #[test]
    fn a_pattern_covers_subtrees_and_a_star_stays_within_one_name() {
        for pattern in ["file:a", "file:./a/", "file:.", "file:*/b", "file:**/*.png"] {
            assert!(matches(pattern, b"a/b/c.png"), "{pattern}");
        }
        for pattern in ["file:b", "file:a/b/c", "file:*.png", "table:*"] {
            assert!(!matches(pattern, b"a/b/c.png"), "{pattern}");
        }
        for bad in ["a/b", "file:", "table:orders", "file:/a", "file:../a"] {
            assert!(bad.parse::<Pattern>().is_err(), "{bad}");
        }
    }

    #[test]
    fn no_pattern_is_too_long_or_too_deep_to_be_used_or_refused() {
        for piece in ["?", "*a", "**/", "[!a-z]", "{a,b}", "\\\\", "é?"] {
            let longest = format!("file:{}", piece.repeat((MAX_BYTES - 5) / piece.len()));
            assert!(!matches(&longest, b""), "{piece}");
            assert!(longest.repeat(2).parse::<Pattern>().is_err());
        }
        for (depth, is_glob) in [(20, true), (300, false)] {
            let name = format!("{}z{}", "{a,".repeat(depth), "}".repeat(depth));
            assert!(matches(&format!("file:{name}"), name.as_bytes()));
            assert_eq!(matches(&format!("file:{name}"), b"z"), is_glob);
        }
    }

    #[test]
    fn every_name_that_is_shown_matches_itself() {
        for name in [&b"a[1"[..], b"a[1]", b"b\nc", b"\xff\xfe", b"c\\d", b""] {
            let shown = ObjectName::File(OsStr::from_bytes(name).into()).to_string();
            assert!(matches(&shown, name), "{shown}");
        }
    }
}
