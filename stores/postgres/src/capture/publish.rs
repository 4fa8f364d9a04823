//! Changes the publications: for new tables, and at the operator's word.

use std::time::{Duration, Instant};

use twinlog_replicator::{GroupIndex, Journaling, JournalingCommand, Listed};

use super::namespace::{Found, Namespace};
use super::state::Shared;
use crate::Error;
use crate::catalog::{Catalog, SENDS_GENERATED, own_name};
use crate::client::{Connection, Interrupt, Purpose, literal};
use crate::describe::remember_names;
use crate::error::code;

/// While it waits for a lock, the application's own statements queue behind it.
const LOCK_WAIT: &str = "200ms";
const BETWEEN_TRIES: Duration = Duration::from_secs(1);
const ORDER_WAIT: Duration = Duration::from_secs(30);

/// Puts a table into one group's publication, or into none. With no `record`, it counts as new again.
fn assignment(
    shared: &Shared,
    namespace: &Namespace<'_>,
    table: &Found,
    to: Option<GroupIndex>,
    record: Option<Option<GroupIndex>>,
) -> String {
    let id = table.id;
    let name = &table.sql_name;
    let group_name = |group| &shared.rules().get(group).group;
    let mut sql = String::new();
    for (group, _) in namespace
        .published(table)
        .filter(|&(group, _)| Some(group) != to)
    {
        sql += &format!(
            "ALTER PUBLICATION {} DROP TABLE ONLY {name};",
            own_name(group_name(group))
        );
    }
    if let Some(group) = to {
        if table.lacks_identity && !shared.settings().takes_snapshots[group.get()] {
            sql += &format!("SELECT twinlog.give_identity({id});");
        }
        if namespace.published(table).all(|(other, _)| other != group) {
            sql += &format!(
                "ALTER PUBLICATION {} ADD TABLE ONLY {name};",
                own_name(group_name(group))
            );
        }
    }
    sql + &match record.map(|group| group.map_or("NULL".into(), |group| literal(group_name(group))))
    {
        Some(group) => format!(
            "SELECT twinlog.note('table', '{id}', \
             coalesce(twinlog.noted('table', '{id}') - 'is_suspended', '{{}}') || jsonb_build_object('group', {group}));"
        ),
        None => format!("SELECT twinlog.note('table', '{id}', NULL);"),
    }
}

/// The statements that are still to be run, for a table each.
pub(crate) fn pending(shared: &Shared, namespace: &Namespace<'_>) -> Vec<String> {
    let due = |table: &Found| {
        let group = namespace.journaling(table).group();
        let published = namespace.published(table).next();
        let Some(selection) = group.map(|group| shared.rules().get(group)) else {
            // No rule reaches an excluded table, so it stays new.
            let is_excluded = shared
                .rules()
                .all()
                .any(|(_, selection)| selection.excludes(&table.name()));
            return ((!table.is_known || table.is_orphan(shared.rules())) && !is_excluded)
                .then(|| assignment(shared, namespace, table, None, Some(None)));
        };
        if selection.excludes(&table.name()) || !table.is_publishable {
            return published.map(|_| assignment(shared, namespace, table, None, None));
        }
        let lacks_identity = table.lacks_identity
            && group.is_some_and(|group| !shared.settings().takes_snapshots[group.get()]);
        let is_recorded = table.last_group.as_ref() == Some(&selection.group);
        // One that an administrator has put into two publications stays in both.
        let others_stay = namespace.published(table).count() > 1;
        (published.is_none() || lacks_identity || !is_recorded)
            .then(|| assignment(shared, namespace, table, group, Some(group)))
            .filter(|_| !others_stay)
    };
    namespace.tables.iter().filter_map(due).collect()
}

/// False if a table's lock could not be had.
fn run_each(connection: &mut Connection, all: &[String]) -> Result<bool, Error> {
    let mut is_done = true;
    for statements in all {
        match connection.run(&format!(
            "SET LOCAL lock_timeout = '{LOCK_WAIT}'; {statements}"
        )) {
            // It has just been dropped or renamed.
            Err(error)
                if error.has_code(code::LOCK_NOT_AVAILABLE)
                    || error.has_code(code::UNDEFINED_TABLE) =>
            {
                is_done = false
            }
            other => drop(other?),
        }
    }
    Ok(is_done)
}

/// Gives each new table its journal, as far as that needs no waiting. Also says whether that was all.
pub(crate) fn publish_new<'a>(
    shared: &'a Shared,
    connection: &mut Connection,
) -> Result<(Namespace<'a>, bool), Error> {
    let _alone = shared.database.changing.lock();
    let namespace = Namespace::read(shared.rules(), connection)?;
    let pending = pending(shared, &namespace);
    if pending.is_empty() {
        return Ok((namespace, true));
    }
    connection.run(
        "SELECT twinlog.note('table', relid::text, NULL) FROM twinlog.known WHERE NOT EXISTS (SELECT FROM pg_class WHERE oid = relid)",
    )?;
    let is_done = run_each(connection, &pending)?;
    Ok((Namespace::read(shared.rules(), connection)?, is_done))
}

/// Makes every group's publication, since a new table may belong to any of them.
pub(crate) fn make_publications(shared: &Shared, connection: &mut Connection) -> Result<(), Error> {
    let _alone = shared.database.changing.lock();
    let names: Vec<_> = shared
        .rules()
        .all()
        .map(|(_, selection)| literal(&selection.group))
        .collect();
    for (group, selection) in shared.rules().all() {
        let name = own_name(&selection.group);
        let takes_snapshots = shared.settings().takes_snapshots[group.get()];
        let actions = if takes_snapshots {
            ""
        } else {
            "insert, update, delete, truncate"
        };
        let mut options = format!("publish = '{actions}', publish_via_partition_root = false");
        if connection.version >= SENDS_GENERATED {
            options += ", publish_generated_columns = stored";
        }
        let existing = connection.text(&format!(
            "SELECT CASE WHEN pubinsert AND pubupdate AND pubdelete AND pubtruncate AND NOT pubviaroot \
             AND coalesce(to_jsonb(p) ->> 'pubgencols', 's') = 's' THEN 'journals' \
             WHEN NOT (pubinsert OR pubupdate OR pubdelete OR pubtruncate) THEN 'lists' ELSE 'other' END \
             FROM pg_publication AS p WHERE pubname = '{name}'"
        ))?;
        let others: Vec<_> = names
            .iter()
            .filter(|other| **other != names[group.get()])
            .map(String::as_str)
            .collect();
        connection.run(&match existing {
            Some(_) if group != shared.group => String::new(),
            // Altering it would wait for any open transaction that has made a table.
Some(does) if does == if takes_snapshots { "lists" } else { "journals" } => "SELECT twinlog.keep_updatable()".into(),
Some(_) => format!("ALTER PUBLICATION {name} SET ({options}); SELECT twinlog.keep_updatable()"),
            // At a group's first start, all that no other group has had is new.
            None => format!(
                "CREATE PUBLICATION {name} WITH ({options}); SELECT twinlog.note('table', relid::text, NULL) FROM twinlog.known WHERE coalesce(group_name, '') <> ALL (ARRAY[{}]::text[])",
                others.join(", ") ), })?;
        let is_heir = !takes_snapshots
            && !shared.rules().reads_names()
            && shared.rules().default_journal() == Journaling::To(group);
        connection.run(&format!(
            "SELECT twinlog.note('heir', {}, to_jsonb(nullif({is_heir}, false)))",
            names[group.get()]
        ))?;
    }
    Ok(())
}

pub(crate) fn publish(
    shared: &Shared,
    connection: &mut Connection,
    interrupt: &Interrupt,
) -> Result<(), Error> {
    make_publications(shared, connection)?;
    while !publish_new(shared, connection)?.1 {
        if !shared.rest(BETWEEN_TRIES) || interrupt() {
            return Err(Error::Interrupted);
        }
    }
    retire_groups(shared, connection)?;
    remember_names(shared.state_directory(), &Catalog::read(connection)?)
}

/// The slot of a group that has been taken out of the configuration would keep WAL.
fn retire_groups(shared: &Shared, connection: &mut Connection) -> Result<(), Error> {
    let _alone = shared.database.changing.lock();
    let recorded: Vec<String> =
        connection.json("SELECT coalesce(json_agg(name), '[]') FROM twinlog.groups")?;
    for group in recorded
        .iter()
        .filter(|group| shared.rules().index_of(group).is_none())
    {
        let name = own_name(group);
        if shared
            .rules()
            .all()
            .all(|(_, selection)| own_name(&selection.group) != name)
        {
            connection.run(&format!(
                "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots \
                 WHERE slot_name = '{name}_' || datoid AND database = current_database(); \
                 DROP PUBLICATION IF EXISTS {name}"
            ))?;
        }
        connection.run(&format!(
            "SELECT twinlog.note(kind, {0}, NULL) FROM unnest(ARRAY['group', 'heir']) AS kind; \
             DELETE FROM information_schema.twinlog_groups WHERE name = {0}",
            literal(group)
        ))?;
        tracing::info!(
            "group {group} is no longer configured, so its slot and publication are dropped"
        );
    }
    Ok(())
}

pub(crate) fn execute(shared: &Shared, order: &JournalingCommand) -> Result<Vec<Listed>, Error> {
    let mut connection = shared.connect(Purpose::Queries)?;
    let began = Instant::now();
    let mut changed = None;
    loop {
        let alone = shared.database.changing.lock();
        let namespace = Namespace::read(shared.rules(), &mut connection)?;
        let mut listed = Vec::new();
        let mut statements = Vec::new();
        for table in namespace
            .tables
            .iter()
            .filter(|table| table.is_publishable && order.covers(&table.name()))
        {
            let now = namespace.journaling(table);
            if let Some(to) = shared
                .rules()
                .decide(order.action, shared.group, &table.name(), now)
                .map(Journaling::group)
            {
                listed.push(namespace.listed_as(table));
                statements.push(assignment(
                    shared,
                    &namespace,
                    table,
                    to,
                    Some(Some(shared.group)),
                ));
            }
        }
        let changed = changed.get_or_insert(listed);
        if order.dry_run || run_each(&mut connection, &statements)? {
            return Ok(std::mem::take(changed));
        }
        drop(alone);
        if began.elapsed() > ORDER_WAIT || !shared.rest(BETWEEN_TRIES) {
            return Err(Error::Failed(
                "a table stays locked by another transaction; end that, and run this again".into(),
            ));
        }
    }
}
