//! Drops an object, or a part of one, and makes what that has taken along again as the primary has it.
//!
//! That is one transaction, so a failure changes nothing. A table among those keeps its rows as far as they
//! fit, and is resynced afterwards. It has left the stream by then, so apply does not wait for it.

use std::collections::{BTreeSet, HashSet};

use serde::Deserialize;
use twinlog_replicator::{DeleteGuard, FlagCause, Waived};

use super::super::salvage::Saver;
use super::plan::attach_late;
use super::stash::Stash;
use super::{Mender, Sight, restore};
use crate::apply::state::BackupGroup;
use crate::client::{Connection, literal};
use crate::schema::script::{Address, DumpEntry};
use crate::{Error, Result};

/// As `twinlog.casualties` gives it.
#[derive(Deserialize)]
struct Casualty {
    address: Address,
    /// Its description, if it did not come from the primary.
    own: Option<String>,
    /// The name of a table or a materialized view.
    table: Option<String>,
    is_view: bool,
    is_foreign_key: bool,
    sequence: Option<String>,
    /// Of a large partition, the others of its table, which stay locked while it is filled.
    siblings: Vec<String>,
}

/// A value of a type such as `regclass` is an oid, and an object that is made anew has another.
fn doubt_references(group: &BackupGroup) -> Result<()> {
    for (id, table) in group.view().member_tables() {
        if (table.columns.iter()).any(|column| column.base_type.starts_with("reg")) {
            group.flag(
                id,
                FlagCause::Rewrite,
                "an object that its rows may name has been replaced",
            );
        }
    }
    Ok(group.context.states.sync()?)
}

struct Replacement<'a> {
    address: Address,
    /// What is made afterwards, each with whether the replacement fails without it.
    entries: Vec<(&'a DumpEntry, bool)>,
    tablespaces: &'a BTreeSet<String>,
}

impl Replacement<'_> {
    fn run(&self, connection: &mut Connection) -> Result<()> {
        let (catalog, oid) = self.address;
        connection.run(&format!("SELECT twinlog.remove({catalog}, {oid})"))?;
        for &(entry, is_needed) in &self.entries {
            let steps = entry.steps(self.tablespaces);
            match connection.attempt(|connection| restore(connection, &steps)) {
                // The next round finds it missing.
                Err(error) if error.is_rejection() && !is_needed => {}
                made => made?,
            }
        }
        Ok(())
    }
}

impl Mender<'_> {
    pub(super) fn replace(
        &mut self,
        sight: &Sight<'_>,
        object: &str,
        address: Address,
        successor: Option<&DumpEntry>,
    ) -> Result<()> {
        let (catalog, oid) = address;
        let query = format!("SELECT twinlog.casualties({catalog}, {oid})");
        let casualties: Vec<Casualty> = self.trial(|connection| connection.list(&query))?;
        if let Some(own) = casualties.iter().find_map(|lost| lost.own.as_ref()) {
            return Err(Error::Failed(format!(
                "the {} did not come from the primary, and depends on what must be replaced; drop it on \
                 the backup, as docs/tables.md shows",
                own.escape_debug()
            )));
        }
        let addresses: HashSet<_> = casualties.iter().map(|lost| lost.address).collect();
        let is_lost = |own: &&DumpEntry| {
            !own.facts.is_part && own.address.is_some_and(|it| addresses.contains(&it))
        };
        let lost = sight.backup.entries.iter().filter(is_lost);
        let lost: HashSet<_> = lost.map(|own| &*own.object).collect();
        let is_dumped = |lost: &&str| {
            (sight.primary.definitions.entries.iter()).any(|entry| entry.object == *lost)
        };
        if sight.is_partial && !lost.iter().all(is_dumped) {
            let reason = "what depends on it may be locked on the primary";
            return Err(Error::Failed(reason.into()));
        }
        if lost.iter().any(|other| *other != object)
            || (casualties.iter()).any(|lost| lost.is_foreign_key && lost.address != address)
        {
            self.far_reaching.insert(object.into());
        }
        let is_remade = |name: &&str| sight.catalog.by_sql_name(name).is_some();
        let mut relations = Vec::new();
        for Casualty {
            table, siblings, ..
        } in &casualties
        {
            relations.extend(table.as_deref());
            if table.as_deref().as_ref().is_some_and(is_remade) {
                relations.extend(siblings.iter().map(String::as_str));
            }
        }
        let sequences = casualties.iter().filter_map(|it| it.sequence.as_deref());
        let sequences: Vec<_> = sequences.collect();

        let mut entries: Vec<_> = successor.map(|entry| (entry, true)).into_iter().collect();
        for entry in &sight.primary.definitions.entries {
            // A foreign key would keep another table locked while the rows are put back.
            if lost.contains(&*entry.object) && !entry.title.starts_with("fk constraint ") {
                let is_whole = entry.address.is_some() && !entry.facts.is_part;
                let is_vital = entry.object == object || entry.object.starts_with("table ");
                entries.push((entry, is_whole && is_vital));
            }
        }
        attach_late(
            &mut entries,
            |(entry, _)| Some(entry),
            |parent| !lost.contains(parent),
        );
        let tablespaces = &self.tablespaces.clone();
        let replacement = Replacement {
            address,
            entries,
            tablespaces,
        };
        if !relations.is_empty() || !sequences.is_empty() {
            // A replacement that cannot succeed must cost those tables nothing.
            self.trial(|connection| replacement.run(connection))?;
            self.outdate(&relations, &sequences, "its definition is being replaced")?;
            for key in casualties.iter().filter(|lost| lost.is_foreign_key) {
                let (_, oid) = key.address;
                let drop = format!("SELECT twinlog.drop_key({oid})");
                self.transaction(|connection| connection.run(&drop))?;
            }
        }
        let tables = casualties.iter().filter(|lost| !lost.is_view);
        let tables: Vec<_> = (tables.filter_map(|lost| lost.table.as_deref()))
            .map(|name| (name, self.journaled_columns(name)))
            .collect();
        let backup = self.backup;
        let states = &backup.context.states;
        let is_waived = self.guard == DeleteGuard::Off && states.is_saving_waived(Waived::Store);
        let lacks_schema = !self.has_saved_schema;
        self.has_saved_schema |= self.transaction(|connection| {
            let mut stashes = Vec::new();
            for (number, (name, journaled)) in tables.iter().enumerate() {
                // One that only goes, and that the journal accounts for, need not be read.
                if journaled.is_none() || sight.catalog.by_sql_name(name).is_some() {
                    let stash = Stash::take(connection, name, number)?;
                    stashes.extend(stash.map(|stash| (name, journaled, stash)));
                }
            }
            let mut settings = String::new();
            for name in &sequences {
                settings += &connection.string(&format!(
                    "SELECT format('SELECT twinlog.try(%L);', format('SELECT setval(%L, %s, %L)', {}, last_value, is_called)) FROM {name}",
                    literal(name)
                ))?;
            }
            replacement.run(connection)?;
            let mut saver = Saver::new(backup, is_waived);
            for (name, journaled, stash) in stashes {
                let is_there = format!("SELECT 1 FROM pg_class WHERE (oid, relkind) = (to_regclass({}), 'r')", literal(name));
                if connection.exists(&is_there)? && stash.restore(connection)? {
                    let is_at_risk = |column: &str| journaled.as_ref().is_none_or(|all| !all.contains(column));
                    stash.save_lost_values(connection, &mut saver, is_at_risk)?;
                } else {
                    // Until the copy ends they are this node's last state, though the journal explains their loss.
                    saver.is_waived = is_waived || journaled.is_some();
                    stash.save(connection, &mut saver, "true")?;
                    saver.is_waived = is_waived;
                }
            }
            connection.run(&settings)?;
            let saves_schema = lacks_schema && !saver.is_empty();
            if saves_schema {
                saver.schema(&sight.backup.script())?;
            }
            // The saved rows are durable before the transaction that destroys them.
            saver.commit()?;
            Ok(saves_schema)
        })?;
        if lost.is_empty() {
            return Ok(());
        }
        self.each_group(doubt_references).into_iter().collect()
    }

    /// The columns whose values a journal has brought, if it accounts for this repair. What a procedure has
    /// put into a table is not the journal's.
    fn journaled_columns(&self, name: &str) -> Option<HashSet<String>> {
        if self.saves_all() {
            return None;
        }
        self.each_group(|group| {
            let view = group.view();
            let (_, table) = view
                .member_tables()
                .find(|(_, table)| table.sql_name == name)?;
            let names = table.columns.iter().map(|column| column.name.clone());
            (!group.calls_procedures(table)).then(|| names.collect())
        })
        .into_iter()
        .flatten()
        .next()
    }
}
