//! How nodes talk: mutual TLS, a version handshake, then messages with heartbeats.

mod channel;
pub(crate) mod connection;
mod key;
mod message;

pub(crate) use crate::error::{LinkError, Refusal};
pub use channel::{Channel, CopySpan, DialogueMessage};
pub(crate) use connection::{Connection, Incoming, Outgoing};
pub use key::{Key, KeyError};
pub(crate) use message::{Changed, Hello, Message, Progress, Purpose, Report, Welcome};
