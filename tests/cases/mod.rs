//! The tests, by subject.

mod commands;
mod crashes;
mod demo;
mod full_disks;
mod guards;
mod journal;
mod judge;
mod link;
mod posix;
mod resync;
mod tables;
mod workloads;
