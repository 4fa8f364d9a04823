//! One node lends another what an instant is rebuilt from.
//!
//! A node takes no bases while it is the primary. So its history cannot get past a resync of that time, and the
//! backup's can.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use super::{Located, When};
use crate::history::{Line, read_data, require_room};
use crate::state_file::io_error;
use crate::{Channel, Error, StoreKind};

#[derive(Clone, Serialize, Deserialize)]
pub struct LoanOrder {
    pub when: When,
    pub stores: Vec<StoreKind>,
    /// The borrower's.
    pub window: Duration,
}

/// Some of a file, which is named from the top of its line. What no piece covers is a hole.
#[derive(Serialize, Deserialize)]
pub struct Piece {
    file: PathBuf,
    length: u64,
    offset: u64,
    base64: String,
}

impl Located {
    /// Has `send` take each piece of a line in which the same instant can be found.
    pub fn lend(&self, mut send: impl FnMut(Piece) -> Result<(), Error>) -> Result<(), Error> {
        let mut data = Vec::new();
        for path in self.line.files(&self.bases, &self.entries)? {
            let failed = |cause| io_error("read", &path, cause);
            let source = File::open(&path).map_err(failed)?;
            let length = source.metadata().map_err(failed)?.len();
            let file = path.strip_prefix(self.line.directory()).unwrap_or(&path);
            let mut piece = |offset, data: &[u8]| {
                send(Piece {
                    file: file.to_owned(),
                    length,
                    offset,
                    base64: BASE64_STANDARD.encode(data),
                })
            };
            let mut offset = 0;
            while offset < length
                && let Some(start) = read_data(&source, offset, &mut data).map_err(failed)?
            {
                piece(start, &data)?;
                offset = start + data.len() as u64;
            }
            if offset == 0 {
                piece(0, &[])?;
            }
        }
        Ok(())
    }
}

impl Piece {
    /// Returns how many bytes it had.
    pub fn write_into(&self, line: &Line) -> Result<u64, Error> {
        let is_within = self
            .file
            .components()
            .all(|it| matches!(it, Component::Normal(_)));
        let data = BASE64_STANDARD
            .decode(&self.base64)
            .ok()
            .filter(|_| is_within)
            .ok_or_else(Channel::unexpected)?;
        require_room(line.directory(), data.len() as u64)?;
        let path = line.directory().join(&self.file);
        let write = || {
            fs::create_dir_all(path.parent().unwrap_or(Path::new("")))?;
            let file = File::options()
                .write(true)
                .create(true)
                .truncate(false)
                .open(&path)?;
            file.write_all_at(&data, self.offset)?;
            file.set_len(self.length)
        };
        write().map_err(|cause| io_error("write", &path, cause))?;
        Ok(data.len() as u64)
    }
}
