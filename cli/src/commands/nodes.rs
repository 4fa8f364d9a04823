//! Finds the nodes that a command is about, and has them do its job.

use serde::de::DeserializeOwned;
use twinlog_config::LocalNode;
use twinlog_daemon::Client;
use twinlog_daemon::protocol::{Description, Job, Owners, Peers, Work};
use twinlog_problems::{Exit, Failure};
use twinlog_replicator::{Cancel, Key};

use crate::output::progress::Bar;
use crate::output::warn;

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

/// What the nodes have answered.
pub(super) struct Answers<'a, T> {
    pub(super) items: Vec<(&'a str, T)>,
    pub(super) failures: Vec<Failure>,
    pub(super) failed_nodes: Vec<&'a str>,
}

impl<'a> Nodes<'a> {
    pub(super) async fn find(local: &'a LocalNode, scope: &'a Scope) -> Result<Self, Failure> {
        let groups = local.config.choose_groups(scope.group.as_deref())?;
        let primary = Client(local).status().await?.primary;
        let mut backups = local.config.carriers(groups);
        backups.retain(|node| *node != primary);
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
        let carries = move |node: &&str| carriers.is_some_and(|all| all.contains_key(*node));
        self.backups.iter().copied().filter(carries)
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
            .run(node, job, items, |progress| bar.show(node, &progress))
            .await
    }

    pub(super) async fn ask_primary<T: DeserializeOwned>(
        &self,
        work: Work,
    ) -> Result<Vec<T>, Failure> {
        let mut items = Vec::new();
        self.run(&self.primary, work, &mut items).await?;
        Ok(items)
    }

    /// A node that fails does not keep the others from their work.
    pub(super) async fn ask_backups<T: DeserializeOwned>(&self, work: &Work) -> Answers<'a, T> {
        self.ask_each(&self.backups, work).await
    }

    /// The primary too, unless one backup is asked for.
    pub(super) async fn ask_all<T: DeserializeOwned>(&self, work: &Work) -> Answers<'a, T> {
        let mut nodes = self.backups.clone();
        if self.scope.backup.is_none()
            && let Some((primary, _)) = self.local.config.nodes.get_key_value(&self.primary)
        {
            nodes.insert(0, primary);
        }
        self.ask_each(&nodes, work).await
    }

    async fn ask_each<T: DeserializeOwned>(
        &self,
        nodes: &[&'a str],
        work: &Work,
    ) -> Answers<'a, T> {
        let mut answers = Answers {
            items: Vec::new(),
            failures: Vec::new(),
            failed_nodes: Vec::new(),
        };
        for &node in nodes {
            let mut items = Vec::new();
            if let Err(failure) = self.run(node, work.clone(), &mut items).await {
                answers.failures.push(failure);
                answers.failed_nodes.push(node);
            }
            let items = items.into_iter().map(|item| (node, item));
            answers.items.extend(items);
        }
        answers
    }
}

pub(super) async fn describe_own(local: &LocalNode) -> Result<Description, Failure> {
    // A job has no time limit, so a stuck daemon is found by `status`, which has one.
    Client(local).status().await?;
    let work = Work::Describe(Owners::default());
    Client(local).request(&local.name, work, drop).await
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

/// Tells the user of each failure. Returns the exit code of the first, and the messages of all.
pub(super) fn report(failures: Vec<Failure>) -> (Option<Exit>, Vec<String>) {
    let exit = failures.first().map(|first| first.exit);
    let messages: Vec<_> = failures.into_iter().map(|each| each.message).collect();
    messages.iter().for_each(|message| warn(message));
    (exit, messages)
}

impl<T> Answers<'_, T> {
    /// Fails if there is nothing to show but failures.
    pub(super) fn require_any(mut self) -> Result<Self, Failure> {
        if self.items.is_empty() && !self.failures.is_empty() {
            let first = self.failures.remove(0);
            report(self.failures);
            return Err(first);
        }
        Ok(self)
    }
}
