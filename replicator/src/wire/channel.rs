//! A blocking line between the two halves of a store, for copies and audits. It bypasses the journal.

use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use twinlog_journal::Sequence;

use super::{Connection, Key, LinkError, Message};
use crate::state_file::{decode, encode};
use crate::{Cancel, Error};

const SHORTEST_WAIT: Duration = Duration::from_millis(10);

/// The stretch of the journal during which a copy was read.
///
/// The copy has every change through `as_of`, some later ones, and none after `end`. Replaying
/// the entries in between makes it exact.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopySpan {
    pub as_of: Sequence,
    pub end: Sequence,
}

/// What one half of a store says to the other. Each direction of a dialogue has one enum of these, so a
/// message that comes out of turn is an error, and is never read as something else.
pub trait DialogueMessage {}

/// Sending blocks while the other side is behind, so a copy of any size takes bounded memory.
pub struct Channel {
    connection: Connection,
    runtime: Handle,
    cancel: Cancel,
    bytes_per_second: Option<u64>,
    /// When the bytes sent so far have been paid for.
    free_at: Instant,
}

impl Channel {
    pub(crate) fn new(
        connection: Connection,
        cancel: Cancel,
        bytes_per_second: Option<u64>,
    ) -> Self {
        Self {
            connection,
            runtime: Handle::current(),
            cancel,
            bytes_per_second,
            free_at: Instant::now(),
        }
    }

    pub(crate) fn into_connection(self) -> Connection {
        self.connection
    }

    /// Opens a line from a command to another node's daemon, which must answer within `timeout`.
    pub fn to_node(
        address: &str,
        key: &Key,
        timeout: Duration,
        cancel: &Cancel,
    ) -> Result<Self, Error> {
        let dial = async {
            let connection = Connection::dial(address, key).await?;
            connection
                .send(&Message::Command)
                .await
                .map(|()| connection)
        };
        let dialled =
            Handle::current().block_on(async { tokio::time::timeout(timeout, dial).await });
        let connection = dialled.unwrap_or(Err(LinkError::Silent(timeout.as_secs())))?;
        Ok(Self::new(connection, cancel.clone(), None))
    }

    pub fn send<T: DialogueMessage + Serialize>(&mut self, value: &T) -> Result<(), Error> {
        let body = encode(value);
        self.pace(body.len() as u64)?;
        let sending = async { Ok(self.connection.send(&Message::Store(body.into())).await?) };
        self.runtime.block_on(self.cancel.guard(sending))
    }

    /// Keeps to the rate. It waits until earlier bytes are paid for, and then counts these.
    pub fn pace(&mut self, bytes: u64) -> Result<(), Error> {
        let Some(rate) = self.bytes_per_second else {
            return self.cancel.check();
        };
        // A timer cannot wait for less than a millisecond, so short debts add up first.
        let now = Instant::now();
        let due = self.free_at;
        self.free_at = due.max(now) + Duration::from_secs_f64(bytes as f64 / rate as f64);
        self.runtime.block_on(self.cancel.guard(async {
            if due > now + SHORTEST_WAIT {
                tokio::time::sleep_until(due.into()).await;
            }
            Ok(())
        }))
    }

    pub fn receive<T: DialogueMessage + DeserializeOwned>(&mut self) -> Result<T, Error> {
        let receiving = async { Ok(self.connection.receive().await?) };
        match self.runtime.block_on(self.cancel.guard(receiving))? {
            Message::Store(body) => decode(&body).ok_or_else(Self::unexpected),
            _ => Err(Self::unexpected()),
        }
    }

    /// Waits a moment. Fails if the other side has gone, or speaks out of turn.
    pub fn idle(&mut self, time: Duration) -> Result<(), Error> {
        self.runtime.block_on(self.cancel.guard(async {
            match tokio::time::timeout(time, self.connection.receive()).await {
                Ok(received) => Err(received.err().unwrap_or(LinkError::Unexpected).into()),
                Err(_quiet) => Ok(()),
            }
        }))
    }

    /// Fails if the other side has gone. What it has sent stays to be received.
    pub fn require_open(&self) -> Result<(), Error> {
        self.cancel.check()?;
        if self.connection.incoming.has_ended() {
            Err(LinkError::Closed.into())
        } else {
            Ok(())
        }
    }

    /// The error for a message that makes no sense to the store.
    pub fn unexpected() -> Error {
        LinkError::Unexpected.into()
    }
}
