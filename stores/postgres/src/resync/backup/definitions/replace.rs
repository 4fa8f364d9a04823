//! Drops an object, or a part of one, and makes what that has taken along again as the primary has it.
//!
//! That is one transaction, so a failure changes nothing. A table among those keeps its rows as far as they
//! fit, and is resynced afterwards. It has left the stream by then, so apply does not wait for it.

use std::collections::{BTreeSet, HashSet};

use twinlog_replicator::{DeleteGuard, FlagCause, Waived};

use super::super::salvage::Saver;
use super::casualties::Casualties;
use super::stash::Stash;
use super::{Mender, Sight, restore};
use crate::Result;
use crate::apply::state::BackupGroup;
use crate::client::{Connection, literal};
use crate::schema::script::{Address, DumpEntry};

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

#[derive(Clone, Copy)]
pub(super) struct Replacement<'a> {
    pub(super) sight: &'a Sight<'a>,
    pub(super) object: &'a str,
    pub(super) address: Address,
    /// For a part, the primary's.
    pub(super) successor: Option<&'a DumpEntry>,
}

impl Replacement<'_> {
    fn run(
        &self,
        connection: &mut Connection,
        casualties: &Casualties<'_>,
        tablespaces: &BTreeSet<String>,
    ) -> Result<()> {
        let (catalog, oid) = self.address;
        connection.run(&format!("SELECT twinlog.remove({catalog}, {oid})"))?;
        let own = self.successor.map(|entry| (entry, true)).into_iter();
        for (entry, is_needed) in own.chain(casualties.successors(self.sight, self.object)) {
            let steps = entry.steps(tablespaces);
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
    pub(super) fn replace(&mut self, replacement: Replacement<'_>) -> Result<()> {
        let casualties = self.find_casualties(replacement.sight, replacement.address)?;
        if casualties.reach_past(replacement.object) {
            self.far_reaching.insert(replacement.object.into());
        }
        let has_tables = casualties.all.iter().any(|lost| lost.table.is_some());
        if has_tables || !casualties.sequences().is_empty() {
            // A replacement that cannot succeed must cost those nothing.
            let tablespaces = &self.tablespaces.clone();
            self.trial(|connection| replacement.run(connection, &casualties, tablespaces))?;
        }
        if !has_tables || !casualties.all.iter().any(|lost| lost.is_tie) {
            return self.carry_out(replacement, &casualties);
        }
        let replaced = self.untie(&casualties).and_then(|()| {
            let fewer = self.find_casualties(replacement.sight, replacement.address)?;
            self.carry_out(replacement, &fewer)
        });
        replaced.and(self.transaction(|connection| connection.run("SELECT twinlog.retie()")))
    }

    /// Apply can then go on with the tables and the sequences at the other ends.
    fn untie(&mut self, casualties: &Casualties<'_>) -> Result<()> {
        for tie in casualties.all.iter().filter(|lost| lost.is_tie) {
            let (catalog, oid) = tie.address;
            let untie = format!("SELECT twinlog.untie({catalog}, {oid})");
            self.transaction(|connection| connection.run(&untie))?;
        }
        Ok(())
    }

    fn carry_out(
        &mut self,
        replacement: Replacement<'_>,
        casualties: &Casualties<'_>,
    ) -> Result<()> {
        let sight = replacement.sight;
        let sequences = casualties.sequences();
        self.outdate(
            &casualties.locked_tables(sight),
            &sequences,
            "a definition is being replaced",
        )?;
        let tablespaces = &self.tablespaces.clone();
        let tables = casualties.all.iter().filter(|lost| !lost.is_view);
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
            replacement.run(connection, casualties, tablespaces)?;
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
        if casualties.objects.is_empty() {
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
