//! Records whether the tree holds anything, so that a start can tell an emptied tree from a missing disk.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::Error;
use crate::error::Context;

pub(crate) const OCCUPIED: &str = "occupied";

/// Unlike the stored catalog, it is up to date after a kill.
pub(in crate::capture) struct Occupancy {
    file: File,
    occupied: bool,
}

impl Occupancy {
    pub(in crate::capture) fn open(state_directory: &Path) -> Result<Self, Error> {
        let path = state_directory.join(OCCUPIED);
        let open = || {
            let mut options = File::options();
            options.read(true).write(true).create(true).truncate(false);
            let file = options.open(&path)?;
            let mut flag = [b'0'];
            file.read_at(&mut flag, 0)?;
            // So that no later write needs space on the disk.
            file.write_all_at(&flag, 0)?;
            let occupied = flag == [b'1'];
            io::Result::Ok(Self { file, occupied })
        };
        open().context("open", &path)
    }

    pub(in crate::capture) fn is_occupied(&self) -> bool {
        self.occupied
    }

    pub(super) fn set(&mut self, occupied: bool) {
        let flag = if occupied { b"1" } else { b"0" };
        // After a failure the next change tries again.
        if occupied != self.occupied && self.file.write_all_at(flag, 0).is_ok() {
            self.occupied = occupied;
        }
    }
}
