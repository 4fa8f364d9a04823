//! Objects as users write them: `file:RELATIVE/PATH` and `table:SCHEMA.NAME`, with globs.

use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;

use globset::{GlobBuilder, GlobMatcher};
use twinlog_files::printable;

pub(crate) enum Object {
    /// From the top of the group's directory, which is `file:.`.
    File(PathBuf),
    Table(String),
}

impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) if path.as_os_str().is_empty() => f.write_str("file:."),
            Self::File(path) => write!(f, "file:{}", printable(path.as_os_str().as_bytes())),
            Self::Table(name) => write!(f, "table:{}", printable(name.as_bytes())),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Pattern {
    is_file: bool,
    /// So that any name which twinlog has shown can be given back to it.
    literal: String,
    glob: Option<GlobMatcher>,
}

impl FromStr for Pattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let form = "write file:PATH, with a path from the top of the group's directory, or table:SCHEMA.NAME";
        let (is_file, literal) = match text.split_once(':') {
            Some(("table", name)) if name.contains(['.', '*']) => (false, name.to_owned()),
            Some(("file", path)) => {
                let parts = Path::new(path)
                    .components()
                    .filter(|part| *part != Component::CurDir);
                if !parts
                    .clone()
                    .all(|part| matches!(part, Component::Normal(_)))
                {
                    return Err(form);
                }
                (true, PathBuf::from_iter(parts).display().to_string())
            }
            _ => return Err(form),
        };
        let glob = GlobBuilder::new(&literal)
            .literal_separator(is_file)
            .build();
        let glob = glob.ok().map(|glob| glob.compile_matcher());
        Ok(Self {
            is_file,
            literal,
            glob,
        })
    }
}

impl Pattern {
    /// A directory stands for its subtree.
    pub(crate) fn matches(&self, object: &Object) -> bool {
        let fits = |name: &Path| {
            let bytes = name.as_os_str().as_bytes();
            let globbed = |glob: &GlobMatcher| !bytes.is_empty() && glob.is_match(name);
            printable(bytes) == self.literal || self.glob.as_ref().is_some_and(globbed)
        };
        match object {
            Object::File(path) => self.is_file && path.ancestors().any(fits),
            Object::Table(name) => !self.is_file && fits(Path::new(name)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;

    use super::*;

    fn matches(pattern: &str, path: &[u8]) -> bool {
        let pattern: Pattern = pattern.parse().unwrap();
        pattern.matches(&Object::File(OsStr::from_bytes(path).into()))
    }

    #[test]
    fn a_pattern_covers_subtrees_and_a_star_stays_within_one_name() {
        for pattern in ["file:a", "file:./a/", "file:.", "file:*/b", "file:**/*.png"] {
            assert!(matches(pattern, b"a/b/c.png"), "{pattern}");
        }
        for pattern in ["file:b", "file:a/b/c", "file:*.png", "table:*"] {
            assert!(!matches(pattern, b"a/b/c.png"), "{pattern}");
        }
        for bad in ["a/b", "table:orders", "file:/a", "file:../a"] {
            assert!(bad.parse::<Pattern>().is_err(), "{bad}");
        }
    }

    #[test]
    fn every_name_that_is_shown_matches_itself() {
        for name in [&b"a[1"[..], b"a[1]", b"b\nc", b"\xff\xfe", b"c\\d", b""] {
            let shown = Object::File(OsStr::from_bytes(name).into()).to_string();
            assert!(matches(&shown, name), "{shown}");
        }
    }
}
