//! Takes tables out of the stream because their definitions here may not be the primary's.
//!
//! Such a table is marked in the group's catalog, and is no longer active. A repair of the definitions then
//! makes it right and pairs it anew, and only after that are its rows copied. All other tables go on.

use std::collections::BTreeSet;
use std::sync::Arc;

use twinlog_journal::ObjectId;
use twinlog_replicator::{AfterCheckpoint, DeleteGuard, Resync, ResyncCause, ResyncScope};

use super::state::{BackupGroup, View};
use crate::Result;
use crate::client::Connection;
use crate::schema::ddl::Ddl;

/// What the statements since some moment have been about.
#[derive(Clone, Default)]
pub(crate) struct Migrated {
    pub(crate) relations: BTreeSet<ObjectId>,
    /// One has made or altered something else, and so may have changed how any definition reads.
    pub(crate) has_others: bool,
}

impl Migrated {
    pub(super) fn note(&mut self, ddl: &Ddl) {
        let named = ddl.relations.iter().map(|relation| &relation.id);
        self.relations.extend(named.chain(&ddl.dropped));
        self.has_others |= ddl.relations.is_empty()
            && (ddl.tag.starts_with("CREATE") || ddl.tag.starts_with("ALTER"));
    }
}

impl BackupGroup {
    /// Marks a table in `view`, which the caller then stores.
    pub(crate) fn outdate(&self, view: &mut View, id: ObjectId, reason: &str, guard: DeleteGuard) {
        if let Some(table) = Arc::make_mut(&mut view.catalog).tables.get_mut(&id) {
            table.is_outdated = true;
        }
        if view.members.contains(&id)
            && let Some(name) = view.catalog.object_name(id)
        {
            let resync = Resync::of_object(id, name, ResyncCause::Outdated(reason.into()));
            self.context.states.request(resync.guarded(guard));
        }
    }

    /// Has this group's tables paired anew.
    pub(crate) fn request_pairing(&self, reason: &str, guard: DeleteGuard) {
        let cause = ResyncCause::Outdated(reason.into());
        let resync = Resync::new(ResyncScope::Definitions, cause);
        self.context.states.request(resync.guarded(guard));
    }

    /// The same, after the keeper has repaired the definitions.
    pub(crate) fn request_definitions(&self, reason: &str, guard: DeleteGuard) -> Result<()> {
        if let Some(keeper) = self.other_keeper() {
            keeper.request_pairing(reason, guard);
            keeper.context.states.sync()?;
        }
        self.request_pairing(reason, guard);
        Ok(())
    }

    /// From beside apply: changes the catalog between two of apply's transactions. `edit` says whether it has.
    pub(crate) fn edit_view(
        &self,
        connection: &mut Connection,
        edit: impl FnOnce(&mut View) -> Result<bool>,
    ) -> Result<bool> {
        let hold = self.applier()?.hold()?;
        hold.checkpoint(AfterCheckpoint::Barrier)?;
        let mut view = self.view();
        if !edit(&mut view)? {
            return Ok(false);
        }
        // A crash must not leave a table both outdated and active.
        self.context.states.sync()?;
        connection.run(&view.catalog.store(&self.group.name, &*view.members)?)?;
        *self.view.lock() = view;
        // What apply has read of open transactions was routed by the old catalog.
        hold.rewind();
        Ok(true)
    }
}
