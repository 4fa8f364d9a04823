//! Makes a backup's database, or one of its tables, equal to a snapshot of the primary's.
//!
//! A copy is committed only once the backup's journal has every commit that the snapshot sees. Otherwise a
//! failover to a third node could leave rows here that the new primary lacks, and no journal would show it.
//! [`crate::dialogue`] has what the two halves say to each other.

pub(crate) mod backup;
pub(crate) mod primary;
