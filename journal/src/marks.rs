//! The file that says how much of the journal was durable, and so tells damage from a torn tail.
//!
//! It is rewritten in place after each sync of a segment, and is itself synced only now and then.
//! After a power cut it may therefore claim too little, but never too much.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytes::{Buf, BufMut};

use crate::error::Context;
use crate::{Damage, Error, Fault, Sequence, record};

const MAGIC: &[u8; 4] = b"TWLM";
const NAME: &str = "marks";
const RECORD_BYTES: usize = 34;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Marks {
    /// The last entry that is safely on disk.
    pub(crate) durable: Sequence,
    /// The highest entry that was ever durable, even if damage has since taken it.
    pub(crate) high_water: Sequence,
    /// Entries up to here were removed on purpose.
    pub(crate) removed: Sequence,
}

impl Marks {
    /// `None` if the journal has never had any.
    pub(crate) fn load(directory: &Path) -> Result<Option<Self>, Error> {
        let file = directory.join(NAME);
        let bytes = match fs::read(&file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            other => other.context("read", &file)?,
        };
        if bytes.is_empty() {
            return Ok(None);
        }
        let record = bytes.get(..RECORD_BYTES).ok_or(Fault::Truncated);
        let mut fields = record
            .and_then(|record| record::checked_fields(record, MAGIC))
            .map_err(|fault| Damage {
                file,
                offset: 0,
                fault,
                first_lost: Sequence::NONE,
            })?;
        Ok(Some(Self {
            durable: Sequence(fields.get_u64_le()),
            high_water: Sequence(fields.get_u64_le()),
            removed: Sequence(fields.get_u64_le()),
        }))
    }
}

pub(crate) struct MarksFile {
    path: PathBuf,
    /// Absent in a journal that is only read.
    file: Option<File>,
}

impl MarksFile {
    pub(crate) fn open(directory: &Path) -> Result<Self, Error> {
        let path = directory.join(NAME);
        let mut options = File::options();
        let file = options.create(true).truncate(false).write(true).open(&path);
        let file = file.context("open", &path)?;
        Ok(Self {
            path,
            file: Some(file),
        })
    }

    pub(crate) fn unwritable(directory: &Path) -> Self {
        Self {
            path: directory.join(NAME),
            file: None,
        }
    }

    fn file(&self) -> io::Result<&File> {
        self.file
            .as_ref()
            .ok_or_else(|| io::ErrorKind::ReadOnlyFilesystem.into())
    }

    pub(crate) fn write(&self, marks: Marks) -> Result<(), Error> {
        let mut record = record::begin_record(MAGIC);
        record.put_u64_le(marks.durable.0);
        record.put_u64_le(marks.high_water.0);
        record.put_u64_le(marks.removed.0);
        record::put_checksum(&mut record);
        let written = self.file().and_then(|file| file.write_all_at(&record, 0));
        written.context("write", &self.path)
    }

    pub(crate) fn write_durably(&self, marks: Marks) -> Result<(), Error> {
        self.write(marks)?;
        self.file()
            .and_then(File::sync_data)
            .context("sync", &self.path)
    }
}
