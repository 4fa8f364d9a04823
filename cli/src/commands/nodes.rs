//! Finds the nodes that a command is about, and has them do its job.

use serde::de::DeserializeOwned;
use twinlog_config::LocalNode;
use twinlog_daemon::Client;
use twinlog_daemon::protocol::{Description, Job, Owners, Peers, Work};
use twinlog_problems::{Exit, Failure};
use twinlog_replicator::{Cancel, Key};

use crate::output::warn;
use crate::progress::Bar;

#[derive(Default, clap::Args)]
pub(crate) struct Scope {
    /// This group only
    #[arg(long, value_name = "NAME")]
    pub(super) group: Option<String>,
    /// This backup only [default: all of them]
    #[arg(long, value_name = "NODE")]
    pub(super) backup: Option<String>,
}

pub(super) struct Nodes<'a> {
    local: &'a LocalNode,
    scope: &'a Scope,
    primary: String,
    backups: Vec<&'a str>,
}

/// What the backups have answered.
pub(super) struct Answers<'a, T> {
    pub(super) items: Vec<(&'a str, T)>,
    pub(super) failures: Vec<(&'a str, Failure)>,
}

impl<'a> Nodes<'a> {
    pub(super) async fn find(local: &'a LocalNode, scope: &'a Scope) -> Result<Self, Failure> {
        let groups = local.config.choose_groups(scope.group.as_deref())?;
        let primary = Client(local).status().await?.primary.as_str().to_owned();
        let carries = |node: &&str| {
            groups
                .iter()
                .any(|group| local.config.groups[*group].contains_key(*node))
        };
        let mut backups: Vec<_> = local
            .config
            .nodes
            .keys()
            .map(String::as_str)
            .filter(|node| *node != primary)
            .filter(carries)
            .collect();
        if let Some(wanted) = scope.backup.as_deref() {
            if !backups.contains(&wanted) {
                return Err(Failure::usage(format!(
                    "{wanted:?} is not a backup; give --backup with one of: {}",
                    backups.join(", ")
                )));
            }
            backups.retain(|node| *node == wanted);
        }
        Ok(Self {
            local,
            scope,
            primary,
            backups,
        })
    }

    /// Those that carry the group.
    pub(super) fn backups_of(&self, group: &str) -> impl Iterator<Item = &'a str> {
        let carriers = self.local.config.groups.get(group);
        self.backups
            .iter()
            .copied()
            .filter(move |node| carriers.is_some_and(|carriers| carriers.contains_key(*node)))
    }

    async fn run<T: DeserializeOwned>(
        &self,
        node: &str,
        work: Work,
        items: &mut Vec<T>,
    ) -> Result<(), Failure> {
        let job = Job {
            group: self.scope.group.clone(),
            work,
        };
        let bar = Bar::new();
        Client(self.local)
            .run(node, job, items, |news| bar.show(node, &news))
            .await
    }

    pub(super) async fn ask_primary<T: DeserializeOwned>(
        &self,
        work: Work,
    ) -> Result<Vec<T>, Failure> {
        let mut items = Vec::new();
        self.run(&self.primary, work, &mut items)
            .await
            .map(|()| items)
    }

    /// One that fails does not keep the others from their work.
    pub(super) async fn ask_backups<T: DeserializeOwned>(&self, work: &Work) -> Answers<'a, T> {
        self.ask_each(self.backups.clone(), work).await
    }

    /// The primary too, unless one backup is asked for.
    pub(super) async fn ask_all<T: DeserializeOwned>(&self, work: &Work) -> Answers<'a, T> {
        let primary = self
            .local
            .config
            .nodes
            .get_key_value(&self.primary)
            .filter(|_| self.scope.backup.is_none());
        self.ask_each(
            primary
                .map(|(name, _)| &**name)
                .into_iter()
                .chain(self.backups.clone())
                .collect(),
            work,
        )
        .await
    }

    async fn ask_each<T: DeserializeOwned>(
        &self,
        nodes: Vec<&'a str>,
        work: &Work,
    ) -> Answers<'a, T> {
        let mut answers = Answers {
            items: Vec::new(),
            failures: Vec::new(),
        };
        for node in nodes {
            let mut items = Vec::new();
            answers.failures.extend(
                self.run(node, work.clone(), &mut items)
                    .await
                    .err()
                    .map(|failure| (node, failure)),
            );
            answers
                .items
                .extend(items.into_iter().map(|item| (node, item)));
        }
        answers
    }
}

pub(super) async fn describe_own(local: &LocalNode) -> Result<Description, Failure> {
    // A job has no time limit, and this has.
    Client(local).status().await?;
    Client(local)
        .request(&local.name, Work::Describe(Owners::default()), drop)
        .await
}

/// Blocks. It dials the peer itself, since this node may have no daemon.
pub(super) fn describe_peer(
    local: &LocalNode,
    key: &Key,
    peer: &str,
    owners: &Owners,
) -> Result<Description, Failure> {
    let peers = Peers {
        local: local.clone(),
        key: key.clone(),
        cancel: Cancel::default(),
    };
    peers.request(peer, Work::Describe(owners.clone()))
}

/// Tells the user of each failure. The first one decides the exit code.
pub(super) fn report(failures: impl IntoIterator<Item = Failure>) -> (Option<Exit>, Vec<String>) {
    let failures: Vec<_> = failures.into_iter().collect();
    failures.iter().for_each(|failure| warn(&failure.message));
    (
        failures.first().map(|first| first.exit),
        failures
            .into_iter()
            .map(|failure| failure.message)
            .collect(),
    )
}

impl<T> Answers<'_, T> {
    /// Fails if there is nothing to show but failures.
    pub(super) fn require_any(mut self) -> Result<Self, Failure> {
        if self.items.is_empty() && !self.failures.is_empty() {
            let (_, first) = self.failures.remove(0);
            report(self.failures.into_iter().map(|(_, failure)| failure));
            return Err(first);
        }
        Ok(self)
    }
}
