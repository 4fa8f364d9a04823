//! Brings a group that takes snapshots to the next one. All its tables are then of one instant.
//!
//! That is one transaction, so the old snapshot stays whole until the new one is. A first snapshot, one with
//! other definitions, and one that changes more tables than a transaction can lock go step by step instead.
//! The group then has no record of progress until the last step, and so counts as incomplete.

use std::collections::BTreeMap;

use twinlog_journal::ObjectId;
use twinlog_replicator::{Alarm, Channel, DeleteGuard, ResyncCause, Waived};

use super::database;
use super::definitions::{Mender, Sight, own_definitions};
use super::difference::TableCopy;
use super::fetch::record_place;
use super::salvage::Saver;
use crate::Result;
use crate::apply::groups::OthersTables;
use crate::apply::outdated::Migrated;
use crate::apply::progress::{note_known, restart_progress};
use crate::apply::relations::set_sequences;
use crate::apply::state::BackupGroup;
use crate::apply::{migrate, views};
use crate::catalog::Catalog;
use crate::change::RoleList;
use crate::client::{Connection, MOST_LOCKED, json_literal};
use crate::dialogue::{Manifest, Schema, SnapshotContents, unexpected};
use crate::digest::Total;

pub(super) fn take(
    backup: &BackupGroup,
    mut connection: Connection,
    manifest: &Manifest,
    contents: &SnapshotContents,
    channel: &mut Channel,
    progress: &Alarm,
) -> Result<()> {
    let catalog = &manifest.catalog;
    let states = &backup.context.states;
    // Beside a group with a journal, that one keeps the definitions.
    if !backup.groups.has_journal() {
        progress.update("comparing the definitions");
        mend(
            backup,
            &mut connection,
            catalog,
            &manifest.locale,
            &contents.schema,
        )?;
    }
    let mut ids: Vec<_> = backup.views(catalog).collect();
    for (&id, after) in &manifest.members {
        let table = catalog.tables.get(&id).ok_or_else(unexpected)?;
        if after.iter().any(|handover| states.awaits(handover)) {
            backup.request_resync(id, table, ResyncCause::Joined(after.clone()));
        } else {
            ids.push(id);
        }
    }
    ids.retain(|&id| !states.stays_out(id));

    let mut rows = Rows {
        backup,
        manifest,
        saver: None,
        totals: BTreeMap::new(),
        failed: BTreeMap::new(),
    };
    progress.update("copying the rows that differ; `twinlog wait` returns when that is done");
    rows.copy_all(&mut connection, &ids, channel)?;
    // Durable before the commit, after which these tables would pass for up to date.
    for (&id, reason) in &rows.failed {
        backup.request_resync(
            id,
            &catalog.tables[&id],
            ResyncCause::LeftOut(reason.clone()),
        );
        states.block(id, reason.clone());
    }
    states.drop_queues()?;
    if !backup.groups.has_journal() {
        migrate::follow_roles(backup, &mut connection, &manifest.roles, RoleList::Current)?;
    }
    let group = backup.group_literal();
    connection.run(&format!(
        "UPDATE information_schema.twinlog_groups SET totals = {} WHERE name = {group}; {} {} {} {}",
        json_literal(&rows.totals)?,
        views::note_all_fresh(backup),
        catalog.store(&backup.group.name, manifest.members.keys())?,
        note_known(&group, catalog.tables.values()),
        record_place(backup, manifest)
    ))?;
    // No rollback undoes a sequence's state, so they need no place in the transaction. They go ahead of the rows.
    let mut side = backup.connect()?;
    for some in contents.sequences.chunks(MOST_LOCKED) {
        side.run(&set_sequences(catalog, some.iter().copied()))?;
    }
    rows.commit(&mut connection)?;
    for id in ids.iter().filter(|id| !rows.failed.contains_key(id)) {
        states.release(*id);
    }
    Ok(())
}

fn forget_place(backup: &BackupGroup, connection: &mut Connection) -> Result<()> {
    connection.run(&restart_progress(&backup.group_literal(), None))
}

/// Gives the database the definitions of another, which does not change meanwhile.
pub(crate) fn mend(
    backup: &BackupGroup,
    connection: &mut Connection,
    catalog: &Catalog,
    locale: &str,
    schema: &Schema,
) -> Result<()> {
    let mut mender = Mender::new(backup, DeleteGuard::Off)?;
    let tablespaces = database::tablespaces(connection)?;
    for _ in 0..Mender::MOST_ROUNDS {
        let sight = Sight {
            primary: schema,
            catalog,
            backup: &own_definitions(backup, &mut mender.connection)?,
            is_quiet: true,
            is_partial: false,
            lacks_only_locked: false,
            migrated: &Migrated::default(),
        };
        let assessment = mender.assess(&sight)?;
        if assessment.has_news {
            forget_place(backup, connection)?;
        }
        if !mender.mend(&sight, &assessment)? {
            break;
        }
    }
    mender.conclude()?;
    let entries = &schema.definitions.entries;
    database::report_unfit(backup, connection, locale, entries, &tablespaces)
}

struct Rows<'a> {
    backup: &'a BackupGroup,
    manifest: &'a Manifest,
    /// Only a rejoin has rows that no snapshot has brought.
    saver: Option<Saver>,
    /// With no journal of changes, an audit can compare only with these.
    totals: BTreeMap<ObjectId, Total>,
    /// The tables that stay as they were, each with the reason.
    failed: BTreeMap<ObjectId, String>,
}

impl Rows<'_> {
    /// Leaves the last transaction open.
    fn copy_all(
        &mut self,
        connection: &mut Connection,
        ids: &[ObjectId],
        channel: &mut Channel,
    ) -> Result<()> {
        let backup = self.backup;
        let states = &backup.context.states;
        let size = |id| self.manifest.catalog.tables[id].bytes();
        let total = ids.iter().map(size).sum();
        let mut done = 0;
        let is_whole = backup.has_copy(connection)?;
        let mut changed = 0;
        let others = OthersTables::of(backup);
        connection.run("BEGIN")?;
        for id in ids {
            let table = &self.manifest.catalog.tables[id];
            if let Some(reason) = others.obstacle(table) {
                self.failed.insert(*id, reason);
                continue;
            }
            if backup.is_rejoining() {
                let is_waived = states.is_saving_waived(Waived::Store);
                self.saver
                    .get_or_insert_with(|| Saver::new(backup, is_waived));
            }
            let received = std::cell::Cell::new(0);
            let count = |bytes| {
                received.set(received.get() + bytes as u64);
                states.show_store_copy(done + received.get().min(table.bytes()), total);
                Ok(())
            };
            let mut copy = TableCopy::new(channel, *id, table);
            copy.saver = self.saver.as_mut();
            copy.count = &count;
            connection.run("SAVEPOINT one_table")?;
            let copied = copy.run(connection, |_, _, _| Ok(()));
            let copied =
                copied.and_then(|has_changed| Ok((has_changed, Total::read(connection, table)?)));
            // That lets go of the locks of a table that has not changed.
            if !matches!(copied, Ok((true, _))) {
                connection.run("ROLLBACK TO one_table")?;
            }
            connection.run("RELEASE one_table")?;
            match copied {
                Ok((has_changed, total)) => {
                    self.totals.insert(*id, total);
                    changed += usize::from(has_changed);
                }
                Err(_) if copy.is_gone => {}
                Err(error) if error.is_local() => {
                    copy.abandon()?;
                    self.failed
                        .insert(*id, format!("its copy has failed: {error}"));
                }
                Err(error) => return Err(error),
            }
            done += table.bytes();
            states.show_store_copy(done, total);
            if changed >= MOST_LOCKED || (changed > 0 && !is_whole) {
                changed = 0;
                forget_place(backup, connection)?;
                self.commit(connection)?;
                connection.run("BEGIN")?;
            }
        }
        Ok(())
    }

    fn commit(&mut self, connection: &mut Connection) -> Result<()> {
        // The saved rows are durable before the transaction that destroys them.
        self.saver.take().map_or(Ok(()), Saver::commit)?;
        connection.run("COMMIT")
    }
}
