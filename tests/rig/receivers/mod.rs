//! Real programs that take alerts.
