//! Pairs the primary's oids with the tables here, by their names, once those have the primary's columns.
//!
//! That is what lets a missing or outdated table be copied. An active table whose entry turns out to be wrong
//! is outdated first.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use twinlog_journal::ObjectId;
use twinlog_replicator::{DeleteGuard, ResyncCause};

use crate::Result;
use crate::apply::outdated::Migrated;
use crate::apply::progress::note_known;
use crate::apply::state::{BackupGroup, View};
use crate::catalog::{Catalog, Table};
use crate::client::{Connection, literal};
use crate::describe::remember_names;
use crate::reading::has_rows;

enum Change<'a> {
    /// The table here is the primary's.
    Adopt(ObjectId, Box<Table>),
    Outdate(ObjectId),
    /// It is about to get a check or an index, and apply must reckon with that.
    Tighten(ObjectId, &'a Table),
    Forget(ObjectId),
    NameSequence(ObjectId, &'a String),
}

pub(crate) struct Pairing<'a> {
    pub(crate) backup: &'a BackupGroup,
    pub(crate) theirs: &'a Catalog,
    /// No statement was committed while `theirs` was read.
    pub(crate) is_quiet: bool,
    pub(crate) guard: DeleteGuard,
}

/// Whether the group has all that it carries under the primary's names.
pub(crate) fn is_paired(backup: &BackupGroup, theirs: &Catalog) -> bool {
    let view = backup.view();
    let is_right = |id: &ObjectId| match (view.catalog.tables.get(id), theirs.tables.get(id)) {
        (Some(own), Some(table)) => !own.is_outdated && own.has_layout_of(table),
        (own, None) => own.is_none_or(|own| !own.is_view),
        (None, Some(_)) => false,
    };
    view.members.iter().all(is_right)
        && backup.views(theirs).all(|id| is_right(&id))
        && (theirs.others.iter()).all(|(id, name)| view.catalog.others.get(id) == Some(name))
}

/// Takes one of the backup's own relations for the primary's of that name, unless it has rows.
pub(super) fn disown(connection: &mut Connection, (catalog, oid): (u32, u32)) -> Result<bool> {
    let table = connection.text(&format!(
        "SELECT oid::regclass FROM pg_class WHERE (tableoid, oid, relkind) = ({catalog}, {oid}, 'r')"
    ))?;
    if let Some(table) = table {
        connection.run("BEGIN")?;
        let has_rows = has_rows(connection, &table)?;
        connection.run("COMMIT")?;
        if has_rows {
            return Ok(false);
        }
    }
    connection.run(&format!(
        "DELETE FROM information_schema.twinlog_own WHERE (classid, objid) = ({catalog}, {oid})"
    ))?;
    Ok(true)
}

pub(crate) fn is_own_table(connection: &mut Connection, name: &str) -> Result<bool> {
    connection.exists(&format!(
        "SELECT 1 FROM information_schema.twinlog_own WHERE (classid, objid) = ('pg_class'::regclass, to_regclass({}))",
        literal(name)
    ))
}

fn has_same_columns(one: &Table, other: &Table) -> bool {
    let [ones, others] = [one, other].map(|table| {
        let columns = table
            .stored()
            .map(|(_, column)| (&column.name, &column.type_name));
        columns.collect::<BTreeSet<_>>()
    });
    ones == others && one.is_view == other.is_view
}

impl Pairing<'_> {
    /// `pending` are the relations whose definitions may yet be replaced. Returns whether anything has changed.
    pub(crate) fn run(
        &self,
        connection: &mut Connection,
        pending: &BTreeSet<ObjectId>,
    ) -> Result<bool> {
        let backup = self.backup;
        let view = backup.view();
        let is_due = |(id, table): (&ObjectId, &Table)| {
            let own = view.catalog.tables.get(id);
            !pending.contains(id)
                && own.is_none_or(|own| own.is_outdated || !own.has_layout_of(table))
        };
        let mut here = HashMap::new();
        if self.theirs.tables.iter().any(is_due) {
            here = self.read_tables(connection)?;
        }
        if self.changes(&view, &here, pending).is_empty() {
            return Ok(false);
        }
        let mut adopted = Vec::new();
        backup.edit_view(connection, |view| {
            let changes = self.changes(view, &here, pending);
            let has_changes = !changes.is_empty();
            for change in changes {
                if let Change::Adopt(id, _) = change {
                    adopted.push(id);
                }
                self.make(view, change);
            }
            Ok(has_changes)
        })?;
        // Only now, so that no copy begins under the old entry.
        adopted
            .iter()
            .for_each(|&id| backup.context.states.unblock(id));
        backup.context.states.sync()?;
        let tables = adopted.iter().map(|id| &self.theirs.tables[id]);
        connection.run(&note_known(&backup.group_literal(), tables))?;
        remember_names(&backup.group.directory, self.theirs).map(|()| true)
    }

    /// For another group than the one that is repairing. It changes only how carefully apply writes.
    pub(crate) fn tighten(&self, connection: &mut Connection) -> Result<()> {
        let tightenings = |view: &View| {
            let mut changes = self.changes(view, &HashMap::new(), &BTreeSet::new());
            changes.retain(
                |change| matches!(change, Change::Tighten(id, _) if view.members.contains(id)),
            );
            changes
        };
        if !tightenings(&self.backup.view()).is_empty() {
            self.backup.edit_view(connection, |view| {
                tightenings(view)
                    .into_iter()
                    .for_each(|change| self.make(view, change));
                Ok(true)
            })?;
        }
        Ok(())
    }

    /// Those that can stand for one of the primary's, by their names in SQL.
    fn read_tables(&self, connection: &mut Connection) -> Result<HashMap<String, Table>> {
        let own: HashMap<ObjectId, u32> = connection.json(
            "SELECT coalesce(json_object_agg(objid, classid::bigint), '{}') FROM information_schema.twinlog_own WHERE classid = 'pg_class'::regclass",
        )?;
        let mut here = HashMap::new();
        for (oid, table) in Catalog::read(connection)?.tables {
            let is_free = match own.get(&oid) {
                Some(&catalog) => {
                    self.theirs.by_sql_name(&table.sql_name).is_some()
                        && disown(connection, (catalog, oid.0 as u32))?
                }
                None => true,
            };
            if is_free {
                here.insert(table.sql_name.clone(), table);
            }
        }
        Ok(here)
    }

    fn changes(
        &self,
        view: &View,
        here: &HashMap<String, Table>,
        pending: &BTreeSet<ObjectId>,
    ) -> Vec<Change<'_>> {
        let Migrated {
            relations: migrated,
            has_others,
        } = self.backup.migrated.lock().clone().unwrap_or_default();
        let is_certain = self.is_quiet && !has_others;
        // Apply may be writing to these.
        let views: Vec<_> = self
            .backup
            .others()
            .map(|other| other.view())
            .chain([view.clone()])
            .collect();
        let taken: HashMap<_, _> = (views.iter().flat_map(View::member_tables))
            .filter(|(_, table)| !table.is_outdated)
            .map(|(id, table)| (&table.sql_name, id))
            .collect();
        let mut changes = Vec::new();
        for (&id, table) in self
            .theirs
            .tables
            .iter()
            .filter(|(id, _)| !migrated.contains(id))
        {
            match view.catalog.tables.get(&id).filter(|own| !own.is_outdated) {
                Some(own) if own.has_layout_of(table) => {
                    if (table.runs_user_code && !own.runs_user_code)
                        || (table.has_other_unique && !own.has_other_unique)
                    {
                        changes.push(Change::Tighten(id, table));
                    }
                    continue;
                }
                Some(_) if is_certain => changes.push(Change::Outdate(id)),
                Some(_) => continue,
                None => {}
            }
            if let Some(own) = here.get(&table.sql_name)
                && has_same_columns(own, table)
                && !pending.contains(&id)
                && taken.get(&table.sql_name).is_none_or(|by| *by == id)
            {
                let mut adopted = table.clone();
                adopted.runs_user_code |= own.runs_user_code;
                adopted.has_other_unique |= own.has_other_unique;
                changes.push(Change::Adopt(id, Box::new(adopted)));
            }
        }
        // A table that the group carries leaves by an entry of the journal.
        for (id, own) in &view.catalog.tables {
            let is_carried = view.members.contains(id) && !own.is_view;
            if !self.theirs.tables.contains_key(id) && !migrated.contains(id) && !is_carried {
                changes.push(Change::Forget(*id));
            }
        }
        for (id, name) in &self.theirs.others {
            let own = view.catalog.others.get(id);
            if !migrated.contains(id) && own != Some(name) && (is_certain || own.is_none()) {
                changes.push(Change::NameSequence(*id, name));
            }
        }
        changes
    }

    fn make(&self, view: &mut View, change: Change<'_>) {
        let backup = self.backup;
        let states = &backup.context.states;
        match change {
            Change::Adopt(id, table) => {
                if table.is_view && backup.is_keeper() {
                    Arc::make_mut(&mut view.members).insert(id);
                }
                let name = table.object_name().to_string();
                // A materialized view that no statement has told of is not on its way yet.
                if view.members.contains(&id) && !states.diverts(id) {
                    let cause = ResyncCause::Outdated("it has been made here".into());
                    backup.request_resync(id, &table, cause);
                }
                let catalog = Arc::make_mut(&mut view.catalog);
                catalog.missing.remove(&id);
                catalog.tables.insert(id, *table);
                states.rename(id, name);
            }
            Change::Outdate(id) => {
                backup.outdate(view, id, "its definition is not the primary's", self.guard)
            }
            Change::Tighten(id, table) => {
                if let Some(own) = Arc::make_mut(&mut view.catalog).tables.get_mut(&id) {
                    own.runs_user_code |= table.runs_user_code;
                    own.has_other_unique |= table.has_other_unique;
                }
            }
            Change::Forget(id) => view.forget(id),
            Change::NameSequence(id, name) => {
                Arc::make_mut(&mut view.catalog)
                    .others
                    .insert(id, name.clone());
            }
        }
    }
}
