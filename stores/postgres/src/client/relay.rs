//! Lends a connection to `pg_dump`, and keeps that from holding locks.
//!
//! `pg_dump` locks every table for as long as it runs. That keeps a migration waiting, fails if a table is
//! dropped just then, and can take all the room that a server has for locks. twinlog has no use for those
//! locks, since the journal tells it what has changed meanwhile. So the program talks to this relay, which
//! passes on all but its `LOCK` statements. It thereby needs no password or certificate either.
//!
//! The program reads the catalogs as of its snapshot, but the functions that print a definition read them as
//! they are now. So the relay also keeps a relation that is dropped meanwhile from failing the whole dump.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::net::UnixStream;

use bytes::BufMut;
use postgres_protocol::message::backend::Message;

use super::{Connection, complete_message, joined, server_error};
use crate::error::protocol;
use crate::{Error, Result};

/// What libpq expects to be told as it connects.
const REPORTED: &str = "SELECT json_build_array(name, current_setting(name)) FROM unnest(ARRAY[\
    'server_version', 'server_encoding', 'client_encoding', 'standard_conforming_strings', 'is_superuser']) AS name";
/// The functions that print a definition lock what it names. The wait is under the usual deadlock_timeout,
/// so that a migration is never the one to fail.
const BEFORE_PRINTING: &str = "SAVEPOINT printing; SET LOCAL lock_timeout = '500ms'";
const AFTER_PRINTING: &str = "ROLLBACK TO printing; RELEASE printing";
const IN_TRANSACTION: u8 = b'T';
/// How the query for a view's definition begins. The program gives up if that is NULL.
const OF_VIEW: &[u8] = b"SELECT pg_catalog.pg_get_viewdef(";
/// How the query for the database's own properties begins.
const OF_DATABASE: &[u8] = b"SELECT tableoid, oid, datname,";
/// What a query about many tables has before and after their oids.
const AROUND_OIDS: [&[u8]; 2] = [b"unnest('{", b"}'::pg_catalog.oid[])"];

fn put_message(out: &mut Vec<u8>, tag: u8, body: &[u8]) {
    out.put_u8(tag);
    out.put_u32(body.len() as u32 + 4);
    out.put_slice(body);
}

fn read_body(program: &mut UnixStream) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    program.read_exact(&mut length)?;
    let mut body = Vec::new();
    let length = u32::from_be_bytes(length).saturating_sub(4);
    program.take(length.into()).read_to_end(&mut body)?;
    Ok(body)
}

/// `None` once the program has gone. How it has ended is its own to say.
fn next_query(program: &mut UnixStream) -> Option<Vec<u8>> {
    let mut tag = [0];
    program.read_exact(&mut tag).ok()?;
    let mut query = (tag == *b"Q").then(|| read_body(program).ok())??;
    query.pop_if(|last| *last == 0);
    Some(query)
}

fn find(text: &[u8], word: &[u8]) -> Option<usize> {
    text.windows(word.len()).position(|window| window == word)
}

fn place_of_oids(query: &[u8]) -> Option<Range<usize>> {
    let [before, after] = AROUND_OIDS;
    let start = find(query, before)? + before.len();
    Some(start..start + find(&query[start..], after)?)
}

impl Connection {
    /// Serves the program until it ends. It fails with `LOCK_NOT_AVAILABLE` if a table's lock was in its way.
    /// With an `alias`, the program takes that for the database's name.
    pub(crate) fn relay(mut self, mut program: UnixStream, alias: Option<&str>) -> Result<()> {
        let mut greeting = Vec::new();
        put_message(&mut greeting, b'R', &[0; 4]);
        for (name, value) in self.list::<(String, String)>(REPORTED)? {
            put_message(&mut greeting, b'S', format!("{name}\0{value}\0").as_bytes());
        }
        put_message(&mut greeting, b'Z', b"I");
        let greeted = read_body(&mut program).and_then(|_| program.write_all(&greeting));
        greeted.map_err(protocol)?;

        let mut status = b'I';
        while let Some(mut query) = next_query(&mut program) {
            if let Some((alias, rest)) = alias.zip(query.strip_prefix(OF_DATABASE)) {
                let start = format!(
                    "SELECT tableoid, oid, {}::name AS datname,",
                    super::literal(alias)
                );
                query = [start.as_bytes(), rest].concat();
            }
            let prints = query.starts_with(b"EXECUTE ") || find(&query, b"pg_get_").is_some();
            let mut answer = Vec::new();
            if query.starts_with(b"LOCK TABLE ") {
                put_message(&mut answer, b'C', b"LOCK TABLE\0");
                put_message(&mut answer, b'Z', &[status]);
            } else if query.starts_with(b"COPY ") {
                self.put_query(&query);
                answer = self.pass_rows(&mut program)?;
            } else if prints && status == IN_TRANSACTION {
                answer = self.print(query)?;
            } else {
                self.put_query(&query);
                answer = self.raw_answer()?;
            }
            status = answer.last().copied().unwrap_or(status);
            program.write_all(&answer).map_err(protocol)?;
        }
        Ok(())
    }

    /// Answers a query that prints definitions, and lets go of the locks which that takes.
    fn print(&mut self, mut query: Vec<u8>) -> Result<Vec<u8>> {
        if query.starts_with(OF_VIEW) {
            let start = b"SELECT coalesce(viewdef, 'SELECT;') AS viewdef FROM (";
            query = [start, &query[..], b") AS view"].concat();
        }
        loop {
            for part in [
                BEFORE_PRINTING.as_bytes(),
                &query,
                AFTER_PRINTING.as_bytes(),
            ] {
                self.put_query(part);
            }
            self.raw_answer()?;
            let answer = self.raw_answer();
            self.raw_answer()?;
            let is_stale = answer.as_ref().is_err_and(Error::is_rejection);
            let Some(place) = place_of_oids(&query).filter(|_| is_stale) else {
                return answer;
            };
            let asked = String::from_utf8_lossy(&query[place.clone()]).into_owned();
            let left: Vec<u32> = self.list(&format!(
                "SELECT id::bigint FROM unnest({}::oid[]) AS id WHERE id::regclass::text <> id::text",
                super::literal(&format!("{{{asked}}}"))
            ))?;
            let left = joined(left, ",");
            if left == asked {
                return answer;
            }
            query.splice(place, left.into_bytes());
        }
    }

    fn put_query(&mut self, query: &[u8]) {
        self.output.put_u8(b'Q');
        self.output.put_u32(query.len() as u32 + 5);
        self.output.put_slice(query);
        self.output.put_u8(0);
    }

    /// Passes the rows of a COPY on as they come. Returns the rest of its answer.
    fn pass_rows(&mut self, program: &mut UnixStream) -> Result<Vec<u8>> {
        self.flush()?;
        loop {
            if (self.interrupt)() {
                return Err(Error::Interrupted);
            }
            let mut ready = 0;
            while let Some((tag, length)) = complete_message(&self.input[ready..])? {
                if !matches!(tag, b'H' | b'd') {
                    program
                        .write_all(&self.input.split_to(ready))
                        .map_err(protocol)?;
                    return self.raw_answer();
                }
                ready += length;
            }
            program
                .write_all(&self.input.split_to(ready))
                .map_err(protocol)?;
            self.fill()?;
        }
    }

    /// All the messages of one answer, as they are. The last byte is the status of the transaction.
    fn raw_answer(&mut self) -> Result<Vec<u8>> {
        self.flush()?;
        let mut answer = Ok(Vec::new());
        loop {
            let Some((tag, length)) = complete_message(&self.input)? else {
                self.fill()?;
                continue;
            };
            let mut message = self.input.split_to(length);
            if tag == b'E'
                && let Some(Message::ErrorResponse(body)) =
                    Message::parse(&mut message).map_err(protocol)?
            {
                answer = Err(server_error(&body));
            }
            if let Ok(answer) = &mut answer {
                answer.extend_from_slice(&message);
            }
            if tag == b'Z' {
                return answer;
            }
        }
    }
}
