//! Reading the journal, against reading its files and doing nothing with them.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use rig::sandbox::{Sandbox, forbid_io_uring};
use rustix::fs::Advice;
use twinlog_journal::ReadMethod;

use crate::journals::{self, ENTRY_BYTES};
use crate::table::{Target, apart, compare, medians, time};

const BYTES: usize = 1 << 30;

fn files(directory: &Path) -> impl Iterator<Item = File> {
    fs::read_dir(directory)
        .unwrap()
        .map(|entry| File::open(entry.unwrap().path()).unwrap())
}

fn read_plainly(directory: &Path) {
    let mut buffer = vec![0; 256 << 10];
    for mut file in files(directory) {
        while file.read(&mut buffer).unwrap() > 0 {}
    }
}

pub(crate) fn reading() {
    let sandbox = Sandbox::enter();
    let directory = &sandbox.directory("journal");
    journals::append(&journals::open(directory), &rig::noise(BYTES));
    let by_pread = apart(|| {
        forbid_io_uring();
        journals::open(directory)
    });
    let by_ring = journals::open(directory);
    assert_eq!(
        [by_ring.read_method(), by_pread.read_method()],
        [ReadMethod::IoUring, ReadMethod::Pread]
    );
    let read = |journal| assert_eq!(journals::read(journal), BYTES / ENTRY_BYTES);
    let readers: [&dyn Fn(); 3] = [&|| read(&by_ring), &|| read_plainly(directory), &|| {
        read(&by_pread)
    }];
    for (cache, is_cold) in [("warm", false), ("cold", true)] {
        let [ours, plain, pread] = medians(|| {
            readers.map(|reader| {
                if is_cold {
                    for file in files(directory) {
                        rustix::fs::fadvise(file, 0, None, Advice::DontNeed).unwrap();
                    }
                } else {
                    read_plainly(directory);
                }
                time(reader)
            })
        });
        compare(
            &format!("Reading, checking and decoding 1 GiB of journal, {cache}"),
            ours,
            "Plain `read`",
            plain,
            Target::Speed(0.5),
        );
        compare(
            "The same",
            ours,
            "twinlog with `pread`",
            pread,
            Target::None,
        );
    }
}
