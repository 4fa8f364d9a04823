//! Digests of a table's rows, which each server works out for itself.
//!
//! A table is a multiset of row hashes, so one with no key is no special case. The hashes are
//! summed in buckets, and only the buckets that differ are looked into.

use serde::{Deserialize, Serialize};

use crate::catalog::Table;
use crate::client::Connection;
use crate::error::protocol;
use crate::reading::{self, number};
use crate::{Error, Result};

const MOST_BUCKETS: usize = 1 << 16;
const ROWS_PER_BUCKET: u64 = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Total {
    pub(crate) rows: u64,
    sum: u64,
}

impl Total {
    /// Of a materialized view that cannot be read.
    pub(crate) const UNPOPULATED: Self = Self { rows: 0, sum: 1 };

    fn plus(self, other: Self) -> Self {
        Self {
            rows: self.rows.wrapping_add(other.rows),
            sum: self.sum.wrapping_add(other.sum),
        }
    }

    pub(crate) fn read(connection: &mut Connection, table: &Table) -> Result<Self> {
        Ok(Buckets::read_into(connection, table, 1)?.total())
    }
}

/// `None` if the table is locked, or cannot be read. It must not be called within a transaction.
pub(crate) fn count_rows(connection: &mut Connection, table: &Table) -> Result<Option<u64>> {
    connection.run("BEGIN; SET LOCAL lock_timeout = '1s'")?;
    let query = "SELECT pg_catalog.count(*) FROM twinlog_source";
    let counted = match reading::only_row(connection, &table.sql_name, query) {
        Err(Error::Server { .. }) => None,
        row => row?.and_then(|row| number(&row, 0)),
    };
    connection.run("ROLLBACK")?;
    Ok(counted)
}

/// The rows as `t`, each with its `twinlog_hash` and the given `columns`.
fn hashed_rows(table: &Table, columns: &str) -> String {
    let row = table.copied().names();
    let comma = if columns.is_empty() { "" } else { "," };
    // OFFSET keeps the hash from being worked out once for each use.
    format!(
        "(SELECT pg_catalog.hashtextextended(ROW({row})::text COLLATE \"C\", 0) AS twinlog_hash{comma} {columns} \
         FROM twinlog_source OFFSET 0) AS t"
    )
}

/// Only those that have rows, by number.
pub(crate) struct Buckets(Vec<(usize, Total)>);

impl Buckets {
    pub(crate) fn read(connection: &mut Connection, table: &Table) -> Result<Self> {
        Self::read_into(connection, table, MOST_BUCKETS)
    }

    fn read_into(connection: &mut Connection, table: &Table, count: usize) -> Result<Self> {
        if !reading::is_populated(connection, table)? {
            return Ok(Self(vec![(0, Total::UNPOPULATED)]));
        }
        let query = format!(
            "SELECT twinlog_hash OPERATOR(pg_catalog.&) {}, pg_catalog.count(*), pg_catalog.sum(twinlog_hash) FROM {} GROUP BY 1",
            count - 1,
            hashed_rows(table, "")
        );
        let mut buckets = Vec::new();
        reading::each_row(connection, &table.sql_name, &query, |row| {
            let (Some(bucket), Some(rows), Some(sum)) =
                (number(&row, 0), number(&row, 1), number::<i128>(&row, 2))
            else {
                return Err(protocol("a malformed digest"));
            };
            let sum = sum as u64;
            buckets.push((bucket, Total { rows, sum }));
            Ok(())
        })?;
        Ok(Self(buckets))
    }

    pub(crate) fn total(&self) -> Total {
        self.0
            .iter()
            .fold(Total::default(), |total, (_, bucket)| total.plus(*bucket))
    }

    /// As many as suit the number of rows.
    pub(crate) fn digests(&self) -> Vec<Total> {
        let count = (self.total().rows / ROWS_PER_BUCKET) as usize;
        self.folded(count.next_power_of_two().clamp(8, MOST_BUCKETS))
    }

    fn folded(&self, count: usize) -> Vec<Total> {
        let mut folded = vec![Total::default(); count];
        for &(number, bucket) in &self.0 {
            folded[number % count] = folded[number % count].plus(bucket);
        }
        folded
    }

    /// `None` unless `theirs` came from `digests`.
    pub(crate) fn differing_from(&self, theirs: &[Total]) -> Option<Differing> {
        if !theirs.len().is_power_of_two() || !(8..=MOST_BUCKETS).contains(&theirs.len()) {
            return None;
        }
        let mut bits = vec![0; theirs.len() / 8];
        for (number, (ours, theirs)) in self.folded(theirs.len()).iter().zip(theirs).enumerate() {
            bits[number / 8] |= u8::from(ours != theirs) << (number % 8);
        }
        Some(Differing(bits))
    }
}

/// A bit for each bucket.
#[derive(Serialize, Deserialize)]
pub(crate) struct Differing(Vec<u8>);

impl Differing {
    /// The query for the hash and `columns` of the rows in those buckets, in the order of their hashes.
    pub(crate) fn rows(&self, table: &Table, columns: &str) -> String {
        let bits: String = self.0.iter().map(|byte| format!("{byte:02x}")).collect();
        let rows = hashed_rows(table, columns);
        let mask = (self.0.len() * 8).saturating_sub(1);
        format!(
            "SELECT * FROM {rows} WHERE pg_catalog.get_bit('\\x{bits}'::bytea, twinlog_hash OPERATOR(pg_catalog.&) {mask}) \
             OPERATOR(pg_catalog.=) 1 ORDER BY 1"
        )
    }
}
