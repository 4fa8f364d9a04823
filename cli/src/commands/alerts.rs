//! `twinlog alerts`

use crate::args::Global;
use crate::failure::{Exit, Failure};

#[derive(clap::Args)]
pub(crate) struct Args {}

pub(super) async fn run(_: &Args, _: &Global) -> Result<Exit, Failure> {
    Err(Failure::usage("this release has no `twinlog alerts`"))
}
