//! The backup's half of a copy of the whole database.
//!
//! A first copy loads its rows in parallel, and is begun again if it is cut short. A later one is
//! one transaction, so the old copy stays whole until the new one is. If the schema has changed, it
//! replaces that and loads the rows anew. Otherwise it brings only the rows that differ.
//!
//! [`Saving`] says which of the rows that it destroys are saved first.

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::Ordering;
use std::time::Duration;

use twinlog_journal::ObjectId;
use twinlog_replicator::{
    Alarm, AwaitSpan, Cause, Channel, DeleteGuard, Level, Record, Resync, ResyncCause, StoreKind,
    Waived,
};

use super::database;
use super::definitions::{is_alike, learn_synonyms};
use super::difference::{Compared, align_identity, analyze};
use super::load::{Load, cannot_copy, load_rows};
use super::old_rows::OldRows;
use super::salvage::Saver;
use super::schema::{self, Stash};
use super::table::estimate_rows;
use crate::Error;
use crate::apply::progress::{COPIED, REPLAYED, note_known, restart_progress};
use crate::apply::relations::set_sequences;
use crate::apply::state::{Role, Setup};
use crate::apply::{migrate, ownership, views};
use crate::catalog::{Catalog, Table};
use crate::client::{Connection, Parameter, literal};
use crate::describe::remember_names;
use crate::dialogue::{Manifest, Piece, Wanted, receive_parts};
use crate::digest::Total;
use crate::error::protocol;
use crate::fence::FENCE;
use crate::installed::Installed;
use crate::schema::dump::dump_schema;

const TURN_POLL: Duration = Duration::from_millis(50);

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
    setup: &Setup,
    channel: &mut Channel,
    progress: &Alarm,
    guard: DeleteGuard,
    await_span: AwaitSpan<'_>,
) -> Result<(), Error> {
    // Taken before the snapshot is, so that no older schema replaces a newer one.
    let _alone = loop {
        match setup.copies.copying.try_lock_for(TURN_POLL) {
            Some(guard) => break guard,
            None => channel.require_open()?,
        }
    };
    channel.send(&setup.settings.copy_streams)?;
    progress.update(
        "the primary is taking a snapshot of its tables, for which it waits out open transactions",
    );
    let manifest: Manifest = receive_parts(channel)?;
    await_span(manifest.span)?;
    let mut connection = database::connect(setup, &manifest)?;
    let earlier = ownership::require_own_database(
        &setup.settings.target,
        Some(&setup.token),
        &mut connection,
    )?
    .and_then(|installed| installed.schema_state);
    // One that has a copy already goes on, and is named as unprotected.
    if earlier.is_none()
        && let Some(finding) = database::other_locale(setup, &mut connection, &manifest.locale)?
    {
        return Err(Error::Unsuitable(finding));
    }
    setup.end_sessions(&mut connection, &[Role::Apply, Role::Beside])?;
    setup.enlist(&mut connection, Role::Apply)?;
    Installed::add_group(&mut connection, &setup.settings.group)?;
    connection.run(&(Installed::as_backup(&setup.token) + FENCE))?;

    let states = &setup.settings.context.states;
    let mut old = Catalog::default();
    let mut has_copy = false;
    if earlier.is_some() {
        old = Catalog::stored(&mut connection, &setup.settings.group)?.0;
        has_copy = connection
            .text(&format!(
                "SELECT 1 FROM information_schema.twinlog_applied WHERE group_name = {}",
                setup.group_literal()
            ))?
            .is_some();
    }
    let rejoin_folder =
        (setup.settings.rejoin_folder.clone()).filter(|_| earlier.is_some() && !has_copy);
    let is_forced = guard == DeleteGuard::Off && states.is_saving_waived(Waived::Store);
    let guard = if manifest.is_accepted || rejoin_folder.is_some() {
        DeleteGuard::Off
    } else {
        guard
    };
    let saving = if rejoin_folder.is_some() {
        Saving::Rejoin
    } else if setup.settings.takes_snapshots {
        Saving::OwnRows
    } else if setup.copies.awaits_unexplained_copy() && !is_forced && !manifest.is_accepted {
        Saving::Unexplained
    } else if setup.copies.has_procedures && !is_forced {
        Saving::BesideProcedures
    } else {
        Saving::OwnRows
    };
    let new_saver = || {
        let cause = rejoin_folder.clone().map_or(Cause::Replaced, Cause::Rejoin);
        let mut saver = Saver::new(setup, cause);
        saver.is_waived = is_forced;
        saver
    };
    if old.origin != manifest.catalog.origin {
        // Their ids now stand for other tables.
        states
            .diverted()
            .into_iter()
            .for_each(|id| states.release(id));
    }
    if saving == Saving::Rejoin {
        drop_own_objects(setup, &mut connection, &manifest, new_saver())?;
    }
    let tablespaces = database::tablespaces(&mut connection)?;
    let keeps_schema = earlier.is_some()
        && setup.trusts_schema.load(Ordering::Relaxed)
        && is_alike(setup, &mut connection, &manifest)?;
    let mut copied: Vec<_> = (setup.views(&manifest.catalog))
        .filter(|&id| !states.stays_out(id))
        .collect();
    for (&id, after) in &manifest.members {
        if after.iter().any(|handover| states.awaits(handover)) {
            states.request(Resync::of_object(
                id,
                table(&manifest, id)?.object_name(),
                ResyncCause::Joined(after.clone()),
            ));
        } else if !states.stays_out(id) {
            copied.push(id);
        }
    }
    let mut fetch = Fetch {
        setup,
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
        fetch.anew(earlier.is_none(), &mut saver)
    };
    let fetched = fetched.and_then(|()| fetch.commit(keeps_schema, saver));
    // If only the rows were refused, the schema here is not what it was.
    let is_refused = fetched.as_ref().is_err_and(|error| {
        matches!(error, Error::Failed(_) | Error::Server { .. }) && !error.is_transient()
    });
    if is_refused || fetched.is_ok() {
        setup.trusts_schema.store(!is_refused, Ordering::Relaxed);
    }
    fetched?;
    if saving == Saving::Unexplained && !keeps_schema {
        setup.copies.note_all_unexplained();
    }
    setup.copies.note_copied(&setup.settings.group);
    if !keeps_schema {
        learn_synonyms(setup, &mut fetch.connection, &manifest)?;
    }
    if setup.audits_schema() {
        let entries = manifest.definitions().entries;
        database::report_unfit(
            setup,
            &mut fetch.connection,
            &manifest.locale,
            &entries,
            &tablespaces,
        )?;
    }
    for id in copied.iter().filter(|id| !fetch.left_out.contains_key(id)) {
        states.release(*id);
    }
    remember_names(&setup.settings.state_directory, &manifest.catalog)
}

/// What only a node that rejoins has is saved and dropped, so that the rest of its schema can stay.
fn drop_own_objects(
    setup: &Setup,
    connection: &mut Connection,
    manifest: &Manifest,
    mut saver: Saver,
) -> Result<(), Error> {
    let listed: Vec<String> =
        connection.json("SELECT to_json(objects) FROM information_schema.twinlog_node")?;
    let theirs = HashSet::<&String>::from_iter(&manifest.objects);
    let mut kept = Vec::new();
    let mut own = Vec::new();
    for name in &listed {
        if theirs.contains(name) {
            &mut kept
        } else {
            &mut own
        }
        .push(literal(name));
    }
    if own.is_empty() {
        return Ok(());
    }
    let [kept, own] = [kept, own].map(|names| format!("ARRAY[{}]::text[]", names.join(", ")));
    saver.schema(dump_schema(&setup.settings.target, connection)?)?;
    saver.tables(connection, &own)?;
    match connection.run(&format!(
        "BEGIN; SELECT twinlog.drop_objects({own}); UPDATE information_schema.twinlog_node SET objects = {kept}"
    )) {
        // The schema then differs, and is saved and replaced as a whole.
        Err(error) if error.is_rejection() => connection.run("ROLLBACK").map(drop),
        dropped => {
            dropped?;
            saver.commit()?;
            connection.run("COMMIT").map(drop)
        }
    }
}

fn table(manifest: &Manifest, id: ObjectId) -> Result<&Table, Error> {
    Ok(manifest
        .catalog
        .tables
        .get(&id)
        .ok_or_else(Channel::unexpected)?)
}

struct Fetch<'a> {
    setup: &'a Setup,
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
    /// Unless they are `is_current`, no role is dropped.
    fn follow_roles(&mut self, is_current: bool) -> Result<(), Error> {
        migrate::follow_roles(
            self.setup,
            &mut self.connection,
            &self.manifest.roles,
            is_current,
        )
    }

    /// Another primary has other oids for the same roles.
    fn begin(&mut self) -> Result<(), Error> {
        self.connection.run("BEGIN")?;
        if !self.old.origin.is_empty() && self.old.origin != self.manifest.catalog.origin {
            self.connection.execute(
                "SELECT twinlog.rebase_roles($1::jsonb, false)",
                &[Parameter::Value(Some(self.manifest.roles.as_bytes()))],
            )?;
        }
        Ok(())
    }

    /// Whether the rows that a copy by difference deletes from a table are saved.
    fn saves(&self, table: &Table) -> bool {
        match self.saving {
            Saving::Rejoin => true,
            Saving::Unexplained | Saving::BesideProcedures => !table.is_view,
            Saving::OwnRows => self.setup.calls_procedures(table),
        }
    }

    fn by_difference(&mut self, saver: &mut Saver) -> Result<(), Error> {
        self.begin()?;
        self.channel.send(&Wanted {
            whole: Vec::new(),
            by_difference: self.copied.to_vec(),
        })?;
        let Piece::End = self.channel.receive()? else {
            return Err(Channel::unexpected().into());
        };
        let (before, after) = self.mend_each(self.copied, saver)?;
        Ok(self.guard.check(StoreKind::Tables, before, after)?)
    }

    /// Returns how many rows the tables had, and how many they have now.
    fn mend_each(&mut self, ids: &[ObjectId], saver: &mut Saver) -> Result<(u64, u64), Error> {
        self.channel.send(&())?;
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
            let mut mend = || {
                align_identity(&mut self.connection, table)?;
                let mut compared = Compared::read(&mut self.connection, table, self.channel)?;
                compared.saver = saves.then_some(&mut *saver);
                before += compared.ours.rows;
                after += compared.theirs.rows;
                compared.mend(&mut self.connection, self.channel, &mut count)
            };
            match mend() {
                // The other tables go on. A rejoin does not, since the node would then pass for a
                // backup while it still had rows of its own.
                Err(refusal) if refusal.is_guarded() && self.saving != Saving::Rejoin => {
                    self.left_out.insert(id, refusal.to_string());
                }
                mended => mended.map_err(cannot_copy(table))?,
            }
        }
        Ok((before, after))
    }

    fn anew(&mut self, is_first: bool, saver: &mut Saver) -> Result<(), Error> {
        let manifest = self.manifest;
        if self.saving == Saving::Rejoin {
            self.progress
                .update("saving this node's own tables, since its schema is not the primary's");
            saver.schema(dump_schema(
                &self.setup.settings.target,
                &mut self.connection,
            )?)?;
            saver.tables(
                &mut self.connection,
                "(SELECT objects FROM information_schema.twinlog_node)",
            )?;
        }
        self.progress
            .update("replacing the schema, for which it waits out the backup's readers");
        self.begin()?;
        // Every other group on this database then takes a copy too.
        self.setup.end_all_sessions(&mut self.connection)?;
        schema::note_replayed(&mut self.connection)?;
        let old_rows = if is_first || self.saving == Saving::Rejoin {
            OldRows::default()
        } else {
            let doubts_all = self.saving != Saving::OwnRows;
            OldRows::keep(self.setup, &mut self.connection, doubts_all)?
        };
        // The objects need their owners, and the database's own grants must be there before any row is.
        self.follow_roles(false)?;
        let connection = &mut self.connection;
        connection.run(&format!(
            "DELETE FROM information_schema.twinlog_applied WHERE group_name <> {}",
            self.setup.group_literal()
        ))?;
        // A group that is new here goes by what another has.
        let any = "SELECT catalog FROM information_schema.twinlog_groups WHERE catalog IS NOT NULL LIMIT 1";
        let old = if self.old.origin.is_empty() {
            &connection.json::<Option<Catalog>>(any)?.unwrap_or_default()
        } else {
            self.old
        };
        let view = self.setup.view.lock().clone();
        // The rows of a table that has left the group stay.
        let goes =
            |id: &&ObjectId| self.copied.contains(id) || !manifest.catalog.tables.contains_key(id);
        let before = estimate_rows(
            connection,
            view.members
                .iter()
                .filter(goes)
                .filter_map(|id| old.tables.get(id)),
        )?;
        let stash = Stash::take(connection, old, &manifest.catalog, self.copied)?;
        schema::begin(connection, manifest)?;
        // A materialized view may need a constraint, and is then made only after the rows.
        let is_view = |id: &ObjectId| table(manifest, *id).is_ok_and(|table| table.is_view);
        let (views, whole): (Vec<_>, Vec<_>) = self.copied.iter().copied().partition(is_view);
        for &id in &whole {
            schema::empty(connection, table(manifest, id)?)?;
        }
        stash.restore(connection)?;

        self.channel.send(&Wanted {
            whole,
            by_difference: views.clone(),
        })?;
        let mut load = Load {
            manifest,
            channel: self.channel,
            progress: self.progress,
        };
        if is_first {
            connection.run("COMMIT")?;
            load.load_in_parallel(self.setup)?;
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
        self.mend_each(&views, saver)?;
        // Apply's plans rely on statistics.
        let analyses: String = manifest.catalog.tables.values().map(analyze).collect();
        self.connection.run(&analyses).map(drop)
    }

    fn commit(&mut self, keeps_schema: bool, saver: Saver) -> Result<(), Error> {
        self.follow_roles(true)?;
        let setup = self.setup;
        let manifest = self.manifest;
        let connection = &mut self.connection;
        let catalog = &manifest.catalog;
        let group = setup.group_literal();
        let as_of = manifest.span.as_of;
        schema::note_identities(connection, manifest)?;
        let mut totals = BTreeMap::new();
        for &id in self
            .copied
            .iter()
            .filter(|_| setup.settings.takes_snapshots)
        {
            totals.insert(id, Total::read(connection, table(manifest, id)?)?);
        }
        let sequences = manifest
            .sequences
            .iter()
            .filter(|(.., is_own)| *is_own || !keeps_schema);
        let totals = literal(&serde_json::to_string(&totals).map_err(protocol)?);
        let record = Record::whole(Level {
            lsn: manifest.lsn,
            needed_after: as_of,
            position: as_of,
        });
        let state = if keeps_schema { REPLAYED } else { COPIED };
        let states = &setup.settings.context.states;
        // Durable before the commit, after which these tables would pass for up to date.
        for (&id, refusal) in &self.left_out {
            let name = table(manifest, id)?.object_name().to_string();
            states.request(Resync::of_object(
                id,
                name,
                ResyncCause::LeftOut(refusal.clone()),
            ));
        }
        states.drop_queues()?;
        connection.run(&format!(
            "{} {} UPDATE information_schema.twinlog_node SET schema_state = '{state}'; \
             UPDATE information_schema.twinlog_groups SET totals = {totals} WHERE name = {group}; {} {} {}",
            migrate::note_verified(setup) + views::note_all_fresh(setup),
            set_sequences(catalog, sequences.map(|&(id, state, _)| (id, state))),
            catalog.store(&setup.settings.group, manifest.members.keys())?,
            note_known(&group, catalog.tables.values()),
            restart_progress(&group, Some(&record))
        ))?;
        saver.commit()?;
        connection.run("COMMIT").map(drop)
    }
}
