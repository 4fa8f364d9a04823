//! The segments of a spill queue.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| twinlog_replicator::fuzz::spill(bytes));
