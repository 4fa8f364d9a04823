//! The figures for Prometheus.
