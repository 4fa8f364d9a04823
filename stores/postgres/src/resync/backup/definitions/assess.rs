//! Judges which differences a round is to work on.
//!
//! A migration between the two dumps looks like a difference. So unless the primary was quiet, an object is
//! changed only once two rounds have seen the same, and never while statements are about it.

use std::collections::{BTreeSet, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use twinlog_journal::ObjectId;

use super::{Effort, Mender, synonyms_with};
use crate::Result;
use crate::apply::outdated::Migrated;
use crate::apply::unmade::Refusal;
use crate::catalog::Catalog;
use crate::dialogue::Schema;
use crate::schema::definitions::{Comparison, Definitions, ObjectDiff, Synonyms};

/// Both sides, as one round has them.
pub(crate) struct Sight<'a> {
    pub(crate) primary: &'a Schema,
    pub(crate) catalog: &'a Catalog,
    pub(crate) backup: &'a Definitions,
    pub(crate) is_quiet: bool,
    /// A table is locked on the primary, or another group has statements to replay.
    pub(crate) is_partial: bool,
    /// It is only for a lock that it is partial.
    pub(crate) lacks_only_locked: bool,
    /// Since this round began.
    pub(crate) migrated: &'a Migrated,
}

impl<'a> Sight<'a> {
    pub(super) fn comparison<'b>(
        &self,
        synonyms: &'b Synonyms,
        tablespaces: &'b BTreeSet<String>,
    ) -> Comparison<'a, 'b> {
        Comparison {
            primary: &self.primary.definitions,
            backup: self.backup,
            synonyms,
            tablespaces,
        }
    }
}

#[derive(Default)]
pub(crate) struct Assessment<'a> {
    /// What this round is to work on, each with whether it is certain to differ, and its difference's digest.
    pub(super) due: HashMap<&'a str, (bool, u64)>,
    /// The relations among the objects that differ.
    pub(crate) differing: BTreeSet<ObjectId>,
    /// Those of them that only a later round can judge.
    pub(crate) doubtful: BTreeSet<ObjectId>,
    pub(crate) has_doubts: bool,
    /// Something is due that has not been refused before.
    pub(crate) has_news: bool,
    /// The backup has statements that a repair would take back.
    pub(super) destroys: bool,
    /// A function or a text search object is due that the backup has, and may have computed stored values with.
    pub(super) alters_function: bool,
    pub(super) synonyms: Synonyms,
}

impl Mender<'_> {
    /// What a statement has changed since is no longer as the primary's dump had it.
    pub(crate) fn note_migrated(&mut self, migrated: &Migrated) {
        self.changed.retain(|_, relation| {
            !migrated.has_others && relation.is_none_or(|id| !migrated.relations.contains(&id))
        });
    }

    pub(crate) fn assess<'s>(&mut self, sight: &Sight<'s>) -> Result<Assessment<'s>> {
        self.note_migrated(sight.migrated);
        let mut synonyms = synonyms_with(&mut self.connection, &sight.primary.synonyms)?;
        let tablespaces = &self.tablespaces.clone();
        let differences =
            |synonyms: &Synonyms| sight.comparison(synonyms, tablespaces).differences();
        let mut found = differences(&synonyms);
        let changed = std::mem::take(&mut self.changed);
        let fresh: Vec<_> = found
            .iter()
            .filter(|it| changed.contains_key(it.object))
            .collect();
        let learnt = sight.comparison(&synonyms, tablespaces).rewordings(&fresh);
        if !learnt.is_empty() && !sight.is_partial {
            synonyms = synonyms_with(&mut self.connection, &learnt)?;
            found = differences(&synonyms);
        }

        let relations: HashMap<_, _> = (sight.primary.definitions.entries.iter())
            .filter_map(|entry| Some((&*entry.object, entry.facts.relation?)))
            .collect();
        let known = self.backup.unmade.lock().refusals().clone();
        let awaited =
            self.each_group(|group| group.view().awaiting_definitions().collect::<Vec<_>>());
        let awaited: BTreeSet<_> = awaited.into_iter().flatten().collect();
        let earlier = std::mem::take(&mut self.seen);
        let mut assessment = Assessment::default();
        self.refusals.clear();
        self.locked = None;
        for unlike in found {
            let ObjectDiff {
                object, backups, ..
            } = &unlike;
            let relation = relations.get(object).copied();
            assessment.differing.extend(relation);
            if relation.is_some_and(|id| sight.migrated.relations.contains(&id)) {
                continue;
            }
            let digest = BuildHasherDefault::<DefaultHasher>::default().hash_one(&unlike);
            self.seen.insert(digest);
            // A dump that leaves out a table may show others amiss, but one that is out of the stream has nothing to lose.
            let is_in_sight = !sight.is_partial
                || (sight.lacks_only_locked && relation.is_some_and(|id| awaited.contains(&id)));
            let is_certain = (sight.is_quiet || earlier.contains(&digest)) && is_in_sight;
            let is_hopeless = self.efforts.get(&digest) == Some(&Effort::Made)
                || known
                    .get(*object)
                    .is_some_and(|it| it.outcome == Some(digest));
            if is_hopeless {
                let reason = "it comes out otherwise on this server".into();
                let outcome = Some(digest);
                self.refusals
                    .insert((*object).into(), Refusal { reason, outcome });
                continue;
            }
            if !is_certain {
                assessment.has_doubts = true;
                assessment
                    .doubtful
                    .extend(relation.filter(|_| backups.is_some()));
            }
            // Making what is missing can do no harm.
            if is_certain || backups.is_none() {
                let is_news = !known.contains_key(*object);
                assessment.has_news |= is_news;
                assessment.destroys |=
                    is_news && backups.as_ref().is_some_and(|all| !all.is_empty());
                assessment.alters_function |= backups.is_some()
                    && (object.starts_with("function ") || object.starts_with("text search "));
                assessment.due.insert(object, (is_certain, digest));
            }
        }
        assessment.synonyms = synonyms;
        Ok(assessment)
    }
}
