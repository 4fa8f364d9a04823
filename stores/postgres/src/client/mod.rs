//! A small blocking client on the `postgres-protocol` crate.
//!
//! No well-kept client offers the replication protocol with streaming over a unix socket, so this
//! one is needed for capture. It then serves for everything else.

mod authentication;
mod keywords;
mod login;
mod passfile;
mod relay;
mod service;
mod socket;
mod sql_text;
mod syntax;
mod target;
mod tls;
mod tls_stream;

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Instant;

use bytes::{Buf, Bytes, BytesMut};
use fallible_iterator::FallibleIterator;
use nix::unistd::User;
use postgres_protocol::IsNull;
pub(crate) use postgres_protocol::escape::{
    escape_identifier as identifier, escape_literal as literal,
};
use postgres_protocol::message::backend::{DataRowBody, ErrorResponseBody, Header, Message};
use postgres_protocol::message::frontend::{self, CopyData};
use postgres_protocol::types::{ArrayDimension, array_to_sql};
use serde::de::DeserializeOwned;
use twinlog_journal::CommitLsn;

pub(crate) use self::login::Purpose;
use self::socket::{Socket, is_tick};
pub(crate) use self::sql_text::{bind, joined, json_literal, number_array, text_array};
pub use self::target::Target;
pub(crate) use self::target::quoted;
use crate::error::protocol;
use crate::{Error, Result};

/// How many tables or sequences one transaction of twinlog's takes on. A server has room for about 6,000
/// locks unless it is told otherwise, and the application needs some.
pub(crate) const MOST_LOCKED: usize = 500;

const READ_BYTES: usize = 256 << 10;
/// A buffer that one huge row has grown past this is not kept.
const KEPT_BYTES: usize = 16 << 20;
/// PostgreSQL builds no message of over 1 GiB. Bounds what a bad length can make a node buffer.
const MAX_MESSAGE_BYTES: usize = (1 << 30) + 64;
const BYTEA_OID: u32 = 17;
const BYTEA_ARRAY_OID: u32 = 1001;
const TEXT_OID: u32 = 25;
const TEXT_ARRAY_OID: u32 = 1009;
const COPY_BOTH_RESPONSE: u8 = b'W';

/// Asked while a connection waits. True gives up the wait, after which the connection is useless.
pub(crate) type Interrupt = Arc<dyn Fn() -> bool + Send + Sync>;

/// For a wait that ends only with its process.
pub(crate) fn never() -> Interrupt {
    Arc::new(|| false)
}

/// Each value's text, or `None` for NULL.
pub(crate) type Row = Vec<Option<Bytes>>;

pub(crate) enum Parameter<'a> {
    /// Of whatever type the statement casts it to.
    Value(Option<&'a [u8]>),
    /// A `text[]`.
    Array(Vec<Option<&'a [u8]>>),
    /// A `bytea[]`, which no encoding touches.
    Bytes(Vec<Option<&'a [u8]>>),
}

impl<'a> Parameter<'a> {
    pub(crate) fn text(text: &'a str) -> Self {
        Self::Value(Some(text.as_bytes()))
    }
}

pub(crate) struct Answer {
    pub(crate) rows: Vec<Row>,
    /// The rows that the last statement affected.
    pub(crate) count: u64,
}

pub(crate) struct Connection {
    socket: Box<dyn Socket>,
    input: BytesMut,
    output: BytesMut,
    scratch: Box<[u8]>,
    pub(crate) interrupt: Interrupt,
    deadline: Option<Instant>,
    server: String,
    pub(crate) pid: i32,
    /// As `server_version_num` has it.
    pub(crate) version: u32,
    /// Whom root posed as, to be let in.
    pub(crate) os_user: Option<User>,
}

impl Connection {
    /// Runs any number of statements.
    pub(crate) fn run(&mut self, sql: &str) -> Result<()> {
        self.query(sql).map(drop)
    }

    /// As `run`, with the rows of them all.
    pub(crate) fn query(&mut self, sql: &str) -> Result<Answer> {
        self.send_query(sql)?;
        self.answer(|_| Ok(()))
    }

    /// Within a transaction: if `work` fails, it is undone, and the transaction can go on.
    pub(crate) fn attempt<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.run("SAVEPOINT attempt")?;
        let done = work(self);
        match &done {
            Ok(_) => self.run("RELEASE attempt").and(done),
            Err(error) if error.is_local() || matches!(error, Error::GaveWay) => {
                self.run("ROLLBACK TO attempt; RELEASE attempt").and(done)
            }
            Err(_) => done,
        }
    }

    /// The first value of the last row.
    pub(crate) fn text(&mut self, sql: &str) -> Result<Option<String>> {
        let row = self.query(sql)?.rows.pop();
        let value = row.and_then(|row| row.into_iter().next()?);
        Ok(value.map(|bytes| String::from_utf8_lossy(&bytes).into()))
    }

    /// As `text`, and empty if there is none.
    pub(crate) fn string(&mut self, sql: &str) -> Result<String> {
        Ok(self.text(sql)?.unwrap_or_default())
    }

    /// Whether `text` finds a value.
    pub(crate) fn exists(&mut self, sql: &str) -> Result<bool> {
        Ok(self.text(sql)?.is_some())
    }

    /// The values of a query with one column, each decoded from JSON.
    pub(crate) fn list<T: DeserializeOwned>(&mut self, query: &str) -> Result<Vec<T>> {
        self.json(&format!("SELECT to_json(ARRAY({query}))"))
    }

    /// As `text`, decoded from JSON. No value counts as `null`.
    pub(crate) fn json<T: DeserializeOwned>(&mut self, sql: &str) -> Result<T> {
        serde_json::from_str(self.text(sql)?.as_deref().unwrap_or("null")).map_err(protocol)
    }

    /// Runs one statement, with values that never pass through SQL text.
    pub(crate) fn execute(&mut self, sql: &str, parameters: &[Parameter<'_>]) -> Result<Answer> {
        let types = parameters.iter().map(|parameter| match parameter {
            Parameter::Value(_) => 0,
            Parameter::Array(_) => TEXT_ARRAY_OID,
            Parameter::Bytes(_) => BYTEA_ARRAY_OID,
        });
        // An array is sent in its binary form.
        let formats = types.clone().map(|oid| i16::from(oid != 0));
        frontend::parse("", sql, types, &mut self.output).map_err(protocol)?;
        let bound = frontend::bind(
            "",
            "",
            formats,
            parameters,
            put_parameter,
            None,
            &mut self.output,
        );
        bound.map_err(|_| Error::Failed("a statement's values are too large to send".into()))?;
        frontend::execute("", 0, &mut self.output).map_err(protocol)?;
        frontend::sync(&mut self.output);
        self.flush()?;
        self.answer(|_| Ok(()))
    }

    /// `lines` is in the text format of COPY.
    pub(crate) fn copy_in(&mut self, sql: &str, lines: &[u8]) -> Result<u64> {
        // If the statement fails, the server drops the data that follows it.
        frontend::query(sql, &mut self.output).map_err(protocol)?;
        for piece in lines.chunks(READ_BYTES) {
            self.send_data(piece)?;
        }
        frontend::copy_done(&mut self.output);
        self.flush()?;
        Ok(self.answer(|_| Ok(()))?.count)
    }

    /// Hands `take` each line.
    pub(crate) fn copy_out(
        &mut self,
        sql: &str,
        take: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        self.send_query(sql)?;
        self.answer(take).map(drop)
    }

    /// Hands `take` each row as it arrives. If that fails, the connection is useless.
    pub(crate) fn each_row(
        &mut self,
        sql: &str,
        take: impl FnMut(Row) -> Result<()>,
    ) -> Result<()> {
        self.send_query(sql)?;
        self.receive_answer(take, |_| Ok(())).map(drop)
    }

    /// Does not wait for the answer.
    pub(crate) fn send_query(&mut self, sql: &str) -> Result<()> {
        frontend::query(sql, &mut self.output).map_err(protocol)?;
        self.flush()
    }

    pub(crate) fn send_data(&mut self, data: &[u8]) -> Result<()> {
        CopyData::new(data)
            .map_err(protocol)?
            .write(&mut self.output);
        self.flush()
    }

    /// The next piece of data that has already been read.
    pub(crate) fn buffered_data(&mut self) -> Result<Option<Bytes>> {
        match self.buffered()? {
            None => Ok(None),
            Some(Message::CopyData(body)) => Ok(Some(body.into_bytes())),
            Some(Message::ErrorResponse(body)) => Err(server_error(&body)),
            Some(_) => Err(self.lost(io::Error::other("it has ended the stream"))),
        }
    }

    /// Reads what has arrived, or waits a moment. Returns how many bytes that was.
    pub(crate) fn fill(&mut self) -> Result<usize> {
        if self.input.is_empty() && self.input.capacity() > KEPT_BYTES {
            self.input = BytesMut::new();
        }
        match self.socket.read(&mut self.scratch) {
            Ok(0) => Err(self.lost(io::Error::other("it closed the connection"))),
            Ok(bytes) => {
                self.input.extend_from_slice(&self.scratch[..bytes]);
                Ok(bytes)
            }
            Err(error) => self.go_on_after(error).map(|()| 0),
        }
    }

    fn answer(&mut self, take: impl FnMut(&[u8]) -> Result<()>) -> Result<Answer> {
        let mut rows = Vec::new();
        let keep = |row| {
            rows.push(row);
            Ok(())
        };
        let count = self.receive_answer(keep, take)?;
        Ok(Answer { rows, count })
    }

    /// Returns how many rows the last statement affected.
    fn receive_answer(
        &mut self,
        mut take_row: impl FnMut(Row) -> Result<()>,
        mut take: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<u64> {
        let mut affected = 0;
        let mut failure = None;
        loop {
            match self.receive() {
                Ok(Message::DataRow(body)) => take_row(row(&body)?)?,
                Ok(Message::CopyData(body)) => take(body.data())?,
                Ok(Message::CommandComplete(body)) => {
                    let tag = body.tag().unwrap_or_default();
                    let count = tag.rsplit(' ').next().and_then(|last| last.parse().ok());
                    affected = count.unwrap_or(0);
                }
                Ok(Message::ErrorResponse(body)) => failure = failure.or(Some(server_error(&body))),
                Ok(Message::ReadyForQuery(_)) => return failure.map_or(Ok(affected), Err),
                Ok(_) => {}
                // The server's last words say more than that it has gone.
                Err(error) => return Err(failure.filter(Error::is_transient).unwrap_or(error)),
            }
        }
    }

    fn receive(&mut self) -> Result<Message> {
        loop {
            match self.buffered()? {
                Some(message) => return Ok(message),
                None => drop(self.fill()?),
            }
        }
    }

    fn buffered(&mut self) -> Result<Option<Message>> {
        while let Some((tag, length)) = complete_message(&self.input)? {
            if tag == COPY_BOTH_RESPONSE {
                self.input.advance(length);
                continue;
            }
            match Message::parse(&mut self.input).map_err(protocol)? {
                Some(Message::NoticeResponse(_) | Message::ParameterStatus(_)) => {}
                other => return Ok(other),
            }
        }
        Ok(None)
    }

    fn flush(&mut self) -> Result<()> {
        let is_large = self.output.len() > KEPT_BYTES;
        while !self.output.is_empty() {
            match self.socket.write(&self.output) {
                Ok(bytes) => self.output.advance(bytes),
                Err(error) => self.go_on_after(error)?,
            }
        }
        while let Err(error) = self.socket.flush() {
            self.go_on_after(error)?;
        }
        if is_large {
            self.output = BytesMut::new();
        }
        Ok(())
    }

    fn go_on_after(&self, error: io::Error) -> Result<()> {
        if !is_tick(&error) {
            Err(self.lost(error))
        } else if (self.interrupt)() {
            Err(Error::Interrupted)
        } else if self
            .deadline
            .is_some_and(|deadline| Instant::now() > deadline)
        {
            Err(self.lost(io::ErrorKind::TimedOut.into()))
        } else {
            Ok(())
        }
    }

    fn lost(&self, cause: io::Error) -> Error {
        let server = self.server.clone();
        Error::Unreachable { server, cause }
    }
}

impl Drop for Connection {
    /// Spares the server's log a complaint.
    fn drop(&mut self) {
        if self.output.is_empty() {
            frontend::terminate(&mut self.output);
            let _ = self.socket.write(&self.output);
        }
    }
}

/// The tag and length of the message that `input` begins with, once all of it is there.
fn complete_message(input: &[u8]) -> Result<Option<(u8, usize)>> {
    let Some(header) = Header::parse(input).map_err(protocol)? else {
        return Ok(None);
    };
    let length = header.len() as usize + 1;
    if length > MAX_MESSAGE_BYTES {
        return Err(protocol("a message of over 1 GiB"));
    }
    Ok((length <= input.len()).then_some((header.tag(), length)))
}

/// As PostgreSQL writes a `pg_lsn`.
pub(crate) fn lsn(CommitLsn(position): CommitLsn) -> String {
    format!("{:X}/{:X}", position >> 32, position as u32)
}

type PutResult = Result<IsNull, Box<dyn std::error::Error + Sync + Send>>;

fn put_value(value: &Option<&[u8]>, buffer: &mut BytesMut) -> PutResult {
    buffer.extend_from_slice(value.unwrap_or_default());
    Ok(value.map_or(IsNull::Yes, |_| IsNull::No))
}

fn put_parameter(parameter: &Parameter<'_>, buffer: &mut BytesMut) -> PutResult {
    let (values, element) = match parameter {
        Parameter::Value(value) => return put_value(value, buffer),
        Parameter::Array(values) => (values, TEXT_OID),
        Parameter::Bytes(values) => (values, BYTEA_OID),
    };
    let dimension = ArrayDimension {
        len: values.len().try_into()?,
        lower_bound: 1,
    };
    array_to_sql([dimension], element, values, put_value, buffer)?;
    Ok(IsNull::No)
}

fn row(body: &DataRowBody) -> Result<Row> {
    let value = |range: Option<_>| Ok(range.map(|range| body.buffer_bytes().slice(range)));
    body.ranges().map(value).collect().map_err(protocol)
}

/// The detail is left out, because it may quote a row.
fn server_error(body: &ErrorResponseBody) -> Error {
    let field = |kind| {
        let found = body
            .fields()
            .find(|field| Ok(field.type_() == kind))
            .ok()??;
        Some(String::from_utf8_lossy(found.value_bytes()).replace(char::is_control, " "))
    };
    let hint = field(b'H').map(|hint| format!(" ({hint})"));
    Error::Server {
        code: field(b'C').unwrap_or_default(),
        message: field(b'M').unwrap_or_default() + &hint.unwrap_or_default(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_length_is_waited_for_up_to_the_limit_and_refused_past_it(
            within in 5..MAX_MESSAGE_BYTES as u32,
            past in MAX_MESSAGE_BYTES as u32..,
        ) {
            let look = |length: u32| complete_message(&[&b"d"[..], &length.to_be_bytes()].concat()).ok();
            prop_assert_eq!((look(4), look(within), look(past)), (Some(Some((b'd', 5))), Some(None), None));
        }
    }
}
