//! A materialized view holds the rows that the primary stored, not what its query would give now.

use rig::on_each_version;
use rig::postgres::Databases;
use rig::versions::Version;

use super::{ITEMS, insert};

on_each_version!(materialized_views_hold_the_primarys_rows);

const POPULATED: &str = "SELECT matviewname FROM pg_matviews WHERE ispopulated ORDER BY 1";

fn materialized_views_hold_the_primarys_rows(version: Version) {
    let schema = format!(
        "{ITEMS}; {};
         CREATE MATERIALIZED VIEW stale AS TABLE items; CREATE UNIQUE INDEX ON stale (id);
         CREATE MATERIALIZED VIEW drawn AS SELECT id, random() FROM stale;
         CREATE MATERIALIZED VIEW unfilled AS TABLE items WITH NO DATA;
         DELETE FROM items WHERE id > 5",
        insert(1, 10)
    );
    let mut pair = Databases::running_on(version, "", &schema);
    assert_same_views(&pair);
    assert_eq!(pair.backup.sql("SELECT count(*) FROM stale"), "10");

    a_refresh_that_is_rolled_back_in_a_streamed_transaction_leaves_the_rows(&pair);
    each_kind_of_refresh_arrives(&pair);
    pair.primary.sql("REFRESH MATERIALIZED VIEW drawn");
    pair.until_same_answer("TABLE drawn ORDER BY id");
    assert_eq!(pair.b.copies(), 1);
    assert_eq!(pair.a.audit("--all", 0), [""; 0]);

    pair.switch_over();
    assert_same_views(&pair);
    pair.primary
        .sql("REFRESH MATERIALIZED VIEW drawn; REFRESH MATERIALIZED VIEW stale; TRUNCATE items");
    assert_same_views(&pair);
    pair.assert_equal();
    a_failover_refreshes_a_view_whose_rows_have_not_arrived(&mut pair);
}

fn a_failover_refreshes_a_view_whose_rows_have_not_arrived(pair: &mut Databases) {
    pair.b.run("pause").exits(0);
    pair.primary.sql(&format!(
        "{}; REFRESH MATERIALIZED VIEW stale; CREATE MATERIALIZED VIEW newest AS TABLE stale",
        insert(1, 3)
    ));
    pair.until_shipped();
    pair.a.kill();
    pair.b.run("failover --force --yes").exits(0);
    pair.backup.until_sql("SELECT count(*) FROM newest", "3");
}

/// A dump has none of their rows.
#[track_caller]
fn assert_same_views(pair: &Databases) {
    pair.a.wait();
    for view in pair.same_answer(POPULATED).lines() {
        assert_eq!(
            pair.backup.digest(view),
            pair.primary.digest(view),
            "{view}"
        );
    }
}

fn a_refresh_that_is_rolled_back_in_a_streamed_transaction_leaves_the_rows(pair: &Databases) {
    let mut session = pair.primary.session();
    session.run(&format!(
        "BEGIN; {}; SAVEPOINT s; REFRESH MATERIALIZED VIEW stale WITH NO DATA; {}",
        insert(1001, 3000),
        insert(3001, 5000)
    ));
    pair.until_shipped();
    session.run("ROLLBACK TO s; DELETE FROM items WHERE id > 1000; COMMIT");
    assert_same_views(pair);
    assert_eq!(pair.backup.sql("SELECT count(*) FROM stale"), "10");
}

fn each_kind_of_refresh_arrives(pair: &Databases) {
    for change in [
        "REFRESH MATERIALIZED VIEW CONCURRENTLY stale; UPDATE items SET note = 'later'",
        "REFRESH MATERIALIZED VIEW unfilled; CREATE MATERIALIZED VIEW late AS SELECT random(), now()",
        "REFRESH MATERIALIZED VIEW unfilled WITH NO DATA",
    ] {
        pair.primary.sql(change);
        assert_same_views(pair);
    }
}
