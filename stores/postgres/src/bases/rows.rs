//! A table's rows in a file: the text format of COPY, compressed with zstd.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Write};

use super::index::SavedTable;
use crate::catalog::Table;
use crate::client::Connection;
use crate::dialogue::PIECE_BYTES;
use crate::error::{Error, Result};
use crate::resync::backup::load::{load, populate};
use crate::{apply::owner, reading};

fn about(table: &Table) -> impl Fn(io::Error) -> Error {
    move |cause| {
        Error::Failed(format!(
            "cannot keep the rows of {}: {cause}",
            table.object_name()
        ))
    }
}

/// Within a transaction. `account` is told of what the file has grown by. Returns whether the table is populated.
pub(crate) fn write_rows(
    connection: &mut Connection,
    table: &Table,
    file: &File,
    account: impl Fn(u64) -> Result<()>,
) -> Result<bool> {
    let failed = about(table);
    let mut packer =
        BufWriter::with_capacity(PIECE_BYTES, zstd::Encoder::new(file, 1).map_err(&failed)?);
    let is_populated = reading::is_populated(connection, table)?;
    let mut unaccounted = 0;
    let mut accounted = 0;
    if is_populated {
        reading::each_line(connection, table, |line| {
            unaccounted += line.len();
            if unaccounted >= PIECE_BYTES {
                unaccounted = 0;
                let size = file.metadata().map_err(&failed)?.len();
                account(size - std::mem::replace(&mut accounted, size))?;
            }
            packer.write_all(line).map_err(&failed)
        })?;
    }
    packer
        .into_inner()
        .map_err(io::Error::from)
        .and_then(zstd::Encoder::finish)
        .map_err(&failed)?;
    account(file.metadata().map_err(&failed)?.len() - accounted).map(|()| is_populated)
}

/// Puts the file's rows in place of the table's, in a transaction of its own. `table` is the clone's. `account` is told
/// of what is about to be written.
pub(crate) fn load_rows(
    connection: &mut Connection,
    table: &Table,
    saved: &SavedTable,
    file: File,
    account: impl Fn(u64) -> Result<()>,
) -> Result<()> {
    if table.copied().names() != saved.table.copied().names() {
        return Err(Error::Mismatch(format!(
            "{} has come out with other columns",
            table.object_name()
        )));
    }
    let failed = about(table);
    connection.run("BEGIN; SET LOCAL synchronous_commit = off")?;
    if table.is_view {
        connection.run(&format!(
            "REFRESH MATERIALIZED VIEW {} WITH NO DATA",
            table.sql_name
        ))?;
    } else if reading::has_rows(connection, &table.sql_name)? {
        // An extension may have made some, and a partial base meets the old ones.
        owner::delete(connection, table, "")?;
    }
    if saved.is_populated {
        connection.run(&populate(table))?;
        let mut lines = BufReader::new(zstd::Decoder::new(file).map_err(&failed)?);
        let table = &Table {
            pages: saved.table.pages,
            encoding: saved.table.encoding.clone(),
            ..table.clone()
        };
        load(connection, table, |take| {
            loop {
                let mut piece = Vec::new();
                while piece.len() < PIECE_BYTES
                    && lines.read_until(b'\n', &mut piece).map_err(&failed)? > 0
                {}
                if piece.is_empty() {
                    return Ok(());
                }
                account(piece.len() as u64)?;
                take(&piece)?;
            }
        })?;
    }
    connection.run("COMMIT")
}
