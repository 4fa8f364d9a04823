//! Goes back in time: takes bases on a backup, finds an instant in a history, and replays the journal up to it.
//!
//! A clone of the present goes the same way. It has the daemon take a base of each store for it alone, and replays
//! what has been received beyond that. So the stores never have to stand at one place, and apply is held only for
//! each store's own pin.

mod bases;
mod loan;
mod locate;
mod replay;
mod scan;

pub use self::bases::PresentOrder;
pub(crate) use self::bases::{keep_bases, take_present};
pub use self::loan::{LoanOrder, Piece};
pub use self::locate::{Located, When, locate, locate_bases, locate_in_history};
pub use self::replay::{Monitor, Replay};
