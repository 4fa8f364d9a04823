//! Small state: one value in a checksummed file, replaced whole by a rename.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;

const MAGIC: &[u8; 4] = b"TWLV";
const VERSION: u16 = 1;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}: {cause}", path.display())]
    Io {
        action: &'static str,
        path: PathBuf,
        cause: io::Error,
    },
    #[error(
        "the state file {} is damaged; see \"Starting a node afresh\" in docs/operating.md",
        .0.display()
    )]
    Damaged(PathBuf),
    #[error("cannot use {}: {cause}", path.display())]
    Database { path: PathBuf, cause: String },
    #[error(
        "{} has format version {version}, and this release reads version {VERSION}; \
         upgrade twinlog on this node",
        path.display()
    )]
    UnknownFormat { path: PathBuf, version: u16 },
}

/// `None` if the file does not exist.
pub fn load<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Error> {
    let bytes = match fs::read(path) {
        Ok(bytes) => bytes,
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
        Err(cause) => return Err(io_error("read", path, cause)),
    };
    let damaged = || Error::Damaged(path.to_owned());
    let (version, body) = bytes
        .split_last_chunk()
        .filter(|(covered, checksum)| crc_fast::crc32_iscsi(covered).to_le_bytes() == **checksum)
        .and_then(|(covered, _)| covered.strip_prefix(MAGIC)?.split_first_chunk())
        .ok_or_else(damaged)?;
    let version = u16::from_le_bytes(*version);
    if version != VERSION {
        let path = path.to_owned();
        return Err(Error::UnknownFormat { path, version });
    }
    decode(body).map(Some).ok_or_else(damaged)
}

/// Durable on return. A crash leaves the old value or the new one.
pub fn save<T: Serialize>(path: &Path, value: &T) -> Result<(), Error> {
    let mut bytes = [&MAGIC[..], &VERSION.to_le_bytes(), &encode(value)].concat();
    bytes.extend(crc_fast::crc32_iscsi(&bytes).to_le_bytes());
    let draft = path.with_extension("new");
    let replace = || {
        let mut file = File::create(&draft)?;
        file.write_all(&bytes)?;
        file.sync_all()?;
        fs::rename(&draft, path)?;
        File::open(path.with_file_name("."))?.sync_all()
    };
    replace().map_err(|cause| io_error("write", path, cause))
}

/// Removes those of a directory's files and folders that exist. Durable on return.
pub fn remove(
    directory: &Path,
    names: impl IntoIterator<Item = impl AsRef<Path>>,
) -> Result<(), Error> {
    for path in names.into_iter().map(|name| directory.join(name)) {
        let removed = if path.is_dir() {
            fs::remove_dir_all(&path)
        } else {
            fs::remove_file(&path)
        };
        match removed {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                return Err(io_error("remove", &path, cause));
            }
            _ => {}
        }
    }
    let synced = File::open(directory).and_then(|opened| opened.sync_all());
    synced.map_err(|cause| io_error("sync", directory, cause))
}

/// The encoding of state, of the stores' payloads, and of the messages between nodes.
pub fn encode<T: Serialize>(value: &T) -> Vec<u8> {
    postcard::to_stdvec(value).expect("our own types always encode into memory")
}

/// `None` unless `bytes` are exactly one `T`.
pub fn decode<'a, T: serde::Deserialize<'a>>(bytes: &'a [u8]) -> Option<T> {
    match postcard::take_from_bytes(bytes) {
        Ok((value, [])) => Some(value),
        _ => None,
    }
}

pub fn io_error(action: &'static str, path: &Path, cause: io::Error) -> Error {
    let path = path.to_owned();
    Error::Io {
        action,
        path,
        cause,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_comes_back_and_any_changed_byte_is_noticed() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("some.state");
        assert_eq!(load::<String>(&path).unwrap(), None);
        save(&path, &"value").unwrap();
        assert_eq!(load::<String>(&path).unwrap().unwrap(), "value");

        let good = fs::read(&path).unwrap();
        for at in 0..good.len() {
            let mut flipped = good.clone();
            flipped[at] ^= 1;
            for bad in [&flipped[..], &good[..at]] {
                fs::write(&path, bad).unwrap();
                assert!(matches!(load::<String>(&path), Err(Error::Damaged(_))));
            }
        }
    }
}
