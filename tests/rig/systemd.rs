//! A real systemd, as the first process of namespaces of its own.
