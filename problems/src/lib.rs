//! The two ways in which twinlog says that something is wrong.
//!
//! A [`Problem`] lasts: whoever notices it raises an [`Alarm`], and `status` and the alerts show it
//! until that is cleared. A [`Failure`] ends one command, with a message and an exit code.

mod alarm;
mod code;
mod failure;

use serde::{Deserialize, Serialize};

pub use alarm::{ALERTED, Alarm, Condition, Look, Problem, Problems};
pub use code::{AlertLevel, Code, Severity};
pub use failure::{Context, Exit, Failure};

/// Whether the application could write to a store, were it not fenced. The worst is last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum StoreCondition {
    Working,
    /// It is fenced at once, or as soon as it comes back.
    Failed,
    /// It can be neither captured nor fenced, but the application may still be writing to it.
    OutOfReach,
}

/// `1 entry`, `2 entries`.
pub fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

/// A time that is an upper bound.
pub fn rounded_up(seconds: f64) -> String {
    match seconds {
        ..100.0 => format!("{:.1} s", (seconds * 10.0).ceil() / 10.0),
        ..6000.0 => format!("{} min", (seconds / 60.0).ceil()),
        _ => format!("{:.1} h", (seconds / 360.0).ceil() / 10.0),
    }
}

/// The first few of a list, for a message.
pub fn first_few(items: impl IntoIterator<Item = String>) -> String {
    const MOST_NAMED: usize = 5;
    let mut items = items.into_iter();
    let mut named: Vec<_> = items.by_ref().take(MOST_NAMED).collect();
    named.extend(
        Some(items.count())
            .filter(|&more| more > 0)
            .map(|more| format!("and {more} more")),
    );
    named.join("; ")
}
