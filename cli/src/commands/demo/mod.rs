//! `twinlog demo`

mod child;
mod compare;
mod damage;
mod pair;
mod servers;
mod story;
mod switch;
mod tables;

use std::path::PathBuf;

use tokio::signal::unix::{SignalKind, signal};
use twinlog_problems::{Exit, Failure};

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
    let kinds = [
        SignalKind::interrupt(),
        SignalKind::terminate(),
        SignalKind::hangup(),
    ];
    let caught = |cause| Failure::failed(format!("cannot catch signals: {cause}"));
    let [interrupt, terminate, hangup] = kinds.map(|kind| signal(kind).map_err(caught));
    let mut interrupt = interrupt?;
    let mut terminate = terminate?;
    let mut hangup = hangup?;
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
        let told = tokio::select! {
            biased;
            () = interrupted => Err(Failure::failed("the demo was interrupted")),
            told = story::tell(&mut pair, servers.as_ref(), args.path.as_deref(), output) => told,
        };
        let removed = pair.remove().await;
        told.and_then(|compared| removed.map(|()| compared))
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
