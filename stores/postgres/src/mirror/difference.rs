//! Makes one table equal to the primary's, by deleting and inserting just the rows that differ.

use twinlog_replicator::Channel;

use super::owner;
use super::salvage::Salvage;
use crate::Error;
use crate::catalog::Table;
use crate::client::{Connection, Parameter};
use crate::copy::Mend;
use crate::digest::{Buckets, Differing, Total};
use crate::error::protocol;

const HASHES_AT_ONCE: usize = 20_000;

/// Is told of the bytes that arrive, and can end the copy.
type Count<'a> = &'a mut dyn FnMut(usize) -> Result<(), twinlog_replicator::Error>;

/// A table whose totals have been compared.
pub(super) struct Compared<'a> {
    table: &'a Table,
    buckets: Buckets,
    pub(super) ours: Total,
    pub(super) theirs: Total,
    /// Takes the rows that are deleted.
    pub(super) salvage: Option<&'a Salvage>,
}

/// The digest of a schema leaves it out.
pub(super) fn align_identity(connection: &mut Connection, table: &Table) -> Result<(), Error> {
    let is_full = table.has_full_identity;
    let name = crate::client::literal(&table.sql_name);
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

impl<'a> Compared<'a> {
    /// Within a transaction, during which nobody else may change the table.
    pub(super) fn read(
        connection: &mut Connection,
        table: &'a Table,
        channel: &mut Channel,
    ) -> Result<Self, Error> {
        let buckets = Buckets::read(connection, table)?;
        Ok(Self {
            ours: buckets.total(),
            theirs: channel.receive()?,
            salvage: None,
            buckets,
            table,
        })
    }

    pub(super) fn mend(
        self,
        connection: &mut Connection,
        channel: &mut Channel,
        count: Count<'_>,
    ) -> Result<(), Error> {
        let table = self.table;
        if self.ours == self.theirs {
            return Ok(channel.send(&None::<()>)?);
        }
        if self.ours.rows == 0 {
            channel.send(&Some(Vec::<Total>::new()))?;
            receive(channel, count, |lines| {
                owner::load(connection, table, lines)
            })?;
            return connection
                .run(&format!("ANALYZE {}", table.sql_name))
                .map(drop);
        }
        channel.send(&Some(self.buckets.digests()))?;
        let differing: Differing = channel.receive()?;
        // New rows wait until all old ones are gone, since they may have their keys.
        connection.run(&format!("{} CREATE TEMP TABLE twinlog_extra (place tid); GRANT SELECT ON pg_temp.twinlog_extra TO PUBLIC; \
             DECLARE twinlog_rows NO SCROLL CURSOR FOR {}", owner::staging(table, "twinlog_incoming"), differing.rows(table, "ctid AS twinlog_place")))?;
        loop {
            let rows = connection
                .run(&format!("FETCH {HASHES_AT_ONCE} FROM twinlog_rows"))?
                .rows;
            let hash = |row: &crate::client::Row| {
                Some(
                    str::from_utf8(row.first()?.as_ref()?)
                        .ok()?
                        .parse::<i64>()
                        .ok()?
                        .to_le_bytes(),
                )
            };
            channel.send(
                &rows
                    .iter()
                    .map(hash)
                    .collect::<Option<Vec<_>>>()
                    .ok_or_else(|| protocol("a malformed hash"))?,
            )?;
            let extra = receive(channel, count, |lines| {
                connection.copy_in("COPY pg_temp.twinlog_incoming FROM STDIN", lines)
            })?;
            if rows.is_empty() {
                break;
            }
            let places = extra
                .iter()
                .map(|&index| Some(rows.get(index as usize)?.get(1)?.as_deref()));
            let places = places
                .collect::<Option<Vec<_>>>()
                .ok_or_else(Channel::unexpected)?;
            if !places.is_empty() {
                connection.execute(
                    "INSERT INTO pg_temp.twinlog_extra SELECT unnest($1::tid[])",
                    &[Parameter::Array(places)],
                )?;
            }
        }
        connection.run("CLOSE twinlog_rows; ANALYZE pg_temp.twinlog_extra")?;
        let is_extra = "ctid IN (TABLE pg_temp.twinlog_extra)";
        self.salvage
            .iter()
            .try_for_each(|salvage| salvage.rows(connection, &table.sql_name, is_extra))?;
        let deletion = format!("DELETE FROM ONLY {} WHERE {is_extra}", table.sql_name);
        for sql in [
            deletion,
            owner::insertion(table, "pg_temp.twinlog_incoming"),
        ] {
            owner::write(connection, table, &sql, Vec::new())?;
        }
        connection
            .run("DROP TABLE pg_temp.twinlog_incoming, pg_temp.twinlog_extra CASCADE")
            .map(drop)
    }
}

/// Loads the rows of one answer, and returns the places of the extra ones.
fn receive(
    channel: &mut Channel,
    count: Count<'_>,
    mut load: impl FnMut(&[u8]) -> Result<u64, Error>,
) -> Result<Vec<u32>, Error> {
    let mut lines = Vec::new();
    loop {
        match channel.receive()? {
            Mend::Rows(piece) => {
                count(piece.len())?;
                lines.extend_from_slice(&piece);
                if lines.ends_with(b"\n") {
                    load(&std::mem::take(&mut lines))?;
                }
            }
            Mend::Extra(places) if lines.is_empty() => return Ok(places),
            Mend::Extra(_) => return Err(Channel::unexpected().into()),
        }
    }
}
