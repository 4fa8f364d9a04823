//! End-to-end tests: real daemons, mounts and servers, judged from outside. Run `tests/run`.

mod alerts;
mod audit;
mod bypasses;
mod commands;
mod crashes;
mod demo;
mod edges;
mod file_systems;
mod formats;
mod full_disks;
mod guards;
mod journal;
mod judge;
mod link;
mod namespace;
mod only_copies;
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
