//! Stores the pairs of lines that a copy has shown to mean the same, though a dump words them differently.

use super::definitions::Synonyms;
use super::script::{bytes_of, raw};
use crate::Result;
use crate::client::{Connection, json_literal};

pub(crate) fn stored_synonyms(connection: &mut Connection) -> Result<Synonyms> {
    let stored: Option<Vec<(Vec<u8>, Vec<u8>)>> =
        connection.json("SELECT synonyms FROM information_schema.twinlog_node")?;
    let pair = |(one, other): (Vec<u8>, Vec<u8>)| (raw(&one), raw(&other));
    Ok(stored.into_iter().flatten().map(pair).collect())
}

/// They are stored as numbers, since they may hold any bytes.
pub(crate) fn store_synonyms(connection: &mut Connection, synonyms: &Synonyms) -> Result<()> {
    let pairs: Vec<_> = (synonyms.iter())
        .map(|(one, other)| (bytes_of(one), bytes_of(other)))
        .collect();
    let json = json_literal(&pairs)?;
    connection.run(&format!(
        "UPDATE information_schema.twinlog_node SET synonyms = {json}"
    ))
}
