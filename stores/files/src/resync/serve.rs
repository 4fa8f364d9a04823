//! The primary's half of a resync or an audit. The application keeps writing throughout.
//!
//! No entry number is sent before the journal is durable up to it. Each span ends after every change that
//! the data sent may hold, so replaying the span makes the copy exact.

use std::cell::LazyCell;
use std::io;
use std::time::Duration;

use twinlog_journal::{Appender, Body, Mark, ObjectId, Sequence};
use twinlog_replicator::{CaptureMode, Channel, CopySpan, Error, GroupIndex};

use crate::capture::tree::CapturedTree;
use crate::change::Kind;
use crate::dialogue::blocks::{Blocks, Fault};
use crate::dialogue::listing::{ListedName, NameDigests, indices};
use crate::dialogue::{Batches, FromBackup, FromPrimary, Goal, ITEM_BYTES, Piece, Round, Want};
use crate::disk::Handle;

const POLL: Duration = Duration::from_millis(10);
const CHILDREN_AT_ONCE: usize = 1024;

/// Serves a copy of the whole tree. `is_accepted` if the operator has accepted the directory as it is.
pub(crate) fn serve_copy(
    tree: &CapturedTree,
    group: GroupIndex,
    is_accepted: bool,
    channel: &mut Channel,
) -> Result<CopySpan, Error> {
    let FromBackup::Position(position) = channel.receive()? else {
        return Err(Channel::unexpected());
    };
    let (as_of, listing) = loop {
        match listing(tree, group) {
            Some(listed) => break listed,
            None => channel.idle(POLL)?,
        }
    };
    let appender = tree.journals.of(group);
    until_durable(appender, as_of, channel)?;
    let unexplained = tree.state.lock().findings.after(group, position);
    send_differing(listing, channel)?;
    channel.send(&FromPrimary::ListingEnd {
        is_accepted,
        unexplained,
    })?;
    answer_unlisted(tree, channel)?;
    twinlog_replicator::memory::give_back();
    serve_rounds(tree, group, channel)?;
    if !tree.journals.mode.journals_changes() {
        return Ok(CopySpan { as_of, end: as_of });
    }
    // Every change that the copy may have seen is journaled before this.
    let end = tree.between_changes(|| appender.append(Body::Mark(Mark::Barrier)));
    until_durable(appender, end, channel)?;
    Ok(CopySpan { as_of, end })
}

/// Helps the backup find where its catalog differs, and sends those parts of the listing.
fn send_differing(mut listing: Vec<ListedName>, channel: &mut Channel) -> Result<(), Error> {
    listing.sort_unstable_by_key(|name| name.id);
    // A first copy has nothing to compare.
    let digests = LazyCell::new(|| NameDigests::new(&listing));
    let mut wanted = Vec::new();
    loop {
        match channel.receive()? {
            FromBackup::Compare(ranges) => {
                let differing = ranges
                    .iter()
                    .map(|(range, theirs)| digests.of(range) != *theirs);
                channel.send(&FromPrimary::Differing(differing.collect()))?;
            }
            FromBackup::List(ranges) => wanted.extend(ranges),
            FromBackup::ListEnd => break,
            _ => return Err(Channel::unexpected()),
        }
    }
    let within = |range| &listing[indices(&listing, |name| name.id, range)];
    Batches::new(channel, FromPrimary::Listing).send_all(wanted.iter().flat_map(within).cloned())
}

/// Tells the backup which of its unlisted objects still exist, so that it keeps those.
fn answer_unlisted(tree: &CapturedTree, channel: &mut Channel) -> Result<(), Error> {
    let mut surviving = Vec::new();
    loop {
        let batch = match channel.receive()? {
            FromBackup::Unlisted(batch) => batch,
            FromBackup::UnlistedEnd => break,
            _ => return Err(Channel::unexpected()),
        };
        for (id, link) in batch {
            // An id alone proves nothing, since a crash can have it given out again.
            if tree.state.lock().catalog.links(id).contains(&link) {
                surviving.push(id);
            }
        }
    }
    Batches::new(channel, FromPrimary::Surviving).send_all(surviving)?;
    channel.send(&FromPrimary::SurvivingEnd)
}

/// No number leaves this node while a crash could still have it given out again.
fn until_durable(appender: &Appender, entry: Sequence, channel: &Channel) -> Result<(), Error> {
    while !appender.wait_durable(entry, POLL) {
        channel.require_open()?;
    }
    Ok(())
}

/// Names come from the catalog as of one entry, since a walk would miss what moves under it.
/// `None` during a rescan.
fn listing(tree: &CapturedTree, group: GroupIndex) -> Option<(Sequence, Vec<ListedName>)> {
    let _no_change_half_done = tree.names.write();
    let mut state = tree.state.lock();
    if !state.is_rescanning() && state.catalog.contradicts_itself() {
        state.begin_rescan();
    }
    if state.is_rescanning() {
        return None;
    }
    let mut listing = Vec::new();
    for (id, object) in state.catalog.iter() {
        if object.membership.known_to().has(group) {
            let is_carried = object.membership.carrier() == Some(group);
            listing.extend(ListedName::all_of(id, object, is_carried));
        }
    }
    let as_of = tree.journals.of(group).append(Body::Mark(Mark::Barrier));
    Some((as_of, listing))
}

/// Answers rounds until the backup is done, or has gone.
pub(crate) fn serve_rounds(
    tree: &CapturedTree,
    group: GroupIndex,
    channel: &mut Channel,
) -> Result<(), Error> {
    let appender = tree.journals.of(group);
    loop {
        let Round { goal, wants } = match channel.receive()? {
            FromBackup::Round(round) => round.into_owned(),
            FromBackup::Measure(ids) => {
                let sizes = ids.into_iter().map(|id| tree.size(id).unwrap_or(0));
                channel.send(&FromPrimary::Sizes(sizes.collect()))?;
                continue;
            }
            FromBackup::Done => return Ok(()),
            _ => return Err(Channel::unexpected()),
        };
        let as_of = appender.written();
        let mut sender = PieceSender {
            tree,
            group,
            goal,
            batches: Batches::new(channel, FromPrimary::Pieces),
        };
        let compared = wants.iter().filter(|want| want.blocks.is_some());
        for (handle, _) in compared.filter_map(|want| tree.open_named(want.id).ok()) {
            handle.expect_reading();
        }
        for want in &wants {
            match sender.send(want) {
                Ok(()) => {}
                Err(Fault::Dialogue(error)) => return Err(error),
                // Deleted, which the journal says; or moved unseen, which has just caused a gap mark.
                Err(Fault::Object(error))
                    if error.kind() == io::ErrorKind::StaleNetworkFileHandle => {}
                Err(Fault::Object(error)) => {
                    let failed =
                        Piece::Failed(want.id, format!("the primary cannot read it ({error})"));
                    sender.batches.push(failed, ITEM_BYTES)?;
                }
            }
        }
        sender.batches.flush()?;
        let end = tree.between_changes(|| appender.written());
        until_durable(appender, end, channel)?;
        channel.send(&FromPrimary::RoundEnd(CopySpan { as_of, end }))?;
    }
}

struct PieceSender<'a> {
    tree: &'a CapturedTree,
    group: GroupIndex,
    goal: Goal,
    batches: Batches<'a, Piece, FromPrimary>,
}

impl PieceSender<'_> {
    fn send(&mut self, want: &Want) -> Result<(), Fault> {
        let tree = self.tree;
        let id = want.id;
        let (handle, stat) = tree.open_named(id)?;
        let children = match (stat.kind, self.goal) {
            (Kind::Directory, Goal::Audit) => self.children(id, &handle)?,
            _ => Vec::new(),
        };
        let description = handle.describe(&stat)?;
        let xattrs = description.xattrs.iter();
        let xattrs = xattrs.map(|(name, value)| name.len() + value.len());
        let bytes = ITEM_BYTES + xattrs.sum::<usize>() + description.target.len();
        self.batches.push(Piece::Begin(id, description), bytes)?;
        for some in children.chunks(CHILDREN_AT_ONCE) {
            self.batches
                .push(Piece::Children(some.to_vec()), size_of_val(some))?;
        }
        // What lies past this size was written later, and comes with the journal.
        let size = stat.size;
        if stat.kind == Kind::File {
            self.send_content(&handle, size, want.blocks.as_ref())?;
        }
        let steady = {
            let _no_write_half_done = tree.objects.lock(id);
            // Only snapshots go by the disk, and not by the journal.
            let now = match tree.journals.mode {
                CaptureMode::Journal => Ok(stat),
                CaptureMode::Snapshot { .. } => handle.stat(),
            };
            now.is_ok_and(|now| tree.state.lock().is_steady(id, &now, want.version))
        };
        Ok(self.batches.push(Piece::End { size, steady }, 0)?)
    }

    /// A name that the catalog lacks begins a rescan.
    fn children(&self, parent: ObjectId, directory: &Handle) -> io::Result<Vec<ObjectId>> {
        let tree = self.tree;
        let mut children = Vec::new();
        if !tree.journals.mode.journals_changes() {
            return Ok(children);
        }
        for links in directory.links(parent)?.chunks(CHILDREN_AT_ONCE / 8) {
            let _no_change_half_done = tree.names.write();
            for link in links {
                match tree.find(directory, link) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    node => children.push(node?.id),
                }
            }
        }
        let catalog = &tree.state.lock().catalog;
        children.retain(|&id| catalog.membership(id).carrier() == Some(self.group));
        Ok(children)
    }

    /// Sends digests for an audit. Otherwise it sends the data, less the blocks that the backup has.
    fn send_content(
        &mut self,
        file: &Handle,
        size: u64,
        theirs: Option<&Blocks>,
    ) -> Result<(), Fault> {
        let mut shared = Vec::new();
        if let Some(theirs) = theirs {
            // The rate is for what a copy sends, and for what an audit reads.
            let is_paced = self.goal != Goal::Copy;
            let pace = |bytes| self.batches.pace(if is_paced { bytes } else { 0 });
            let ours = Blocks::read(file, theirs.size(), self.goal.holes(), pace)?;
            if self.goal == Goal::Audit {
                let bytes = ITEM_BYTES + ours.len() * size_of::<u128>();
                return Ok(self.batches.push(Piece::Digests(ours), bytes)?);
            }
            shared = ours.shared_with(theirs);
        } else if self.goal == Goal::Audit {
            return Ok(());
        }
        let mut offset = 0;
        for same in shared.into_iter().chain(std::iter::once(size..size)) {
            for piece in file.pieces(offset..same.start.min(size)) {
                let (offset, data) = piece?;
                let bytes = ITEM_BYTES + data.len();
                let data = data.into();
                self.batches.push(Piece::Data { offset, data }, bytes)?;
            }
            offset = same.end;
            if !same.is_empty() {
                self.batches.push(Piece::Same(same), ITEM_BYTES)?;
            }
        }
        Ok(())
    }
}
