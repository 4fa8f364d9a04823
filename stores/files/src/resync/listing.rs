//! How a backup learns the primary's catalog. It takes from its own all that is the same in both.

use twinlog_journal::ObjectId;
use twinlog_replicator::{CaptureMode, Channel, DeleteGuard, Error, StoreKind};

use crate::apply::FileReplica;
use crate::apply::stage::StagedCopy;
use crate::catalog::membership::Membership;
use crate::catalog::{Catalog, DenseMap, Object};
use crate::change::{Kind, ROOT};
use crate::dialogue::listing::{ALL_IDS, IdRange, ListedName, NameDigests, indices};
use crate::dialogue::{Batches, FromBackup, FromPrimary, MOST_QUESTIONS, Unexplained};

/// Also learns what has become of the objects that the primary's catalog lacks. Fails if the guard forbids
/// deleting those.
pub(super) fn exchange_listings(
    replica: &FileReplica,
    channel: &mut Channel,
    guard: DeleteGuard,
) -> Result<StagedCopy, Error> {
    channel.send(&FromBackup::Position(replica.header.position))?;
    let old = &replica.tree.catalog;
    let ids = old.ids();
    let digests = NameDigests::new(own_names(old, &ids));
    let Comparison { same, differing } = compare(&digests, channel)?;
    Batches::new(channel, FromBackup::List).send_all(differing)?;
    channel.send(&FromBackup::ListEnd)?;

    let mut objects = DenseMap::default();
    let mut enter = |name: ListedName| {
        let membership = Membership::on_backup(name.is_carried);
        let new = Object::awaited(name.kind, name.version, name.mtime, membership);
        objects
            .entry(name.id)
            .or_insert(new)
            .links
            .extend(name.link);
    };
    for range in &same {
        own_names(old, &ids[indices(&ids, |&id| id, range)]).for_each(&mut enter);
    }
    let (is_accepted, unexplained) = loop {
        match channel.receive()? {
            FromPrimary::Listing(batch) => batch.into_iter().for_each(&mut enter),
            FromPrimary::ListingEnd {
                is_accepted,
                unexplained,
            } => break (is_accepted, unexplained),
            _ => return Err(Channel::unexpected()),
        }
    };
    objects.retain(|&id, object| (id == ROOT) == object.links.is_empty());
    let catalog = Catalog::from(objects);
    if catalog.kind(ROOT) != Some(Kind::Directory) {
        return Err(Channel::unexpected());
    }

    let left = surviving(old, &catalog, channel)?;
    if !is_accepted && !replica.header.is_rejoining {
        let after = catalog.len() + left.len();
        guard.check(StoreKind::Files, old.len() as u64, after as u64)?;
    }
    let unexplained = match replica.mode {
        CaptureMode::Journal => unexplained,
        // Replacing files is all that a snapshot does, so that is no reason to save them.
        CaptureMode::Snapshot { .. } => Unexplained::default(),
    };
    Ok(StagedCopy::new(catalog, left, unexplained, guard))
}

fn own_names(catalog: &Catalog, ids: &[ObjectId]) -> impl Iterator<Item = ListedName> {
    let objects = ids.iter().filter_map(|&id| Some((id, catalog.get(id)?)));
    objects.flat_map(|(id, object)| ListedName::all_of(id, object, object.membership.is_carried))
}

/// Together they cover every id once.
#[derive(Default)]
struct Comparison {
    same: Vec<IdRange>,
    differing: Vec<IdRange>,
}

fn compare(digests: &NameDigests, channel: &mut Channel) -> Result<Comparison, Error> {
    let mut found = Comparison::default();
    let mut unasked = Vec::new();
    let mut suspect = vec![ALL_IDS];
    loop {
        for range in suspect.drain(..) {
            match digests.split(&range) {
                Some(parts) => unasked.extend(parts),
                None => found.differing.push(range),
            }
        }
        if unasked.is_empty() {
            return Ok(found);
        }
        let asked = unasked.split_off(unasked.len().saturating_sub(MOST_QUESTIONS));
        let questions = asked.iter().map(|range| (range.clone(), digests.of(range)));
        channel.send(&FromBackup::Compare(questions.collect()))?;
        let answers = match channel.receive()? {
            FromPrimary::Differing(answers) if answers.len() == asked.len() => answers,
            _ => return Err(Channel::unexpected()),
        };
        for (range, differs) in asked.into_iter().zip(answers) {
            if differs {
                suspect.push(range);
            } else {
                found.same.push(range);
            }
        }
    }
}

/// The old objects that the new catalog lacks only because they have left the group.
fn surviving(old: &Catalog, new: &Catalog, channel: &mut Channel) -> Result<Vec<ObjectId>, Error> {
    let unlisted = old.iter().filter(|&(id, _)| new.get(id).is_none());
    let unlisted = unlisted.filter_map(|(id, object)| Some((id, object.links.first()?.clone())));
    Batches::new(channel, FromBackup::Unlisted).send_all(unlisted)?;
    channel.send(&FromBackup::UnlistedEnd)?;
    let mut left = Vec::new();
    loop {
        match channel.receive()? {
            FromPrimary::Surviving(batch) => left.extend(batch),
            FromPrimary::SurvivingEnd => return Ok(left),
            _ => return Err(Channel::unexpected()),
        }
    }
}
