//! Asks the primary how some objects look there, and notes which of their bytes differ.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use twinlog_journal::{ObjectId, Sequence};
use twinlog_replicator::{Channel, CopySpan, Error};

use crate::apply::touches::Ranges;
use crate::change::{Description, Kind};
use crate::dialogue::blocks::{Blocks, Fault, Holes};
use crate::dialogue::{Goal, Piece, Round, Want, receive_pieces};
use crate::disk::{Handle, Stat};

/// An object on this backup, as the comparison began.
pub(super) struct Ours {
    pub(super) version: Sequence,
    pub(super) handle: Arc<Handle>,
    pub(super) stat: Stat,
    pub(super) description: Description,
    /// It is a directory with extraneous files, which explain its modification time.
    pub(super) has_extraneous: bool,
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
    // Objects with close ids tend to share open directories.
    let mut unasked: Vec<_> = ours.iter().collect();
    unasked.sort_unstable_by_key(|&(id, _)| std::cmp::Reverse(id));
    let mut answers = Answers::new();
    let mut end = Sequence::NONE;
    loop {
        let want = |(&id, Ours { version, stat, .. }): (_, &Ours)| Want {
            id,
            version: *version,
            blocks: (stat.kind == Kind::File).then(|| Blocks::unread(stat.size)),
        };
        let Some(mut round) = Round::gather(goal, || Ok(unasked.pop().map(want)))? else {
            return Ok((answers, end));
        };
        // A plain audit needs no digests from here, so both nodes read at the same time.
        if goal == Goal::Audit {
            round.send(channel)?;
        }
        let compared = round.wants.iter().filter(|want| want.blocks.is_some());
        compared.for_each(|want| ours[&want.id].handle.expect_reading());
        for Want { id, blocks, .. } in &mut round.wants {
            let Some(blocks) = blocks else { continue };
            let pace = |bytes| channel.pace(bytes);
            match Blocks::read(&ours[id].handle, blocks.size(), Holes::AsZeros, pace) {
                Ok(read) => *blocks = read,
                Err(Fault::Object(error)) => drop(answers.insert(*id, Err(unreadable(&error)))),
                Err(Fault::Dialogue(error)) => return Err(error),
            }
        }
        if goal != Goal::Audit {
            round.send(channel)?;
        }
        end = receive_answers(channel, &round, ours, &mut answers)?.end;
    }
}

pub(super) fn unreadable(error: &io::Error) -> String {
    format!("it cannot be read on the backup ({error})")
}

fn receive_answers(
    channel: &mut Channel,
    round: &Round,
    ours: &HashMap<ObjectId, Ours>,
    answers: &mut Answers,
) -> Result<CopySpan, Error> {
    let wants = round.wants.iter();
    let own_blocks: HashMap<_, _> = wants.map(|want| (want.id, &want.blocks)).collect();
    let mut current: Option<(ObjectId, &Ours, Theirs)> = None;
    receive_pieces(channel, |piece| {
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
                let own = own_blocks.get(&id).and_then(|own| own.as_ref());
                let own = own.ok_or_else(Channel::unexpected)?;
                for same in own.shared_with(&digests) {
                    theirs.pass(same, ours, round.goal);
                }
                current = Some((id, ours, theirs));
            }
            (piece, Some((id, ours, mut theirs))) => {
                let is_last = matches!(piece, Piece::End { .. });
                theirs.take(piece, ours, round.goal);
                if is_last {
                    // A failure to read our own copy stands.
                    answers.entry(id).or_insert(Ok(theirs));
                } else {
                    current = Some((id, ours, theirs));
                }
            }
            _ => return Err(Channel::unexpected()),
        }
        Ok(())
    })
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
