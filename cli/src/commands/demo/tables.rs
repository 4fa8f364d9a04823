//! The demo's steps for tables.

use std::time::Instant;

use twinlog_problems::Failure;

use super::pair::Pair;
use super::servers::Servers;
use super::since;
use crate::output::Output;

pub(super) const SAMPLE_ROWS: usize = 10_000;
pub(super) const ALL_ROWS: &str = "SELECT * FROM orders ORDER BY id";
const CHANGES: [&str; 3] = [
    "INSERT INTO orders (item) VALUES ('lamp')",
    "UPDATE orders SET paid = true",
    "DELETE FROM orders WHERE id % 10 = 0",
];

pub(super) async fn fill(servers: &Servers) -> Result<(), Failure> {
    let schema = format!(
        "CREATE TABLE orders (id serial PRIMARY KEY, item text, paid bool); \
         INSERT INTO orders (item) SELECT 'item ' || n FROM generate_series(1, {SAMPLE_ROWS}) AS n"
    );
    servers.primary.sql(&schema).await.map(drop)
}

pub(super) async fn change(
    pair: &mut Pair,
    servers: &Servers,
    output: Output,
) -> Result<(), Failure> {
    for statement in CHANGES {
        servers.primary.sql(statement).await?;
        let began = Instant::now();
        pair.catch_up().await?;
        let took = since(began);
        compare(servers).await?;
        output.narrate(format!("   {statement:<42} applied after {took}"))?;
    }
    match servers.backup.sql("DELETE FROM orders").await {
        Err(refusal) if refusal.message.contains("read-only") => {
            output.narrate("   A DELETE on beta itself is refused")
        }
        other => other.and(Err(Failure::failed("the backup's database took a write"))),
    }
}

/// Returns the number of rows. A difference is a failure.
pub(super) async fn compare(servers: &Servers) -> Result<usize, Failure> {
    let rows = servers.primary.sql(ALL_ROWS).await?;
    if rows == servers.backup.sql(ALL_ROWS).await? {
        Ok(rows.lines().count())
    } else {
        Err(Failure::failed("the two tables differ"))
    }
}
