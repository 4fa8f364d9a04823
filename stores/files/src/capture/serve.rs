//! The primary's half of a resync or an audit. The application keeps writing throughout.

use std::io;
use std::time::Duration;

use twinlog_journal::{Appender, Body, Mark, ObjectId, Sequence};
use twinlog_replicator::{Channel, CopySpan, Error, GroupIndex};

use super::tree::Tree;
use crate::blocks::Blocks;
use crate::change::{Kind, Link};
use crate::copy::{Batches, Goal, Listed, Piece, Round, Want, receive_each, send_all};
use crate::disk::Handle;

const POLL: Duration = Duration::from_millis(10);
/// A rough size of one item, apart from any data.
const ITEM_BYTES: usize = 128;
const CHILDREN_AT_ONCE: usize = 1024;

pub(super) fn serve_copy(
    tree: &Tree,
    group: GroupIndex,
    channel: &mut Channel,
) -> Result<CopySpan, Error> {
    let position: Sequence = channel.receive()?;
    let (as_of, listing) = loop {
        match listing(tree, group) {
            Some(listed) => break listed,
            None => channel.idle(POLL)?,
        }
    };
    let appender = tree.journals.of(group);
    until_durable(appender, as_of, channel)?;
    let unexplained = tree.state.lock().findings.after(group, position);
    channel.send(&unexplained)?;
    let mut batches = Batches::new(channel);
    for listed in listing {
        batches.push(listed, ITEM_BYTES)?;
    }
    batches.finish()?;

    // An id alone proves nothing, since a crash can have it given out again.
    let mut left = Vec::new();
    receive_each(channel, |(id, link): (ObjectId, Link)| {
        let catalog = &tree.state.lock().catalog;
        left.extend(
            catalog
                .get(id)
                .filter(|object| object.links.contains(&link))
                .map(|_| id),
        );
        Ok(())
    })?;
    send_all(channel, left)?;
    crate::memory::give_back();
    serve_rounds(tree, group, channel)?;
    if tree.journals.takes_snapshots {
        return Ok(CopySpan { as_of, end: as_of });
    }
    // Every change that the copy may have seen is journaled before this.
    let end = {
        tree.wait_for_edits();
        let _no_change_half_done = tree.names.write();
        appender.append(Body::Mark(Mark::Barrier))
    };
    until_durable(appender, end, channel)?;
    Ok(CopySpan { as_of, end })
}

/// No number leaves this node while a crash could still have it given out again.
fn until_durable(appender: &Appender, entry: Sequence, channel: &Channel) -> Result<(), Error> {
    while !appender.wait_durable(entry, POLL) {
        channel.require_open()?;
    }
    Ok(())
}

/// Names come from the catalog as of one entry, since a walk would miss what moves under it.
/// `None` during a survey.
fn listing(tree: &Tree, group: GroupIndex) -> Option<(Sequence, Vec<Listed>)> {
    let _no_change_half_done = tree.names.write();
    let mut state = tree.state.lock();
    if !state.is_surveying() && state.catalog.contradicts_itself() {
        state.begin_survey();
    }
    if state.is_surveying() {
        return None;
    }
    let mut listing = Vec::new();
    for (id, object) in state
        .catalog
        .iter()
        .filter(|(_, object)| object.membership.known_to().has(group))
    {
        let kind = object.kind;
        let version = object.version;
        let mtime = object.mtime;
        let is_carried = object.membership.carrier() == Some(group);
        let links = object.links.iter().cloned().map(Some);
        let links = links.chain(object.links.is_empty().then_some(None));
        listing.extend(links.map(|link| Listed {
            id,
            kind,
            version,
            mtime,
            is_carried,
            link,
        }));
    }
    Some((
        tree.journals.of(group).append(Body::Mark(Mark::Barrier)),
        listing,
    ))
}

pub(super) fn serve_rounds(
    tree: &Tree,
    group: GroupIndex,
    channel: &mut Channel,
) -> Result<(), Error> {
    let appender = tree.journals.of(group);
    loop {
        let Round { goal, wants } = channel.receive()?;
        if wants.is_empty() {
            return Ok(());
        }
        let as_of = appender.written();
        let mut sender = Sender {
            tree,
            group,
            goal,
            batches: Batches::new(channel),
        };
        let compared = wants.iter().filter(|want| want.blocks.is_some());
        for (handle, _) in compared.filter_map(|want| tree.open_named(want.id).ok()) {
            handle.expect_reading();
        }
        for want in &wants {
            match sender.send(want)? {
                // Deleted, which the journal says; or moved unseen, which has just caused a gap mark.
                Err(error) if error.kind() == io::ErrorKind::StaleNetworkFileHandle => {}
                Err(error) => sender.batches.push(
                    Piece::Failed(want.id, format!("the primary cannot read it ({error})")),
                    ITEM_BYTES,
                )?,
                Ok(()) => {}
            }
        }
        sender.batches.finish()?;
        let end = {
            tree.wait_for_edits();
            let _no_change_half_done = tree.names.write();
            appender.written()
        };
        until_durable(appender, end, channel)?;
        channel.send(&CopySpan { as_of, end })?;
    }
}

struct Sender<'a> {
    tree: &'a Tree,
    group: GroupIndex,
    goal: Goal,
    batches: Batches<'a, Piece>,
}

/// The outer error is the link's, and the inner one the object's.
type Sent = Result<io::Result<()>, Error>;

impl Sender<'_> {
    fn send(&mut self, want: &Want) -> Sent {
        let tree = self.tree;
        let id = want.id;
        let read = || {
            let (handle, stat) = tree.open_named(id)?;
            let is_listed = stat.kind == Kind::Directory && self.goal == Goal::Audit;
            let children = if is_listed {
                self.children(id, &handle)?
            } else {
                Vec::new()
            };
            io::Result::Ok((handle.describe(&stat)?, children, stat, handle))
        };
        let (description, children, stat, handle) = match read() {
            Ok(found) => found,
            Err(error) => return Ok(Err(error)),
        };
        let xattrs = description
            .xattrs
            .iter()
            .map(|(name, value)| name.len() + value.len());
        let bytes = ITEM_BYTES + xattrs.sum::<usize>() + description.target.len();
        self.batches.push(Piece::Begin(id, description), bytes)?;
        for some in children.chunks(CHILDREN_AT_ONCE) {
            self.batches
                .push(Piece::Children(some.to_vec()), size_of_val(some))?;
        }
        // What lies past this size was written later, and comes with the journal.
        let size = stat.size;
        if stat.kind == Kind::File
            && let Err(error) = self.send_content(&handle, size, want.blocks.as_ref())?
        {
            return Ok(Err(error));
        }
        let steady = {
            let _no_write_half_done = tree.lock_object(id);
            // Only snapshots go by the disk, and not by the journal.
            let now = if tree.journals.takes_snapshots {
                handle.stat()
            } else {
                Ok(stat)
            };
            now.is_ok_and(|now| tree.state.lock().is_steady(id, &now, want.version))
        };
        self.batches.push(Piece::End { size, steady }, 0).map(Ok)
    }

    /// A name that the catalog lacks begins a survey.
    fn children(&self, parent: ObjectId, directory: &Handle) -> io::Result<Vec<ObjectId>> {
        let tree = self.tree;
        let mut children = Vec::new();
        if tree.journals.takes_snapshots {
            return Ok(children);
        }
        for names in directory.names()?.chunks(CHILDREN_AT_ONCE / 8) {
            let _no_change_half_done = tree.names.write();
            for name in names.iter().cloned() {
                match tree.find(directory, &Link { parent, name }) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    node => children.push(node?.id),
                }
            }
        }
        let catalog = &tree.state.lock().catalog;
        children.retain(|&id| catalog.membership(id).carrier() == Some(self.group));
        Ok(children)
    }

    fn send_content(&mut self, file: &Handle, size: u64, theirs: Option<&Blocks>) -> Sent {
        let mut shared = Vec::new();
        if let Some(theirs) = theirs {
            // The rate is for what a copy sends, and for what an audit reads.
            let pace = |bytes| {
                self.batches
                    .pace(if self.goal == Goal::Copy { 0 } else { bytes })
            };
            match Blocks::read(file, theirs.size(), self.goal.holes(), pace)? {
                Ok(ours) if self.goal == Goal::Audit => {
                    let bytes = ITEM_BYTES + ours.len() * size_of::<u128>();
                    return self.batches.push(Piece::Digests(ours), bytes).map(Ok);
                }
                Ok(ours) => shared = ours.shared_with(theirs),
                Err(error) => return Ok(Err(error)),
            }
        } else if self.goal == Goal::Audit {
            return Ok(Ok(()));
        }
        let mut offset = 0;
        for same in shared.into_iter().chain(std::iter::once(size..size)) {
            for piece in file.pieces(offset..same.start.min(size)) {
                let (offset, data) = match piece {
                    Ok(piece) => piece,
                    Err(error) => return Ok(Err(error)),
                };
                let bytes = ITEM_BYTES + data.len();
                self.batches.push(
                    Piece::Data {
                        offset,
                        data: data.into(),
                    },
                    bytes,
                )?;
            }
            offset = same.end;
            if !same.is_empty() {
                self.batches.push(Piece::Same(same), ITEM_BYTES)?;
            }
        }
        Ok(Ok(()))
    }
}
