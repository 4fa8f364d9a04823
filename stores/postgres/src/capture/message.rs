//! Opens the messages that `twinlog.tell` seals. `sql/messages.sql` is the other end.
//!
//! A message is its signature, a nonce, and then its encrypted text. That begins with the id of the
//! subtransaction that has sent it.

use serde::Deserialize;
use sha2::{Digest, Sha256};
use twinlog_journal::ObjectId;

use crate::Result;
use crate::client::Connection;
use crate::error::protocol;

const BLOCK_BYTES: usize = 32;

#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub(crate) enum News {
    Statement {
        /// The client's query, or the context of a nested statement. Absent if it is the last one's.
        source: Option<String>,
        /// As JSON.
        facts: String,
        /// As they were at the statement, unless its session has sent those before.
        roles: Option<String>,
    },
    /// The roles as they are now.
    Roles {
        roles: String,
    },
    Refresh {
        view: ObjectId,
        is_populated: bool,
    },
    /// Someone has added a table to a publication of twinlog's, or has dropped one.
    Members,
    /// A statement could not be sent.
    Schema,
}

pub(crate) struct MessageKey(Vec<u8>);

impl MessageKey {
    pub(crate) fn read(connection: &mut Connection) -> Result<Self> {
        let bytes: Option<Vec<u8>> = connection.json(
            "SELECT json_agg(get_byte(key, place)) FROM twinlog.message_key() AS key, generate_series(0, length(key) - 1) AS place",
        )?;
        bytes
            .map(Self)
            .ok_or_else(|| protocol("no key for messages"))
    }

    fn hash(&self, parts: &[&[u8]]) -> [u8; BLOCK_BYTES] {
        let mut hasher = Sha256::new_with_prefix(&self.0);
        parts.iter().for_each(|part| hasher.update(part));
        hasher.finalize().into()
    }

    /// The subtransaction and its news. `None` unless twinlog has sent it, in the transaction `xid`.
    pub(crate) fn open(&self, xid: u32, message: &[u8]) -> Option<(u32, News)> {
        let (signature, sealed) = message.split_first_chunk::<BLOCK_BYTES>()?;
        let expected = self.hash(&[&self.hash(&[&xid.to_be_bytes(), sealed])]);
        // This type's comparison takes the same time wherever two differ.
        if blake3::Hash::from(expected) != *signature {
            return None;
        }
        let (nonce, encrypted) = sealed.split_first_chunk::<16>()?;
        let mut plain = Vec::with_capacity(encrypted.len());
        for (block, number) in encrypted.chunks(BLOCK_BYTES).zip(0_u32..) {
            let pad = self.hash(&[nonce, &number.to_be_bytes()]);
            plain.extend(block.iter().zip(pad).map(|(byte, pad)| byte ^ pad));
        }
        let (subtransaction, json) = plain.split_first_chunk()?;
        let news = serde_json::from_slice(json).unwrap_or(News::Schema);
        Some((u32::from_be_bytes(*subtransaction), news))
    }
}
