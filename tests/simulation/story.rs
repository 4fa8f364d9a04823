//! One seed's run: load, faults and commands for a while, and then calm.

use fastrand::Rng;
use tracing_subscriber::fmt::format::Writer;

use super::application::Client;
use super::cluster::Cluster;
use super::kernel::{self, Disk, Process};
use super::plots::Plot;
use super::setup::{BUSY_TIME, Setup};
use super::{NODES, milliseconds, operator, tally, world};

const CLIENTS: usize = 3;

fn write_time(line: &mut Writer<'_>) -> std::fmt::Result {
    write!(
        line,
        "{:10.6} {:10}",
        kernel::now().as_secs_f64(),
        Process::current().name
    )
}

/// Repeats `work` until the storm is over, with pauses of up to that many milliseconds.
pub(super) fn keep_at(
    longest_pause: u64,
    mut work: impl FnMut(&mut Rng) + Send + 'static,
) -> std::thread::JoinHandle<()> {
    std::thread::spawn(move || {
        let mut random = kernel::random();
        loop {
            std::thread::sleep(milliseconds(&mut random, longest_pause));
            if kernel::now() > BUSY_TIME {
                return;
            }
            work(&mut random);
        }
    })
}

/// It takes over the process and its directory. Any failure ends the process.
pub(super) fn tell(plot: &'static Plot, seed: u64) -> ! {
    std::panic::set_hook(Box::new(|panic| {
        println!("FAILED: {panic}");
        std::process::exit(1);
    }));
    tracing_subscriber::fmt()
        .with_target(false)
        .with_timer(write_time as fn(&mut Writer<'_>) -> _)
        .init();
    kernel::run(
        seed,
        NODES
            .map(|name| Disk::new(format!("attic/{name}").into()))
            .into(),
    );

    // This thread has had real randomness for its hash tables.
    let _ = std::thread::spawn(|| unfold(plot)).join();
    println!("{}", serde_json::json!(tally::counts()));
    std::process::exit(0)
}

fn unfold(plot: &Plot) {
    let random = &mut kernel::random();
    let cluster = Cluster::start(
        std::iter::repeat_with(|| Setup::choose(random))
            .find(plot.suits)
            .unwrap(),
    );
    println!("{}", cluster.setup.config);
    world::look(|world| world.ledger.has_one_group = cluster.setup.groups == 1);
    let client = || Client {
        random: kernel::random(),
        padding_bytes: cluster.setup.padding_bytes,
    };
    for mut client in [(); CLIENTS].map(|()| client()) {
        keep_at(200, move |_| _ = client.transact());
    }
    if cluster.setup.has_files {
        let mut client = client();
        keep_at(100, move |_| _ = client.file_away());
    }
    (0..cluster.setup.machines).for_each(|machine| cluster.keep_asking_for_the_loss(machine));
    if cluster.setup.has_huge_transaction {
        let mut client = client();
        let mut is_done = false;
        keep_at(8000, move |_| {
            is_done = is_done || client.transact_hugely().is_some()
        });
    }
    (plot.act)(cluster, random);
    std::thread::sleep(BUSY_TIME.saturating_sub(kernel::now()));

    tracing::info!("the storm is over");
    operator::restore_order(cluster);
}
