//! `twinlog status`

use crate::args::Global;
use crate::control::Client;
use crate::failure::{Exit, Failure};

pub(super) async fn run(global: &Global) -> Result<Exit, Failure> {
    let status = Client(&global.local_node()?).status().await?;
    global
        .output()
        .conclude(status.exit(), &status, &status.text())
}
