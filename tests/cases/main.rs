//! End-to-end tests: real daemons, mounts and servers, judged from outside. Run `tests/run`.

mod alerts;
mod audit;
mod commands;
mod crashes;
mod demo;
mod formats;
mod full_disks;
mod guards;
mod journal;
mod judge;
mod link;
mod mount;
mod namespace;
mod posix;
mod resync;
mod service;
mod spill;
mod switching;
mod tables;
mod topologies;
mod torture;
mod usage;
mod workloads;
