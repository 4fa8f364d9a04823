//! End-to-end tests: real daemons, mounts and servers, judged from outside. Run `tests/run`.

mod audit;
mod commands;
mod crashes;
mod demo;
mod full_disks;
mod guards;
mod journal;
mod judge;
mod link;
mod namespace;
mod posix;
mod resync;
mod spill;
mod switching;
mod tables;
mod topologies;
mod workloads;
