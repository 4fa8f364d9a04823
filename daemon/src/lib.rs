//! One node's daemon. It runs the groups of the node's role on the [`Stores`] that it is given, performs the
//! effects of the cluster's state machines, and answers commands, other nodes, HTTP and systemd.

mod active_role;
mod control;
mod daemon;
mod http;
mod jobs;
mod metrics;
mod process;
pub mod protocol;
mod run;
mod state_dir;
pub mod status;
mod stores;
mod switch;
pub mod systemd;

pub use control::Client;
use daemon::Daemon;
pub use daemon::Setup;
pub use run::{StandIn, StartOptions, release, run, serve};
pub use state_dir::{read_role, take_lock};
pub use stores::Stores;
