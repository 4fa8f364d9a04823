//! The journal and the apply planner by themselves. Run `benches/run parts`.

mod journals;

use std::collections::HashSet;

use criterion::{BatchSize, Criterion, Throughput};
use twinlog_postgres::Rehearsal;

const JOURNAL_BYTES: usize = 16 << 20;
const BATCH: usize = 10_000;

fn main() {
    let mut criterion = Criterion::default().sample_size(20).configure_from_args();
    journal(&mut criterion);
    planner(&mut criterion);
    criterion.final_summary();
}

fn journal(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("journal");
    group.throughput(Throughput::Bytes(JOURNAL_BYTES as u64));
    let text = Vec::from_iter(
        (0..)
            .flat_map(|number| format!("order {number} is paid\n").into_bytes())
            .take(JOURNAL_BYTES),
    );
    for (name, content) in [("noise", rig::noise(JOURNAL_BYTES)), ("text", text)] {
        let empty = || {
            let directory = tempfile::tempdir().unwrap();
            (journals::open(directory.path()), directory)
        };
        group.bench_function(format!("append {name}"), |bencher| {
            bencher.iter_batched_ref(
                empty,
                |(journal, _)| journals::append(journal, &content),
                BatchSize::PerIteration,
            );
        });
        let (journal, _directory) = empty();
        journals::append(&journal, &content);
        group.bench_function(format!("read {name}"), |bencher| {
            bencher.iter(|| {
                assert_eq!(
                    journals::read(&journal),
                    JOURNAL_BYTES / journals::ENTRY_BYTES
                )
            });
        });
    }
}

fn planner(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("planner");
    group.throughput(Throughput::Elements(BATCH as u64));
    for rows in [100, 1_000_000] {
        let mut random = fastrand::Rng::with_seed(1);
        let keys = Vec::from_iter((0..BATCH).map(|_| random.u32(..rows)));
        let distinct = HashSet::<_>::from_iter(&keys).len();
        let batch = Rehearsal::of(keys.iter().copied());
        group.bench_function(format!("updates of {rows} rows"), |bencher| {
            bencher.iter(|| assert_eq!(batch.plan(), Some(distinct)))
        });
    }
}
