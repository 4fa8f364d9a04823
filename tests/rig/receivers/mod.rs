//! Real programs that take alerts.

mod hook;
mod journald;
mod mail;

pub use self::hook::Hook;
pub use self::journald::Journald;
pub use self::mail::{MailServer, make_certificate};
