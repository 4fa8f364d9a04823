//! A database's life cycle, as the store contract has it. Each change of role happens behind the fence,
//! and can be cut short and done again.

mod demote;
mod promote;

use std::sync::Arc;

use twinlog_journal::Sequence;
use twinlog_replicator::{
    ApplyContext, CaptureContext, Delivery, Error as ReplicationError, OpenReplica, Source, Start,
    Store, StoreKind, StoreSettings, WayClearer, state_file,
};

use self::demote::{become_backup, require_unused};
use self::promote::{Reservation, SLOT_TIMEOUT};
use crate::apply::groups::DatabaseGroups;
use crate::apply::state::BackupGroup;
use crate::capture::members::Members;
use crate::capture::setup::require_fit;
use crate::capture::state::Capture;
use crate::capture::{STATE_FILES, standby};
use crate::client::{Connection, never};
use crate::installation::fitness::left_behind;
use crate::installed::Installed;
use crate::options::GroupOptions;
use crate::replica::TableReplica;
use crate::source::TableSource;
use crate::{Result, StoreResult, Target, fence};

pub struct Database {
    settings: StoreSettings,
    /// In the order of the groups.
    options: Vec<GroupOptions>,
    /// The slots for a promotion that is expected.
    reservation: Option<Reservation>,
    was_promoted: bool,
}

impl Database {
    pub fn new(settings: StoreSettings, options: Vec<GroupOptions>) -> Self {
        Self {
            settings,
            options,
            reservation: None,
            was_promoted: false,
        }
    }

    fn target(&self) -> &Target {
        &self.options[0].target
    }

    fn connect(&self) -> Result<Connection> {
        Connection::open_plain(self.target())
    }

    fn connect_if_exists(&self) -> Result<Option<Connection>> {
        Connection::open_if_exists(self.target(), &never())
    }

    /// Whether any group needs a replication slot.
    fn streams(&self) -> bool {
        (self.settings.groups.iter()).any(|group| group.capture.journals_changes())
    }

    fn is_synchronous(&self) -> bool {
        (self.settings.groups.iter()).any(|group| group.delivery != Delivery::Asynchronous)
    }
}

impl Store for Database {
    fn kind(&self) -> StoreKind {
        StoreKind::Tables
    }

    fn capture(
        &mut self,
        contexts: &[CaptureContext],
        start: &Start,
    ) -> StoreResult<Vec<Box<dyn Source>>> {
        let all = Capture::open(&self.settings, self.target(), start, contexts)?;
        Ok(TableSource::start(all, contexts, self.was_promoted)?)
    }

    fn apply(&self, contexts: &[ApplyContext], start: &Start) -> StoreResult<Vec<OpenReplica>> {
        let groups = Arc::new(DatabaseGroups::new(&self.settings.groups, &self.options));
        let mut all = Vec::new();
        for (index, (options, context)) in self.options.iter().zip(contexts).enumerate() {
            let backup = BackupGroup::new(
                &self.settings.groups[index],
                &self.settings.node_directory,
                options,
                start,
                context,
                &groups,
            )?;
            all.push(Arc::new(backup));
        }
        let mut replicas = Vec::new();
        for backup in &all {
            let others = all.iter().filter(|other| !Arc::ptr_eq(other, backup));
            (backup.others).get_or_init(|| others.map(Arc::downgrade).collect());
            replicas.push(TableReplica::open(Arc::clone(backup))?);
        }
        // No worker starts until every group has accepted the database.
        let start = |(replica, records): (TableReplica, _)| replica.into_replica(records);
        Ok(replicas.into_iter().map(start).collect())
    }

    fn exists(&self) -> StoreResult<bool> {
        Ok(self.connect_if_exists()?.is_some())
    }

    fn require_fit(&self) -> StoreResult<()> {
        if let Some(mut connection) = self.connect_if_exists()?
            && self.streams()
        {
            require_fit(&mut connection, self.target(), self.settings.groups.len())?;
            if self.is_synchronous() {
                standby::require_free(&mut connection)?;
            }
        }
        Ok(())
    }

    /// A prepared transaction would keep the fence waiting, and could still commit behind it. A subscription
    /// fires no statement triggers, and so passes it.
    fn require_fenceable(&self) -> StoreResult<()> {
        let mut connection = self.connect()?;
        if let Some(name) = connection
            .text("SELECT gid FROM pg_prepared_xacts WHERE database = current_database()")?
        {
            return Err(ReplicationError::Refused(format!(
                "the prepared transaction {name:?} is open; commit it, or roll it back"
            )));
        }
        let subscriptions = "SELECT subname FROM pg_subscription JOIN pg_database AS d ON d.oid = subdbid \
                             WHERE subenabled AND datname = current_database()";
        match connection.text(subscriptions)? {
            Some(name) => Err(ReplicationError::Refused(format!(
                "the subscription {name:?} would go on writing behind the fence; disable it first"
            ))),
            None => Ok(()),
        }
    }

    fn left_behind(&self) -> StoreResult<Vec<String>> {
        Ok(left_behind(&mut self.connect()?)?)
    }

    fn way_clearer(&self) -> StoreResult<Option<Box<dyn WayClearer>>> {
        Ok(Some(Box::new(fence::SessionEnder(self.connect()?))))
    }

    fn reserve(&mut self) -> StoreResult<()> {
        if self.streams() {
            let Some(made) =
                Reservation::make(self.connect()?, &self.settings.groups, SLOT_TIMEOUT)?
            else {
                return Err(ReplicationError::Busy(format!(
                    "a transaction stays open on the server at {}; end it, as pg_stat_activity \
                     shows it",
                    self.target().server()
                )));
            };
            self.reservation = Some(made.rehearse(&self.settings.rules)?);
        }
        Ok(())
    }

    fn promote(&mut self, contexts: &[CaptureContext], is_complete: bool) -> StoreResult<()> {
        let all = Capture::open(&self.settings, self.target(), &Start::default(), contexts)?;
        promote::promote(&all, self.reservation.take(), is_complete)?;
        self.was_promoted = true;
        Ok(())
    }

    fn demote(&self, last: &[Sequence]) -> StoreResult<()> {
        let mut groups = Vec::new();
        for (group, &last) in self.settings.groups.iter().zip(last) {
            let tables = Members::load(&group.directory)?.tables;
            let members = tables.into_keys().collect();
            groups.push((&*group.name, Some((members, last))));
        }
        let directory = &self.settings.node_directory;
        Ok(become_backup(self.target(), directory, &groups)?)
    }

    /// Every table is compared, so the forks are of no use.
    fn rejoin(&self, _forks: &[Sequence]) -> StoreResult<()> {
        if self.exists()? {
            let groups = self.settings.groups.iter();
            let groups: Vec<_> = groups.map(|group| (&*group.name, None)).collect();
            become_backup(self.target(), &self.settings.node_directory, &groups)?;
        }
        Ok(())
    }

    fn forget_primary(&self) -> StoreResult<()> {
        for group in &self.settings.groups {
            state_file::remove(&group.directory, STATE_FILES)?;
        }
        Ok(())
    }

    /// A database that was never twinlog's is left alone.
    fn fence(&self) -> StoreResult<()> {
        if let Some(mut connection) = self.connect_if_exists()?
            && Installed::read(&mut connection)?.is_some()
        {
            require_unused(&mut connection)?;
            Installed::update(&mut connection)?;
            fence::raise(&mut connection, &|| self.connect())?;
            standby::stand_down(&mut connection)?;
        }
        Ok(())
    }

    /// Only a synchronous commit waits for the daemon.
    fn release(&self, is_writable: bool) -> StoreResult<()> {
        if is_writable
            && self.is_synchronous()
            && let Some(mut connection) = self.connect_if_exists()?
            && Installed::read(&mut connection)?.is_some()
        {
            standby::stand_down(&mut connection)?;
        }
        Ok(())
    }
}
