//! `file:RELATIVE/PATH`, with globs. A directory stands for its subtree.

use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;

use globset::{GlobBuilder, GlobMatcher};
use twinlog_files::printable;

#[derive(Clone)]
pub(crate) struct Pattern {
    /// So that any name which twinlog has shown can be given back to it.
    literal: String,
    glob: Option<GlobMatcher>,
}

/// How an object is written in all output. The tree's top directory is `file:.`.
pub(crate) fn object_name(path: &Path) -> String {
    match path.as_os_str().as_bytes() {
        b"" => "file:.".to_owned(),
        bytes => format!("file:{}", printable(bytes)),
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let form = "write file:PATH, with a path from the top of the group's directory";
        let parts = Path::new(text.strip_prefix("file:").ok_or(form)?).components();
        let parts = Vec::from_iter(parts.filter(|part| *part != Component::CurDir));
        if !parts
            .iter()
            .all(|part| matches!(part, Component::Normal(_)))
        {
            return Err(form.into());
        }
        let literal = PathBuf::from_iter(parts).display().to_string();
        let glob = GlobBuilder::new(&literal).literal_separator(true).build();
        let glob = glob.ok().map(|glob| glob.compile_matcher());
        Ok(Self { literal, glob })
    }
}

impl Pattern {
    pub(crate) fn matches(&self, path: &Path) -> bool {
        path.ancestors().any(|path| {
            let bytes = path.as_os_str().as_bytes();
            let globbed = |glob: &GlobMatcher| !bytes.is_empty() && glob.is_match(path);
            printable(bytes) == self.literal || self.glob.as_ref().is_some_and(globbed)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;

    use super::*;

    fn matches(pattern: &str, path: &[u8]) -> bool {
        let pattern: Pattern = pattern.parse().unwrap();
        pattern.matches(Path::new(OsStr::from_bytes(path)))
    }

    #[test]
    fn a_pattern_covers_subtrees_and_a_star_stays_within_one_name() {
        for pattern in ["file:a", "file:./a/", "file:.", "file:*/b", "file:**/*.png"] {
            assert!(matches(pattern, b"a/b/c.png"), "{pattern}");
        }
        for pattern in ["file:b", "file:a/b/c", "file:*.png"] {
            assert!(!matches(pattern, b"a/b/c.png"), "{pattern}");
        }
        for bad in ["a/b", "table:public.a", "file:/a", "file:../a"] {
            assert!(bad.parse::<Pattern>().is_err(), "{bad}");
        }
    }

    #[test]
    fn every_name_that_is_shown_matches_itself() {
        for name in [&b"a[1"[..], b"a[1]", b"b\nc", b"\xff\xfe", b"c\\d", b""] {
            let shown = object_name(Path::new(OsStr::from_bytes(name)));
            assert!(matches(&shown, name), "{shown}");
        }
    }
}
