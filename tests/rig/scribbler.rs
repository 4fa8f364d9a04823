//! A thread that writes at random places in one file.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::{noise, seeded};

/// It stops when it is dropped.
pub struct Scribbler {
    stopping: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Scribbler {
    /// A write that fails is passed over, since the daemon may be dead.
    pub fn start(path: &Path) -> Self {
        let (stopping, path, mut rng) =
            (Arc::new(AtomicBool::new(false)), path.to_owned(), seeded());
        let is_stopping = Arc::clone(&stopping);
        let size = path.metadata().unwrap().len();
        let scribble = move || {
            while !is_stopping.load(Relaxed) {
                let file = File::options().write(true).open(&path);
                let _ = file.and_then(|file| {
                    file.write_all_at(&noise(rng.usize(1..8000)), rng.u64(..size))
                });
                std::thread::sleep(Duration::from_millis(1));
            }
        };
        Self {
            stopping,
            thread: Some(std::thread::spawn(scribble)),
        }
    }
}

impl Drop for Scribbler {
    fn drop(&mut self) {
        self.stopping.store(true, Relaxed);
        self.thread.take().map(JoinHandle::join);
    }
}
