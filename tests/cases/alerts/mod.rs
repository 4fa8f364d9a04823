//! Alerts and metrics, as their receivers get them.
