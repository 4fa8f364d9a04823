//! The demo's step in which a dropped table and a deleted folder are got back.

use std::fs;

use tokio::process::Command;
use twinlog_config::LocalNode;
use twinlog_problems::{Context, Failure};

use super::compare::compare;
use super::pair::Pair;
use super::servers::Servers;
use super::{steps, tables};
use crate::output::Output;

const MARK: &str = "before-the-mistake";
const DATABASE: &str = "undo";

/// Runs a command of twinlog's on a node, and returns what it has printed.
async fn twinlog(node: &LocalNode, arguments: &[String]) -> Result<String, Failure> {
    let program = std::env::current_exe().context("find", "twinlog".as_ref())?;
    let mut command = Command::new(&program);
    command
        .args(arguments)
        .args(["--node", &node.name, "--config"])
        .arg(&node.config.file);
    let output = command
        .kill_on_drop(true)
        .output()
        .await
        .context("run", &program)?;
    let text = |bytes| String::from_utf8_lossy(bytes).trim_end().to_owned();
    if output.status.success() {
        Ok(text(&output.stdout))
    } else {
        Err(Failure::failed(text(&output.stderr)))
    }
}

/// `folder` is within the trees.
pub(super) async fn show(
    pair: &mut Pair,
    folder: &str,
    servers: Option<&Servers>,
    output: Output,
) -> Result<(), Failure> {
    let here = pair.primary.tree.join(folder);
    let expected = pair.scratch.path().join("expected");
    steps::copy_tree(&here, &expected).await?;
    let marked = twinlog(&pair.primary.local, &["mark".into(), MARK.into()]).await?;
    output.narrate(format!("\n$ twinlog mark {MARK}\n{marked}\n"))?;

    fs::remove_dir_all(&here).context("remove", &here)?;
    output.narrate(format!("   rm -r {folder}"))?;
    let clone = pair.scratch.path().join("undo");
    let mut arguments = [
        "clone",
        "--at",
        MARK,
        &format!("file:{folder}"),
        &format!("--path={}", clone.display()),
    ]
    .map(String::from)
    .to_vec();
    let mut shown = format!("clone --at {MARK} --path undo file:{folder}");
    let mut rows = String::new();
    if let Some(servers) = servers {
        rows = servers.primary.sql(tables::ALL_ROWS).await?;
        servers.primary.sql("DROP TABLE orders").await?;
        output.narrate("   DROP TABLE orders")?;
        arguments.extend([
            "table:public.orders".into(),
            format!("--postgres={}", servers.backup.connection_to(DATABASE)),
        ]);
        shown += &format!(" --postgres dbname={DATABASE} table:public.orders");
    }
    pair.catch_up().await?;
    if pair.backup.tree.join(folder).exists() {
        return Err(Failure::failed("the folder was not removed on the backup"));
    }
    output.narrate("   beta has followed, as any replica would")?;

    let cloned = twinlog(&pair.backup.local, &arguments).await?;
    let (summary, _) = cloned.split_once(", into ").unwrap_or((&cloned, ""));
    output.narrate(format!("\n$ twinlog {shown}\n{summary}\n"))?;
    steps::copy_tree(&clone.join(folder), &here).await?;
    if let Some(servers) = servers {
        servers.primary.restore(&servers.backup, DATABASE).await?;
    }
    pair.catch_up().await?;
    let files = compare(&expected, &pair.backup.tree.join(folder))?.objects - 1;
    output.narrate(format!(
        "   Copied back to alpha with cp, all {files} files are as they were, on both nodes"
    ))?;
    if let Some(servers) = servers {
        if servers.primary.sql(tables::ALL_ROWS).await? != rows {
            return Err(Failure::failed(
                "the table that was got back is not the one that was dropped",
            ));
        }
        output.narrate(format!(
            "   With pg_dump and psql, so are all {} rows",
            tables::compare(servers).await?
        ))?;
    }
    Ok(())
}
