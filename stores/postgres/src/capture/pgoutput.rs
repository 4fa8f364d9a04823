//! The messages of the replication stream, with version 2 of the `pgoutput` plugin inside.

use bytes::{Buf, BufMut};
use twinlog_journal::{CommitLsn, ObjectId};

use crate::change::{Cell, Cells, TableChange};

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum StreamEvent<'a> {
    /// Every commit before `wal_end` has been sent.
    Keepalive {
        wal_end: CommitLsn,
        wants_reply: bool,
    },
    /// A transaction that has committed is sent in one piece.
    Begin {
        xid: u32,
    },
    /// A chunk of one that may still be open follows.
    StreamStart {
        xid: u32,
    },
    StreamStop,
    /// Without an id, it is of the transaction that has just begun.
    Commit {
        xid: Option<u32>,
        end: CommitLsn,
        /// Since 2000.
        microseconds: i64,
    },
    Abort {
        xid: u32,
        subtransaction: u32,
    },
    /// Within a chunk, it names its own subtransaction.
    Change {
        xid: Option<u32>,
        object: ObjectId,
        change: TableChange<'a>,
    },
    /// One with twinlog's prefix, within a transaction. Any role may have emitted it.
    Message {
        position: CommitLsn,
        content: &'a [u8],
    },
    Other,
}

/// Whether the server is to answer a status update at once, as the protocol encodes that.
pub(crate) enum Reply {
    Unwanted = 0,
    Wanted = 1,
}

/// Tells the server that its standby has all up to `position`.
pub(crate) fn status_update(position: CommitLsn, reply: Reply) -> Vec<u8> {
    let mut update = vec![b'r'];
    // Written, flushed and applied, then a time that the server only shows.
    for field in [position.0, position.0, position.0, 0] {
        update.put_u64(field);
    }
    update.put_u8(reply as u8);
    update
}

/// Where the server's WAL ends, as each message of a physical stream says.
pub(crate) fn wal_end(mut data: &[u8]) -> Option<CommitLsn> {
    if data.try_get_u8().ok()? == b'w' {
        let _start = take(&mut data, 8)?;
    }
    data.try_get_u64().ok().map(CommitLsn)
}

/// `None` if it is malformed.
pub(crate) fn parse(mut data: &[u8], in_chunk: bool) -> Option<StreamEvent<'_>> {
    let data = &mut data;
    if data.try_get_u8().ok()? == b'k' {
        let wal_end = CommitLsn(data.try_get_u64().ok()?);
        let _time = take(data, 8)?;
        let wants_reply = data.try_get_u8().ok()? != 0;
        return Some(StreamEvent::Keepalive {
            wal_end,
            wants_reply,
        });
    }
    let _positions_and_time = take(data, 24)?;
    let kind = data.try_get_u8().ok()?;
    let number = |data: &mut &[u8]| data.try_get_u32().ok();
    Some(match kind {
        b'B' => StreamEvent::Begin {
            xid: take(data, 16).and(number(data))?,
        },
        b'S' => StreamEvent::StreamStart { xid: number(data)? },
        b'E' => StreamEvent::StreamStop,
        b'A' => StreamEvent::Abort {
            xid: number(data)?,
            subtransaction: number(data)?,
        },
        b'C' | b'c' => {
            let xid = if kind == b'c' {
                Some(number(data)?)
            } else {
                None
            };
            let end = CommitLsn(take(data, 9).and(data.try_get_u64().ok())?);
            StreamEvent::Commit {
                xid,
                end,
                microseconds: data.try_get_i64().ok()?,
            }
        }
        b'I' | b'U' | b'D' | b'T' | b'M' => {
            let xid = if in_chunk { Some(number(data)?) } else { None };
            if kind == b'M' {
                return message(data);
            }
            let (object, change) = change(kind, data)?;
            StreamEvent::Change {
                xid,
                object,
                change,
            }
        }
        b'R' | b'Y' | b'O' => StreamEvent::Other,
        _ => return None,
    })
}

fn take<'a>(data: &mut &'a [u8], length: usize) -> Option<&'a [u8]> {
    data.split_off(..length)
}

fn object(data: &mut &[u8]) -> Option<ObjectId> {
    Some(ObjectId(data.try_get_u32().ok()?.into()))
}

fn change<'a>(kind: u8, data: &mut &'a [u8]) -> Option<(ObjectId, TableChange<'a>)> {
    if kind == b'T' {
        let count = data.try_get_u32().ok()?;
        let _options = take(data, 1)?;
        let tables = (0..count)
            .map(|_| object(data))
            .collect::<Option<Vec<_>>>()?;
        return Some((*tables.first()?, TableChange::Truncate(tables)));
    }
    let table = object(data)?;
    let first = row(data)?;
    let change = match kind {
        b'I' => TableChange::Insert(first),
        b'D' => TableChange::Delete(first),
        _ if data.is_empty() => TableChange::Update {
            old: None,
            new: first,
        },
        _ => TableChange::Update {
            old: Some(first),
            new: row(data)?,
        },
    };
    Some((table, change))
}

fn row<'a>(data: &mut &'a [u8]) -> Option<Cells<'a>> {
    let _which = take(data, 1)?;
    let count = data.try_get_u16().ok()?;
    let mut cells = Vec::with_capacity(count.into());
    for _ in 0..count {
        cells.push(match data.try_get_u8().ok()? {
            b'n' => Cell::Null,
            b'u' => Cell::Unchanged,
            // A value comes in binary only where its row is not journaled.
            b't' | b'b' => {
                let length = data.try_get_u32().ok()?;
                Cell::Text(take(data, length as usize)?)
            }
            _ => return None,
        });
    }
    Some(cells)
}

fn message<'a>(data: &mut &'a [u8]) -> Option<StreamEvent<'a>> {
    let is_transactional = data.try_get_u8().ok()? != 0;
    let position = CommitLsn(data.try_get_u64().ok()?);
    let content = data.strip_prefix(b"twinlog\0").filter(|_| is_transactional);
    let content = content.and_then(|content| content.get(4..));
    Some(
        content.map_or(StreamEvent::Other, |content| StreamEvent::Message {
            position,
            content,
        }),
    )
}

/// What must hold whatever the bytes: a change is no larger than its message, and is journaled as it is.
#[cfg(any(test, feature = "fuzz"))]
#[cfg_attr(not(feature = "fuzz"), expect(unreachable_pub))]
pub fn fuzz(data: &[u8]) {
    use twinlog_replicator::state_file::{decode, encode};
    for in_chunk in [false, true] {
        if let Some(StreamEvent::Change { change, .. }) = parse(data, in_chunk) {
            let payload = encode(&change);
            assert!(payload.len() <= 2 * data.len());
            assert_eq!(decode(&payload), Some(change));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn streamed(kind: u8, body: &[u8]) -> Vec<u8> {
        [&b"w"[..], &[0; 24], &[kind], body].concat()
    }

    proptest! {
            #[test]
            fn any_row_comes_back_and_no_part_of_it_parses(
                values: Vec<Option<Vec<u8>>>,
                boundary: prop::sample::Index,
            ) {
                let mut body = [&b"\0\0\0\x09N"[..], &(values.len() as u16).to_be_bytes()].concat();
                for value in &values {
                    body.extend(value.as_ref().map_or(b"n".into(), |text| {
                        [&b"t"[..], &(text.len() as u32).to_be_bytes(), text].concat()
                    }));
                }
                let cells = values.iter().map(|value| value.as_deref().map_or(Cell::Null, Cell::Text));
                let change = TableChange::Insert(cells.collect());
    let data = streamed(b'I', &body);
    let expected = StreamEvent::Change { xid: None, object: ObjectId(9), change };
                prop_assert_eq!(parse(&data, false), Some(expected));
                prop_assert_eq!(parse(&data[..boundary.index(data.len())], false), None);
            }

            #[test]
            fn any_bytes_are_refused_or_hold_no_more_than_was_sent(
                kind in prop::sample::select(&b"BSEACcIUDTMRYO"[..]),
                body in prop::collection::vec(prop::sample::select(&b"\0\0\0\0\x01\x02\xffntu"[..]), 0..60),
            ) {
                fuzz(&streamed(kind, &body));
            }
        }

    #[test]
    fn counts_and_lengths_that_the_message_cannot_hold_are_refused() {
        assert_eq!(
            parse(&streamed(b'T', b"\xff\xff\xff\xff\0\0\0\0\x09"), false),
            None
        );
        assert_eq!(parse(&streamed(b'I', b"\0\0\0\x09N\xff\xffn"), false), None);
        assert_eq!(
            parse(
                &streamed(b'I', b"\0\0\0\x09N\0\x01t\xff\xff\xff\xffa"),
                false
            ),
            None
        );
    }

    #[test]
    fn an_update_in_a_chunk_parses_and_no_part_of_it_does_as_the_same() {
        let body = b"U\0\0\0\x07\0\0\0\x09K\0\x01t\0\0\0\x01aN\0\x03nut\0\0\0\x02bc";
        let data = [&b"w"[..], &[0; 24], body].concat();
        let change = TableChange::Update {
            old: Some(vec![Cell::Text(b"a")]),
            new: vec![Cell::Null, Cell::Unchanged, Cell::Text(b"bc")],
        };
        let expected = Some(StreamEvent::Change {
            xid: Some(7),
            object: ObjectId(9),
            change,
        });
        assert_eq!(parse(&data, true), expected);
        for length in 0..data.len() {
            assert_ne!(parse(&data[..length], true), expected);
        }
    }
}
