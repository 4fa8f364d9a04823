//! Repairs the definitions beside apply: asks the primary for its own, has the keeper mend what differs, and
//! pairs the group's tables with the result.

use std::collections::BTreeSet;
use std::time::Duration;

use twinlog_journal::ObjectId;
use twinlog_replicator::{
    CopyLease, DEFINITIONS, Difference, Error as ReplicationError, Skip, first_few,
};

use super::TableVerifier;
use super::schema::{Sides, compare_roles, compare_sequences};
use crate::apply::outdated::Migrated;
use crate::client::Connection;
use crate::dialogue::Question;
use crate::resync::backup::database;
use crate::resync::backup::definitions::pairing::{Pairing, is_own_table};
use crate::resync::backup::definitions::{Mender, Sight};
use crate::resync::backup::tables::ask;
use crate::{Error, Result};

const POLL: Duration = Duration::from_millis(50);

fn busy(reason: &str) -> Error {
    ReplicationError::Busy(reason.into()).into()
}

#[derive(Default)]
struct Round {
    has_mended: bool,
    has_paired: bool,
    has_doubts: bool,
}

impl TableVerifier {
    pub(super) fn repair_definitions(&self, lease: &CopyLease) -> Result<()> {
        let backup = &*self.backup;
        if let Some(keeper) = backup.other_keeper() {
            while keeper.context.states.outcome(DEFINITIONS).is_none() {
                self.applier.require_flowing()?;
                keeper.context.states.wait(POLL);
            }
        }
        let _alone = loop {
            match backup.groups.mending.try_lock_for(POLL) {
                Some(guard) => break guard,
                None => self.applier.require_flowing()?,
            }
        };
        let repaired = self.run_rounds(lease);
        *backup.migrated.lock() = None;
        repaired.map(|()| lease.copied(DEFINITIONS, &Skip::Nothing))
    }

    fn run_rounds(&self, lease: &CopyLease) -> Result<()> {
        let backup = &*self.backup;
        let mut mender = Mender::new(backup, lease.guard)?;
        let tablespaces = database::tablespaces(&mut mender.connection)?;
        let mut may_doubt = true;
        self.restate()?;
        for _ in 0..Mender::MOST_ROUNDS {
            let earlier = backup.migrated.lock().replace(Migrated::default());
            mender.note_migrated(&earlier.unwrap_or_default());
            let awaited = backup.view().awaiting_definitions().collect();
            let sides = self.read_sides(&mut mender.connection, true)?;
            let sides = sides.ok_or_else(|| busy("a migration is in the way"))?;
            // Every statement that either dump may have seen has then been noted.
            self.applier.hold_after(sides.theirs.end)?;
            let round = self.run_round(&mut mender, &sides, lease)?;
            if round.has_mended || round.has_paired {
                self.restate()?;
            }
            let unpaired: Vec<_> = (backup.view().awaiting_definitions())
                .filter(|id| sides.theirs.catalog.tables.contains_key(id))
                .collect();
            // A doubt that comes after a round which changed nothing is only another migration.
            let goes_on = round.has_mended
                || (round.has_doubts && may_doubt)
                || (round.has_paired && !unpaired.is_empty());
            may_doubt = round.has_mended;
            if goes_on {
                continue;
            }
            let migrated = backup.migrated.lock().clone().unwrap_or_default();
            let is_moving = |id| migrated.relations.contains(id);
            if sides.is_partial || unpaired.iter().any(is_moving) {
                break;
            }
            if let Some(schema) = &sides.theirs.schema {
                mender.conclude()?;
                database::report_unfit(
                    backup,
                    &mut mender.connection,
                    &sides.theirs.locale,
                    &schema.definitions.entries,
                    &tablespaces,
                )?;
            }
            self.forget_vanished(&mut mender.connection, &sides, awaited)?;
            self.hold_unpaired(&mut mender.connection, &sides, &unpaired)?;
            return self.require_same_state(&mut mender.connection, &sides, &round);
        }
        Err(busy("the definitions keep changing"))
    }

    fn run_round(
        &self,
        mender: &mut Mender<'_>,
        sides: &Sides,
        lease: &CopyLease,
    ) -> Result<Round> {
        let theirs = &sides.theirs;
        let pairing = Pairing {
            backup: &self.backup,
            theirs: &theirs.catalog,
            is_quiet: theirs.is_quiet,
            guard: lease.guard,
        };
        let mut round = Round::default();
        let mut doubtful = BTreeSet::new();
        if let Some((primary, backup)) = theirs.schema.as_ref().zip(sides.ours.as_ref()) {
            let sight = Sight {
                migrated: &self.backup.migrated.lock().clone().unwrap_or_default(),
                catalog: &theirs.catalog,
                is_quiet: theirs.is_quiet,
                is_partial: sides.is_partial,
                lacks_only_locked: !sides.is_another_group_behind,
                primary,
                backup,
            };
            let assessment = mender.assess(&sight)?;
            // Apply must know of a table's new key or index before the table has that.
            if !assessment.differing.is_empty() {
                round.has_paired = pairing.run(&mut mender.connection, &assessment.differing)?;
                for other in self.backup.others().filter(|_| !sides.is_partial) {
                    Pairing {
                        backup: &other,
                        ..pairing
                    }
                    .tighten(&mut mender.connection)?;
                }
            }
            round.has_mended = mender.mend(&sight, &assessment)?;
            round.has_doubts = assessment.has_doubts;
            doubtful = assessment.doubtful;
        }
        round.has_paired |= pairing.run(&mut mender.connection, &doubtful)?;
        Ok(round)
    }

    /// Has the roles and the sequences set as the primary has them now.
    fn restate(&self) -> Result<()> {
        ask(&self.applier, Question::Restate)?;
        Ok(self.applier.catch_up()?)
    }

    /// A table can go with no entry to say so, as when a rule turns it into a view. `awaited` are from before the
    /// primary read its catalog, so none is merely newer than that.
    fn forget_vanished(
        &self,
        connection: &mut Connection,
        sides: &Sides,
        mut awaited: BTreeSet<ObjectId>,
    ) -> Result<()> {
        let backup = &*self.backup;
        let theirs = &sides.theirs.catalog;
        awaited.retain(|id| !theirs.tables.contains_key(id));
        if awaited.is_empty() {
            return Ok(());
        }
        backup.edit_view(connection, |view| {
            let migrated = backup.migrated.lock().clone().unwrap_or_default();
            for &id in awaited.difference(&migrated.relations) {
                view.forget(id);
            }
            Ok(view.catalog.origin == theirs.origin)
        })?;
        let members = backup.view().members;
        for &id in awaited.difference(&members) {
            self.applier.states().release(id);
        }
        Ok(())
    }

    /// Says of each table that is still without its definition why that is.
    fn hold_unpaired(
        &self,
        connection: &mut Connection,
        sides: &Sides,
        unpaired: &[ObjectId],
    ) -> Result<()> {
        let states = self.applier.states();
        for &id in unpaired {
            let table = &sides.theirs.catalog.tables[&id];
            let is_undumped = sides.theirs.schema.as_ref().is_some_and(|schema| {
                (schema.definitions.entries.iter()).all(|entry| entry.facts.relation != Some(id))
            });
            let name = table.sql_name.escape_debug();
            let reason = if is_own_table(connection, &table.sql_name)? {
                format!(
                    "the backup has its own table {name}, and the primary now has one of that name; rename or drop the backup's"
                )
            } else if is_undumped {
                format!(
                    "it belongs to an extension that does not make it here, so no dump has it. If it was \
                     added by hand, run ALTER EXTENSION … DROP TABLE {name} on the primary"
                )
            } else {
                "the backup cannot make it as the primary has it, and `unprotected` says why".into()
            };
            states.rename(id, table.object_name().to_string());
            states.block(id, reason);
        }
        self.backup.unmade.lock().plan_retry(!unpaired.is_empty());
        Ok(states.sync()?)
    }

    /// Fails if the roles or the sequences differ though the primary has journaled them anew.
    fn require_same_state(
        &self,
        connection: &mut Connection,
        sides: &Sides,
        round: &Round,
    ) -> Result<()> {
        let mut found = Vec::new();
        if sides.theirs.is_quiet && self.backup.is_keeper() {
            found.extend(compare_roles(connection, &sides.theirs.roles)?);
        }
        if sides.theirs.is_quiet && !round.has_paired {
            found.extend(compare_sequences(&self.backup, sides));
        }
        let words =
            |found: Difference| format!("{}: {}", found.name, found.detail.replace('\n', " "));
        match first_few(found.into_iter().map(words)) {
            all if all.is_empty() => Ok(()),
            all => Err(Error::Failed(format!(
                "the backup's server does not take it: {all}"
            ))),
        }
    }
}
