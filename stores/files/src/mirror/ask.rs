//! Asks the primary how some objects look there, and notes which of their bytes differ.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use twinlog_journal::{ObjectId, Sequence};
use twinlog_replicator::{Channel, CopySpan, Error};

use super::watch::Ranges;
use crate::blocks::{Blocks, Holes};
use crate::change::{Description, Kind};
use crate::copy::{Goal, Piece, Round, Want, receive_each};
use crate::disk::{Handle, Stat};

/// An object on this backup, as the comparison began.
pub(super) struct Ours {
    pub(super) version: Sequence,
    pub(super) handle: Arc<Handle>,
    pub(super) stat: Stat,
    pub(super) description: Description,
    /// That explains its modification time.
    pub(super) has_strangers: bool,
}

/// What the primary has said of it.
pub(super) struct Theirs {
    pub(super) description: Description,
    pub(super) children: Vec<ObjectId>,
    pub(super) size: u64,
    pub(super) is_steady: bool,
    /// Whole blocks, or after a close look just the bytes.
    pub(super) differing: Ranges,
    /// All before this has been accounted for.
    offset: u64,
}

type Answers = HashMap<ObjectId, Result<Theirs, String>>;

/// Also returns the entry before which the primary read all of it.
pub(super) fn ask(
    channel: &mut Channel,
    goal: Goal,
    ours: &HashMap<ObjectId, Ours>,
) -> Result<(Answers, Sequence), Error> {
    // Neighbours have neighbouring ids, and share open directories.
    let mut unasked: Vec<_> = ours.iter().collect();
    unasked.sort_unstable_by_key(|&(id, _)| std::cmp::Reverse(id));
    let mut answers = Answers::new();
    let mut end = Sequence::NONE;
    loop {
        let mut round = Round::gather(goal, || {
            Ok(unasked.pop().map(|(&id, Ours { version, stat, .. })| Want {
                id,
                version: *version,
                blocks: (stat.kind == Kind::File).then(|| Blocks::unread(stat.size)),
            }))
        })?;
        if round.wants.is_empty() {
            return Ok((answers, end));
        }
        if goal == Goal::Audit {
            channel.send(&round)?;
        }
        let compared = round.wants.iter().filter(|want| want.blocks.is_some());
        compared.for_each(|want| ours[&want.id].handle.expect_reading());
        for Want { id, blocks, .. } in &mut round.wants {
            let Some(blocks) = blocks else { continue };
            match Blocks::read(&ours[id].handle, blocks.size(), Holes::AsZeros, |bytes| {
                channel.pace(bytes)
            })? {
                Ok(read) => *blocks = read,
                Err(error) => drop(answers.insert(
                    *id,
                    Err(format!("it cannot be read on the backup ({error})")),
                )),
            }
        }
        if goal != Goal::Audit {
            channel.send(&round)?;
        }
        let own_blocks = HashMap::<_, _>::from_iter(
            round
                .wants
                .into_iter()
                .filter_map(|want| Some((want.id, want.blocks?))),
        );
        let mut current: Option<(ObjectId, &Ours, Theirs)> = None;
        receive_each(channel, |piece| {
            match (piece, current.take()) {
                (Piece::Begin(id, description), None) => {
                    let theirs = Theirs {
                        description,
                        children: Vec::new(),
                        size: 0,
                        is_steady: false,
                        differing: Ranges::default(),
                        offset: 0,
                    };
                    current = Some((id, ours.get(&id).ok_or_else(Channel::unexpected)?, theirs));
                }
                (Piece::Failed(id, reason), _) => drop(answers.insert(id, Err(reason))),
                (Piece::Digests(digests), Some((id, ours, mut theirs))) => {
                    let own = own_blocks.get(&id).ok_or_else(Channel::unexpected)?;
                    own.shared_with(&digests)
                        .into_iter()
                        .for_each(|same| theirs.pass(same, ours, goal));
                    current = Some((id, ours, theirs));
                }
                (piece, Some((id, ours, mut theirs))) => {
                    let is_last = matches!(piece, Piece::End { .. });
                    theirs.take(piece, ours, goal);
                    if is_last {
                        drop(answers.entry(id).or_insert(Ok(theirs)))
                    } else {
                        current = Some((id, ours, theirs))
                    }
                }
                _ => return Err(Channel::unexpected()),
            }
            Ok(())
        })?;
        end = channel.receive::<CopySpan>()?.end;
    }
}

impl Theirs {
    fn take(&mut self, piece: Piece, ours: &Ours, goal: Goal) {
        match piece {
            Piece::Same(range) => self.pass(range, ours, goal),
            Piece::Data { offset, data } => {
                self.pass(offset..offset + data.len() as u64, ours, goal);
                let mut own = ours.handle.read(offset, data.len()).unwrap_or_default();
                own.resize(data.len(), 0);
                self.note_runs(offset, own.iter().zip(&data).map(|(own, sent)| own != sent));
            }
            Piece::Children(more) => self.children.extend(more),
            Piece::End { size, steady } => {
                self.size = size;
                self.is_steady = steady;
                if ours.stat.kind == Kind::File {
                    self.pass(size..size, ours, goal);
                }
            }
            Piece::Begin(..) | Piece::Digests(_) | Piece::Failed(..) => {}
        }
    }

    /// What lies before `next` differs, or with a close look is a hole on the primary.
    fn pass(&mut self, next: Range<u64>, ours: &Ours, goal: Goal) {
        let between = std::mem::replace(&mut self.offset, next.end)..next.start;
        if goal == Goal::Audit {
            return self.differing.add(between);
        }
        for piece in ours.handle.pieces(between.clone()) {
            match piece {
                Ok((offset, data)) => self.note_runs(offset, data.iter().map(|&byte| byte != 0)),
                Err(_) => return self.differing.add(between),
            }
        }
    }

    fn note_runs(&mut self, from: u64, differs: impl Iterator<Item = bool>) {
        let mut start = None;
        for (offset, differs) in (from..).zip(differs.chain([false])) {
            match start {
                None if differs => start = Some(offset),
                Some(first) if !differs => {
                    self.differing.add(first..offset);
                    start = None;
                }
                _ => {}
            }
        }
    }
}
