//! One node's daemon. It runs the groups of the node's role on the [`Stores`] that it is given, performs the
//! effects of the cluster's state machines, and answers commands, other nodes, HTTP and systemd.

mod active_role;
mod checks;
mod control;
mod daemon;
mod http;
mod jobs;
mod listen;
mod metrics;
mod offline;
mod process;
pub mod protocol;
mod rehearsal;
mod run;
mod state_dir;
pub mod status;
mod stores;
mod switch;
pub mod systemd;
pub mod writes_flag;

pub use control::Client;
use daemon::Daemon;
pub use daemon::Setup;
pub use offline::{fence, release};
pub use rehearsal::Rehearsal;
pub use run::{StandIn, StartOptions, run, serve};
pub use state_dir::{read_role, take_lock};
pub use stores::{Checked, Fault, Stores, store_group};
