//! What a daemon tells `twinlog check` and `twinlog uninstall` of itself and its machine.

use twinlog_journal::Timestamp;

use crate::Daemon;
use crate::protocol::{Description, Owners};
use crate::status::Status;

pub(super) fn describe(daemon: &Daemon, owners: &Owners) -> Description {
    let config = &daemon.local.config;
    let status = Status::of(daemon);

    Description {
        version: env!("CARGO_PKG_VERSION").into(),
        config_file: config.file.clone(),
        config_digest: config.digest,
        is_sound_primary: status.takes_writes && !status.has_failed(),
        unit: std::env::var("TWINLOG_UNIT").ok(),
        names: owners.names(),
        time: Timestamp::now(),
    }
}
