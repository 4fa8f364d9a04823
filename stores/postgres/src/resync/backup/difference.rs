//! Makes one table equal to the primary's, by deleting and inserting just the rows that differ.

use twinlog_replicator::Channel;

use super::salvage::Saver;
use crate::apply::owner;
use crate::catalog::Table;
use crate::client::{Connection, Parameter, literal};
use crate::dialogue::{ToBackup, ToPrimary, unexpected};
use crate::digest::{Buckets, Total};
use crate::error::protocol;
use crate::lines::copy_options;
use crate::reading::{self, Cursor};
use crate::{Error, Result, StoreResult};

const HASHES_AT_ONCE: usize = 20_000;
const DROP_STAGING: &str = "DROP TABLE pg_temp.twinlog_incoming, pg_temp.twinlog_extra CASCADE";

/// Is told of the bytes that arrive, and can end the copy.
type Count<'a> = &'a mut dyn FnMut(usize) -> StoreResult<()>;

/// A table whose totals have been compared.
pub(crate) struct Compared<'a> {
    table: &'a Table,
    buckets: Buckets,
    pub(crate) ours: Total,
    pub(crate) theirs: Total,
    /// Takes the rows that are deleted. If it has no room for them, the table stays as it was.
    pub(super) saver: Option<&'a mut Saver>,
}

/// A copy that keeps the schema has not compared it.
pub(super) fn align_identity(connection: &mut Connection, table: &Table) -> Result<()> {
    if table.is_view {
        return Ok(());
    }
    let is_full = table.has_full_identity;
    let name = literal(&table.sql_name);
    if connection.json::<bool>(&format!(
        "SELECT to_json(relreplident = 'f') FROM pg_class WHERE oid = {name}::regclass"
    ))? != is_full
    {
        let identity = if is_full { "FULL" } else { "DEFAULT" };
        connection.run(&format!(
            "ALTER TABLE ONLY {} REPLICA IDENTITY {identity}",
            table.sql_name
        ))?;
    }
    Ok(())
}

/// The statement that lets a materialized view be read, with the rows that it has. For a table there is none.
fn populate(table: &Table) -> String {
    if !table.is_view {
        return String::new();
    }
    format!(
        "UPDATE pg_class SET relispopulated = true WHERE oid = {}::regclass AND NOT relispopulated;",
        literal(&table.sql_name)
    )
}

/// It evaluates indexes' expressions, as the table's owner. If those fail, that costs only statistics.
pub(super) fn analyze(table: &Table) -> String {
    let statement = literal(&format!("ANALYZE {}", table.sql_name));
    let name = literal(&table.sql_name);
    format!("SELECT twinlog.try({statement}) WHERE twinlog.is_safe_as_owner({name});")
}

impl<'a> Compared<'a> {
    /// Within a transaction, during which nobody else may change the table.
    pub(crate) fn read(
        connection: &mut Connection,
        table: &'a Table,
        channel: &mut Channel,
    ) -> Result<Self> {
        if table.is_view {
            // It has no queue, so nothing else keeps two copies of it apart.
            connection.run(&format!(
                "SELECT pg_advisory_xact_lock({}::regclass::oid::bigint)",
                literal(&table.sql_name)
            ))?;
        }
        let buckets = Buckets::read(connection, table)?;
        let ToBackup::Total(theirs) = channel.receive()? else {
            return Err(unexpected());
        };
        Ok(Self {
            ours: buckets.total(),
            theirs,
            saver: None,
            buckets,
            table,
        })
    }

    pub(crate) fn repair(
        self,
        connection: &mut Connection,
        channel: &mut Channel,
        count: Count<'_>,
    ) -> Result<()> {
        let table = self.table;
        if self.ours == self.theirs {
            return Ok(channel.send(&ToPrimary::NoRows)?);
        }
        if self.theirs == Total::UNPOPULATED {
            connection.run(&format!(
                "REFRESH MATERIALIZED VIEW {} WITH NO DATA",
                table.sql_name
            ))?;
            return Ok(channel.send(&ToPrimary::NoRows)?);
        }
        let fields = table.copied();
        if self.ours.rows == 0 {
            connection.run(&populate(table))?;
            channel.send(&ToPrimary::AllRows)?;
            receive(channel, count, |lines| {
                owner::load(connection, table, &fields, lines)
            })?;
            return connection.run(&analyze(table));
        }
        channel.send(&ToPrimary::Digests(self.buckets.digests()))?;
        let ToBackup::Differing(differing) = channel.receive()? else {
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
        loop {
            let mut rows = Vec::new();
            cursor.fetch(connection, HASHES_AT_ONCE, |row| {
                rows.push(row);
                Ok(())
            })?;
            let hash = |row| reading::number(row, 0).map(i64::to_le_bytes);
            let hashes: Option<Vec<_>> = rows.iter().map(hash).collect();
            let hashes = hashes.ok_or_else(|| protocol("a malformed hash"))?;
            channel.send(&ToPrimary::Hashes(hashes))?;
            let extra = receive(channel, count, |lines| connection.copy_in(&stage, lines))?;
            if rows.is_empty() {
                break;
            }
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
        if let Some(saver) = self.saver {
            let condition = format!("twinlog_place {is_extra}");
            let saved = saver.rows(connection, &table.sql_name, &condition);
            if saved.as_ref().is_err_and(Error::is_guarded) {
                // The transaction may go on with another table.
                connection.run(DROP_STAGING)?;
            }
            saved?;
        }
        owner::delete(connection, table, &format!("WHERE ctid {is_extra}"))?;
        let incoming = "pg_temp.twinlog_incoming";
        owner::insert(connection, table, &fields, incoming, Vec::new())?;
        connection.run(DROP_STAGING)
    }
}

/// Loads the rows of one answer, and returns the places of the extra ones.
fn receive(
    channel: &mut Channel,
    count: Count<'_>,
    mut load: impl FnMut(&[u8]) -> Result<u64>,
) -> Result<Vec<u32>> {
    let mut lines = Vec::new();
    loop {
        match channel.receive()? {
            ToBackup::MissingRows(piece) => {
                count(piece.len())?;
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
