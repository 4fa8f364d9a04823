//! `twinlog demo`

mod child;
mod compare;
mod damage;
mod pair;
mod servers;
mod steps;
mod switch;
mod tables;
mod undo;

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Instant;

use tempfile::TempDir;
use tokio::signal::unix::{SignalKind, signal};
use twinlog_problems::{Context, Exit, Failure};

use self::pair::Pair;
use self::servers::Servers;
use crate::output::Output;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Start from a copy of this directory, which itself is only read
    #[arg(long, value_name = "DIR")]
    path: Option<PathBuf>,
}

pub(super) async fn run(args: &Args, output: Output) -> Result<Exit, Failure> {
    let catch = |kind| {
        signal(kind).map_err(|cause| Failure::failed(format!("cannot catch signals: {cause}")))
    };
    let mut interrupt = catch(SignalKind::interrupt())?;
    let mut terminate = catch(SignalKind::terminate())?;
    let mut hangup = catch(SignalKind::hangup())?;
    let interrupted = async {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    };

    let servers = Servers::start().await;
    let show = async {
        let mut pair = Pair::lay_out(servers.as_ref().ok())?;
        let outcome = tokio::select! {
            biased;
            () = interrupted => Err(Failure::failed("the demo was interrupted")),
            outcome = steps::run(&mut pair, servers.as_ref(), args.path.as_deref(), output) => outcome,
        };
        let removed = pair.remove().await;
        outcome.and_then(|compared| removed.map(|()| compared))
    };
    let shown = show.await;
    if let Ok(servers) = servers {
        servers.remove().await?;
    }
    let compared = shown?;
    let text = "\nEverything is stopped, and the scratch folders are removed.\n\
                For a real pair, begin with `twinlog init --help`.";
    output.conclude(Exit::Fine, &compared, text)
}

fn since(began: Instant) -> String {
    match began.elapsed().as_secs_f64() {
        seconds if seconds < 1.0 => format!("{:.0} ms", seconds * 1000.0),
        seconds => format!("{seconds:.1} s"),
    }
}

/// A private folder that is removed when dropped.
fn scratch_folder() -> Result<TempDir, Failure> {
    let folder = tempfile::Builder::new()
        .prefix("twinlog-demo-")
        .permissions(PermissionsExt::from_mode(0o700))
        .tempdir();
    folder.context("make a scratch folder in", &std::env::temp_dir())
}
