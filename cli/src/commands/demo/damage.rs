//! The demo's step in which an audit finds and repairs damage.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

use twinlog_problems::{Context, Exit, Failure};

use super::pair::Pair;
use super::servers::Servers;
use crate::commands::audit::{Args, audit};
use crate::output::Output;

const DAMAGE: &str = "SET twinlog.unfenced = on; SET transaction_read_only = off; \
                      UPDATE orders SET paid = false WHERE id = 7";

/// Keeps the size and the modification time, as a failing disk would.
fn change_one_byte(tree: &File, file: &str) -> Result<(), Failure> {
    let change = || {
        let path = format!("/proc/self/fd/{}/{file}", tree.as_raw_fd());
        let file = File::options().write(true).open(path)?;
        let modified = file.metadata()?.modified()?;
        file.write_all_at(b"9", 0)?;
        file.set_modified(modified)
    };
    change().context("damage", Path::new(file))
}

/// `tree` is the backup's directory, opened before its daemon made it read-only.
pub(super) async fn show(
    pair: &Pair,
    tree: &File,
    file: &str,
    servers: Option<&Servers>,
    output: Output,
) -> Result<(), Failure> {
    let mut damaged = vec![format!("file:{file}")];
    change_one_byte(tree, file)?;
    output.narrate(format!(
        "   One byte of {file} changes, and its size and time do not"
    ))?;
    if let Some(servers) = servers {
        servers.backup.sql(DAMAGE).await?;
        output.narrate("   One row of orders changes")?;
        damaged.push("table:public.orders".into());
    }
    let args = Args::repair_all();
    let (exit, outcome) = audit(&args, &pair.primary.local).await?;
    let findings = outcome.findings.iter();
    let mut found: Vec<_> = findings.map(|found| found.finding.object.clone()).collect();
    found.sort();
    let text = outcome.text(&args);
    if exit == Exit::Fine && found == damaged {
        output.narrate(format!("\n$ twinlog audit --all --repair\n{text}"))
    } else {
        Err(Failure::failed(format!(
            "the audit did not repair exactly what was damaged: {text}"
        )))
    }
}
