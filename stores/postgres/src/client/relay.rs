//! Lends a connection to `pg_dump`, and keeps that from holding locks.
//!
//! `pg_dump` locks every table for as long as it runs. That keeps a migration waiting, fails if a table is
//! dropped just then, and can take all the room that a server has for locks. twinlog has no use for those
//! locks, since the journal tells it what has changed meanwhile. So the program talks to this relay, which
//! passes on all but its `LOCK` statements. It thereby needs no password or certificate either.

use std::io::{self, BufWriter, Read, Write};
use std::os::unix::net::UnixStream;

use bytes::BufMut;
use postgres_protocol::message::frontend;

use super::{Connection, complete_message};
use crate::error::{code, protocol};
use crate::{Error, Result};

/// What libpq expects to be told as it connects.
const REPORTED: &str = "SELECT json_build_array(name, current_setting(name)) FROM unnest(ARRAY[\
    'server_version', 'server_encoding', 'client_encoding', 'standard_conforming_strings', 'is_superuser']) AS name";
/// The functions that print a definition lock what it names. The wait is under the usual deadlock_timeout,
/// so that a migration is never the one to fail.
const BEFORE_PRINTING: &str = "SAVEPOINT printing; SET LOCAL lock_timeout = '500ms'";
const AFTER_PRINTING: &str = "ROLLBACK TO printing; RELEASE printing";
const IN_TRANSACTION: u8 = b'T';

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
    (tag == *b"Q").then(|| read_body(program).ok())?
}

fn contains(text: &[u8], word: &[u8]) -> bool {
    text.windows(word.len()).any(|window| window == word)
}

impl Connection {
    /// Serves the program until it ends. It fails with `LOCK_NOT_AVAILABLE` if a table's lock was in its way.
    pub(crate) fn relay(mut self, mut program: UnixStream) -> Result<()> {
        let mut greeting = Vec::new();
        put_message(&mut greeting, b'R', &[0; 4]);
        for (name, value) in self.list::<(String, String)>(REPORTED)? {
            put_message(&mut greeting, b'S', format!("{name}\0{value}\0").as_bytes());
        }
        put_message(&mut greeting, b'Z', b"I");
        let greeted = read_body(&mut program).and_then(|_| program.write_all(&greeting));
        greeted.map_err(protocol)?;

        let mut status = b'I';
        while let Some(query) = next_query(&mut program) {
            let prints = status == IN_TRANSACTION
                && (query.starts_with(b"EXECUTE ") || contains(&query, b"pg_get_"));
            let mut message = Vec::new();
            if query.starts_with(b"LOCK TABLE ") {
                put_message(&mut message, b'C', b"LOCK TABLE\0");
                put_message(&mut message, b'Z', &[status]);
                program.write_all(&message).map_err(protocol)?;
                continue;
            }
            put_message(&mut message, b'Q', &query);
            if prints {
                frontend::query(BEFORE_PRINTING, &mut self.output).map_err(protocol)?;
            }
            self.output.extend_from_slice(&message);
            if prints {
                frontend::query(AFTER_PRINTING, &mut self.output).map_err(protocol)?;
            }
            self.flush()?;
            if prints {
                self.pass_answer(io::sink())?;
            }
            status = self.pass_answer(BufWriter::new(&program))?;
            if prints {
                self.pass_answer(io::sink())?;
            }
        }
        Ok(())
    }

    /// Returns the status of the transaction after it.
    fn pass_answer(&mut self, mut to: impl Write) -> Result<u8> {
        loop {
            let Some((tag, length)) = complete_message(&self.input)? else {
                self.fill()?;
                continue;
            };
            let message = self.input.split_to(length);
            let locked = format!("\0C{}\0", code::LOCK_NOT_AVAILABLE);
            if tag == b'E' && contains(&message, locked.as_bytes()) {
                return Err(Error::Server {
                    code: code::LOCK_NOT_AVAILABLE.into(),
                    message: "a table is locked".into(),
                });
            }
            to.write_all(&message).map_err(protocol)?;
            if tag == b'Z' {
                to.flush().map_err(protocol)?;
                return Ok(message[length - 1]);
            }
        }
    }
}
