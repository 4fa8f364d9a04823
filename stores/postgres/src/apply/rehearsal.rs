//! Made-up work for the planner, for its tests and its benchmark.

use crate::catalog::{Column, Table};
#[cfg(feature = "bench")]
use {
    super::net::Net,
    crate::change::{Cell, TableChange},
    twinlog_replicator::state_file::{decode, encode},
};

/// It has two columns, of which the first is its key if that has an operator.
pub(crate) fn table(key_operator: Option<&str>) -> Table {
    let column = |key_operator: Option<&str>| Column {
        name: String::new(),
        type_name: String::new(),
        base_type: String::new(),
        is_generated: false,
        is_always_identity: false,
        is_plain: true,
        key_operator: key_operator.map(str::to_owned),
    };
    Table {
        name: String::new(),
        sql_name: String::new(),
        columns: vec![column(key_operator), column(None)],
        pages: 0,
        has_other_unique: false,
        runs_user_code: false,
        has_full_identity: key_operator.is_none(),
        partition_of: Vec::new(),
        is_view: false,
        encoding: None,
        computed: Vec::new(),
        is_outdated: false,
    }
}

/// A batch of updates, as the journal holds them.
#[cfg(feature = "bench")]
pub struct Rehearsal(Table, Vec<Vec<u8>>);

#[cfg(feature = "bench")]
impl Rehearsal {
    pub fn of(keys: impl Iterator<Item = u32>) -> Self {
        let update = |key: u32| {
            let key = key.to_string();
            encode(&TableChange::Update {
                old: None,
                new: vec![Cell::Text(key.as_bytes()), Cell::Text(&[b'x'; 84])],
            })
        };
        Self(table(Some("=")), keys.map(update).collect())
    }

    /// Returns how many rows are to be written.
    pub fn plan(&self) -> Option<usize> {
        let mut net = Net::new(&self.0);
        self.1
            .iter()
            .try_for_each(|payload| net.add(decode(payload)?))?;
        Some(net.plan().updated.len())
    }
}
