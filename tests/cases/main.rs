//! End-to-end tests: real daemons, mounts and servers, judged from outside. Run `tests/run`.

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
