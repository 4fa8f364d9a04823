//! A shared mapping of a file that is no longer open.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

pub struct Mapping(memmap2::MmapRaw);

impl Mapping {
    pub fn new(file: &File) -> io::Result<Self> {
        memmap2::MmapRaw::map_raw(file).map(Self)
    }

    pub fn of(path: &Path) -> Self {
        Self::new(&File::options().read(true).write(true).open(path).unwrap()).unwrap()
    }

    pub fn size(&self) -> usize {
        self.0.len()
    }

    pub fn store(&self, offset: usize, bytes: &[u8]) {
        self.try_store(offset, bytes).unwrap();
    }

    /// The kernel does the store, so a file that shrinks meanwhile is an error and not a signal.
    pub fn try_store(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        let fitting = &bytes[..bytes.len().min(self.size() - offset)];
        let memory = File::options().write(true).open("/proc/self/mem")?;
        memory.write_all_at(fitting, (self.0.as_ptr().addr() + offset) as u64)
    }
}
