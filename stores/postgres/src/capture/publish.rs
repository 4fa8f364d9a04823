//! Changes the publications: for new tables, and at the operator's word.

use std::time::{Duration, Instant};

use twinlog_replicator::{CaptureMode, GroupIndex, Journaling, JournalingCommand, Listed};

use super::namespace::{FoundTable, Namespace};
use super::state::Capture;
use crate::catalog::{Catalog, SENDS_GENERATED, own_name};
use crate::client::{Connection, Interrupt, MOST_LOCKED, Purpose, bind, literal, text_array};
use crate::describe::remember_names;
use crate::error::code;
use crate::{Error, Result};

/// While it waits for a lock, the application's own statements queue behind it.
const LOCK_WAIT: &str = "200ms";
const BETWEEN_TRIES: Duration = Duration::from_secs(1);
const ORDER_WAIT: Duration = Duration::from_secs(30);
/// No trigger reports twinlog's own statements. A group that gains a table must vouch for no later time until it has
/// journaled the start, or the backup would take the table for copied once the other group has let it go.
const TELL_STREAMS: &str = r#"SELECT twinlog.tell('{"kind": "members"}');"#;

/// What the database is to remember of a table.
enum Note {
    /// Nothing, so it counts as new again.
    Forget,
    /// The group that has had it last, if any.
    LastGroup(Option<GroupIndex>),
}

/// The statements that put a table into one group's publication, or into none.
fn assignment(
    capture: &Capture,
    namespace: &Namespace<'_>,
    table: &FoundTable,
    to: Option<GroupIndex>,
    note: Note,
) -> String {
    let FoundTable { id, sql_name, .. } = table;
    let group_name = |group| &capture.rules().get(group).group;
    let alter = |group, verb: &str| {
        let publication = own_name(group_name(group));
        format!("ALTER PUBLICATION {publication} {verb} TABLE ONLY {sql_name};")
    };
    let mut sql = String::new();
    for (group, _) in namespace.published(table) {
        if Some(group) != to {
            sql += &alter(group, "DROP");
        }
    }
    if let Some(group) = to {
        if table.lacks_identity && capture.mode_of(group).journals_changes() {
            sql += &format!("SELECT twinlog.give_identity({id});");
        }
        if namespace.published(table).all(|(other, _)| other != group) {
            sql += &alter(group, "ADD");
        }
    }
    let value = match note {
        Note::Forget => "NULL".into(),
        Note::LastGroup(group) => format!(
            "coalesce(twinlog.noted('table', '{id}') - 'is_suspended', '{{}}') || jsonb_build_object('group', {})",
            group.map_or("NULL".into(), |group| literal(group_name(group)))
        ),
    };
    sql + &format!("SELECT twinlog.note('table', '{id}', {value});")
}

/// The statements that are still to be run, for a table each.
pub(crate) fn pending(capture: &Capture, namespace: &Namespace<'_>) -> Vec<String> {
    let rules = capture.rules();
    let due = |table: &FoundTable| {
        let assign = |to, note| assignment(capture, namespace, table, to, note);
        let Some(group) = namespace.journaling(table).group() else {
            // No rule reaches an excluded table, so it stays new.
            let is_due = (!table.is_known || table.is_orphan(rules)) && !table.is_excluded(rules);
            return is_due.then(|| assign(None, Note::LastGroup(None)));
        };
        let selection = rules.get(group);
        let publications = namespace.published(table).count();
        if selection.excludes(&table.name()) || !table.is_publishable {
            return (publications > 0).then(|| assign(None, Note::Forget));
        }
        let lacks_identity = table.lacks_identity && capture.mode_of(group).journals_changes();
        let is_recorded = table.last_group.as_ref() == Some(&selection.group);
        // One that an administrator has put into two publications stays in both.
        let is_due = publications == 0 || (publications == 1 && (lacks_identity || !is_recorded));
        is_due.then(|| assign(Some(group), Note::LastGroup(Some(group))))
    };
    namespace.tables.iter().filter_map(due).collect()
}

/// False if a table's lock could not be had.
fn run_each(connection: &mut Connection, all: &[String]) -> Result<bool> {
    let mut is_done = true;
    for (place, statements) in all.iter().enumerate() {
        // The last commit makes those before it durable.
        let wait = if place + 1 < all.len() {
            "off"
        } else {
            "local"
        };
        match connection.run(&format!(
            "SET LOCAL lock_timeout = '{LOCK_WAIT}'; SET LOCAL synchronous_commit = {wait}; {statements}"
        )) {
            // It has just been dropped or renamed.
            Err(error)
                if error.has_code(code::LOCK_NOT_AVAILABLE)
                    || error.has_code(code::UNDEFINED_TABLE) =>
            {
                is_done = false
            }
            other => other?,
        }
    }
    Ok(is_done)
}

/// Gives each new table its journal, as far as that needs no waiting. Also says whether that was all.
pub(super) fn publish_new<'a>(
    capture: &'a Capture,
    connection: &mut Connection,
) -> Result<(Namespace<'a>, bool)> {
    let _alone = capture.database.changing.lock();
    let namespace = Namespace::read(capture.rules(), connection)?;
    let pending = pending(capture, &namespace);
    if pending.is_empty() {
        return Ok((namespace, true));
    }
    connection.run(
        "SELECT twinlog.note('table', relid::text, NULL) FROM twinlog.known WHERE NOT EXISTS (SELECT FROM pg_class WHERE oid = relid)",
    )?;
    let is_done = run_each(connection, &pending)?;
    Ok((Namespace::read(capture.rules(), connection)?, is_done))
}

/// Makes every group's publication, since a new table may belong to any of them.
pub(crate) fn make_publications(capture: &Capture, connection: &mut Connection) -> Result<()> {
    let _alone = capture.database.changing.lock();
    let rules = capture.rules();
    for (group, selection) in rules.all() {
        let name = own_name(&selection.group);
        let (kind, actions) = match capture.mode_of(group) {
            CaptureMode::Journal => ("journals", "insert, update, delete, truncate"),
            CaptureMode::Snapshot { .. } => ("lists", ""),
        };
        let mut options = format!("publish = '{actions}', publish_via_partition_root = false");
        if connection.version >= SENDS_GENERATED {
            options += ", publish_generated_columns = stored";
        }
        let query = include_str!("../sql/publication_kind.sql");
        let others = rules.all().filter(|(other, _)| *other != group);
        let sql = match connection.text(&bind(query, &[&literal(&name)]))? {
            Some(_) if group != capture.group => String::new(),
            // Altering it would wait for any open transaction that has made a table.
            Some(found) if found == kind => "SELECT twinlog.keep_updatable()".into(),
            Some(_) => {
                format!("ALTER PUBLICATION {name} SET ({options}); SELECT twinlog.keep_updatable()")
            }
            // At a group's first start, all that no other group has had is new.
            None => format!(
                "CREATE PUBLICATION {name} WITH ({options}); SELECT twinlog.note('table', relid::text, NULL) \
                 FROM twinlog.known WHERE coalesce(group_name, '') <> ALL ({})",
                text_array(others.map(|(_, other)| &other.group))
            ),
        };
        connection.run(&sql)?;
        // The default group gets a new table from the very statement that makes it.
        let is_default_group = capture.mode_of(group).journals_changes()
            && !rules.reads_names()
            && rules.default_journal() == Journaling::To(group);
        connection.run(&format!(
            "SELECT twinlog.note('default group', {}, to_jsonb(nullif({is_default_group}, false)))",
            literal(&selection.group)
        ))?;
    }
    Ok(())
}

pub(crate) fn publish(
    capture: &Capture,
    connection: &mut Connection,
    interrupt: &Interrupt,
) -> Result<()> {
    make_publications(capture, connection)?;
    while !publish_new(capture, connection)?.1 {
        if !capture.rest(BETWEEN_TRIES) || interrupt() {
            return Err(Error::Interrupted);
        }
    }
    retire_groups(capture, connection)?;
    remember_names(capture.state_directory(), &Catalog::read(connection)?)
}

/// Dropping a publication takes a lock for each of its tables. While it has too many for that, this gives the
/// statement that takes some out.
pub(crate) fn thin_out(connection: &mut Connection, publication: &str) -> Result<Option<String>> {
    connection.text(&format!(
        "SELECT format('ALTER PUBLICATION %I DROP TABLE %s', {0}, string_agg('ONLY ' || prrelid::regclass, ', ')) \
         FROM (SELECT prrelid FROM pg_publication_rel JOIN pg_publication AS p ON p.oid = prpubid WHERE pubname = {0} LIMIT {MOST_LOCKED}) AS some_tables \
         HAVING count(*) = {MOST_LOCKED}",
        literal(publication)
    ))
}

/// The slot of a group that has been taken out of the configuration would keep WAL.
fn retire_groups(capture: &Capture, connection: &mut Connection) -> Result<()> {
    let _alone = capture.database.changing.lock();
    let rules = capture.rules();
    let mut retired: Vec<String> = connection.list("SELECT name FROM twinlog.groups")?;
    retired.retain(|group| rules.index_of(group).is_none());
    for group in &retired {
        let name = own_name(group);
        if rules.all().all(|(_, other)| own_name(&other.group) != name) {
            while let Some(some) = thin_out(connection, &name)? {
                connection.run(&some)?;
            }
            connection.run(&format!(
                "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots \
                 WHERE slot_name = '{name}_' || datoid AND database = current_database(); \
                 DROP PUBLICATION IF EXISTS {name}"
            ))?;
        }
        connection.run(&format!(
            "SELECT twinlog.note(kind, {0}, NULL) FROM unnest(ARRAY['group', 'default group']) AS kind; \
             DELETE FROM information_schema.twinlog_groups WHERE name = {0}",
            literal(group)
        ))?;
        tracing::info!(
            "group {group} is no longer configured, so its slot and publication are dropped"
        );
    }
    Ok(())
}

pub(crate) fn execute(capture: &Capture, order: &JournalingCommand) -> Result<Vec<Listed>> {
    let mut connection = capture.connect(Purpose::Queries)?;
    let began = Instant::now();
    let mut changed = None;
    loop {
        let alone = capture.database.changing.lock();
        let namespace = Namespace::read(capture.rules(), &mut connection)?;
        let mut listed = Vec::new();
        let mut statements = Vec::new();
        for table in &namespace.tables {
            let name = table.name();
            let now = namespace.journaling(table);
            if table.is_publishable
                && order.covers(&name)
                && let Some(to) = capture
                    .rules()
                    .decide(order.action, capture.group, &name, now)
            {
                let note = Note::LastGroup(Some(capture.group));
                listed.push(namespace.listed_as(table));
                statements
                    .push(assignment(capture, &namespace, table, to.group(), note) + TELL_STREAMS);
            }
        }
        let changed = changed.get_or_insert(listed);
        if order.dry_run || run_each(&mut connection, &statements)? {
            return Ok(std::mem::take(changed));
        }
        drop(alone);
        if began.elapsed() > ORDER_WAIT || !capture.rest(BETWEEN_TRIES) {
            return Err(Error::Failed(
                "a table stays locked by another transaction; end that, and run this again".into(),
            ));
        }
    }
}
