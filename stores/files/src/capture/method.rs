//! What differs between the ways of noticing changes. A new way implements [`CaptureMethod`].

use twinlog_replicator::{Error, StoreCondition, first_few};

use super::checkpointer::Checkpointer;
use super::tree::CapturedTree;
use crate::bypass::{Holders, find_holders};
use crate::disk::fence;

pub(crate) trait CaptureMethod: Send + Sync {
    /// Brings the catalog up to date before it is listed, if nothing else keeps it so.
    fn refresh(&self) -> Result<(), crate::Error> {
        Ok(())
    }

    /// Takes note of the latest changes, so that a comparison does not mistake one for damage.
    fn before_comparison(&self) {}

    /// False if capture has broken down, so that a rescan under way would never end.
    fn is_working(&self) -> bool {
        true
    }

    /// Gets every change made so far into the journal, or behind a gap mark. False if it cannot yet.
    fn settle(&self) -> bool {
        true
    }

    /// Given a disk that works.
    fn condition(&self) -> StoreCondition {
        StoreCondition::Working
    }

    fn set_fenced(&self, is_fenced: bool) -> Result<(), Error>;

    /// Closes the catalog's file, and releases the directory. It is called once.
    fn stop(&self, checkpointer: &mut Checkpointer) -> Result<(), crate::Error>;
}

impl CapturedTree {
    /// What has a hold on the directory itself, beneath any mount of ours.
    pub(super) fn holders(&self) -> Holders {
        find_holders(&self.dir_lock, self.handles.root(), &self.state)
    }

    /// Fences a directory that no capture mount covers. Fails if something can still write to it.
    pub(super) fn set_plain_fence(&self, is_fenced: bool) -> Result<(), Error> {
        let path = &self.dir_lock.path;
        if !is_fenced {
            return Ok(fence::lift(path)?);
        }
        fence::raise(path)?;
        match first_few(self.holders().all) {
            all if all.is_empty() => Ok(()),
            all => Err(Error::Refused(format!(
                "{} cannot be fenced, because {all}; end that first",
                path.display()
            ))),
        }
    }
}
