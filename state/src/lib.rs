//! What a node keeps on its disk besides the journal. Each write is atomic, and durable on return.

mod event_log;
pub mod state_file;
pub mod state_table;

pub use event_log::{Event, EventKind, EventLog};
