//! PostgreSQL tables. Unless a test says otherwise, a thorough run has it in both commit modes.

mod audit;
mod bystanders;
mod connecting;
mod copies;
mod crashes;
mod cycles;
mod database;
mod definitions;
mod differences;
mod fence;
mod first_copy;
mod isolation;
mod migrations;
mod namespace;
mod regression;
mod repairs;
mod rights;
mod rows;
mod saved;
mod settings;
mod setup;
mod spill;
mod subscribers;
mod unusual;
mod upgrade;
mod user_code;
pub(crate) mod valid_data;
mod views;

const ITEMS: &str = "CREATE TABLE items (id int PRIMARY KEY, note text)";

/// A statement that inserts about 150 bytes for each id.
fn insert(first: u32, last: u32) -> String {
    format!(
        "INSERT INTO items SELECT n, repeat(md5(n::text), 4) FROM generate_series({first}, {last}) AS n"
    )
}

/// Makes changes on the primary that reach no journal.
fn in_a_gap(pair: &mut rig::postgres::Databases, sql: &str) {
    pair.a.stop();
    let drop_slot = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots";
    pair.primary.sql(drop_slot);
    pair.primary.sql(sql);
    pair.a.start();
}
