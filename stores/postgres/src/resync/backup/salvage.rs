//! Writes the rows that a copy destroys as CSV, into a batch of the group's saved data.
//!
//! The batch is committed just before the transaction that destroys the rows. So they are never gone
//! and unsaved, and a copy that fails or is refused leaves nothing behind.

use std::path::{Path, PathBuf};

use twinlog_replicator::{Batch, Cause, SavedFile};

use crate::apply::state::BackupGroup;
use crate::client::{Connection, Row, bind, joined, literal};
use crate::reading::{Cursor, ROWS_AT_ONCE};
use crate::{Error, Result, StoreResult};

/// A file's name has at most 255 bytes, and this leaves room for a checksum, a number and the extension.
const LONGEST_STEM_BYTES: usize = 190;

/// A column, as the backup has it now.
#[derive(PartialEq, serde::Deserialize)]
pub(crate) struct StoredColumn {
    pub(crate) name: String,
    pub(crate) sql_name: String,
    /// With its modifier.
    pub(crate) type_name: String,
    pub(crate) is_generated: bool,
}

/// None if there is no such table.
pub(super) fn stored_columns(
    connection: &mut Connection,
    table: &str,
) -> Result<Vec<StoredColumn>> {
    let template = include_str!("../../sql/stored_columns.sql");
    connection.json(&bind(template, &[&literal(table)]))
}

/// What one copy saves.
pub(crate) struct Saver {
    batch: Batch,
    /// By the operator's word, a file that has no room is left out. Otherwise it fails with
    /// `Guarded`, which leaves the batch and the connection fit for more.
    pub(super) is_waived: bool,
}

impl Saver {
    pub(crate) fn new(backup: &BackupGroup, is_waived: bool) -> Self {
        let rejoin_folder = backup.rejoin_folder.lock().clone();
        let cause = rejoin_folder.map_or(Cause::Replaced, Cause::Rejoin);
        Self {
            batch: backup.context.salvage.begin(cause),
            is_waived,
        }
    }

    /// Saves the rows of one table that fit `condition`, if there are any. It must be called within a
    /// transaction.
    pub(crate) fn rows(
        &mut self,
        connection: &mut Connection,
        table: &str,
        condition: &str,
    ) -> Result<()> {
        let columns = stored_columns(connection, table)?;
        let names = joined(columns.iter().map(|column| &column.sql_name), ", ");
        let query = format!("SELECT {names} FROM twinlog_source WHERE {condition}");
        let cursor = Cursor::open(connection, table, &query)?;
        self.cursor(connection, cursor, table, &columns)
    }

    /// Saves all that `cursor` gives as rows of `table`, and closes it.
    pub(crate) fn cursor(
        &mut self,
        connection: &mut Connection,
        cursor: Cursor,
        table: &str,
        columns: &[StoredColumn],
    ) -> Result<()> {
        let line = |row: Row| csv_line(row.iter().map(Option::as_deref));
        let mut start = csv_line(columns.iter().map(|column| Some(column.name.as_bytes())));
        let add_first = |row| {
            start.extend(line(row));
            Ok(())
        };
        if cursor.fetch(connection, 1, add_first)? == 0 {
            return cursor.close(connection);
        }
        let saved = self.file(&csv_path(table), |file| {
            let mut written = file.write(&start);
            while written.is_ok() {
                // The rows that are on their way are read to their end, so that the connection stays of use.
                let add = |row| {
                    if written.is_ok() {
                        written = file.write(&line(row));
                    }
                    Ok(())
                };
                if cursor.fetch(connection, ROWS_AT_ONCE, add)? == 0 {
                    break;
                }
            }
            Ok(written?)
        });
        if saved.as_ref().err().is_none_or(Error::is_guarded) {
            cursor.close(connection)?;
        }
        saved
    }

    pub(crate) fn schema(&mut self, script: &[u8]) -> Result<()> {
        self.file(Path::new("tables/schema.sql"), |file| {
            Ok(file.write(script)?)
        })
    }

    fn file(
        &mut self,
        name: &Path,
        fill: impl FnOnce(&mut SavedFile<'_>) -> Result<()>,
    ) -> Result<()> {
        let write = || -> Result<()> {
            let mut file = self.batch.create(name)?;
            if let Err(error) = fill(&mut file) {
                file.discard()?;
                return Err(error);
            }
            Ok(file.finish()?)
        };
        match write() {
            Err(error) if error.is_guarded() && self.is_waived => {
                tracing::warn!(
                    "there is no room to save {name:?}, and the copy goes on without it"
                );
                Ok(())
            }
            written => written,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.batch.is_empty()
    }

    /// Once this returns, the transaction that destroys the rows may commit.
    pub(crate) fn commit(self) -> StoreResult<()> {
        self.batch.commit().map(drop)
    }
}

/// `tables/SCHEMA.NAME.csv`. It is one file's name, whatever the table's name holds.
fn csv_path(sql_name: &str) -> PathBuf {
    let mut stem = sql_name
        .replace('"', "")
        .replace(|c: char| c == '/' || c.is_control(), "_");
    if stem.len() > LONGEST_STEM_BYTES {
        while stem.len() > LONGEST_STEM_BYTES {
            stem.pop();
        }
        stem += &format!("~{:08x}", crc_fast::crc32_iscsi(sql_name.as_bytes()));
    }
    Path::new("tables").join(stem + ".csv")
}

/// As COPY writes it, and so reads it: NULL is nothing, and an empty text is in quotes.
fn csv_line<'a>(values: impl Iterator<Item = Option<&'a [u8]>>) -> Vec<u8> {
    let field = |value: Option<&[u8]>| match value {
        None => Vec::new(),
        Some(text)
            if text.is_empty()
                || text == b"\\."
                || text.iter().any(|byte| b",\"\r\n".contains(byte)) =>
        {
            let parts: Vec<_> = text.split(|&byte| byte == b'"').collect();
            [&b"\""[..], &parts.join(&b"\"\""[..]), b"\""].concat()
        }
        Some(text) => text.to_vec(),
    };
    let fields: Vec<_> = values.map(field).collect();
    [fields.join(&b','), vec![b'\n']].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tables_name_stays_one_file_name() {
        assert_eq!(
            csv_path("public.orders"),
            Path::new("tables/public.orders.csv")
        );
        assert_eq!(
            csv_path("\"..\".\"/a\nb\""),
            Path::new("tables/..._a_b.csv")
        );
        // In a database with one byte for each of these, both parts fit PostgreSQL's 63 bytes.
        let long = |end| csv_path(&format!("\"{0}\".\"{0}{end}\"", "€".repeat(62)));
        assert!(long('a').file_name().unwrap().len() < 240);
        assert_ne!(long('a'), long('b'));
    }
}
