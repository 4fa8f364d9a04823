//! `twinlog demo`

mod compare;
mod pair;
mod story;

use std::path::PathBuf;

use tokio::signal::unix::{SignalKind, signal};

use self::pair::Pair;
use crate::failure::{Exit, Failure};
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
    let (mut interrupt, mut terminate, mut hangup) = (interrupt?, terminate?, hangup?);
    let interrupted = async {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    };

    let mut pair = Pair::lay_out()?;
    let told = tokio::select! {
        biased;
        () = interrupted => Err(Failure::failed("the demo was interrupted")),
        told = story::tell(&mut pair, args.path.as_deref(), output) => told,
    };
    let removed = pair.remove().await;
    let compared = told?;
    removed?;
    let text = "\nBoth daemons are stopped, and the scratch folder is removed.\n\
                For a real pair, begin with `twinlog init --help`.";
    output.conclude(Exit::Fine, &compared, text)
}
