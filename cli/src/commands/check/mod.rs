//! `twinlog check`. It changes nothing, and goes on after a fault so that all are seen at once.

mod databases;
mod directories;
mod kernel;
mod node;
mod peers;
mod programs;
mod report;
mod rounds;

use tokio::task::block_in_place;
use twinlog_config::LocalNode;
use twinlog_problems::{Exit, Failure};

use self::report::Report;
pub(crate) use self::rounds::Rounds;
use crate::global::Global;

/// The node, as far as the checks of its stores and peers depend on it.
struct Subject<'a> {
    local: &'a LocalNode,
    is_running: bool,
    /// No daemon has started on it yet.
    is_new: bool,
    /// `None` if that cannot be told, or is changing.
    is_primary: Option<bool>,
}

impl Subject<'_> {
    fn is_backup(&self) -> bool {
        self.is_primary == Some(false)
    }
}

pub(super) async fn run(global: &Global) -> Result<Exit, Failure> {
    let local = global.local_node()?;
    let mut report = Report::default();
    node::configuration(&local, &mut report);
    let key = node::key(&local, &mut report);
    let subject = node::state(&local, &mut report).await;
    block_in_place(|| {
        kernel::check(&subject, &mut report);
        let owners = directories::check(&subject, &mut report);
        databases::check(&subject, &mut report);
        programs::check(&local.config, &mut report);
        if let Some(key) = &key {
            peers::check(&subject, key, &owners, &mut report);
        }
    });
    report.present(&local.name, global.output())
}
