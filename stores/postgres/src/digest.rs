//! Digests of a table's rows, which each server works out for itself.
//!
//! A table is a multiset of row hashes, so one with no key is no special case. The hashes are
//! summed in buckets, and only the buckets that differ are looked into.

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::catalog::Table;
use crate::client::Connection;
use crate::error::protocol;

const MOST_BUCKETS: usize = 1 << 16;
const ROWS_PER_BUCKET: u64 = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Total {
    pub(crate) rows: u64,
    sum: u64,
}

impl Total {
    fn plus(self, other: Self) -> Self {
        Self {
            rows: self.rows.wrapping_add(other.rows),
            sum: self.sum.wrapping_add(other.sum),
        }
    }

    pub(crate) fn read(connection: &mut Connection, table: &Table) -> Result<Self, Error> {
        Ok(Buckets::read_into(connection, table, 1)?.total())
    }
}

/// `None` if the table is locked, or cannot be read.
pub(crate) fn count_rows(connection: &mut Connection, table: &Table) -> Result<Option<u64>, Error> {
    match connection.json(&format!(
        "SET LOCAL lock_timeout = '1s'; SELECT count(*) FROM ONLY {}",
        table.sql_name
    )) {
        Err(Error::Server { .. }) => Ok(None),
        counted => counted.map(Some),
    }
}

/// The rows as `t`, each with its `hash` and the given `columns`.
pub(crate) fn hashed_rows(table: &Table, columns: &str) -> String {
    let (row, name) = (table.stored_names(), &table.sql_name);
    let columns = if columns.is_empty() {
        String::new()
    } else {
        format!(", {columns}")
    };
    // OFFSET keeps the hash from being worked out once for each use.
    format!(
        "(SELECT hashtextextended(ROW({row})::text COLLATE \"C\", 0) AS twinlog_hash{columns} FROM ONLY {name} OFFSET 0) AS t"
    )
}

/// Only those that have rows, by number.
pub(crate) struct Buckets(Vec<(usize, Total)>);

impl Buckets {
    pub(crate) fn read(connection: &mut Connection, table: &Table) -> Result<Self, Error> {
        Self::read_into(connection, table, MOST_BUCKETS)
    }

    fn read_into(connection: &mut Connection, table: &Table, count: usize) -> Result<Self, Error> {
        let (mask, rows, mut buckets) = (count - 1, hashed_rows(table, ""), Vec::new());
        let query = format!(
            "COPY (SELECT twinlog_hash & {mask}, count(*), sum(twinlog_hash) FROM {rows} GROUP BY 1) TO STDOUT"
        );
        connection.copy_out(&query, |line| {
            let numbers = str::from_utf8(line)
                .unwrap_or_default()
                .split_whitespace()
                .map(|word| word.parse::<i128>().ok());
            match Vec::from_iter(numbers)[..] {
                [Some(number), Some(rows), Some(sum)] => buckets.push((
                    number as usize,
                    Total {
                        rows: rows as u64,
                        sum: sum as u64,
                    },
                )),
                _ => return Err(protocol("a malformed digest")),
            }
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
        self.folded(
            ((self.total().rows / ROWS_PER_BUCKET) as usize)
                .next_power_of_two()
                .clamp(8, MOST_BUCKETS),
        )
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
    /// The hash and `columns` of the rows in those buckets, in the order of their hashes.
    pub(crate) fn rows(&self, table: &Table, columns: &str) -> String {
        let bits = String::from_iter(self.0.iter().map(|byte| format!("{byte:02x}")));
        let (rows, mask) = (
            hashed_rows(table, columns),
            (self.0.len() * 8).saturating_sub(1),
        );
        format!(
            "SELECT * FROM {rows} WHERE get_bit('\\x{bits}'::bytea, twinlog_hash & {mask}) = 1 ORDER BY 1"
        )
    }
}
