//! End-to-end tests: real daemons and mounts, driven and judged from outside. Run `tests/run`.

mod cases;
mod rig;
