//! Joins each store of a primary to the journals of its groups.

use std::collections::BTreeMap;
use std::sync::Arc;

use twinlog_journal::StoreKind;
use twinlog_replicator::{Group, Outlet, Primary, Source};

use super::groups::Store;
use super::{Accepted, Daemon};
use crate::failure::Failure;

#[derive(Default)]
struct Opened(BTreeMap<String, Primary>);

impl Opened {
    fn outlets(&self, store: &Store<'_>) -> Vec<Outlet> {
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

impl Daemon {
    pub(super) fn start_primaries(&mut self, accepted: Accepted) -> Result<(), Failure> {
        let mut opened = Opened::default();
        let outcome = self.capture(&mut opened, accepted);
        self.groups.extend(
            opened
                .0
                .into_values()
                .map(|primary| Group::Primary(primary.start())),
        );
        outcome
    }

    /// Databases come first, so that a refusal leaves no mount behind.
    fn capture(&self, opened: &mut Opened, accepted: Accepted) -> Result<(), Failure> {
        for (name, config) in self.local.groups() {
            let primary = Primary::open(Arc::clone(&self.node), self.settings(name, config));
            opened.0.insert(
                name.to_owned(),
                primary.map_err(|error| Failure::from(error).in_group(name))?,
            );
        }
        for store in self.stores(StoreKind::Tables) {
            let Some(target) = store.groups[0].config.postgres.clone() else {
                continue;
            };
            let settings = twinlog_postgres::CaptureSettings {
                target,
                rules: store.rules.clone(),
                state_directories: store.directories(),
                takes_snapshots: store
                    .groups
                    .iter()
                    .map(|member| member.takes_snapshots)
                    .collect(),
                accept_database: accepted.database,
            };
            let sources = twinlog_postgres::Capture::start(settings, &opened.outlets(&store));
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
