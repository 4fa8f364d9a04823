//! Builds the directory and the database of one instant, each where nobody sees it yet.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::signal::unix::{SignalKind, signal};
use twinlog_config::{GroupConfig, LocalNode};
use twinlog_daemon::protocol::Progress;
use twinlog_daemon::{read_role, store_group};
use twinlog_files::DirectoryClone;
use twinlog_postgres::{DatabaseClone, ScratchDatabase, Target};
use twinlog_problems::{Exit, Failure, first_few};
use twinlog_replicator::{
    Cancel, Located, Monitor, Pattern, Replay, StoreKind, When, require_room,
};

use super::instant::{At, Cloned, Instant};
use super::source::Source;
use super::workshop::Workshop;
use crate::offline::{Sharers, group_options, is_primary};
use crate::output::progress::Bar;
use crate::output::warn;

/// The groups that a command is about. They have at most one directory and one database between them.
pub(super) struct Scope<'a> {
    local: &'a LocalNode,
    groups: Sharers<'a>,
    at: Option<When>,
    is_primary: bool,
}

pub(super) struct Order<'a> {
    /// A directory on the file system where the files are wanted. Without one they are left out.
    pub(super) site: Option<&'a Path>,
    pub(super) wants_files: bool,
    /// A database on the server where the tables are wanted.
    pub(super) server: Option<&'a Target>,
    pub(super) patterns: &'a [Pattern],
}

/// Dropping it removes all that has not been moved away.
pub(super) struct Built {
    pub(super) summary: Cloned,
    pub(super) tree: Option<PathBuf>,
    pub(super) database: Option<ScratchDatabase>,
    pub(super) roles_script: String,
    /// The one at the order's site.
    pub(super) workshop: Option<Workshop>,
    _scratch: Workshop,
}

/// Runs blocking work with a progress bar. A signal ends it by the monitor, so that it cleans up after itself.
pub(super) fn supervise<T>(
    node: &str,
    work: impl FnOnce(&Monitor, &Bar) -> Result<T, Failure>,
) -> Result<T, Failure> {
    let cancel = Cancel::default();
    // Under nohup there is no terminal, and a hangup stays ignored.
    let hangup = std::io::stderr().is_terminal().then(SignalKind::hangup);
    for kind in [SignalKind::interrupt(), SignalKind::terminate()]
        .into_iter()
        .chain(hangup)
    {
        let mut signals = signal(kind)
            .map_err(|cause| Failure::failed(format!("cannot wait for signals: {cause}")))?;
        let cancel = cancel.clone();
        tokio::spawn(async move {
            signals.recv().await;
            cancel.stop();
        });
    }
    let bar = Arc::new(Bar::new());
    let shown = Arc::clone(&bar);
    let node = node.to_owned();
    let monitor = Monitor::new(cancel, move |task, done, total| {
        shown.show(
            &node,
            &Progress {
                task: task.into(),
                done,
                total,
                copied_bytes: 0,
            },
        )
    });
    let done = tokio::task::block_in_place(|| work(&monitor, &bar));
    bar.end();
    done.map_err(|failure| match monitor.check() {
        Ok(()) => failure,
        Err(_) => Failure::failed("interrupted; no clone is left"),
    })
}

impl<'a> Scope<'a> {
    /// `kinds` are the stores that are wanted, if the groups have them.
    pub(super) fn choose(
        local: &'a LocalNode,
        instant: &Instant,
        kinds: &[StoreKind],
    ) -> Result<Self, Failure> {
        let names = local.choose_groups(instant.group.as_deref())?;
        let mut groups: Sharers<'_> = local
            .groups()
            .filter(|(name, _)| names.contains(name))
            .collect();
        groups.retain(|(_, config)| kinds.iter().any(|&kind| config.has(kind)));
        // The group that keeps a shared database's definitions comes first.
        groups.sort_by_key(|(_, config)| !config.capture.journals_changes());
        let choice = || {
            format!(
                "give --group with one of: {}",
                groups
                    .iter()
                    .map(|(name, _)| *name)
                    .collect::<Vec<_>>()
                    .join(", ")
            )
        };
        for &kind in kinds {
            let mut having = groups
                .iter()
                .map(|(_, config)| *config)
                .filter(|config| config.has(kind));
            if having
                .next()
                .is_some_and(|first| !having.all(|other| other.shares(first, kind)))
            {
                return Err(Failure::usage(format!(
                    "the groups keep their {} in different places; {}",
                    kind.objects(),
                    choice()
                )));
            }
        }
        let at = instant.at.clone().map(|At(when)| when);
        if groups.len() > 1 && matches!(at, Some(When::Entry(..))) {
            return Err(Failure::usage(format!(
                "a position belongs to one group; give a time or a mark, or {}",
                choice()
            )));
        }
        let name = &local.name;
        let Some(role) = read_role(local)? else {
            return Err(Failure::refused(format!(
                "{name} has no copy yet; start its daemon, or check --node"
            )));
        };
        let is_primary = is_primary(&role) == Some(true);
        if is_primary && at.is_none() {
            return Err(Failure::usage(format!(
                "{name} is the primary; run this on a backup"
            )));
        }
        Ok(Self {
            local,
            groups,
            at,
            is_primary,
        })
    }

    pub(super) fn path(&self) -> Option<&'a Path> {
        self.groups
            .iter()
            .find_map(|(_, config)| config.path.as_deref())
    }

    /// The node's own.
    pub(super) fn database(&self) -> Option<Target> {
        self.groups
            .iter()
            .find_map(|(_, config)| config.postgres.as_ref()?.text.parse().ok())
    }

    pub(super) fn group_names(&self) -> Vec<&'a str> {
        self.groups.iter().map(|(name, _)| *name).collect()
    }

    /// An instant that this node's history cannot give may be in another's. Failing that, it says why its own cannot.
    pub(super) fn build(&self, order: &Order<'_>, monitor: &Monitor) -> Result<Built, Failure> {
        self.build_from(None, order, monitor).or_else(|failure| {
            let may_borrow = self.at.is_some() && failure.exit == Exit::Refused;
            let mut others = self
                .local
                .config
                .nodes
                .keys()
                .filter(|name| may_borrow && **name != self.local.name);
            others
                .find_map(|lender| self.build_from(Some(lender), order, monitor).ok())
                .ok_or(failure)
        })
    }

    fn build_from(
        &self,
        lender: Option<&str>,
        order: &Order<'_>,
        monitor: &Monitor,
    ) -> Result<Built, Failure> {
        let scratch = Workshop::in_state_dir(self.local)?;
        let workshop = order.site.map(|site| scratch.add(site)).transpose()?;
        let directory = workshop
            .as_ref()
            .filter(|_| order.wants_files)
            .map(|it| DirectoryClone::new(&it.path))
            .transpose()?;
        let mut found = Vec::new();
        for (place, &(group, config)) in self.groups.iter().enumerate() {
            let is_wanted = |kind: &StoreKind| match kind {
                StoreKind::Files => directory.is_some(),
                StoreKind::Tables => order.server.is_some(),
            };
            let stores = StoreKind::ALL
                .into_iter()
                .filter(|kind| config.has(*kind) && is_wanted(kind))
                .collect();
            let source = Source {
                local: self.local,
                group,
                config,
                stores,
                monitor,
                scratch: scratch.subdirectory(&place.to_string())?,
            };
            let site = |store: StoreKind| {
                Some(
                    workshop
                        .as_ref()?
                        .path
                        .join(format!("base-{place}-{}", store.objects())),
                )
            };
            let located = match (&self.at, lender) {
                (Some(when), Some(lender)) => source.borrow(when, lender),
                (Some(when), None) => source.past(when, self.is_primary),
                (None, _) => source.present(order.patterns, site),
            };
            found.push((
                located.map_err(|failure| self.in_group(failure, group))?,
                source,
            ));
        }

        let (Located { position, time, .. }, _) = found
            .iter()
            .min_by_key(|(it, _)| it.time)
            .ok_or_else(|| Failure::usage("no group has that store"))?;
        let mut summary = Cloned {
            position: position.to_string(),
            time: time.instant(),
            objects: 0,
            bytes: 0,
            recomputed: Vec::new(),
            unreplicated: Vec::new(),
        };
        let mut database: Option<DatabaseClone> = None;
        for (located, source) in &found {
            for replay in &located.replays {
                let added = match (replay.store, &directory, order.server) {
                    (StoreKind::Files, Some(directory), _) => {
                        directory.add(replay, order.patterns).map(|tree| {
                            summary.objects += tree.objects;
                            summary.bytes += tree.bytes;
                        })
                    }
                    (StoreKind::Tables, _, Some(server)) => {
                        add_tables(&mut database, source, replay, server, order.patterns)
                    }
                    _ => Ok(()),
                };
                added.map_err(|error| {
                    self.in_group(blame_disk(error.into(), order.site), source.group)
                })?;
            }
        }
        let roles_script = database
            .as_mut()
            .map(DatabaseClone::roles_script)
            .transpose()?
            .unwrap_or_default();
        let (database, tables) = database.map(DatabaseClone::finish).transpose()?.unzip();
        if let Some(tables) = tables {
            summary.objects += tables.objects;
            summary.bytes += tables.bytes;
            summary.recomputed = tables.recomputed;
            let is_excluded = |name| {
                self.groups
                    .iter()
                    .any(|(_, config)| config.selection.excludes(name))
            };
            summary.unreplicated = tables
                .unreplicated
                .iter()
                .filter(|name| !is_excluded(name))
                .map(ToString::to_string)
                .collect();
        }
        if !summary.recomputed.is_empty() {
            let views = first_few(summary.recomputed.iter().cloned());
            warn(&format!(
                "the backup never had that instant's rows of these materialized views, so they are refreshed: {views}"
            ));
        }
        if !summary.unreplicated.is_empty() {
            let tables = first_few(summary.unreplicated.iter().cloned());
            warn(&format!(
                "these tables were not replicated at that instant, so their rows are missing or old: {tables}"
            ));
        }
        drop(found);
        Ok(Built {
            summary,
            tree: directory.map(|it| it.tree()),
            database,
            roles_script,
            workshop,
            _scratch: scratch,
        })
    }

    fn in_group(&self, failure: Failure, group: &str) -> Failure {
        if self.local.config.groups.len() > 1 {
            failure.in_group(group)
        } else {
            failure
        }
    }
}

/// Whatever has failed on a disk that is full has failed for that.
pub(super) fn blame_disk(failure: Failure, site: Option<&Path>) -> Failure {
    site.and_then(|site| require_room(site, 0).err())
        .map_or(failure, Failure::from)
}

fn add_tables(
    database: &mut Option<DatabaseClone>,
    source: &Source<'_>,
    replay: &Replay,
    server: &Target,
    patterns: &[Pattern],
) -> Result<(), twinlog_replicator::Error> {
    let config: &GroupConfig = source.config;
    let own = config.postgres.as_ref().and_then(|it| it.text.parse().ok());
    let options = group_options(config, own.expect("the group has a database"));
    let group = store_group(
        source.group,
        source.scratch.clone(),
        config,
        twinlog_replicator::CaptureMode::Journal,
    );
    let clone = DatabaseClone::build(
        ScratchDatabase::reserve(server)?,
        replay,
        group,
        options,
        patterns,
    )?;
    match database {
        Some(first) => first.graft(clone, &source.scratch.join("spool")),
        None => Ok(_ = database.insert(clone)),
    }
}
