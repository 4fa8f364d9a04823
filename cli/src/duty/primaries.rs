//! Joins each store of a primary to the journals of its groups.

use std::collections::BTreeMap;
use std::sync::Arc;

use twinlog_journal::StoreKind;
use twinlog_replicator::{Group, Outlet, Primary, Source};

use super::groups::Store;
use super::{Duty, Start, Writes, tables};
use crate::failure::Failure;

#[derive(Default)]
pub(super) struct Opened(pub(super) BTreeMap<String, Primary>);

impl Opened {
    pub(super) fn outlets(&self, store: &Store<'_>) -> Vec<Outlet> {
        store
            .groups
            .iter()
            .map(|member| self.0[member.name].outlet())
            .collect()
    }

    fn add(&mut self, store: &Store<'_>, sources: Vec<impl Source + 'static>) {
        for (member, source) in store.groups.iter().zip(sources) {
            self.0
                .entry(member.name.to_owned())
                .and_modify(|primary| primary.add(Box::new(source)));
        }
    }
}

impl Duty {
    pub(super) fn start_primaries(&mut self, start: &Start) -> Result<(), Failure> {
        let mut opened = Opened::default();
        let outcome = self.capture(&mut opened, start);
        *self.writes.get_mut() = if start.is_fenced {
            Writes::InDoubt
        } else {
            Writes::Taken
        };
        self.groups.extend(
            opened
                .0
                .into_values()
                .map(|primary| Group::Primary(primary.start())),
        );
        outcome
    }

    pub(super) fn open_primaries(&self, opened: &mut Opened) -> Result<(), Failure> {
        for (name, config) in self.local.groups() {
            let primary = Primary::open(Arc::clone(&self.node), self.settings(name, config));
            opened.0.insert(
                name.to_owned(),
                primary.map_err(|error| Failure::from(error).in_group(name))?,
            );
        }
        Ok(())
    }

    /// Databases come first, so that a refusal leaves no mount behind.
    fn capture(&self, opened: &mut Opened, start: &Start) -> Result<(), Failure> {
        let Start {
            accepted,
            is_fenced,
            promotion,
            ..
        } = start;
        self.open_primaries(opened)?;
        for store in self.stores(StoreKind::Tables) {
            let Some(database) = store.database(&self.local) else {
                continue;
            };
            let settings = tables::CaptureSettings {
                accept_database: accepted.database,
                is_fenced: *is_fenced,
                was_promoted: promotion.is_some(),
                ..database.capture_settings()
            };
            let sources = tables::Capture::start(settings, &opened.outlets(&store));
            opened.add(
                &store,
                sources.map_err(|error| store.failure(error.into()))?,
            );
        }
        for store in self.stores(StoreKind::Files) {
            let Some(path) = store.groups[0].config.path.clone() else {
                continue;
            };
            let settings = twinlog_files::CaptureSettings {
                is_fenced: *is_fenced,
                is_intact: promotion
                    .as_ref()
                    .is_some_and(|promotion| promotion.intact.contains(&path)),
                path,
                rules: store.rules.clone(),
                state_directories: store.directories(),
                former_directories: self.local.former_group_directories(),
                takes_snapshots: store.groups[0].takes_snapshots,
                accept_directory: accepted.directory,
            };
            let sources = twinlog_files::Capture::start(&settings, &opened.outlets(&store));
            opened.add(&store, sources.map_err(|error| store.failure(error))?);
        }
        Ok(())
    }
}
