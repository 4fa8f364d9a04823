//! The primary is lost for good, and the ledger is told what that may cost.

use std::time::{Duration, Instant};

use rig::until_true;

use super::Torture;
use crate::crashes::let_run;

/// `lead_up` is what happens just before the power goes.
pub(super) fn fail_over(x: &mut Torture<'_>, lead_up: fn(&mut Torture<'_>)) {
    let old = x.primary;
    // A copy that is not whole must be refused at first, and its primary must come back as that.
    let mut accepts_incomplete = x.rng.bool();
    until_true("the failover is done", || {
        try_failover(x, lead_up, std::mem::replace(&mut accepts_incomplete, true))
    });
    x.primary = 1 - old;
    let claims = |x: &Torture<'_>| {
        let log = x.machines[old].node.log();
        log.matches("is the primary, in epoch").count()
    };
    let before = claims(x);
    x.machines[old].boot();
    assert_eq!(claims(x), before, "the old primary has come back as that");
    x.machines[old].node.run("rejoin --yes").exits(0);
}

fn try_failover(
    x: &mut Torture<'_>,
    lead_up: fn(&mut Torture<'_>),
    accepts_incomplete: bool,
) -> bool {
    let [old, new] = [x.primary, 1 - x.primary];
    if accepts_incomplete {
        // A resync that the operator has asked for drops its object's changes.
        x.finish_commands();
    }
    x.until_caught_up();
    lead_up(x);
    x.machines[old].open_shop();
    let_run(&mut x.rng, 500);
    let primarys = x.machines[old].node.safe_until();
    x.cut_power(old);
    x.sandbox.set_link(true);
    let backups = x.machines[new].node.safe_until();
    let asked = Instant::now();
    let flag = if accepts_incomplete {
        " --accept-incomplete"
    } else {
        ""
    };
    let outcome = x.machines[new]
        .node
        .run(&format!("failover --force --yes --json{flag}"));
    if outcome.code != Some(0) && !accepts_incomplete {
        println!("{}", outcome.stdout);
        outcome.exits(5).says("its copy is not whole");
        x.machines[old].boot();
        x.until_orders_are_taken();
        return false;
    }
    let outcome = outcome.exits(0).json();
    println!("{}", outcome["summary"]);
    let shown = outcome["loss_seconds"]
        .as_f64()
        .map(|it| asked - Duration::from_secs_f64(it));
    let ledger = &mut x.machines[old].ledger;
    if !x.is_synchronous {
        ledger.excuse_from(primarys.max(backups).max(shown).unwrap_or(x.began));
    }
    if outcome["incomplete"] != serde_json::json!([]) {
        ledger.excuse_disorder();
    }
    true
}
