//! Copies what the journal cannot deliver, while the application goes on writing.
//!
//! A copy is read over a stretch of the journal, so it is a mix of states. It is put in place only once the
//! backup has every entry of that stretch, and replaying those makes it exact. Whatever it replaces that
//! may exist nowhere else is saved first.
//!
//! `serve` is the primary's half. On a backup, the whole tree is staged by `fetch` and committed by `adopt`.
//! Single objects are copied by `objects`, beside apply, and put in place by `install`. Either way, a file that
//! keeps much of its old copy is changed in place by a [patch](crate::apply::patch), and any other is replaced.

mod adopt;
mod choose;
mod draft;
mod fetch;
mod install;
mod listing;
mod losses;
pub(crate) mod objects;
mod serve;

pub(crate) use self::adopt::adopt_copy;
pub(crate) use self::fetch::fetch_copy;
pub(crate) use self::objects::{hold_after_span, resync_objects};
pub(crate) use self::serve::{serve_copy, serve_rounds};

/// Why a patch is given up.
const CHANGED_MEANWHILE: &str = "someone else changed it here during its copy";
