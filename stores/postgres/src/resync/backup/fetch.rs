//! The backup's half of a copy of the whole database.
//!
//! A first copy loads its rows in parallel, and is begun again if it is cut short. A later one is
//! one transaction, so the old copy stays complete until the new one is. If the schema has changed, it
//! replaces that and loads the rows anew. Otherwise it brings only the rows that differ.
//!
//! [`Saving`] says which of the rows that it destroys are saved first.

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::Ordering;
use std::time::Duration;

use twinlog_journal::ObjectId;
use twinlog_replicator::{
    Alarm, AwaitSpan, Cause, Channel, DeleteGuard, Record, ResyncCause, StoreKind, Waived,
    Watermark,
};

use super::database;
use super::definitions::{is_alike, learn_synonyms};
use super::difference::{Compared, align_identity, analyze};
use super::load::{Load, cannot_copy, copy_streams, load_rows};
use super::old_rows::OldRows;
use super::salvage::Saver;
use super::schema::{self, Stash};
use super::table::estimate_rows;
use crate::apply::progress::{COPIED, REPLAYED, note_known, restart_progress};
use crate::apply::relations::set_sequences;
use crate::apply::state::{BackupGroup, SessionKind};
use crate::apply::{migrate, views};
use crate::catalog::{Catalog, Table};
use crate::change::RoleList;
use crate::client::{Connection, Parameter, json_literal, text_array};
use crate::describe::remember_names;
use crate::dialogue::{Manifest, ToBackup, ToPrimary, expect, receive_parts, unexpected};
use crate::digest::Total;
use crate::fence::FENCE;
use crate::installed::Installed;
use crate::schema::dump::dump_schema;
use crate::{Error, Result};

const LOCK_POLL: Duration = Duration::from_millis(50);

/// What accounts for the rows that a copy destroys, and so which of them it saves.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Saving {
    /// The node has changes of its own, so it saves them all, into the rejoin's folder.
    Rejoin,
    /// Nothing does, as after a gap or when an audit has found the schema changed. It saves them all.
    Unexplained,
    /// The journal asks for the copy, but procedures may have written to any table. It saves them all.
    BesideProcedures,
    /// The journal or the operator asks for it, or it is a snapshot or the group's first copy. It saves
    /// only what no journal has brought: the rows of tables that are under procedures or in no group,
    /// and those with values in a column that was added here.
    OwnRows,
}

pub(crate) fn fetch(
    backup: &BackupGroup,
    channel: &mut Channel,
    progress: &Alarm,
    guard: DeleteGuard,
    await_span: AwaitSpan<'_>,
) -> Result<()> {
    // Taken before the snapshot is, so that no older schema replaces a newer one.
    let _alone = loop {
        match backup.copies.copying.try_lock_for(LOCK_POLL) {
            Some(guard) => break guard,
            None => channel.require_open()?,
        }
    };
    let streams = copy_streams();
    channel.send(&ToPrimary::CopyDatabase { streams })?;
    progress.update(
        "the primary is taking a snapshot of its tables, for which it waits out open transactions",
    );
    let manifest: Manifest = receive_parts(channel)?;
    // Nothing is loaded until this node's journal has every commit that the snapshot sees.
    await_span(manifest.span)?;
    let mut connection = database::connect(backup, &manifest)?;
    let installed = backup.require_own_database(&mut connection)?;
    let is_first = installed.is_none_or(|installed| installed.schema_state.is_none());
    // One that has a copy already goes on, and is named as unprotected.
    if is_first
        && let Some(finding) = database::other_locale(backup, &mut connection, &manifest.locale)?
    {
        return Err(Error::Unsuitable(finding));
    }
    // From here on, no earlier session of this group can still commit.
    backup.end_sessions(&mut connection, &[SessionKind::Apply, SessionKind::Beside])?;
    backup.register(&mut connection, SessionKind::Apply)?;
    Installed::add_group(&mut connection, &backup.group.name)?;
    connection.run(&(Installed::as_backup(&backup.token) + FENCE))?;

    let states = &backup.context.states;
    let mut old = Catalog::default();
    let mut rejoin_folder = None;
    if !is_first {
        old = Catalog::stored(&mut connection, &backup.group.name)?.0;
        if !backup.has_copy(&mut connection)? {
            rejoin_folder.clone_from(&backup.start.rejoin_folder);
        }
    }
    let is_forced = guard == DeleteGuard::Off && states.is_saving_waived(Waived::Store);
    let guard = if manifest.is_accepted || rejoin_folder.is_some() {
        DeleteGuard::Off
    } else {
        guard
    };
    let saving = if rejoin_folder.is_some() {
        Saving::Rejoin
    } else if !backup.group.capture.journals_changes() {
        Saving::OwnRows
    } else if backup.copies.awaits_unexplained_copy() && !is_forced && !manifest.is_accepted {
        Saving::Unexplained
    } else if backup.copies.has_procedures && !is_forced {
        Saving::BesideProcedures
    } else {
        Saving::OwnRows
    };
    let new_saver = || {
        let cause = rejoin_folder.clone().map_or(Cause::Replaced, Cause::Rejoin);
        Saver::new(backup, cause, is_forced)
    };
    if old.origin != manifest.catalog.origin {
        // Their ids now stand for other tables.
        for id in states.diverted() {
            states.release(id);
        }
    }
    if saving == Saving::Rejoin {
        drop_own_objects(backup, &mut connection, &manifest, new_saver())?;
    }
    let tablespaces = database::tablespaces(&mut connection)?;
    let keeps_schema = !is_first
        && backup.trusts_schema.load(Ordering::Relaxed)
        && is_alike(backup, &mut connection, &manifest)?;
    let mut copied: Vec<_> = (backup.views(&manifest.catalog))
        .filter(|&id| !states.stays_out(id))
        .collect();
    for (&id, after) in &manifest.members {
        if after.iter().any(|handover| states.awaits(handover)) {
            let cause = ResyncCause::Joined(after.clone());
            backup.request_resync(id, table(&manifest, id)?, cause);
        } else if !states.stays_out(id) {
            copied.push(id);
        }
    }
    let mut fetch = Fetch {
        backup,
        connection,
        manifest: &manifest,
        copied: &copied,
        old: &old,
        left_out: BTreeMap::new(),
        saving,
        channel,
        progress,
        guard,
    };
    let mut saver = new_saver();
    let fetched = if keeps_schema {
        fetch.by_difference(&mut saver)
    } else {
        fetch.anew(is_first, &mut saver)
    };
    let fetched = fetched.and_then(|()| fetch.commit(keeps_schema, saver));
    // If only the rows were refused, the schema here is not what it was.
    let is_refused = fetched.as_ref().is_err_and(|error| {
        matches!(error, Error::Failed(_) | Error::Server { .. }) && !error.is_transient()
    });
    if is_refused || fetched.is_ok() {
        backup.trusts_schema.store(!is_refused, Ordering::Relaxed);
    }
    fetched?;
    if saving == Saving::Unexplained && !keeps_schema {
        backup.copies.note_all_unexplained();
    }
    backup.copies.note_copied(&backup.group.name);
    if !keeps_schema {
        learn_synonyms(backup, &mut fetch.connection, &manifest)?;
    }
    if backup.audits_schema() {
        let entries = manifest.definitions().entries;
        let connection = &mut fetch.connection;
        database::report_unfit(backup, connection, &manifest.locale, &entries, &tablespaces)?;
    }
    for id in copied.iter().filter(|id| !fetch.left_out.contains_key(id)) {
        states.release(*id);
    }
    remember_names(&backup.group.directory, &manifest.catalog)
}

/// What only a node that rejoins has is saved and dropped, so that the rest of its schema can stay.
fn drop_own_objects(
    backup: &BackupGroup,
    connection: &mut Connection,
    manifest: &Manifest,
    mut saver: Saver,
) -> Result<()> {
    let listed: Vec<String> =
        connection.json("SELECT to_json(objects) FROM information_schema.twinlog_node")?;
    let theirs: HashSet<_> = manifest.objects.iter().collect();
    let (kept, own): (Vec<_>, Vec<_>) = listed.iter().partition(|name| theirs.contains(name));
    if own.is_empty() {
        return Ok(());
    }
    let [kept, own] = [kept, own].map(text_array);
    saver.schema(dump_schema(&backup.options.target, connection)?)?;
    saver.tables(connection, &own)?;
    match connection.run(&format!(
        "BEGIN; SELECT twinlog.drop_objects({own}); UPDATE information_schema.twinlog_node SET objects = {kept}"
    )) {
        // The schema then differs, and is saved and replaced as a whole.
        Err(error) if error.is_rejection() => connection.run("ROLLBACK"),
        dropped => {
            dropped?;
            saver.commit()?;
            connection.run("COMMIT")
        }
    }
}

fn table(manifest: &Manifest, id: ObjectId) -> Result<&Table> {
    manifest.catalog.tables.get(&id).ok_or_else(unexpected)
}

struct Fetch<'a> {
    backup: &'a BackupGroup,
    connection: Connection,
    manifest: &'a Manifest,
    copied: &'a [ObjectId],
    /// What this backup has had so far.
    old: &'a Catalog,
    saving: Saving,
    /// The tables that stay as they were because their rows cannot be saved, each with the refusal.
    left_out: BTreeMap<ObjectId, String>,
    channel: &'a mut Channel,
    progress: &'a Alarm,
    guard: DeleteGuard,
}

impl Fetch<'_> {
    fn follow_roles(&mut self, list: RoleList) -> Result<()> {
        let roles = &self.manifest.roles;
        migrate::follow_roles(self.backup, &mut self.connection, roles, list)
    }

    /// Another primary has other oids for the same roles.
    fn begin(&mut self) -> Result<()> {
        self.connection.run("BEGIN")?;
        if !self.old.origin.is_empty() && self.old.origin != self.manifest.catalog.origin {
            self.connection.execute(
                "SELECT twinlog.rebase_roles($1::jsonb, false)",
                &[Parameter::text(&self.manifest.roles)],
            )?;
        }
        Ok(())
    }

    /// Whether the rows that a copy by difference deletes from a table are saved.
    fn saves(&self, table: &Table) -> bool {
        match self.saving {
            Saving::Rejoin => true,
            Saving::Unexplained | Saving::BesideProcedures => !table.is_view,
            Saving::OwnRows => self.backup.calls_procedures(table),
        }
    }

    fn by_difference(&mut self, saver: &mut Saver) -> Result<()> {
        self.begin()?;
        self.channel.send(&ToPrimary::Wanted {
            full: Vec::new(),
            by_difference: self.copied.to_vec(),
        })?;
        expect(self.channel, ToBackup::EndOfRows)?;
        let (before, after) = self.repair_each(self.copied, saver)?;
        Ok(self.guard.check(StoreKind::Tables, before, after)?)
    }

    /// Returns how many rows the tables had, and how many they have now.
    fn repair_each(&mut self, ids: &[ObjectId], saver: &mut Saver) -> Result<(u64, u64)> {
        self.channel.send(&ToPrimary::Loaded)?;
        let mut before = 0;
        let mut after = 0;
        let mut bytes = 0;
        for (done, &id) in ids.iter().enumerate() {
            let table = table(self.manifest, id)?;
            let all = ids.len();
            let saves = self.saves(table);
            let mut count = |more| {
                bytes += more;
                self.progress.update(&format!(
                    "copying what differs: at table {} of {all}, {} KiB so far; `twinlog wait` \
                     returns when it is done",
                    done + 1,
                    bytes >> 10
                ));
                Ok(())
            };
            count(0)?;
            let mut repair = || {
                align_identity(&mut self.connection, table)?;
                let mut compared = Compared::read(&mut self.connection, table, self.channel)?;
                compared.saver = saves.then_some(&mut *saver);
                before += compared.ours.rows;
                after += compared.theirs.rows;
                compared.repair(&mut self.connection, self.channel, &mut count)
            };
            match repair() {
                // The other tables go on. A rejoin does not, since the node would then pass for a
                // backup while it still had rows of its own.
                Err(refusal) if refusal.is_guarded() && self.saving != Saving::Rejoin => {
                    self.left_out.insert(id, refusal.to_string());
                }
                repaired => repaired.map_err(cannot_copy(table))?,
            }
        }
        Ok((before, after))
    }

    fn anew(&mut self, is_first: bool, saver: &mut Saver) -> Result<()> {
        let manifest = self.manifest;
        if self.saving == Saving::Rejoin {
            self.progress
                .update("saving this node's own tables, since its schema is not the primary's");
            let connection = &mut self.connection;
            saver.schema(dump_schema(&self.backup.options.target, connection)?)?;
            let objects = "(SELECT objects FROM information_schema.twinlog_node)";
            saver.tables(connection, objects)?;
        }
        self.progress
            .update("replacing the schema, for which it waits out the backup's readers");
        self.begin()?;
        // Every other group on this database then takes a copy too.
        self.backup.end_all_sessions(&mut self.connection)?;
        schema::note_replayed(&mut self.connection)?;
        let old_rows = if is_first || self.saving == Saving::Rejoin {
            OldRows::default()
        } else {
            let doubts_all = self.saving != Saving::OwnRows;
            OldRows::keep(self.backup, &mut self.connection, doubts_all)?
        };
        // The objects need their owners, and the database's own grants must be there before any row is.
        self.follow_roles(RoleList::Partial)?;
        let connection = &mut self.connection;
        connection.run(&format!(
            "DELETE FROM information_schema.twinlog_applied WHERE group_name <> {}",
            self.backup.group_literal()
        ))?;
        // A group that is new here goes by what another has.
        let any = "SELECT catalog FROM information_schema.twinlog_groups WHERE catalog IS NOT NULL LIMIT 1";
        let old = if self.old.origin.is_empty() {
            &connection.json::<Option<Catalog>>(any)?.unwrap_or_default()
        } else {
            self.old
        };
        let view = self.backup.view();
        // The rows of a table that has left the group stay.
        let goes =
            |id: &&ObjectId| self.copied.contains(id) || !manifest.catalog.tables.contains_key(id);
        let going = view.members.iter().filter(goes);
        let before = estimate_rows(connection, going.filter_map(|id| old.tables.get(id)))?;
        let stash = Stash::take(connection, old, &manifest.catalog, self.copied)?;
        schema::begin(connection, manifest)?;
        // A materialized view may need a constraint, and is then made only after the rows.
        let is_view = |id: &ObjectId| manifest.catalog.has_view(*id);
        let (views, full): (Vec<_>, Vec<_>) = self.copied.iter().copied().partition(is_view);
        for &id in &full {
            schema::empty(connection, table(manifest, id)?)?;
        }
        stash.restore(connection)?;

        self.channel.send(&ToPrimary::Wanted {
            full,
            by_difference: views.clone(),
        })?;
        let mut load = Load {
            manifest,
            channel: self.channel,
            progress: self.progress,
        };
        if is_first {
            connection.run("COMMIT")?;
            load.load_in_parallel(self.backup)?;
            connection.run("BEGIN")?;
        } else {
            let mut after = 0;
            load.receive_rows(|table, lines| {
                load_rows(connection, table, &lines).map(|rows| after += rows)
            })?;
            self.guard.check(StoreKind::Tables, before, after)?;
            old_rows.save_lost(connection, old, &manifest.catalog, saver)?;
            old_rows.save_schema(saver, self.saving == Saving::Unexplained)?;
        }
        self.progress.update("building indexes and constraints");
        schema::finish(connection, manifest)?;
        self.repair_each(&views, saver)?;
        // Apply's plans rely on statistics.
        let analyses: String = manifest.catalog.tables.values().map(analyze).collect();
        self.connection.run(&analyses)
    }

    fn commit(&mut self, keeps_schema: bool, saver: Saver) -> Result<()> {
        self.follow_roles(RoleList::Current)?;
        let backup = self.backup;
        let manifest = self.manifest;
        let connection = &mut self.connection;
        let catalog = &manifest.catalog;
        let group = backup.group_literal();
        let as_of = manifest.span.as_of;
        schema::note_identities(connection, manifest)?;
        let mut totals = BTreeMap::new();
        // With no journal of changes, an audit can compare only with the totals of this copy.
        if !backup.group.capture.journals_changes() {
            for &id in self.copied {
                totals.insert(id, Total::read(connection, table(manifest, id)?)?);
            }
        }
        let sequences = manifest
            .sequences
            .iter()
            .filter(|(.., is_own)| *is_own || !keeps_schema);
        let totals = json_literal(&totals)?;
        let record = Record::unsplit(Watermark {
            lsn: manifest.lsn,
            needed_after: as_of,
            position: as_of,
        });
        let state = if keeps_schema { REPLAYED } else { COPIED };
        let states = &backup.context.states;
        // Durable before the commit, after which these tables would pass for up to date.
        for (&id, refusal) in &self.left_out {
            let cause = ResyncCause::LeftOut(refusal.clone());
            backup.request_resync(id, table(manifest, id)?, cause);
        }
        states.drop_queues()?;
        connection.run(&format!(
            "{} {} UPDATE information_schema.twinlog_node SET schema_state = '{state}'; \
             UPDATE information_schema.twinlog_groups SET totals = {totals} WHERE name = {group}; {} {} {}",
            migrate::note_verified(backup) + views::note_all_fresh(backup),
            set_sequences(catalog, sequences.map(|&(id, state, _)| (id, state))),
            catalog.store(&backup.group.name, manifest.members.keys())?,
            note_known(&group, catalog.tables.values()),
            restart_progress(&group, Some(&record))
        ))?;
        // The saved rows are durable before the transaction that destroys them.
        saver.commit()?;
        connection.run("COMMIT")
    }
}
