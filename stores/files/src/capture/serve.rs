//! The primary's half of a resync. The application keeps writing throughout.

use std::io;
use std::time::Duration;

use twinlog_journal::{Body, Mark, ObjectId, Sequence};
use twinlog_replicator::{Channel, CopySpan, Error};

use super::tree::Tree;
use crate::change::Kind;
use crate::copy::{Batches, Listed, Piece, receive_each};
use crate::error::Context;

const POLL: Duration = Duration::from_millis(10);
/// A rough size of one item, apart from any data.
const ITEM_BYTES: usize = 128;

pub(super) fn serve_copy(tree: &Tree, channel: &mut Channel) -> Result<CopySpan, Error> {
    let (as_of, listing) = loop {
        match listing(tree) {
            Some(listed) => break listed,
            None => channel.idle(POLL)?,
        }
    };
    // No version leaves this node while its number could still be given out again.
    while !tree.appender.wait_durable(as_of, POLL) {
        channel.idle(POLL)?;
    }
    let mut batches = Batches::new(channel);
    for listed in listing {
        batches.push(listed, ITEM_BYTES)?;
    }
    batches.finish()?;

    let mut wanted: Vec<ObjectId> = Vec::new();
    receive_each(channel, |id| {
        wanted.push(id);
        Ok(())
    })?;
    let mut batches = Batches::new(channel);
    for id in wanted {
        send_object(tree, id, as_of, &mut batches)?;
    }
    batches.finish()?;

    // Every change that the copy may have seen is journaled before this.
    let _no_change_half_done = tree.names.write();
    let end = tree.appender.append(Body::Mark(Mark::Barrier));
    Ok(CopySpan { as_of, end })
}

/// Names come from the catalog as of one entry, since a walk would miss what moves under it.
/// `None` during a survey.
fn listing(tree: &Tree) -> Option<(Sequence, Vec<Listed>)> {
    let _names = tree.names.read();
    let mut state = tree.state.lock();
    if !state.is_surveying() && state.catalog.contradicts_itself() {
        state.begin_survey();
    }
    if state.is_surveying() {
        return None;
    }
    let mut listing = Vec::with_capacity(state.catalog.len());
    for (id, object) in state.catalog.iter() {
        let (kind, version, mtime) = (object.kind, object.version, object.mtime);
        let links = object.links.iter().cloned().map(Some);
        let links = links.chain(object.links.is_empty().then_some(None));
        listing.extend(links.map(|link| Listed {
            id,
            kind,
            version,
            mtime,
            link,
        }));
    }
    Some((tree.appender.append(Body::Mark(Mark::Barrier)), listing))
}

fn send_object(
    tree: &Tree,
    id: ObjectId,
    as_of: Sequence,
    batches: &mut Batches<'_, Piece>,
) -> Result<(), Error> {
    let path = || tree.path(id);
    let handle = match tree.open(id) {
        // Deleted, which the journal says; or moved unseen, which has just caused a gap mark.
        Err(error) if error.kind() == io::ErrorKind::StaleNetworkFileHandle => return Ok(()),
        other => other.with_path("open", path)?,
    };
    let stat = handle.stat().with_path("read", path)?;
    let description = handle.describe(&stat).with_path("read", path)?;
    let xattrs = description.xattrs.iter();
    let bytes = xattrs
        .map(|(name, value)| name.len() + value.len())
        .sum::<usize>();
    let bytes = ITEM_BYTES + bytes + description.target.len();
    batches.push(Piece::Begin(id, description), bytes)?;
    if stat.kind != Kind::File {
        return Ok(());
    }

    // What lies past this size was written later, and comes with the journal.
    let size = stat.size;
    for piece in handle.pieces(size) {
        let (offset, data) = piece.with_path("read", path)?;
        let bytes = ITEM_BYTES + data.len();
        batches.push(
            Piece::Data {
                offset,
                data: data.into(),
            },
            bytes,
        )?;
    }
    let steady = {
        let _no_write_half_done = tree.lock_object(id);
        let state = tree.state.lock();
        state.is_protected()
            && state
                .catalog
                .get(id)
                .is_some_and(|now| now.version <= as_of)
    };
    batches.push(Piece::End { size, steady }, 0)
}
