//! Replays the primary's DDL within its own transaction, and checks what that has made.
//!
//! Whatever goes wrong here has the whole database copied, which is always right.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use twinlog_journal::ObjectId;
use twinlog_replicator::{DEFINITIONS, Flag, FlagCause, Resync, ResyncCause};

use super::progress::REPLAYED;
use super::state::{Setup, View};
use crate::Error;
use crate::catalog::{Catalog, Table};
use crate::change::Doubt;
use crate::client::{Connection, Parameter, identifier, literal};
use crate::error::{code, protocol};
use crate::fence::{FENCE, OPEN_LARGE_OBJECTS};
use crate::schema::ddl::{Ddl, Relation};

/// These can change how a table or its columns are written, and lock no table for that.
const FAR_REACHING: [&str; 6] = [
    "ALTER SCHEMA",
    "ALTER TYPE",
    "ALTER DOMAIN",
    "ALTER EXTENSION",
    "ALTER OPERATOR",
    "DROP OWNED",
];

fn text(text: &str) -> Parameter<'_> {
    Parameter::Value(Some(text.as_bytes()))
}

/// Has the schema replaced.
pub(crate) fn give_up(setup: &Setup, reason: &str) -> Error {
    setup.trusts_schema.store(false, Ordering::Relaxed);
    twinlog_replicator::Error::Outdated(format!("{reason}, so the database is copied again")).into()
}

pub(crate) fn doubt_schema(setup: &Setup, reason: &str) {
    let cause = if setup.settings.context.states.repairs_unasked() {
        FlagCause::Rewrite
    } else {
        FlagCause::Unverified
    };
    setup.flag(DEFINITIONS, cause, reason);
}

pub(crate) fn verify(
    setup: &Setup,
    connection: &mut Connection,
    doubt: Doubt,
) -> Result<(), Error> {
    match doubt {
        Doubt::Replay => setup.flag(DEFINITIONS, FlagCause::Unverified, "the schema has changed"),
        Doubt::Untold if setup.audits_schema() => doubt_schema(
            setup,
            "the schema has changed in a way that fires no trigger",
        ),
        Doubt::Untold => {}
        Doubt::Everything => {
            let members = Arc::clone(&setup.view.lock().members);
            for &id in members.iter().chain([&DEFINITIONS]) {
                setup.flag(id, FlagCause::Unverified, "twinlog has been upgraded");
            }
            connection.run(&note_verified(setup))?;
        }
    }
    Ok(setup.settings.context.states.sync()?)
}

/// The statement that spares other nodes a verification of everything, should this one become the primary.
pub(crate) fn note_verified(setup: &Setup) -> String {
    format!(
        "SELECT twinlog.note('unverified', {}, NULL);",
        setup.group_literal()
    )
}

pub(crate) fn follow_roles(
    setup: &Setup,
    connection: &mut Connection,
    all: &str,
    is_current: bool,
) -> Result<(), Error> {
    let sql = format!("SELECT twinlog.follow_roles($1::jsonb, {is_current})");
    for error in connection
        .execute(&sql, &[text(all)])?
        .rows
        .iter()
        .flatten()
        .flatten()
    {
        let reason = format!(
            "a role cannot follow the primary's ({})",
            String::from_utf8_lossy(error).escape_debug()
        );
        tracing::warn!("group {}: {reason}", setup.settings.group);
        // No trigger tells of a REASSIGN OWNED, which is the likely cause.
        setup.flag(DEFINITIONS, FlagCause::Unverified, &reason);
    }
    Ok(())
}

/// Leaves the setup with the new view.
pub(crate) fn replay(setup: &Setup, connection: &mut Connection, json: &str) -> Result<(), Error> {
    let mut ddl: Ddl = serde_json::from_str(json).map_err(protocol)?;
    // The primary has already checked the bodies, or was told not to.
    ddl.settings.extend(
        [("check_function_bodies", "off"), ("row_security", "on")]
            .map(|(name, value)| (name.into(), value.into())),
    );
    let view = setup.view.lock().clone();
    let replayed = Replay {
        setup,
        connection,
        ddl: &ddl,
        old: &view,
    }
    .run();
    *setup.view.lock() = replayed.map_err(|error| {
        let fail =
            |reason: &str| give_up(setup, &format!("{} cannot be replayed: {reason}", ddl.tag));
        match error {
            Error::Mismatch(reason) => fail(&reason),
            error if error.has_code(code::UNDEFINED_FILE) => fail(&error.to_string()),
            error => error.on_rejection(fail),
        }
    })?;
    Ok(())
}

/// What a transaction that has replayed anything must end with.
pub(crate) fn conclusion(setup: &Setup) -> Result<String, Error> {
    let View { catalog, members } = setup.view.lock().clone();
    Ok(format!(
        "{FENCE} UPDATE information_schema.twinlog_node SET schema_state = '{REPLAYED}'; {}",
        catalog.store(&setup.settings.group, &*members)?
    ))
}

/// A relation's oid on this server, and the value of an expression in which that is `found`.
type Found = (u32, Option<String>);

/// A new column.
#[derive(serde::Deserialize)]
struct Added {
    name: String,
    missing_value: Option<String>,
    is_built_in: bool,
}

struct Replay<'a> {
    setup: &'a Setup,
    connection: &'a mut Connection,
    ddl: &'a Ddl,
    old: &'a View,
}

impl Replay<'_> {
    fn run(&mut self) -> Result<View, Error> {
        let ddl = self.ddl;
        let old = &self.old.catalog;
        // A rename changes no oid, so the two servers' oids are paired before it.
        let known: Vec<_> = old.names().collect();
        let found = self.look_up(
            "(SELECT relnatts::text FROM pg_class WHERE pg_class.oid = found)",
            known.iter().map(|(_, name)| *name),
        )?;
        let widths = BTreeMap::from_iter(
            known
                .iter()
                .zip(&found)
                .filter_map(|((id, _), found)| Some((*id, found.clone()?.1?))),
        );
        let mut ids = BTreeMap::from_iter(
            known
                .iter()
                .zip(found)
                .filter_map(|((id, _), found)| Some((found?.0, *id))),
        );
        self.execute()?;

        let mut touched: Vec<u32> = self.connection.json(
            "SELECT coalesce(json_agg(relation::bigint), '[]') FROM pg_locks WHERE pid = pg_backend_pid() \
             AND locktype = 'relation' AND mode NOT IN ('AccessShareLock', 'RowShareLock', 'RowExclusiveLock')",
        )?;
        let found = self.look_up(
            "twinlog.shape(found)",
            ddl.relations.iter().map(|relation| &*relation.sql_name),
        )?;
        for (relation, found) in ddl.relations.iter().zip(found) {
            let fitting = found.filter(|(_, shape)| shape.as_ref() == Some(&relation.shape));
            let (oid, _) = fitting.ok_or_else(|| {
                Error::Mismatch(format!(
                    "it has left {} unlike the primary's",
                    relation.sql_name.escape_debug()
                ))
            })?;
            if ddl.tag == "ALTER TABLE" {
                let original = relation
                    .original_identity
                    .as_deref()
                    .map_or("NULL".into(), literal);
                self.connection
                    .run(&format!("SELECT twinlog.note_identity({oid}, {original})"))?;
            }
            ids.insert(oid, relation.id);
            touched.push(oid);
        }
        if FAR_REACHING.iter().any(|tag| ddl.tag.starts_with(tag)) {
            touched.extend(ids.keys());
        }
        let view = self.revise(&ids, touched)?;
        // As after a REASSIGN OWNED, of which no trigger tells.
        let is_meant = |id: &ObjectId| {
            view.catalog.tables.contains_key(id)
                || old.tables[id].is_view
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
            doubt_schema(self.setup, "DROP OWNED was run");
        }
        self.doubt_side_effects(&ids, &view)?;
        self.outdate_rows(&view, &widths)?;
        Ok(view)
    }

    /// Runs the statement as its role, among the objects that it met on the primary.
    fn execute(&mut self) -> Result<(), Error> {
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
            let used = self.connection.text(&format!(
                "SELECT ARRAY(SELECT oid FROM pg_enum WHERE enumtypid = to_regtype({name}))"
            ))?;
            let oids: Vec<_> = oids.iter().map(u32::to_string).collect();
            // One that has been renamed or moved keeps its values.
            if ddl.tag == "CREATE TYPE" || used.as_deref() != Some("{}") {
                after += &format!(
                    "SELECT twinlog.number_enum({name}, '{{{}}}', '{}');",
                    oids.join(","),
                    used.unwrap_or_default()
                );
            }
        }
        let settings = serde_json::to_string(&ddl.settings).map_err(protocol)?;
        self.connection.execute(
            "SELECT twinlog.run_as($1, $2, $3::json, NULL)",
            &[text(&ddl.role), text(&ddl.statement), text(&settings)],
        )?;
        self.connection.run(&after).map(drop)
    }

    fn look_up<'n>(
        &mut self,
        expression: &str,
        names: impl Iterator<Item = &'n str>,
    ) -> Result<Vec<Option<Found>>, Error> {
        let names = names.map(literal).collect::<Vec<_>>().join(", ");
        self.connection.json(&format!(
            "SELECT coalesce(json_agg(CASE WHEN found IS NOT NULL THEN json_build_array(found::oid::bigint, {expression}) END ORDER BY place), '[]') \
             FROM unnest(ARRAY[{names}]::text[]) WITH ORDINALITY AS t (name, place), to_regclass(name) AS found"
        ))
    }

    fn revise(
        &mut self,
        ids: &BTreeMap<u32, ObjectId>,
        mut touched: Vec<u32>,
    ) -> Result<View, Error> {
        touched.retain(|oid| ids.contains_key(oid));
        if touched.is_empty() {
            return Ok(self.old.clone());
        }
        let mut here = Catalog::read_some(self.connection, Some(&touched), self.ddl.version)?;
        let mut catalog = Catalog::clone(&self.old.catalog);
        let mut members = BTreeSet::clone(&self.old.members);
        for oid in BTreeSet::from_iter(touched) {
            let id = ids[&oid];
            let own = ObjectId(oid.into());
            let earlier = catalog.tables.remove(&id);
            catalog.others.remove(&id);
            if let Some(mut table) = here.tables.remove(&own) {
                table.encoding.clone_from(&self.ddl.row_encoding);
                // The order of a table that the statement has named was checked with its shape.
                let is_named = self.ddl.relations.iter().any(|named| named.id == id);
                if let Some(earlier) = earlier.filter(|_| !is_named) {
                    table.order_like(&earlier);
                }
                catalog.tables.insert(id, table);
            }
            catalog
                .others
                .extend(here.others.remove(&own).map(|name| (id, name)));
        }
        let born = self
            .ddl
            .born
            .iter()
            .filter(|(group, _)| *group == self.setup.settings.group);
        members.extend(born.flat_map(|(_, tables)| tables));
        members.retain(|id| catalog.tables.contains_key(id));
        Ok(self.setup.view_of(catalog, members))
    }

    /// An extension's script, or a default, may write rows that the journal has too.
    fn doubt_side_effects(
        &mut self,
        ids: &BTreeMap<u32, ObjectId>,
        new: &View,
    ) -> Result<(), Error> {
        let ddl = self.ddl;
        let settings = &self.setup.settings;
        if !ddl.tag.ends_with("EXTENSION")
            && !ddl.relations.iter().any(|relation| relation.is_rewritten)
        {
            return Ok(());
        }
        let written: Vec<u32> = self.connection.json(
            "SELECT coalesce(json_agg(relation::bigint), '[]') FROM pg_locks \
             WHERE pid = pg_backend_pid() AND locktype = 'relation' AND mode = 'RowExclusiveLock'",
        )?;
        for id in written
            .iter()
            .filter_map(|oid| ids.get(oid))
            .filter(|id| new.members.contains(id))
        {
            let reason = format!(
                "{} may have written to {}",
                ddl.tag,
                new.catalog.tables[id].object_name()
            );
            settings.context.states.flag(
                *id,
                &Flag {
                    reason,
                    cause: FlagCause::Rewrite,
                },
            );
        }
        Ok(())
    }

    /// Has each table resynced whose rows, or whose queued changes, may no longer be the primary's.
    fn outdate_rows(
        &mut self,
        new: &View,
        widths: &BTreeMap<ObjectId, String>,
    ) -> Result<(), Error> {
        let settings = &self.setup.settings;
        let tag = &self.ddl.tag;
        let mut stale = BTreeMap::new();
        for id in settings.context.states.diverted() {
            let tables = self
                .old
                .catalog
                .tables
                .get(&id)
                .zip(new.catalog.tables.get(&id));
            // That can rename the values of an enum.
            if tag == "ALTER TYPE" || tables.is_some_and(|(old, new)| !old.is_like(new)) {
                stale.insert(id, format!("{tag} has outdated its queue"));
            }
        }
        for relation in &self.ddl.relations {
            let width = widths
                .get(&relation.id)
                .filter(|_| new.members.contains(&relation.id));
            let added = width
                .map(|width| self.added_columns(relation, width))
                .transpose()?
                .unwrap_or_default();
            if !added.is_empty() && settings.context.states.diverts(relation.id) {
                stale.insert(relation.id, format!("{tag} has outdated its queue"));
            }
            let is_doubtful = relation.is_rewritten || !self.fill(relation, added)?;
            let tables = self
                .old
                .catalog
                .tables
                .get(&relation.id)
                .zip(new.catalog.tables.get(&relation.id));
            let Some((old, table)) =
                tables.filter(|_| is_doubtful && new.members.contains(&relation.id))
            else {
                continue;
            };
            let reason = format!("{tag} has rewritten {}", table.object_name());
            let key = |table: &Table| {
                table
                    .key()
                    .map(|(_, column)| column.name.clone())
                    .collect::<Vec<_>>()
            };
            // Later changes can still find their rows only by a key that was there before.
            if key(table).is_empty()
                || key(table) != key(old)
                || settings.context.states.diverts(relation.id)
            {
                stale.insert(relation.id, reason);
            } else {
                settings.context.states.flag(
                    relation.id,
                    &Flag {
                        reason,
                        cause: FlagCause::Rewrite,
                    },
                );
            }
        }
        for (id, reason) in stale.into_iter().filter(|(id, _)| new.members.contains(id)) {
            let table = &new.catalog.tables[&id];
            if !settings.procedures.contains_key(&table.name) {
                settings.context.states.request(Resync::of_object(
                    id,
                    table.object_name(),
                    ResyncCause::Outdated(reason),
                ));
            }
        }
        Ok(())
    }

    /// Those past the `width` that it had.
    fn added_columns(&mut self, relation: &Relation, width: &str) -> Result<Vec<Added>, Error> {
        self.connection.json(&format!("SELECT coalesce(json_agg(json_build_object('name', quote_ident(attname), 'missing_value', attmissingval::text, \
             'is_built_in', atttypid < 16384)), '[]') FROM pg_attribute \
             WHERE attrelid = {}::regclass AND attnum > {width} AND NOT attisdropped", literal(&relation.sql_name)))
    }

    /// A default such as `now()` is stored once for all old rows, and has another value here.
    /// False if only a copy can give them the primary's.
    fn fill(&mut self, relation: &Relation, added: Vec<Added>) -> Result<bool, Error> {
        for column in added {
            match relation.missing_values.get(&column.name) {
                theirs if theirs == column.missing_value.as_ref() => {}
                // A user's own type is never read as the superuser.
                Some(value) if column.missing_value.is_some() && column.is_built_in => {
                    let sql = "UPDATE pg_attribute SET attmissingval = array_in($3::text::cstring, atttypid, atttypmod) \
                        WHERE attrelid = $1::regclass AND quote_ident(attname) = $2";
                    self.connection.execute(
                        sql,
                        &[text(&relation.sql_name), text(&column.name), text(value)],
                    )?;
                }
                _ => return Ok(false),
            }
        }
        Ok(true)
    }
}
