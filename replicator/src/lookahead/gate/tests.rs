use proptest::prelude::*;

use super::*;

/// What the application and capture do, in the order of real time.
#[derive(Clone, Copy, Debug)]
enum Step {
    /// Makes a file, and then its row.
    Add,
    /// Deletes the oldest row, and then its file.
    Remove,
    Probe,
    /// Capture journals the next commit, or the next point.
    Decode,
}

#[derive(Clone, Copy)]
enum Logged {
    File(i32),
    Row(i32),
    /// In the store's log, it has the number of entries at the probe.
    Point(usize),
}

/// A negative id is a removal.
fn journal_of(steps: &[Step]) -> Vec<Logged> {
    let mut journal = Vec::new();
    let mut log = VecDeque::new();
    let mut ids = 1..1;
    for step in steps {
        match step {
            Step::Add => {
                journal.push(Logged::File(ids.end));
                log.push_back(Logged::Row(ids.end));
                ids.end += 1;
            }
            Step::Remove => {
                if let Some(id) = ids.next() {
                    log.push_back(Logged::Row(-id));
                    journal.push(Logged::File(-id));
                }
            }
            Step::Probe => log.push_back(Logged::Point(journal.len())),
            Step::Decode => journal.extend(log.pop_front()),
        }
    }
    journal
}

fn has_orphan(journal: &[Logged], at: Positions) -> bool {
    let upto = |last: Sequence| &journal[..last.0 as usize];
    let has_row = |id| {
        upto(at.tables)
            .iter()
            .any(|it| matches!(it, Logged::Row(row) if *row == id))
    };
    let has_file = |id| {
        upto(at.files)
            .iter()
            .any(|it| matches!(it, Logged::File(file) if *file == id))
    };
    (1..=journal.len() as i32)
        .any(|id| has_row(id) && !has_row(-id) && (!has_file(id) || has_file(-id)))
}

proptest! {
    #[test]
    fn no_row_lacks_its_file_at_the_limits_or_at_any_stop(
        steps in prop::collection::vec(
            prop::sample::select(&[Step::Add, Step::Add, Step::Remove, Step::Probe, Step::Decode, Step::Decode, Step::Decode][..]),
            0..80,
        ),
        picks: (prop::sample::Index, prop::sample::Index),
    ) {
        let journal = journal_of(&steps);
        let is_removal = |place: &usize| matches!(journal[*place], Logged::File(..0));
        let mut gate = Gate::default();
        for (place, logged) in journal.iter().enumerate() {
            let entry = Sequence(place as u64 + 1);
            match *logged {
                Logged::File(..0) => gate.note_removal(entry),
                Logged::Point(probed) => {
                    let next = (probed..place).find(is_removal);
                    gate.note_point(entry, next.map(|it| Sequence(it as u64 + 1)));
                }
                _ => {}
            }
            let limits = gate.limits(entry);
            prop_assert!(!has_orphan(&journal, limits));
            let pick = |index: prop::sample::Index, limit: Sequence| Sequence(index.index(limit.0 as usize + 1) as u64);
            let from = Positions { files: pick(picks.0, limits.files), tables: pick(picks.1, limits.tables) };
            let stop = gate.next_stop(from, entry).unwrap();
            prop_assert!(from.is_within(stop) && stop.is_within(limits));
            prop_assert!(!has_orphan(&journal, stop));
        }
    }
}

#[test]
fn it_gives_way_to_tables_that_stand_still_until_a_point_covers_all_that_has_passed() {
    let second = |count| Timestamp(0).after(Duration::from_secs(count));
    let mut gate = Gate::default();
    gate.note_removal(Sequence(5));
    // The primary was down.
    gate.note_time(second(1000));
    assert_eq!(gate.limits(Sequence(9)), Positions::both(Sequence(4)));
    (1000..1031).for_each(|count| gate.note_time(second(count)));
    assert_eq!(gate.limits(Sequence(9)), Positions::both(Sequence(9)));
    gate.note_point(Sequence(10), Some(Sequence(8)));
    assert!(gate.has_given_way() && gate.held_back(Sequence(12)).is_none());
    assert_eq!(gate.limits(Sequence(12)), Positions::both(Sequence(10)));
    gate.note_point(Sequence(13), Some(Sequence(11)));
    assert!(!gate.has_given_way());
}
