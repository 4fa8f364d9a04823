//! The units and the package, under a real systemd.
