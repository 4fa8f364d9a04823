//! Replays the primary's DDL within its own transaction, and checks what that has made.
//!
//! A statement that fails, or that leaves anything other than it did on the primary, is undone and skipped.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering;

use serde::Deserialize;
use twinlog_journal::ObjectId;
use twinlog_replicator::{DEFINITIONS, FlagCause, ResyncCause};

use super::clone_roles::{Made, follow_in_clone};
use super::skip;
use super::state::{BackupGroup, View};
use crate::catalog::{Catalog, Table};
use crate::change::{Doubt, RoleList};
use crate::client::{Connection, Parameter, bind, identifier, literal, number_array, text_array};
use crate::error::{code, protocol};
use crate::fence::{FENCE_CHANGES, OPEN_LARGE_OBJECTS};
use crate::schema::ddl::{Ddl, Relation};
use crate::{Error, Result};

/// These can change how a table or its columns are written, and lock no table for that.
const FAR_REACHING: [&str; 6] = [
    "ALTER SCHEMA",
    "ALTER TYPE",
    "ALTER DOMAIN",
    "ALTER EXTENSION",
    "ALTER OPERATOR",
    "DROP OWNED",
];

pub(super) fn doubt_schema(backup: &BackupGroup, reason: &str) {
    let cause = if backup.context.states.repairs_unasked() {
        FlagCause::Rewrite
    } else {
        FlagCause::Unverified
    };
    backup.flag(DEFINITIONS, cause, reason);
}

pub(crate) fn verify(
    backup: &BackupGroup,
    connection: &mut Connection,
    doubt: Doubt,
) -> Result<()> {
    match doubt {
        Doubt::Replay => backup.flag(DEFINITIONS, FlagCause::Unverified, "the schema has changed"),
        Doubt::Unjournaled if backup.is_keeper() => doubt_schema(
            backup,
            "the schema has changed in a way that fires no trigger",
        ),
        Doubt::Unjournaled => {}
        Doubt::Everything => {
            let members = backup.view().members;
            for &id in members.iter().chain([&DEFINITIONS]) {
                backup.flag(id, FlagCause::Unverified, "twinlog has been upgraded");
            }
            connection.run(&note_verified(backup))?;
        }
    }
    Ok(backup.context.states.sync()?)
}

/// The statement that spares other nodes a verification of everything, should this one become the primary.
pub(crate) fn note_verified(backup: &BackupGroup) -> String {
    format!(
        "SELECT twinlog.note('unverified', {}, NULL);",
        backup.group_literal()
    )
}

pub(crate) fn follow_roles(
    backup: &BackupGroup,
    connection: &mut Connection,
    all: &str,
    list: RoleList,
) -> Result<()> {
    if let Some(rules) = &backup.clone_rules {
        *rules.roles.lock() = all.to_owned();
        return follow_in_clone(connection, all, Made::AsStandIns);
    }
    let renamed = "SELECT FROM information_schema.twinlog_node, jsonb_each(roles) WHERE $1::jsonb #> ARRAY['roles', key, 'name'] <> value -> 'name'";
    if connection.execute(renamed, &[Parameter::text(all)])?.count > 0 {
        // A clone changes no role of its server's.
        backup.context.states.note_unreplayable();
    }
    let is_current = list == RoleList::Current;
    let sql = format!("SELECT twinlog.follow_roles($1::jsonb, {is_current})");
    let failures = connection.execute(&sql, &[Parameter::text(all)])?;
    for error in failures.rows.iter().flatten().flatten() {
        let reason = format!(
            "a role cannot follow the primary's ({})",
            String::from_utf8_lossy(error).escape_debug()
        );
        tracing::warn!("group {}: {reason}", backup.group.name);
        // No trigger tells of a REASSIGN OWNED, which is the likely cause.
        backup.flag(DEFINITIONS, FlagCause::Unverified, &reason);
    }
    Ok(())
}

/// Leaves the group with the new view.
pub(crate) fn replay(backup: &BackupGroup, connection: &mut Connection, json: &str) -> Result<()> {
    backup.statements.fetch_add(1, Ordering::SeqCst);
    let mut ddl: Ddl = serde_json::from_str(json).map_err(protocol)?;
    // The primary has already checked the bodies, or was told not to.
    for (name, value) in [("check_function_bodies", "off"), ("row_security", "on")] {
        ddl.settings.insert(name.into(), value.into());
    }
    if let Some(migrated) = &mut *backup.migrated.lock() {
        migrated.note(&ddl);
    }
    let view = match backup.groups.replayer(&ddl) {
        Some(group) if group != backup.group.name => skip::pass_over(backup, connection, &ddl)?,
        None => skip::skip(
            backup,
            connection,
            &ddl,
            "it is about the tables of several groups",
        )?,
        Some(_) => match try_replay(backup, connection, &ddl) {
            Err(Error::Mismatch(reason)) => skip::skip(backup, connection, &ddl, &reason)?,
            replayed => replayed?,
        },
    };
    *backup.view.lock() = view;
    Ok(())
}

/// After a `Mismatch`, nothing of the statement is left.
fn try_replay(backup: &BackupGroup, connection: &mut Connection, ddl: &Ddl) -> Result<View> {
    if ddl.statement.is_empty() {
        let reason = "its text is not in what the client has sent";
        return Err(Error::Mismatch(reason.into()));
    }
    let old = &backup.view();
    connection.attempt(|connection| {
        let mut replay = Replay {
            backup,
            connection,
            ddl,
            old,
        };
        replay.run().map_err(|error| match error {
            // The primary may have room for more locks.
            Error::Server { code, message } if code == code::OUT_OF_MEMORY => {
                Error::Mismatch(message)
            }
            error => error.on_rejection(|reason| Error::Mismatch(reason.into())),
        })
    })
}

/// What a transaction that has replayed anything must end with.
pub(super) fn conclusion(backup: &BackupGroup) -> Result<String> {
    let View { catalog, members } = backup.view();
    Ok(FENCE_CHANGES.to_owned() + &catalog.store(&backup.group.name, &*members)?)
}

/// A relation that has been looked up by its name.
#[derive(Deserialize)]
struct Located {
    /// On this server.
    oid: u32,
    /// Of the expression that was asked for.
    value: Option<String>,
}

/// A new column.
#[derive(Deserialize)]
struct Added {
    name: String,
    missing_value: Option<String>,
    is_built_in: bool,
}

struct Replay<'a> {
    backup: &'a BackupGroup,
    connection: &'a mut Connection,
    ddl: &'a Ddl,
    old: &'a View,
}

impl Replay<'_> {
    fn run(&mut self) -> Result<View> {
        let ddl = self.ddl;
        let old = &self.old.catalog;
        // A rename changes no oid, so the two servers' oids are paired before it.
        let width = "(SELECT relnatts::text FROM pg_class WHERE pg_class.oid = found)";
        let found = self.look_up(width, old.names().map(|(_, name)| name))?;
        let mut ids = BTreeMap::new();
        let mut widths = BTreeMap::new();
        for ((id, _), found) in old.names().zip(found) {
            if let Some(Located { oid, value }) = found {
                ids.insert(oid, id);
                widths.extend(value.map(|width| (id, width)));
            }
        }
        let of_others = self.tables_of_others()?;
        if ddl.tag == "DROP OWNED" && self.backup.clone_rules.is_some() {
            return Err(Error::Mismatch(
                "it would revoke rights on the server's other databases".into(),
            ));
        }
        self.execute()?;

        let mut touched =
            self.locked("NOT IN ('AccessShareLock', 'RowShareLock', 'RowExclusiveLock')")?;
        let names = ddl.relations.iter().map(|relation| &*relation.sql_name);
        let found = self.look_up("twinlog.shape(found)", names)?;
        for (relation, found) in ddl.relations.iter().zip(found) {
            // Its name may stand for another table here, after a statement that was skipped.
            let is_meant = |oid| match ids.get(&oid) {
                Some(id) => *id == relation.id || !self.old.members.contains(id),
                None => !self.old.members.contains(&relation.id),
            };
            let fitting = found.filter(|found| {
                found.value.as_ref() == Some(&relation.shape) && is_meant(found.oid)
            });
            let Located { oid, .. } = fitting.ok_or_else(|| {
                Error::Mismatch(format!(
                    "it has left {} unlike the primary's",
                    relation.sql_name.escape_debug()
                ))
            })?;
            if ddl.tag == "ALTER TABLE" {
                let original = relation.original_identity.as_deref();
                let original = original.map_or("NULL".into(), literal);
                self.connection
                    .run(&format!("SELECT twinlog.note_identity({oid}, {original})"))?;
            }
            ids.insert(oid, relation.id);
            touched.push(oid);
        }
        if FAR_REACHING.iter().any(|tag| ddl.tag.starts_with(tag)) {
            touched.extend(ids.keys().chain(of_others.keys()));
        }
        self.require_unchanged(of_others, &touched)?;
        let view = self.revise(&ids, touched)?;
        // As after a REASSIGN OWNED, of which no trigger tells.
        let is_meant = |id: &ObjectId| {
            view.catalog.tables.contains_key(id)
                || old.tables[id].is_view
                || !self.old.members.contains(id)
                || ddl.dropped.contains(id)
                || ddl.relations.iter().any(|named| named.id == *id)
        };
        if let Some((_, table)) = old.tables.iter().find(|(id, _)| !is_meant(id)) {
            return Err(Error::Mismatch(format!(
                "it would drop {}, which the primary still has",
                table.object_name()
            )));
        }
        if ddl.tag == "DROP OWNED" {
            doubt_schema(self.backup, "DROP OWNED was run");
        }
        self.doubt_side_effects(&ids, &view)?;
        self.outdate_rows(&view, &widths)?;
        Ok(view)
    }

    /// The tables that other groups carry, by their oids here.
    fn tables_of_others(&mut self) -> Result<BTreeMap<u32, Table>> {
        let mut all = BTreeMap::new();
        for other in self.backup.others() {
            let view = other.view();
            let tables = || view.member_tables().map(|(_, table)| table);
            let found = self.look_up("NULL", tables().map(|table| &*table.sql_name))?;
            for (table, found) in tables().zip(found) {
                if let Some(found) = found.filter(|_| !table.is_view && !table.is_outdated) {
                    all.insert(found.oid, table.clone());
                }
            }
        }
        Ok(all)
    }

    /// Another group's rows have no order against this statement, so only a repair may change its tables.
    fn require_unchanged(
        &mut self,
        mut tables: BTreeMap<u32, Table>,
        touched: &[u32],
    ) -> Result<()> {
        tables.retain(|oid, _| touched.contains(oid));
        if tables.is_empty() {
            return Ok(());
        }
        let oids: Vec<_> = tables.keys().copied().collect();
        let here = Catalog::read_some(self.connection, Some(&oids), self.ddl.version)?;
        for (oid, table) in tables {
            let now = here.tables.get(&ObjectId(oid.into()));
            if !now.is_some_and(|now| now.has_layout_of(&table)) {
                let name = table.object_name();
                return Err(Error::Mismatch(format!(
                    "it changes {name}, which another group carries"
                )));
            }
        }
        Ok(())
    }

    /// Runs the statement as its role, among the objects that it met on the primary.
    fn execute(&mut self) -> Result<()> {
        let ddl = self.ddl;
        let mut before = String::new();
        let mut after = String::new();
        for (stand_in, definition) in &ddl.stand_ins {
            let role = identifier(&ddl.role);
            before += &format!("CREATE {stand_in} {definition}; ALTER {stand_in} OWNER TO {role};");
            after += &format!("DROP {stand_in};");
        }
        // Only a superuser may switch an internal trigger. The fence is made one again at the commit.
        if ddl.tag == "ALTER TABLE" && ddl.statement.to_ascii_uppercase().contains("TRIGGER") {
            before += "UPDATE pg_trigger SET tgisinternal = false WHERE tgname = 'twinlog_fence';";
        }
        if matches!(&*ddl.tag, "GRANT" | "REVOKE") {
            before += OPEN_LARGE_OBJECTS;
        }
        self.connection.run(&before)?;
        for (name, oids) in &ddl.enums {
            let name = literal(name);
            let used = self.connection.string(&format!(
                "SELECT ARRAY(SELECT oid FROM pg_enum WHERE enumtypid = to_regtype({name}))"
            ))?;

            // One that has been renamed or moved keeps its values.
            if ddl.tag == "CREATE TYPE" || used != "{}" {
                let oids = number_array(oids);
                after += &format!("SELECT twinlog.number_enum({name}, {oids}, '{used}');");
            }
        }
        let settings = serde_json::to_string(&ddl.settings).map_err(protocol)?;
        self.connection.execute(
            "SELECT twinlog.run_as($1, $2, $3::json, NULL)",
            &[&*ddl.role, &ddl.statement, &settings].map(Parameter::text),
        )?;
        self.connection.run(&after)
    }

    fn look_up<'n>(
        &mut self,
        expression: &str,
        names: impl Iterator<Item = &'n str>,
    ) -> Result<Vec<Option<Located>>> {
        let names = text_array(names);
        self.connection.json(&format!(
            "SELECT coalesce(json_agg(CASE WHEN found IS NOT NULL THEN json_build_object('oid', found::oid::bigint, 'value', {expression}) END ORDER BY place), '[]') \
             FROM unnest({names}) WITH ORDINALITY AS t (name, place), to_regclass(name) AS found"
        ))
    }

    fn revise(&mut self, ids: &BTreeMap<u32, ObjectId>, mut touched: Vec<u32>) -> Result<View> {
        touched.retain(|oid| ids.contains_key(oid));
        let is_known = |id: &ObjectId| self.old.catalog.missing.contains_key(id);
        if touched.is_empty() && !self.ddl.dropped.iter().any(is_known) {
            return Ok(self.old.clone());
        }
        let mut here = Catalog::read_some(self.connection, Some(&touched), self.ddl.version)?;
        let mut catalog = Catalog::clone(&self.old.catalog);
        let mut members = BTreeSet::clone(&self.old.members);
        touched.sort_unstable();
        touched.dedup();
        for oid in touched {
            let id = ids[&oid];
            let own = ObjectId(oid.into());
            let earlier = catalog.tables.remove(&id);
            catalog.others.remove(&id);
            if let Some(mut table) = here.tables.remove(&own) {
                table.encoding.clone_from(&self.ddl.row_encoding);
                // The order of a table that the statement has named was checked with its shape.
                let is_named = self.ddl.relations.iter().any(|named| named.id == id);
                table.is_outdated = earlier.as_ref().is_some_and(|earlier| earlier.is_outdated);
                if let Some(earlier) = earlier
                    && !is_named
                {
                    table.order_like(&earlier);
                }
                catalog.tables.insert(id, table);
            }
            if let Some(name) = here.others.remove(&own) {
                catalog.others.insert(id, name);
            }
        }
        members.retain(|id| catalog.tables.contains_key(id) || catalog.missing.contains_key(id));
        let mut view = self.backup.view_of(catalog, members);
        view.admit_born(self.ddl, &self.backup.group.name);
        for &id in &self.ddl.dropped {
            view.forget(id);
        }
        Ok(view)
    }

    /// An extension's script, or a default, may write rows that the journal has too.
    fn doubt_side_effects(&mut self, ids: &BTreeMap<u32, ObjectId>, new: &View) -> Result<()> {
        let Ddl { tag, relations, .. } = self.ddl;
        if !tag.ends_with("EXTENSION") && !relations.iter().any(|named| named.is_rewritten) {
            return Ok(());
        }
        for oid in self.locked("= 'RowExclusiveLock'")? {
            if let Some(&id) = ids.get(&oid)
                && let Some(table) = new.member(id)
            {
                let reason = format!("{tag} may have written to {}", table.object_name());
                self.backup.flag(id, FlagCause::Rewrite, &reason);
            }
        }
        Ok(())
    }

    /// The relations on which this transaction has a lock whose mode fits `condition`.
    fn locked(&mut self, condition: &str) -> Result<Vec<u32>> {
        self.connection.list(&format!(
            "SELECT relation::bigint FROM pg_locks \
             WHERE pid = pg_backend_pid() AND locktype = 'relation' AND mode {condition}"
        ))
    }

    /// Has each table resynced whose rows, or whose queued changes, may no longer be the primary's.
    /// `widths` has how many columns each relation had before the statement.
    fn outdate_rows(&mut self, new: &View, widths: &BTreeMap<ObjectId, String>) -> Result<()> {
        let states = &self.backup.context.states;
        let tag = &self.ddl.tag;
        let old = &self.old.catalog;
        let before_and_after = |id| old.tables.get(&id).zip(new.member(id));
        let mut stale = BTreeMap::new();
        for id in states.diverted() {
            // That can rename the values of an enum.
            if tag == "ALTER TYPE"
                || before_and_after(id).is_some_and(|(old, new)| !old.is_like(new))
            {
                stale.insert(id, format!("{tag} has outdated its queue"));
            }
        }
        for relation in &self.ddl.relations {
            let id = relation.id;
            if self.backup.stillborn.lock().contains(&id) && !old.tables.contains_key(&id) {
                stale.insert(id, "it has refused the rows that it was made with".into());
            }
            let added = match widths.get(&id) {
                Some(width) if new.members.contains(&id) => self.added_columns(relation, width)?,
                _ => Vec::new(),
            };
            if !added.is_empty() && states.diverts(id) {
                stale.insert(id, format!("{tag} has outdated its queue"));
            }
            let is_doubtful = relation.is_rewritten || !self.fill(relation, added)?;
            if is_doubtful && let Some((old, table)) = before_and_after(id) {
                let reason = format!("{tag} has rewritten {}", table.object_name());
                // Later changes can still find their rows only by a key that was there before.
                let key = key_names(table);
                if key.is_empty() || key != key_names(old) || states.diverts(id) {
                    stale.insert(id, reason);
                } else {
                    self.backup.flag(id, FlagCause::Rewrite, &reason);
                }
            }
        }
        for (id, reason) in stale {
            if let Some(table) = new.member(id)
                && !(self.backup.has_procedures(table) && old.tables.contains_key(&id))
            {
                self.backup
                    .request_resync(id, table, ResyncCause::Outdated(reason));
            }
        }
        Ok(())
    }

    /// Those past the `width` that it had.
    fn added_columns(&mut self, relation: &Relation, width: &str) -> Result<Vec<Added>> {
        let template = include_str!("../sql/added_columns.sql");
        let query = bind(template, &[&literal(&relation.sql_name), &width]);
        self.connection.list(&query)
    }

    /// A default such as `now()` is stored once for all old rows, and has another value here.
    /// False if only a copy can give them the primary's.
    fn fill(&mut self, relation: &Relation, added: Vec<Added>) -> Result<bool> {
        for column in added {
            match relation.missing_values.get(&column.name) {
                theirs if theirs == column.missing_value.as_ref() => {}
                // A user's own type is never read as the superuser.
                Some(value) if column.missing_value.is_some() && column.is_built_in => {
                    let values = [&*relation.sql_name, &column.name, value].map(Parameter::text);
                    let sql = "UPDATE pg_attribute SET attmissingval = array_in($3::text::cstring, atttypid, atttypmod) \
                        WHERE attrelid = $1::regclass AND quote_ident(attname) = $2";
                    self.connection.execute(sql, &values)?;
                }
                _ => return Ok(false),
            }
        }
        Ok(true)
    }
}

fn key_names(table: &Table) -> Vec<&str> {
    table.key().map(|(_, column)| &*column.name).collect()
}
