//! Tells a backup how one table differs from its copy.

use twinlog_replicator::Channel;

use crate::catalog::Table;
use crate::client::Connection;
use crate::dialogue::{PIECE_BYTES, ToBackup, ToPrimary, unexpected};
use crate::digest::Buckets;
use crate::error::protocol;
use crate::lines::put_line;
use crate::{Result, reading};

/// `reader` must be in a transaction with one snapshot. `has_rows` is the backup's word on its copy.
pub(super) fn send_difference(
    reader: &mut Connection,
    table: &Table,
    has_rows: bool,
    channel: &mut Channel,
) -> Result<()> {
    let mut merge = Merge {
        channel,
        hashes: Vec::new(),
        next: 0,
        extra: Vec::new(),
        lines: Vec::new(),
        is_abandoned: false,
    };
    if !has_rows {
        return merge.send_all(reader, table);
    }
    let ours = Buckets::read(reader, table)?;
    merge.channel.send(&ToBackup::Total(ours.total()))?;
    let theirs = match merge.channel.receive()? {
        ToPrimary::NoRows => return Ok(()),
        ToPrimary::AllRows => return merge.send_all(reader, table),
        ToPrimary::Digests(theirs) => theirs,
        _ => return Err(unexpected()),
    };
    let differing = ours.differing_from(&theirs).ok_or_else(unexpected)?;
    let query = differing.rows(table, &table.copied().names());
    merge.channel.send(&ToBackup::Differing(differing))?;
    merge.receive()?;
    let mut line = Vec::new();
    reading::each_row(reader, &table.sql_name, &query, |row| {
        let hash = reading::number(&row, 0).ok_or_else(|| protocol("a malformed hash"))?;
        if merge.pass_to(Some(hash))? || merge.is_abandoned {
            return Ok(());
        }
        line.clear();
        put_line(&mut line, row[1..].iter().map(Option::as_deref));
        merge.send(&line)
    })?;
    merge.pass_to(None)?;
    merge.answer()
}

/// Walks the backup's hashes beside our own, both in order.
struct Merge<'a> {
    channel: &'a mut Channel,
    /// The present lot. The last one is empty.
    hashes: Vec<i64>,
    next: usize,
    extra: Vec<u32>,
    lines: Vec<u8>,
    /// The backup has failed at this table, and awaits no answer.
    is_abandoned: bool,
}

impl Merge<'_> {
    fn send_all(&mut self, reader: &mut Connection, table: &Table) -> Result<()> {
        reading::each_line(reader, table, |line| self.send(line))?;
        self.answer()
    }

    fn receive(&mut self) -> Result<()> {
        let hashes = match self.channel.receive()? {
            ToPrimary::Hashes(hashes) => hashes,
            ToPrimary::NoRows => {
                self.is_abandoned = true;
                Vec::new()
            }
            _ => return Err(unexpected()),
        };
        self.hashes = hashes.into_iter().map(i64::from_le_bytes).collect();
        self.next = 0;
        Ok(())
    }

    /// The backup's hashes before `ours` are extra. True if it has that one.
    fn pass_to(&mut self, ours: Option<i64>) -> Result<bool> {
        while !self.hashes.is_empty() {
            match self.hashes.get(self.next).copied() {
                None => self.answer().and_then(|()| self.receive())?,
                Some(theirs) if ours.is_some_and(|ours| ours <= theirs) => {
                    self.next += usize::from(ours == Some(theirs));
                    return Ok(ours == Some(theirs));
                }
                Some(_) => {
                    self.extra.push(self.next as u32);
                    self.next += 1;
                }
            }
        }
        Ok(false)
    }

    fn send(&mut self, line: &[u8]) -> Result<()> {
        self.lines.extend_from_slice(line);
        if self.lines.len() >= PIECE_BYTES {
            self.flush()?;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        for piece in std::mem::take(&mut self.lines).chunks(2 * PIECE_BYTES) {
            let rows = ToBackup::MissingRows(piece.to_vec().into());
            self.channel.send(&rows)?;
        }
        Ok(())
    }

    fn answer(&mut self) -> Result<()> {
        if self.is_abandoned {
            return Ok(());
        }
        self.flush()?;
        let extra = std::mem::take(&mut self.extra);
        Ok(self.channel.send(&ToBackup::Extra(extra))?)
    }
}
