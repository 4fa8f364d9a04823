//! Makes the backup's definitions the primary's, object by object, while apply goes on.
//!
//! It works in rounds. Each compares two dumps, and runs the [`plan`] for the objects that differ, in
//! transactions that lock few. What one round breaks or cannot make yet, the next one finds. An object that
//! fails to the end is named as unprotected, and affects no other.

mod assess;
mod casualties;
pub(crate) mod pairing;
mod plan;
mod replace;
mod stash;
mod transaction;
mod undo;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use twinlog_journal::ObjectId;
use twinlog_replicator::{DeleteGuard, FlagCause, Waived, first_few, printable};

use self::assess::Assessment;
pub(crate) use self::assess::Sight;
use self::plan::{Action, Planner};
use self::replace::Replacement;
use super::database;
use super::salvage::Saver;
use crate::apply::dependents::Basis;
use crate::apply::state::{BackupGroup, SessionKind};
use crate::apply::unmade::{Refusal, Refusals, Unmade};
use crate::catalog::Table;
use crate::client::{Connection, Parameter, literal};
use crate::dialogue::Schema;
use crate::error::code;
use crate::schema::definitions::{Definitions, Synonyms};
use crate::schema::dump::{is_locked, read_definitions};
use crate::schema::script::{DumpEntry, Step, bytes_of};
use crate::schema::synonyms::{store_synonyms, stored_synonyms};
use crate::{Error, Result};

const BETWEEN_TRIES: Duration = Duration::from_millis(200);
/// A table with its sequence, its indexes and their types takes about ten locks.
const ENTRIES_AT_ONCE: usize = 200;

/// It waits while someone keeps a table locked. It must not be called within a transaction.
pub(crate) fn own_definitions(
    backup: &BackupGroup,
    connection: &mut Connection,
) -> Result<Definitions> {
    loop {
        if !is_locked(connection)? {
            connection.run("BEGIN ISOLATION LEVEL REPEATABLE READ")?;
            let read = read_definitions(&backup.options.target, connection);
            connection.run("ROLLBACK")?;
            if let Some(definitions) = read?.filter(|found| !found.is_partial) {
                return Ok(definitions);
            }
        }
        backup.context.cancel.check()?;
        std::thread::sleep(BETWEEN_TRIES);
    }
}

/// Those that this node has learnt, with the primary's, which it keeps from now on.
pub(crate) fn synonyms_with(connection: &mut Connection, more: &Synonyms) -> Result<Synonyms> {
    let own = stored_synonyms(connection)?;
    let mut synonyms = own.clone();
    synonyms.extend(more.clone());
    if synonyms != own {
        store_synonyms(connection, &synonyms)?;
    }
    Ok(synonyms)
}

fn restore(connection: &mut Connection, steps: &[Step]) -> Result<()> {
    let kinds = steps.iter().map(|step| Some(step.kind.as_bytes()));
    let statements = steps.iter().map(|step| Some(&*step.sql));
    let arguments = [
        Parameter::Array(kinds.collect()),
        Parameter::Bytes(statements.collect()),
    ];
    let restored = connection.execute("SELECT twinlog.restore($1, $2)", &arguments);
    restored.map(drop)
}

/// What has been done to an object, with no error, for one and the same difference.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Effort {
    Amended,
    Made,
}

pub(crate) struct Mender<'a> {
    backup: &'a BackupGroup,
    pub(crate) connection: Connection,
    guard: DeleteGuard,
    tablespaces: BTreeSet<String>,
    /// The digests of the differences that the last round has seen.
    seen: HashSet<u64>,
    efforts: HashMap<u64, Effort>,
    /// The objects that the last round has changed, each with its relation.
    changed: HashMap<String, Option<ObjectId>>,
    /// The objects whose replacement in this round has taken others, or their parts, along.
    far_reaching: HashSet<String>,
    /// Of the last round.
    refusals: Refusals,
    /// An object whose lock could not be had in the last round.
    locked: Option<String>,
    has_saved_schema: bool,
}

impl<'a> Mender<'a> {
    pub(crate) const MOST_ROUNDS: usize = 8;

    /// With the guard on, no journal explains the differences, so all that the repair destroys is saved.
    pub(crate) fn new(backup: &'a BackupGroup, guard: DeleteGuard) -> Result<Self> {
        let mut connection = backup.connect_as(SessionKind::Definitions)?;
        Ok(Self {
            tablespaces: database::tablespaces(&mut connection)?,
            seen: HashSet::new(),
            efforts: HashMap::new(),
            changed: HashMap::new(),
            far_reaching: HashSet::new(),
            refusals: Refusals::new(),
            locked: None,
            has_saved_schema: false,
            backup,
            connection,
            guard,
        })
    }

    /// Returns whether it has changed anything.
    pub(crate) fn mend(&mut self, sight: &Sight<'_>, assessment: &Assessment<'_>) -> Result<bool> {
        if assessment.due.is_empty() {
            return Ok(false);
        }
        if assessment.destroys && self.saves_all() && !self.has_saved_schema {
            let is_waived = self.backup.context.states.is_saving_waived(Waived::Store);
            let mut saver = Saver::new(self.backup, is_waived);
            saver.schema(&sight.backup.script())?;
            saver.commit()?;
            self.has_saved_schema = true;
        }
        if self.rename_tables(sight)? {
            return Ok(true);
        }
        if assessment.alters_function {
            let doubt = |group: &BackupGroup| {
                let reason = "a function has not been the primary's";
                group.doubt_dependents(&group.view(), Basis::Functions, reason);
                group.context.states.sync()
            };
            self.each_group(doubt)
                .into_iter()
                .collect::<Result<(), _>>()?;
        }
        let mut failures = self.claim_namesakes(sight, assessment)?;
        let tablespaces = &self.tablespaces.clone();
        let comparison = sight.comparison(&assessment.synonyms, tablespaces);
        let due = assessment
            .due
            .iter()
            .filter(|(object, _)| !failures.contains_key(**object));
        let due = due.map(|(&object, (_, digest))| (object, self.efforts.contains_key(digest)));
        let mut actions = Planner::new(&comparison)
            .plan(&due.collect())
            .into_iter()
            .peekable();
        let mut efforts = HashMap::new();
        while let Some((object, action)) = actions.next() {
            // Entries share a transaction unless their locks would keep apply waiting.
            let view = self.backup.view();
            let is_idle = |action: &Action<'_>| {
                matches!(action, Action::Make(entry) if entry.facts.relation.is_none_or(|id| {
                    view.catalog.awaits_definition(id) && self.backup.others().all(|other| other.view().member(id).is_none_or(|table| table.is_outdated))
                }))
            };
            let mut batch = vec![(object, action)];
            while batch.len() < ENTRIES_AT_ONCE && is_idle(&batch[0].1) {
                let Some(next) = actions.next_if(|(_, action)| is_idle(action)) else {
                    break;
                };
                batch.push(next);
            }
            // A table that has been dropped since the dump would only have to be dropped again.
            if let Some(migrated) = &*self.backup.migrated.lock() {
                batch.retain(|(_, action)| {
                    !matches!(action, Action::Make(entry)
                        if entry.facts.relation.is_some_and(|id| migrated.relations.contains(&id)))
                });
            }
            for (object, outcome) in self.perform_all(sight, &batch)? {
                match outcome {
                    Ok(effort) => drop(efforts.entry(object).or_insert(effort)),
                    Err(error) => drop(failures.entry(object).or_insert(error)),
                }
            }
        }
        self.note_outcomes(sight, assessment, &efforts, failures)?;
        Ok(!efforts.is_empty())
    }

    /// The outer error is not about any one object.
    fn perform_all<'o>(
        &mut self,
        sight: &Sight<'_>,
        batch: &[(&'o str, Action<'_>)],
    ) -> Result<Vec<(&'o str, Result<Effort>)>> {
        let is_objects = |error: &Error| {
            error.is_local() || error.is_about_a_lock() || error.has_code(code::OUT_OF_MEMORY)
        };
        let done = match batch {
            [] => return Ok(Vec::new()),
            [(object, action)] => self.perform(sight, object, action),
            _ => {
                let entries = batch.iter().filter_map(|(_, action)| match action {
                    Action::Make(entry) => Some(*entry),
                    _ => None,
                });
                self.make(entries)
            }
        };
        match (done, batch) {
            (Ok(effort), _) => Ok(batch
                .iter()
                .map(|(object, _)| (*object, Ok(effort)))
                .collect()),
            (Err(error), _) if !is_objects(&error) => Err(error),
            (Err(error), [(object, _)]) => Ok(vec![(object, Err(error))]),
            (Err(_), _) => {
                let (first, second) = batch.split_at(batch.len() / 2);
                let mut outcomes = self.perform_all(sight, first)?;
                outcomes.extend(self.perform_all(sight, second)?);
                Ok(outcomes)
            }
        }
    }

    fn perform(&mut self, sight: &Sight<'_>, object: &str, action: &Action<'_>) -> Result<Effort> {
        let replacement = |address, successor| Replacement {
            sight,
            object,
            address,
            successor,
        };
        match action {
            Action::Make(entry) => self.make([*entry].into_iter()),
            Action::Amend { steps, otherwise } => {
                match (
                    self.transaction(|connection| restore(connection, steps)),
                    otherwise,
                ) {
                    (Err(error), Some(address)) if error.is_rejection() => self
                        .replace(replacement(*address, None))
                        .map(|()| Effort::Made),
                    (amended, _) => amended.map(|()| Effort::Amended),
                }
            }
            Action::Replace { address, successor } => {
                self.replace(replacement(*address, *successor))?;
                let is_part = (sight.backup.entries.iter())
                    .any(|own| own.address == Some(*address) && own.facts.is_part);
                Ok(if is_part {
                    Effort::Amended
                } else {
                    Effort::Made
                })
            }
            Action::Impossible => Err(Error::Failed("no statement changes it".into())),
        }
    }

    fn make<'e>(&mut self, entries: impl Iterator<Item = &'e DumpEntry>) -> Result<Effort> {
        let steps: Vec<_> = entries
            .flat_map(|entry| entry.steps(&self.tablespaces))
            .collect();
        self.transaction(|connection| restore(connection, &steps))?;
        Ok(Effort::Amended)
    }

    fn note_outcomes(
        &mut self,
        sight: &Sight<'_>,
        assessment: &Assessment<'_>,
        efforts: &HashMap<&str, Effort>,
        failures: HashMap<&str, Error>,
    ) -> Result<()> {
        let relations: HashMap<_, _> = (sight.primary.definitions.entries.iter())
            .map(|entry| (&*entry.object, entry.facts.relation))
            .collect();
        let far_reaching = std::mem::take(&mut self.far_reaching);
        for (&object, &effort) in efforts
            .iter()
            .filter(|(it, _)| !failures.contains_key(**it))
        {
            // Its amendment may have been undone, and has then not been in vain.
            if effort == Effort::Amended
                && !far_reaching.is_empty()
                && !far_reaching.contains(object)
            {
                continue;
            }
            let (_, digest) = assessment.due[object];
            // What cannot be replaced is amended a second time instead.
            let earlier = self.efforts.insert(digest, effort);
            self.efforts.extend(earlier.map(|_| (digest, Effort::Made)));
            self.changed
                .insert(object.into(), relations.get(object).copied().flatten());
        }
        for (object, error) in failures.into_iter().filter(|(it, _)| assessment.due[it].0) {
            let name = printable(&bytes_of(object));
            if error.is_about_a_lock() {
                self.locked = Some(name);
                continue;
            }
            // Its rows here may be what breaks a unique index or a partition's bound.
            if let Some(Some(id)) = relations.get(object).filter(|_| error.is_about_rows()) {
                let reason = format!("the rows of {name} do not fit its definition");
                let flag = |group: &BackupGroup| {
                    if group.view().members.contains(id) {
                        group.flag(*id, FlagCause::Rewrite, &reason);
                    }
                    group.context.states.sync()
                };
                self.each_group(flag)
                    .into_iter()
                    .collect::<Result<(), _>>()?;
            }
            let reason = error.to_string();
            self.refusals.insert(
                object.into(),
                Refusal {
                    reason,
                    outcome: None,
                },
            );
        }
        if !efforts.is_empty() {
            let names = first_few(efforts.keys().map(|object| printable(&bytes_of(object))));
            tracing::info!(
                "group {}: made as the primary has them: {names}",
                self.backup.group.name
            );
            note_identities(&mut self.connection, sight.primary)?;
        }
        Ok(())
    }

    /// Names what the last round could not make.
    pub(crate) fn conclude(&mut self) -> Result<()> {
        if let Some(object) = &self.locked {
            return Err(Error::Failed(format!(
                "a session on the backup keeps the {object} locked, or what that needs; end its transaction"
            )));
        }
        let mut unmade = self.backup.unmade.lock().refusals().clone();
        if unmade != self.refusals {
            unmade = std::mem::take(&mut self.refusals);
            Unmade::store(&mut self.connection, &unmade)?;
        }
        self.backup.unmade.lock().show(unmade);
        self.connection.run("SELECT twinlog.forget_ties()")
    }

    /// An object that was made here becomes the primary's of that name, unless it is a table with rows.
    fn claim_namesakes<'s>(
        &mut self,
        sight: &Sight<'s>,
        assessment: &Assessment<'_>,
    ) -> Result<HashMap<&'s str, Error>> {
        let mut failures = HashMap::new();
        for own in &sight.backup.entries {
            if own.facts.is_own
                && !own.facts.is_part
                && assessment.due.contains_key(&*own.object)
                && let Some(address) = own.address
                && !pairing::disown(&mut self.connection, address)?
            {
                let reason = "the backup has its own table of that name; rename or drop that";
                failures.insert(&*own.object, Error::Failed(reason.into()));
            }
        }
        Ok(failures)
    }

    /// A table that the primary has under another name keeps its rows. Returns whether there was one.
    fn rename_tables(&mut self, sight: &Sight<'_>) -> Result<bool> {
        let mut renamed = Vec::new();
        for view in self.each_group(BackupGroup::view) {
            for (id, own) in view.member_tables() {
                if let Some(table) = sight.catalog.tables.get(&id)
                    && table.sql_name != own.sql_name
                    && view.catalog.origin == sight.catalog.origin
                    && !sight.migrated.relations.contains(&id)
                {
                    renamed.push((own.sql_name.clone(), &table.sql_name));
                }
            }
        }
        let mut has_renamed = false;
        for (old, new) in renamed
            .iter()
            .filter(|_| !sight.is_partial && !sight.migrated.has_others)
        {
            let rename = format!(
                "SELECT twinlog.rename_table({}, {})",
                literal(old),
                literal(new)
            );
            match self.trial(|connection| connection.run(&rename)) {
                // It is then dropped, and made under its new name.
                Err(error) if error.is_rejection() => continue,
                tried => tried?,
            }
            self.outdate(&[old], &[], "it has been renamed")?;
            self.transaction(|connection| connection.run(&rename))?;
            has_renamed = true;
        }
        Ok(has_renamed)
    }

    fn saves_all(&self) -> bool {
        self.guard == DeleteGuard::On || self.backup.is_rejoining()
    }

    /// For this group, and for each other that journals changes.
    fn each_group<T>(&self, mut work: impl FnMut(&BackupGroup) -> T) -> Vec<T> {
        let mut all = vec![work(self.backup)];
        all.extend(self.backup.others().map(|other| work(&other)));
        all
    }

    /// Takes the tables and the sequences of these names out of the streams of their groups, until they are paired anew.
    fn outdate(&mut self, tables: &[&str], sequences: &[&str], reason: &str) -> Result<()> {
        let others: Vec<_> = self.backup.others().collect();
        let is_named = |table: &Table| !table.is_outdated && tables.contains(&&*table.sql_name);
        let is_sequence = |name: &String| sequences.contains(&&**name);
        for group in others.iter().map(|other| &**other).chain([self.backup]) {
            let view = group.view();
            let has_any = view.member_tables().any(|(_, table)| is_named(table))
                || view.catalog.others.values().any(is_sequence);
            if !has_any || !group.group.capture.journals_changes() {
                continue;
            }
            group.edit_view(&mut self.connection, |view| {
                let named = view.member_tables().filter(|(_, table)| is_named(table));
                for id in named.map(|(id, _)| id).collect::<Vec<_>>() {
                    group.outdate(view, id, reason, self.guard);
                }
                (Arc::make_mut(&mut view.catalog).others).retain(|_, name| !is_sequence(name));
                if !group.is_keeper() {
                    group.request_pairing(reason, self.guard);
                }
                Ok(true)
            })?;
        }
        Ok(())
    }
}

/// So that `twinlog uninstall` can set them back on this node too.
fn note_identities(connection: &mut Connection, schema: &Schema) -> Result<()> {
    connection
        .execute(
            "SELECT twinlog.note_identities($1::json)",
            &[Parameter::text(
                &serde_json::to_string(&schema.original_identities)
                    .map_err(crate::error::protocol)?,
            )],
        )
        .map(drop)
}
