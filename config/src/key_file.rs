//! The pair's key on disk.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use twinlog_problems::{Context, Failure};
use twinlog_replicator::Key;

pub fn read(path: &Path) -> Result<Key, Failure> {
    let shown = path.display();
    let pem = fs::read(path).map_err(|cause| {
        let advice = match cause.kind() {
            io::ErrorKind::NotFound => {
                "copy it from the other node, or make one for a new pair with `twinlog keygen`"
            }
            _ => "check key_file, and run twinlog as the file's owner",
        };
        Failure::usage(format!("cannot read the key {shown}: {cause}; {advice}"))
    })?;
    Key::parse(&pem).map_err(|cause| {
        Failure::usage(format!(
            "{shown} is not a twinlog key ({cause}); copy it from the other node again, \
             or remove it and run `twinlog keygen`"
        ))
    })
}

pub fn is_open_to_all(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| file.permissions().mode() & 0o006 != 0)
}

/// The warning for a key that other users can read.
pub fn exposure(path: &Path) -> Option<String> {
    let shown = path.display();
    if !is_open_to_all(path) {
        return None;
    }
    Some(format!(
        "every user can read {shown}, and with it all replicated data; run `chmod 600 {shown}`"
    ))
}

/// The file appears complete or not at all, and never in place of another.
pub fn create_atomically(path: &Path, content: &str, mode: u32) -> Result<(), Failure> {
    let create = || {
        let path = std::path::absolute(path)?;
        let directory = path.parent().ok_or(io::ErrorKind::IsADirectory)?;
        fs::create_dir_all(directory)?;
        let mut draft = tempfile::NamedTempFile::new_in(directory)?;
        draft.write_all(content.as_bytes())?;
        let file = draft.as_file();
        file.set_permissions(PermissionsExt::from_mode(mode))?;
        file.sync_all()?;
        draft.persist_noclobber(&path)?;
        File::open(directory)?.sync_all()
    };
    create().context("write", path)
}
