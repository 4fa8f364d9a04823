//! The journal as a whole, on a real disk.

use tempfile::TempDir;

use super::*;
use crate::frame::tests::{change, frame};
use crate::{Appender, EpochNumber, Fault, Inspector, Position};

const ROOMY: u64 = 1 << 30;

fn open(directory: &Path) -> (Arc<Journal>, Option<Damage>) {
    Journal::open(directory, ROOMY).unwrap()
}

/// Stores one frame of two entries for each of `firsts`.
fn store(journal: &Journal, firsts: &[u64]) {
    for &first in firsts {
        let frames = [frame(first, &[b"some", b"entries"])];
        let after = journal.extent().durable;
        assert_eq!(journal.receive(after, &frames).unwrap(), 1);
    }
}

/// The first entry of each frame that can be read, and the damage that ends them.
fn read_all(journal: &Arc<Journal>) -> (Vec<u64>, Option<Damage>) {
    let mut reader = journal.reader(Sequence(1));
    let mut firsts = Vec::new();
    loop {
        match reader.next_frame() {
            Ok(Some(frame)) => firsts.push(frame.first().0),
            Ok(None) => return (firsts, None),
            Err(Error::Damaged(damage)) => return (firsts, Some(damage)),
            Err(error) => panic!("{error}"),
        }
    }
}

fn inspect(directory: &Path) -> Vec<Damage> {
    let mut inspector = Inspector::new(directory);
    let mut found = Vec::new();
    loop {
        match inspector.next_frame() {
            Ok(Some(_)) => {}
            Ok(None) => return found,
            Err(Error::Damaged(damage)) => found.push(damage),
            Err(error) => panic!("{error}"),
        }
    }
}

/// Two segments, with the frames 1 and 3, then 5, 7 and 9.
struct Sample {
    files: Vec<(PathBuf, Vec<u8>)>,
    /// The marks as they were before the second segment.
    early_marks: Vec<u8>,
    frame_bytes: usize,
    directory: TempDir,
}

impl Sample {
    fn new() -> Self {
        let directory = TempDir::new().unwrap();
        store(&open(directory.path()).0, &[1, 3]);
        let early_marks = fs::read(directory.path().join("marks")).unwrap();
        store(&open(directory.path()).0, &[5, 7, 9]);
        let paths = [1, 5].map(|first| segment::path(directory.path(), Sequence(first)));
        let paths = paths.into_iter().chain([directory.path().join("marks")]);
        Self {
            files: paths
                .map(|path| (path.clone(), fs::read(path).unwrap()))
                .collect::<Vec<_>>(),
            early_marks,
            frame_bytes: frame(1, &[b"some", b"entries"]).bytes().len(),
            directory,
        }
    }

    fn restore(&self) -> &Path {
        fs::remove_dir_all(&self.directory).unwrap();
        fs::create_dir(&self.directory).unwrap();
        for (path, bytes) in &self.files {
            fs::write(path, bytes).unwrap();
        }
        self.directory.path()
    }

    fn frames_before(&self, offset: usize) -> usize {
        offset.saturating_sub(segment::HEADER_BYTES) / self.frame_bytes
    }
}

#[test]
fn a_tail_cut_at_any_byte_recovers_and_is_damage_only_below_the_mark() {
    let sample = Sample::new();
    let (tail, bytes) = &sample.files[1];
    for (length, was_durable) in (0..bytes.len()).flat_map(|at| [(at, false), (at, true)]) {
        let directory = sample.restore();
        fs::write(tail, &bytes[..length]).unwrap();
        if !was_durable {
            fs::write(directory.join("marks"), &sample.early_marks).unwrap();
        }
        assert_eq!(inspect(directory).len(), usize::from(was_durable));

        let (journal, damage) = open(directory);
        assert_eq!(damage.map(|d| d.file), was_durable.then(|| tail.clone()));
        let mut kept = [1, 3, 5, 7, 9][..2 + sample.frames_before(length)].to_vec();
        let next = journal.first_unused(Some(Sequence(1))).0;
        let last_kept = kept[kept.len() - 1] + 1;
        assert_eq!(next, if was_durable { 11 } else { last_kept + 1 });

        store(&journal, &[next]);
        kept.push(next);
        assert_eq!(read_all(&open(directory).0), (kept, None), "at {length}");
        assert_eq!(inspect(directory), []);
    }
}

#[test]
fn any_flipped_bit_is_reported_with_its_file_and_offset_and_never_read() {
    let sample = Sample::new();
    for (index, frames_in_earlier_files) in [(0, 0), (1, 2)] {
        let (path, bytes) = &sample.files[index];
        for at in 0..bytes.len() {
            let directory = sample.restore();
            let mut flipped = bytes.clone();
            flipped[at] ^= 1 << (at % 8);
            fs::write(path, flipped).unwrap();
            let whole = sample.frames_before(at);
            let offset = if at < segment::HEADER_BYTES {
                0
            } else {
                (segment::HEADER_BYTES + whole * sample.frame_bytes) as u64
            };

            let inspected = inspect(directory);
            let (journal, at_open) = open(directory);
            let (firsts, while_reading) = read_all(&journal);
            let damage = at_open.or(while_reading).expect("the flip was missed");
            assert_eq!((&damage.file, damage.offset), (path, offset));
            assert_eq!(inspected, [damage]);
            assert_eq!(firsts, [1, 3, 5, 7][..frames_in_earlier_files + whole]);
        }
    }
}

#[test]
fn a_missing_segment_is_damage_but_a_hole_is_not() {
    let directory = TempDir::new().unwrap();
    store(&open(directory.path()).0, &[1, 10, 20]);
    assert_eq!(read_all(&open(directory.path()).0), (vec![1, 10, 20], None));
    assert_eq!(inspect(directory.path()), []);

    fs::remove_file(segment::path(directory.path(), Sequence(10))).unwrap();
    let (firsts, damage) = read_all(&open(directory.path()).0);
    assert_eq!((firsts, damage.unwrap().first_lost), (vec![1], Sequence(3)));
    assert_eq!(inspect(directory.path()).len(), 1);
}

#[test]
fn damage_is_healed_by_receiving_again_or_by_dropping_it() {
    let sample = Sample::new();
    let damaged = || {
        let directory = sample.restore();
        let (path, bytes) = &sample.files[0];
        fs::write(path, &bytes[..bytes.len() - 1]).unwrap();
        let journal = open(directory).0;
        (read_all(&journal).1.unwrap(), journal)
    };

    let (damage, journal) = damaged();
    journal.cut_at(&damage).unwrap();
    let stale = journal.receive(Sequence(10), &[frame(11, &[b"x"])]);
    assert!(matches!(stale, Err(Error::OutOfOrder { .. })));
    store(&journal, &[3, 5]);
    assert_eq!(read_all(&journal), (vec![1, 3, 5], None));
    assert_eq!(inspect(sample.directory.path()), []);

    let (damage, journal) = damaged();
    journal.drop_through(&damage).unwrap();
    assert_eq!(read_all(&journal), (vec![5, 7, 9], None));
    assert_eq!(inspect(sample.directory.path()), []);
}

#[test]
fn lost_marks_make_numbering_jump_past_anything_that_was_shipped() {
    let sample = Sample::new();
    fs::write(sample.restore().join("marks"), [0; 34]).unwrap();
    let (journal, damage) = open(sample.directory.path());
    assert_eq!(damage.unwrap().fault, Fault::HeaderChecksum);
    assert!(journal.first_unused(Some(Sequence(1))).0 > SAFETY_JUMP);
    assert_eq!(read_all(&journal), (vec![1, 3, 5, 7, 9], None));
}

#[test]
fn a_newer_format_is_refused_and_left_as_it_is() {
    let sample = Sample::new();
    let (path, bytes) = &sample.files[1];
    let mut newer = bytes[..segment::HEADER_BYTES - 4].to_vec();
    newer[4] = 2;
    crate::record::put_checksum(&mut newer);
    fs::write(path, &newer).unwrap();
    let error = Journal::open(sample.directory.path(), ROOMY).err().unwrap();
    assert!(error.to_string().contains("upgrade twinlog"), "{error}");
    assert_eq!(fs::read(path).unwrap(), newer);
}

#[test]
fn at_its_limit_a_primary_drops_the_backlog_and_a_backup_waits_for_a_release() {
    const LIMIT: u64 = 64 << 10;
    let mut noise = [0; 4000];
    fastrand::fill(&mut noise);
    let directories = [(); 2].map(|()| TempDir::new().unwrap());
    let [primary, backup] = [0, 1].map(|i| Journal::open(directories[i].path(), LIMIT).unwrap().0);

    for first in 1..=100 {
        primary.append(&[frame(first, &[&noise])]).unwrap();
        assert!(primary.extent().bytes <= LIMIT);
    }
    let (firsts, _) = read_all(&primary);
    assert_eq!(firsts, (primary.extent().first.0..=100).collect::<Vec<_>>());
    assert!(firsts.len() > 10);

    let receive = |first| backup.receive(Sequence(first - 1), &[frame(first, &[&noise])]);
    let refused = (1..=100).find(|&first| matches!(receive(first), Err(Error::Full)));
    let refused = refused.unwrap();
    assert_eq!(read_all(&backup).0, (1..refused).collect::<Vec<_>>());
    backup.release(Sequence(8)).unwrap();
    assert_eq!(receive(refused).unwrap(), 1);
    assert_eq!(backup.extent().first, Sequence(9));
}

#[test]
fn writers_on_many_threads_share_frames_and_lose_nothing() {
    let directory = TempDir::new().unwrap();
    let journal = open(directory.path()).0;
    let epoch = EpochNumber::FIRST;
    let sequence = Sequence(1);
    let appender = Appender::start(Arc::clone(&journal), Position { epoch, sequence });
    let mut appended: Vec<(Sequence, Vec<u8>)> = std::thread::scope(|scope| {
        let write = |thread: u8| {
            let payloads = (0..=255).map(move |index| vec![thread, index]);
            payloads
                .map(|payload| (appender.append(change(&payload)), payload))
                .collect::<Vec<_>>()
        };
        let threads = [0, 1, 2, 3].map(|thread| scope.spawn(move || write(thread)));
        threads.map(|thread| thread.join().unwrap()).concat()
    });
    appender.close();
    appended.sort();

    let mut expected = appended.iter().map(|(at, payload)| (*at, change(payload)));
    let mut reader = journal.reader(sequence);
    let mut frames = 0;
    while let Some(frame) = reader.next_frame().unwrap() {
        frames += 1;
        for (position, entry) in frame.unpack().unwrap().decode().unwrap() {
            assert_eq!(Some((position.sequence, entry.body)), expected.next());
        }
    }
    assert_eq!(expected.next(), None);
    assert!(frames < appended.len());
}

#[test]
fn an_entry_that_cannot_be_stored_leaves_a_visible_hole() {
    let directory = TempDir::new().unwrap();
    let journal = open(directory.path()).0;
    let epoch = EpochNumber::FIRST;
    let sequence = Sequence(1);
    let appender = Appender::start(Arc::clone(&journal), Position { epoch, sequence });
    let lost = appender.append(change(&vec![0; crate::MAX_FRAME_BYTES]));
    assert!(appender.wait_durable(lost, Duration::from_secs(60)));
    appender.close();
    assert_eq!(read_all(&journal), (vec![2], None));
    assert_eq!(appender.failure(), None);
}
