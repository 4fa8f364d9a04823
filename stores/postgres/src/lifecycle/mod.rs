//! A database's life cycle, as the store contract has it.

pub(crate) mod demote;
pub(crate) mod promote;

use std::collections::BTreeMap;

use twinlog_journal::Sequence;
use twinlog_replicator::{
    ApplyContext, CaptureContext, Delivery, Error, OpenReplica, Source, Start, Store, StoreKind,
    StoreSettings, state_file,
};

use self::demote::{become_backup, require_unused};
use self::promote::Reservation;
use crate::apply::procedures::Procedures;
use crate::apply::state::MirrorSettings;
use crate::capture::members::Members;
use crate::capture::setup::require_fit;
use crate::capture::{CaptureSettings, STATE_FILES, standby};
use crate::client::{Connection, Purpose, never};
use crate::installation::fitness::left_behind;
use crate::installed::Installed;
use crate::replica::TableReplica;
use crate::source::Capture;
use crate::{Target, fence};

/// More streams than this gain nothing on one disk.
const MOST_COPY_STREAMS: usize = 8;

/// What one group's configuration says that only a database has use for.
pub struct GroupOptions {
    /// Groups that share a database may log in to it differently.
    pub target: Target,
    /// By `SCHEMA.NAME`.
    pub procedures: BTreeMap<String, Procedures>,
}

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

    fn connect(&self) -> Result<Connection, crate::Error> {
        Connection::open(self.target(), Purpose::Queries, &never())
    }

    fn connect_if_exists(&self) -> Result<Option<Connection>, crate::Error> {
        Connection::open_if_exists(self.target(), &never())
    }

    /// Whether any group needs a replication slot.
    fn streams(&self) -> bool {
        (self.settings.groups.iter()).any(|group| group.capture.journals_changes())
    }

    fn is_synchronous(&self) -> bool {
        (self.settings.groups.iter()).any(|group| group.delivery != Delivery::Asynchronous)
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        self.settings.groups.iter().map(|group| &*group.name)
    }

    fn capture_settings(&self, start: &Start) -> CaptureSettings {
        let groups = self.settings.groups.iter();
        CaptureSettings {
            target: self.target().clone(),
            rules: self.settings.rules.clone(),
            state_directories: self.settings.directories(),
            takes_snapshots: groups
                .map(|group| !group.capture.journals_changes())
                .collect(),
            accept_database: start.is_accepted,
            is_fenced: start.is_fenced,
            was_promoted: self.was_promoted,
        }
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
    ) -> Result<Vec<Box<dyn Source>>, Error> {
        let sources = Capture::start(self.capture_settings(start), contexts)?;
        Ok(sources
            .into_iter()
            .map(|source| Box::new(source) as _)
            .collect())
    }

    fn apply(&self, contexts: &[ApplyContext], start: &Start) -> Result<Vec<OpenReplica>, Error> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let groups = self.settings.groups.iter().zip(&self.options).zip(contexts);
        let settings = groups.map(|((group, options), context)| MirrorSettings {
            target: options.target.clone(),
            group: group.name.clone(),
            state_directory: group.directory.clone(),
            node_directory: self.settings.node_directory.clone(),
            copy_streams: cores.clamp(2, MOST_COPY_STREAMS),
            takes_snapshots: !group.capture.journals_changes(),
            procedures: options.procedures.clone(),
            rejoin_folder: start.rejoin_folder.clone(),
            context: context.clone(),
        });
        let opened = TableReplica::open(settings.collect())?
            .into_iter()
            .zip(&self.settings.groups);
        Ok(opened
            .map(|((replica, records), group)| replica.into_replica(records, &group.apply))
            .collect())
    }

    fn exists(&self) -> Result<bool, Error> {
        Ok(self.connect_if_exists()?.is_some())
    }

    fn require_fit(&self) -> Result<(), Error> {
        if let Some(mut connection) = self.connect_if_exists()?.filter(|_| self.streams()) {
            require_fit(&mut connection, self.target(), self.settings.groups.len())?;
            if self.is_synchronous() {
                standby::require_free(&mut connection)?;
            }
        }
        Ok(())
    }

    /// A prepared transaction would keep the fence waiting, and could still commit behind it. A subscription
    /// fires no statement triggers, and so passes it.
    fn require_fenceable(&self) -> Result<(), Error> {
        let mut connection = self.connect()?;
        if let Some(name) = connection
            .text("SELECT gid FROM pg_prepared_xacts WHERE database = current_database()")?
        {
            return Err(Error::Refused(format!(
                "the prepared transaction {name:?} is open; commit it, or roll it back"
            )));
        }
        let subscriptions = "SELECT subname FROM pg_subscription JOIN pg_database AS d ON d.oid = subdbid \
                             WHERE subenabled AND datname = current_database()";
        match connection.text(subscriptions)? {
            Some(name) => Err(Error::Refused(format!(
                "the subscription {name:?} would go on writing behind the fence; disable it first"
            ))),
            None => Ok(()),
        }
    }

    fn left_behind(&self) -> Result<Vec<String>, Error> {
        Ok(left_behind(&mut self.connect()?)?)
    }

    fn reserve(&mut self) -> Result<(), Error> {
        if self.streams() {
            let Some(made) = Reservation::make(self.connect()?, self.names())? else {
                return Err(Error::Busy(format!(
                    "a transaction stays open on the server at {}; end it, as pg_stat_activity \
                     shows it",
                    self.target().server()
                )));
            };
            self.reservation = Some(made.rehearse(&self.settings.rules)?);
        }
        Ok(())
    }

    fn promote(&mut self, contexts: &[CaptureContext], is_complete: bool) -> Result<(), Error> {
        let settings = self.capture_settings(&Start::default());
        promote::promote(settings, contexts, self.reservation.take(), is_complete)?;
        self.was_promoted = true;
        Ok(())
    }

    fn demote(&self, last: &[Sequence]) -> Result<(), Error> {
        let mut groups = Vec::new();
        for (group, &last) in self.settings.groups.iter().zip(last) {
            let members = Members::load(&group.directory)?
                .tables
                .into_keys()
                .collect();
            groups.push((&*group.name, Some((members, last))));
        }
        Ok(become_backup(
            &|| self.connect(),
            &self.settings.node_directory,
            &groups,
        )?)
    }

    /// Every table is compared, so the forks are of no use.
    fn rejoin(&self, _forks: &[Sequence]) -> Result<(), Error> {
        if self.exists()? {
            let groups: Vec<_> = self.names().map(|group| (group, None)).collect();
            become_backup(&|| self.connect(), &self.settings.node_directory, &groups)?;
        }
        Ok(())
    }

    fn forget_primary(&self) -> Result<(), Error> {
        for group in &self.settings.groups {
            state_file::remove(&group.directory, STATE_FILES)?;
        }
        Ok(())
    }

    /// A database that was never twinlog's is left alone.
    fn fence(&self) -> Result<(), Error> {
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
    fn release(&self, is_writable: bool) -> Result<(), Error> {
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
