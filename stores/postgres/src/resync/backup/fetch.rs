//! The backup's half of a copy of the whole database, which is also the initial sync.
//!
//! With a journal, it copies nothing itself. It records a place in the journal, and asks for a resync of the
//! definitions and of each table. Apply goes on from that place, and each table joins it once it has been
//! copied. So an interruption costs only the tables that were on their way, and a failure only its own.

use std::sync::Arc;

use twinlog_replicator::{
    Alarm, AwaitSpan, Channel, DEFINITIONS, DeleteGuard, Error as ReplicationError, QueueStart,
    Record, Resync, ResyncCause, ResyncScope, StoreKind, Waived, Watermark,
};

use super::{database, snapshot};
use crate::apply::migrate;
use crate::apply::progress::restart_progress;
use crate::apply::state::{BackupGroup, SessionKind, View};
use crate::catalog::Catalog;
use crate::change::RoleList;
use crate::client::{Connection, Parameter};
use crate::describe::remember_names;
use crate::dialogue::{Manifest, ToBackup, ToPrimary, receive_parts, unexpected};
use crate::digest::count_rows;
use crate::fence::FENCE;
use crate::installed::Installed;
use crate::{Error, Result};

pub(crate) fn fetch(
    backup: &BackupGroup,
    channel: &mut Channel,
    progress: &Alarm,
    guard: DeleteGuard,
    await_span: AwaitSpan<'_>,
) -> Result<()> {
    // The keeper makes the database, and follows the roles.
    if let Some(keeper) = backup.other_keeper() {
        let applier = keeper.applier()?;
        let awaits_tables = !backup.group.capture.journals_changes()
            && keeper.context.states.outcome(DEFINITIONS).is_none();
        if !applier.is_consistent() || awaits_tables {
            return Err(ReplicationError::Busy("another group goes first".into()).into());
        }
    }
    // Taken before the snapshot is, so that no older schema replaces a newer one.
    let _alone = (!backup.groups.has_journal()).then(|| backup.groups.mending.lock());
    channel.send(&ToPrimary::CopyDatabase)?;
    progress.update(
        "the primary is taking a snapshot of its tables, for which it may wait out open transactions",
    );
    let manifest: Manifest = receive_parts(channel)?;
    // Nothing is changed until this node's journal has every commit that the snapshot sees.
    await_span(manifest.span)?;
    let mut connection = take_database(backup, &manifest)?;

    let states = &backup.context.states;
    let (old, old_members) = Catalog::stored(&mut connection, &backup.group.name)?;
    let is_forced = guard == DeleteGuard::Off && states.is_saving_waived(Waived::Store);
    let is_rejoining = backup.is_rejoining();
    let is_accounted_for = manifest.is_accepted || is_rejoining || old_members.is_empty();
    if guard == DeleteGuard::On && !is_accounted_for {
        progress.update("counting rows on both nodes, for the brake");
        channel.send(&ToPrimary::CountRows)?;
        // The rows of a table that has left the group stay.
        let goes = |id: &_| {
            old.origin != manifest.catalog.origin
                || manifest.members.contains_key(id)
                || !manifest.catalog.tables.contains_key(id)
        };
        let mut before = 0;
        for (_, table) in (old_members.iter().filter(|id| goes(id))).filter_map(|&id| old.entry(id))
        {
            if !table.is_view {
                before += count_rows(&mut connection, table)?.unwrap_or(0);
            }
        }
        let ToBackup::Count(Some(after)) = channel.receive()? else {
            return Err(unexpected());
        };
        guard.check(StoreKind::Tables, before, after)?;
    }
    // With the guard on, whatever the copy destroys is saved. A procedure may have written to any table.
    let guard = match guard {
        _ if is_accounted_for || is_forced => DeleteGuard::Off,
        _ if backup.groups.has_procedures || states.is_saving_waived(Waived::Brake) => {
            DeleteGuard::On
        }
        guard => guard,
    };

    if old.origin != manifest.catalog.origin {
        let theirs = &manifest.catalog;
        let ids = manifest.members.keys().copied().chain(backup.views(theirs));
        states.forget_ids(ids.filter_map(|id| Some((id, theirs.object_name(id)?))));
    }
    if backup.other_keeper().is_none() {
        follow_roles(backup, &mut connection, &old, &manifest)?;
    }
    match &manifest.snapshot {
        Some(contents) => {
            snapshot::take(backup, connection, &manifest, contents, channel, progress)?
        }
        None => begin_copies(backup, &mut connection, old, &manifest, guard)?,
    }
    channel.send(&ToPrimary::EndOfTables)?;
    remember_names(&backup.group.directory, &manifest.catalog)
}

/// Returns a connection to a database that is fenced as this backup's, where no earlier session of the group
/// can still commit.
fn take_database(backup: &BackupGroup, manifest: &Manifest) -> Result<Connection> {
    let mut connection = database::connect(backup, manifest)?;
    let installed = backup.require_own_database(&mut connection)?;
    let is_first = installed.is_none_or(|installed| !installed.has_copy);
    // One that has a copy already goes on, and is named as unprotected.
    if is_first
        && let Some(finding) = database::other_locale(backup, &mut connection, &manifest.locale)?
    {
        return Err(Error::Unsuitable(finding));
    }
    backup.end_sessions(&mut connection, &SessionKind::ALL)?;
    backup.register(&mut connection, SessionKind::Apply)?;
    Installed::add_group(&mut connection, &backup.group.name)?;
    let mut sql = Installed::as_backup(&backup.token) + FENCE;
    if is_first {
        sql += "INSERT INTO information_schema.twinlog_own SELECT classid, objid FROM twinlog.objects() ON CONFLICT DO NOTHING; \
            SELECT twinlog.fence_tables(NULL, NULL); UPDATE information_schema.twinlog_node SET has_copy = true";
    }
    connection.run(&sql).map(|()| connection)
}

/// The objects need their owners, and the database's own grants must be there before any row is.
fn follow_roles(
    backup: &BackupGroup,
    connection: &mut Connection,
    old: &Catalog,
    manifest: &Manifest,
) -> Result<()> {
    connection.run("BEGIN")?;
    // Another primary has other oids for the same roles.
    if !old.origin.is_empty() && old.origin != manifest.catalog.origin {
        let roles = Parameter::text(&manifest.roles);
        connection.execute("SELECT twinlog.rebase_roles($1::jsonb, false)", &[roles])?;
    }
    migrate::follow_roles(backup, connection, &manifest.roles, RoleList::Partial)?;
    connection.run("COMMIT")
}

/// The statements that make the manifest's place in the journal the group's own.
pub(super) fn record_place(backup: &BackupGroup, manifest: &Manifest) -> String {
    let record = Record::unsplit(Watermark {
        lsn: manifest.lsn,
        needed_after: manifest.span.as_of,
        position: manifest.span.as_of,
    });
    migrate::note_verified(backup) + &restart_progress(&backup.group_literal(), Some(&record))
}

fn begin_copies(
    backup: &BackupGroup,
    connection: &mut Connection,
    mut catalog: Catalog,
    manifest: &Manifest,
    guard: DeleteGuard,
) -> Result<()> {
    let theirs = &manifest.catalog;
    if catalog.origin != theirs.origin {
        catalog = Catalog {
            origin: theirs.origin.clone(),
            ..Catalog::default()
        };
    }
    catalog.missing.clear();
    for table in catalog.tables.values_mut() {
        table.is_outdated = true;
    }
    let mut view = View {
        catalog: Arc::new(catalog),
        members: Arc::default(),
    };
    let states = &backup.context.states;
    for id in manifest.members.keys().copied().chain(backup.views(theirs)) {
        let table = theirs.tables.get(&id).ok_or_else(unexpected)?;
        if !view.catalog.tables.contains_key(&id) {
            (Arc::make_mut(&mut view.catalog).missing).insert(id, table.name.clone());
        }
        Arc::make_mut(&mut view.members).insert(id);
        let cause = match manifest.members.get(&id) {
            Some(after) if after.iter().any(|it| states.awaits(it)) => {
                ResyncCause::Joined(after.clone())
            }
            _ => ResyncCause::StoreCopy(manifest.queue_start),
        };
        states.request(Resync::of_object(id, table.object_name(), cause).guarded(guard));
        states.expect_bytes(id, table.bytes());
    }
    backup.request_definitions("all tables are being copied", guard)?;
    let cause = ResyncCause::StoreCopy(QueueStart::Lease);
    states.request(Resync::new(ResyncScope::Definitions, cause).guarded(guard));
    // Durable before the record, after which the tables would pass for up to date.
    states.sync()?;
    let stored = view.catalog.store(&backup.group.name, &*view.members)?;
    connection.run(&(stored + &record_place(backup, manifest)))
}
