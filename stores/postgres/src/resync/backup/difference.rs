//! Makes one table equal to the primary's, by deleting and inserting just the rows that differ.

use twinlog_journal::ObjectId;
use twinlog_replicator::Channel;

use super::load::{load, populate};
use super::salvage::Saver;
use crate::apply::owner;
use crate::catalog::Table;
use crate::client::{Connection, Parameter, literal};
use crate::dialogue::{ToBackup, ToPrimary, Unread, unexpected};
use crate::digest::{Buckets, Total};
use crate::error::protocol;
use crate::lines::copy_options;
use crate::reading::{self, Cursor};
use crate::{Error, Result, StoreResult};

const HASHES_AT_ONCE: usize = 20_000;

/// Whose move it is in the talk about one table.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    Backups,
    /// The primary's answer is followed by the backup's move.
    Primarys,
    /// The primary's answer ends the talk.
    PrimarysLast,
    Over,
}

/// The copy of one table, within a transaction during which nobody else may change it.
pub(super) struct TableCopy<'a> {
    channel: &'a mut Channel,
    id: ObjectId,
    table: &'a Table,
    turn: Turn,
    /// Takes the rows that are deleted.
    pub(super) saver: Option<&'a mut Saver>,
    /// Is told of the bytes that arrive, and can end the copy.
    pub(super) count: &'a dyn Fn(usize) -> StoreResult<()>,
    /// The primary has dropped or renamed the table since its snapshot.
    pub(super) is_gone: bool,
}

impl<'a> TableCopy<'a> {
    pub(super) fn new(channel: &'a mut Channel, id: ObjectId, table: &'a Table) -> Self {
        Self {
            channel,
            id,
            table,
            turn: Turn::Over,
            saver: None,
            count: &|_| Ok(()),
            is_gone: false,
        }
    }

    /// Returns whether it has changed anything. `check` can refuse, given how many rows each side has.
    pub(super) fn run(
        &mut self,
        connection: &mut Connection,
        check: impl FnOnce(&mut Connection, u64, u64) -> Result<()>,
    ) -> Result<bool> {
        let table = self.table;
        if table.is_view {
            // It has no queue, so nothing else keeps two copies of it apart.
            connection.run(&format!(
                "SELECT pg_advisory_xact_lock({}::regclass::oid::bigint)",
                literal(&table.sql_name)
            ))?;
        }
        let id = self.id;
        let has_rows = table.is_view || reading::has_rows(connection, &table.sql_name)?;
        if !has_rows {
            self.send(&ToPrimary::Table { id, has_rows }, Turn::PrimarysLast)?;
            return self.load(connection);
        }
        self.send(&ToPrimary::Table { id, has_rows }, Turn::Primarys)?;
        let buckets = Buckets::read(connection, table)?;
        let ours = buckets.total();
        let ToBackup::Total(theirs) = self.receive()? else {
            return Err(unexpected());
        };
        check(connection, ours.rows, theirs.rows)?;
        if ours == theirs {
            return self.send(&ToPrimary::NoRows, Turn::Over).map(|()| false);
        }
        if theirs == Total::UNPOPULATED {
            self.send(&ToPrimary::NoRows, Turn::Over)?;
            let name = &table.sql_name;
            connection.run(&format!("REFRESH MATERIALIZED VIEW {name} WITH NO DATA"))?;
        } else if ours.rows == 0 {
            connection.run(&populate(table))?;
            self.send(&ToPrimary::AllRows, Turn::PrimarysLast)?;
            self.load(connection)?;
        } else {
            self.repair(connection, &buckets)?;
        }
        Ok(true)
    }

    /// After a failure here, leaves the line fit for another table.
    pub(super) fn abandon(&mut self) -> Result<()> {
        loop {
            match self.turn {
                Turn::Over => return Ok(()),
                Turn::Backups => self.send(&ToPrimary::NoRows, Turn::Over)?,
                Turn::Primarys | Turn::PrimarysLast => match self.receive() {
                    Ok(_) | Err(Error::Failed(_)) => {}
                    Err(error) => return Err(error),
                },
            }
        }
    }

    fn send(&mut self, message: &ToPrimary, next: Turn) -> Result<()> {
        self.turn = next;
        Ok(self.channel.send(message)?)
    }

    fn receive(&mut self) -> Result<ToBackup> {
        let message = self.channel.receive()?;
        self.turn = match (&message, self.turn) {
            (ToBackup::MissingRows(_), turn) => turn,
            (ToBackup::Unread(_), _) | (_, Turn::PrimarysLast) => Turn::Over,
            _ => Turn::Backups,
        };
        match message {
            ToBackup::Unread(Unread::Gone) => {
                self.is_gone = true;
                Err(Error::Failed("it is gone on the primary".into()))
            }
            ToBackup::Unread(Unread::Failed(reason)) => Err(Error::Failed(format!(
                "the primary cannot send it: {reason}"
            ))),
            ToBackup::Unread(Unread::GaveWay) => Err(Error::GaveWay),
            message => Ok(message),
        }
    }

    fn load(&mut self, connection: &mut Connection) -> Result<bool> {
        load(connection, self.table, |take| {
            self.receive_rows(take).map(drop)
        })
    }

    fn repair(&mut self, connection: &mut Connection, buckets: &Buckets) -> Result<()> {
        let table = self.table;
        let fields = table.copied();
        self.send(&ToPrimary::Digests(buckets.digests()), Turn::Primarys)?;
        let ToBackup::Differing(differing) = self.receive()? else {
            return Err(unexpected());
        };
        // New rows wait until all old ones are gone, since they may have their keys.
        connection.run(&format!(
            "{} CREATE TEMP TABLE twinlog_extra (place tid); GRANT SELECT ON pg_temp.twinlog_extra TO PUBLIC",
            owner::staging(&fields, "twinlog_incoming")
        ))?;
        let options = copy_options(&table.encoding);
        let stage = format!("COPY pg_temp.twinlog_incoming FROM STDIN {options}");
        let query = differing.rows(table, "twinlog_place");
        let cursor = Cursor::open(connection, &table.sql_name, &query)?;
        while self.turn != Turn::Over {
            let mut rows = Vec::new();
            cursor.fetch(connection, HASHES_AT_ONCE, |row| {
                rows.push(row);
                Ok(())
            })?;
            let hash = |row| reading::number(row, 0).map(i64::to_le_bytes);
            let hashes: Option<Vec<_>> = rows.iter().map(hash).collect();
            let hashes = hashes.ok_or_else(|| protocol("a malformed hash"))?;
            let next = if rows.is_empty() {
                Turn::PrimarysLast
            } else {
                Turn::Primarys
            };
            self.send(&ToPrimary::Hashes(hashes), next)?;
            let extra = self.receive_rows(|lines| connection.copy_in(&stage, lines).map(drop))?;
            let place = |&index: &u32| Some(rows.get(index as usize)?.get(1)?.as_deref());
            let places: Option<Vec<_>> = extra.iter().map(place).collect();
            let places = places.ok_or_else(unexpected)?;
            if !places.is_empty() {
                connection.execute(
                    "INSERT INTO pg_temp.twinlog_extra SELECT unnest($1::tid[])",
                    &[Parameter::Array(places)],
                )?;
            }
        }
        cursor.close(connection)?;
        connection.run("ANALYZE pg_temp.twinlog_extra")?;
        let is_extra = "IN (TABLE pg_temp.twinlog_extra)";
        if let Some(saver) = &mut self.saver {
            let condition = format!("twinlog_place {is_extra}");
            saver.rows(connection, &table.sql_name, &condition)?;
        }
        owner::delete(connection, table, &format!("WHERE ctid {is_extra}"))?;
        let incoming = "pg_temp.twinlog_incoming";
        owner::insert(connection, table, &fields, incoming, Vec::new())?;
        connection.run("DROP TABLE pg_temp.twinlog_incoming, pg_temp.twinlog_extra CASCADE")
    }

    /// Loads the rows of one answer, and returns the places of the extra ones.
    fn receive_rows(&mut self, mut load: impl FnMut(&[u8]) -> Result<()>) -> Result<Vec<u32>> {
        let mut lines = Vec::new();
        loop {
            match self.receive()? {
                ToBackup::MissingRows(piece) => {
                    (self.count)(piece.len())?;
                    lines.extend_from_slice(&piece);
                    if lines.ends_with(b"\n") {
                        load(&std::mem::take(&mut lines))?;
                    }
                }
                ToBackup::Extra(places) if lines.is_empty() => return Ok(places),
                _ => return Err(unexpected()),
            }
        }
    }
}
