//! Loop devices. Each keeps a file open from within the kernel, so no process shows it.

use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::ioctl::{Getter, Opcode, ioctl};

use crate::processes::entries;

const LOOP_GET_STATUS64: Opcode = 0x4c05;
/// `struct loop_info64`, which begins with the file's device and inode numbers.
type LoopStatus = [u64; 29];

pub(super) struct LoopDevice {
    pub(super) name: PathBuf,
    /// These three are of its file.
    pub(super) path: PathBuf,
    pub(super) device: u64,
    pub(super) inode: u64,
}

/// Those that can write.
pub(super) fn loop_devices() -> impl Iterator<Item = LoopDevice> {
    entries(Path::new("/sys/block")).filter_map(|directory| {
        let path = fs::read(directory.join("loop/backing_file")).ok()?;
        if fs::read(directory.join("ro")).ok()? != b"0\n" {
            return None;
        }
        let name = Path::new("/dev").join(directory.file_name()?);
        let [device, inode, ..] = status(&File::open(&name).ok()?)?;
        Some(LoopDevice {
            path: std::ffi::OsStr::from_bytes(path.trim_ascii_end()).into(),
            name,
            device,
            inode,
        })
    })
}

#[expect(unsafe_code, reason = "no crate of ours wraps this ioctl")]
fn status(device: &File) -> Option<LoopStatus> {
    // SAFETY: the call fills in one `struct loop_info64`, which has the size of a `LoopStatus`.
    unsafe { ioctl(device, Getter::<LOOP_GET_STATUS64, LoopStatus>::new()) }.ok()
}
