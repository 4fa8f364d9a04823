//! The demo's last step: the nodes change roles.

use std::fs;

use twinlog_cluster::Request;
use twinlog_daemon::Client;
use twinlog_journal::EpochNumber;
use twinlog_problems::{Context, Failure};

use super::pair::Pair;
use super::servers::Servers;
use super::tables;
use crate::commands::switch::send;
use crate::output::Output;

const ORDER: &str = "1 desk\n";
const INSERT: &str = "INSERT INTO orders (item) VALUES ('desk')";

/// `file` is a free name within the trees.
pub(super) async fn show(
    pair: &mut Pair,
    file: &str,
    servers: Option<&Servers>,
    output: Output,
) -> Result<(), Failure> {
    output.narrate("\n$ twinlog switchover")?;
    let old = &pair.primary.local;
    let request = Request::Switchover {
        to: None,
        epoch: EpochNumber(Client(old).status().await?.epoch),
        dry_run: false,
    };
    let outcome = send(old, &old.name, request, output).await?;
    output.narrate(format!("{}\n", outcome.summary))?;
    std::mem::swap(&mut pair.primary, &mut pair.backup);

    let here = pair.primary.tree.join(file);
    let there = pair.backup.tree.join(file);
    fs::write(&here, ORDER).context("write", &here)?;
    if let Some(servers) = servers {
        servers.backup.sql(INSERT).await?;
    }
    pair.catch_up().await?;
    if fs::read_to_string(&there).context("read", &there)? != ORDER {
        return Err(Failure::failed(
            "a file from the new primary differs on the old one",
        ));
    }
    output.narrate("   A file that is written on beta now arrives on alpha")?;
    if let Some(servers) = servers {
        tables::compare(servers).await?;
        output.narrate("   So does a row")?;
    }
    Ok(())
}
