//! The messages of PostgreSQL's replication stream.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| twinlog_postgres::fuzz_pgoutput(bytes));
