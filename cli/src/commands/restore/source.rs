//! Finds what one group is rebuilt from: this node's history, another's, or bases of the present. All calls block.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::runtime::Handle;
use twinlog_config::{GroupConfig, LocalNode, key_file};
use twinlog_daemon::Client;
use twinlog_daemon::protocol::{Job, Peers, Progress, Work};
use twinlog_journal::Position;
use twinlog_problems::{Context, Exit, Failure};
use twinlog_replicator::{
    Error, Line, LoanOrder, Located, Monitor, Pattern, Piece, PresentOrder, StoreKind, When,
    locate, locate_bases, locate_in_history,
};

const INTERRUPT_POLL: Duration = Duration::from_millis(50);

pub(super) struct Source<'a> {
    pub(super) local: &'a LocalNode,
    pub(super) group: &'a str,
    pub(super) config: &'a GroupConfig,
    pub(super) stores: Vec<StoreKind>,
    pub(super) monitor: &'a Monitor,
    /// The group's own, in the state directory's workshop.
    pub(super) scratch: PathBuf,
}

impl Source<'_> {
    /// Has this node's daemon do something, until the command is interrupted.
    fn ask<T: serde::de::DeserializeOwned>(&self, work: Work) -> Result<Option<T>, Failure> {
        let job = Job {
            group: Some(self.group.into()),
            work,
        };
        let mut items = Vec::new();
        let show = |it: Progress| self.monitor.report(&it.task, 0, 0);
        let client = Client(self.local);
        Handle::current().block_on(async {
            let interrupted = async {
                while self.monitor.check().is_ok() {
                    tokio::time::sleep(INTERRUPT_POLL).await;
                }
            };
            tokio::select! {
                done = client.run(&self.local.name, job, &mut items, show) => done,
                () = interrupted => Err(Error::Cancelled.into()),
            }
        })?;
        Ok(items.pop())
    }

    /// With no daemon or no primary, it goes by what this node has.
    fn receive_all(&self) {
        let _ = self.ask::<()>(Work::ReceiveAll);
    }

    /// `None` if this node keeps none.
    fn in_history(&self, when: &When) -> Result<Option<Located>, Error> {
        let window = self.config.history.map(|it| it.window);
        locate_in_history(
            &self.local.group_directory(self.group),
            when,
            &self.stores,
            window,
            self.monitor,
        )
    }

    /// Copies what the instant needs from another node's history.
    pub(super) fn borrow(&self, when: &When, lender: &str) -> Result<Located, Failure> {
        let window = self
            .config
            .history
            .ok_or_else(|| Failure::refused("it has no restore_window"))?
            .window;
        let peers = Peers {
            local: self.local.clone(),
            key: key_file::read(&self.local.config.key_file)?,
            cancel: self.monitor.cancel.clone(),
        };
        let when = &when.resolve(&self.local.group_directory(self.group), self.monitor)?;
        let order = LoanOrder {
            when: when.clone(),
            stores: self.stores.clone(),
            window,
        };
        let job = Job {
            group: Some(self.group.into()),
            work: Work::Lend(order),
        };
        let line = Line::at(self.scratch.clone());
        let mut bytes = 0;
        peers.stream(lender, &job, |piece: Piece| {
            bytes += piece.write_into(&line)?;
            self.monitor.report(
                &format!(
                    "fetching the history of {lender}, {} MiB so far",
                    bytes >> 20
                ),
                0,
                0,
            );
            Ok(())
        })?;
        Ok(locate(&line, when, &self.stores, None, self.monitor)?)
    }

    pub(super) fn past(&self, when: &When, is_primary: bool) -> Result<Located, Failure> {
        self.receive_all();
        let name = &self.local.name;
        self.in_history(when)?.ok_or_else(|| match self.config.history {
            _ if is_primary => Failure::usage(format!("{name} is the primary, and keeps no history; run this on a backup")),
            Some(_) => Failure::refused(format!("{name} has no history yet; restart its daemon, and see `twinlog status`")),
            None => Failure::refused(format!("{name} keeps no history, so only the present can be cloned; set restore_window for next time")),
        })
    }

    /// The bases go into `site`, so that the files need not be copied again.
    pub(super) fn present(
        &self,
        patterns: &[Pattern],
        site: impl Fn(StoreKind) -> Option<PathBuf>,
    ) -> Result<Located, Failure> {
        self.receive_all();
        let taken = self.take_bases(patterns, site);
        match taken {
            // The history has the same entries, and needs nothing of apply.
            Err(failure) if failure.exit != Exit::Usage && self.monitor.check().is_ok() => {
                self.in_history(&When::End).ok().flatten().ok_or(failure)
            }
            taken => taken,
        }
    }

    fn take_bases(
        &self,
        patterns: &[Pattern],
        site: impl Fn(StoreKind) -> Option<PathBuf>,
    ) -> Result<Located, Failure> {
        let line = Line::at(self.scratch.clone());
        for &store in &self.stores {
            if let Some(site) = site(store) {
                let link = |site: &Path| {
                    std::fs::create_dir(site)
                        .and_then(|()| symlink(site, line.bases_directory(store)))
                };
                link(&site).context("create", &site)?;
            }
        }
        let order = PresentOrder {
            line: self.scratch.clone(),
            stores: self.stores.clone(),
            patterns: patterns.to_vec(),
        };
        let end: Option<(u32, twinlog_journal::Sequence)> = self.ask(Work::CopyPresent(order))?;
        let (epoch, sequence) =
            end.ok_or_else(|| Failure::failed("the daemon has given no answer"))?;
        if self.config.capture.journals_changes() {
            return Ok(locate(
                &line,
                &When::Entry(None, sequence),
                &self.stores,
                None,
                self.monitor,
            )?);
        }
        let position = Position {
            epoch: twinlog_journal::EpochNumber(epoch),
            sequence,
        };
        Ok(locate_bases(&line, position, &self.stores, self.monitor)?)
    }
}
