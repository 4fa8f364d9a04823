//! Changes to files, which each machine's disk takes note of, slows down or fails.

use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use libc::{c_char, c_int, c_void, mode_t, off_t};
use nix::errno::Errno;

use super::{fail, opened, own};
use crate::kernel::disk::{Undo, path_of};
use crate::kernel::{Opened, Process, disk, step, with};

const CALL_TIME: Duration = Duration::from_micros(50);
const AMPLE_BYTES: u64 = 1 << 40;

fn path(text: &CStr) -> &Path {
    Path::new(OsStr::from_bytes(text.to_bytes()))
}

/// `None` for the simulation's own files, and for sockets.
fn machine_with(name: &Path) -> Option<usize> {
    let is_socket = name.starts_with("/proc/self/fd") || name.starts_with("net");
    Process::current().machine.filter(|_| !is_socket)
}

fn machine_of(file: c_int) -> Option<usize> {
    Process::current()
        .machine
        .filter(|_| matches!(opened(file), Some(Opened::File { .. })))
}

fn length_of(file: c_int) -> u64 {
    path_of(file).metadata().unwrap().len()
}

/// `offset` is asked only once it is this write's turn. `write` is told how many bytes there is room for.
fn write_to(
    machine: usize,
    file: c_int,
    offset: impl FnOnce() -> u64,
    bytes: usize,
    write: impl FnOnce(usize) -> isize,
) -> isize {
    step(CALL_TIME);
    let start = offset();
    let length = length_of(file);
    let end = disk(machine, |disk, _| {
        let wanted = start + bytes as u64;
        let end = wanted
            .min(length + disk.allocate(wanted.saturating_sub(length)))
            .max(start);
        disk.remember(file, start..end);
        end
    });
    if end == start && bytes > 0 {
        fail(Errno::ENOSPC)
    } else {
        write((end - start) as usize)
    }
}

fn sync(file: c_int) -> c_int {
    let Some(machine) = machine_of(file) else {
        return 0;
    };
    step(disk(machine, |disk, _| disk.sync_time));
    if disk(machine, |disk, random| disk.sync(file, random)) {
        0
    } else {
        fail(Errno::EIO)
    }
}

/// `prepare` says how to undo what `change` is about to do.
fn change_name(
    name: &Path,
    prepare: impl FnOnce(Option<PathBuf>) -> Undo,
    change: impl FnOnce() -> c_int,
) -> c_int {
    let Some(machine) = machine_with(name) else {
        return change();
    };
    step(CALL_TIME);
    let undo = prepare(disk(machine, |disk, _| disk.keep(name)));
    let result = change();
    if result == 0 {
        disk(machine, |disk, _| disk.note(name, undo));
    }
    result
}

fn remove(name: &Path, change: impl FnOnce() -> c_int) -> c_int {
    let undo = |kept| match kept {
        Some(kept) => Undo::Link {
            kept,
            name: name.into(),
        },
        None => Undo::MakeDirectory(name.into()),
    };
    change_name(name, undo, change)
}

intercept! {
    fn open64(text: *const c_char, flags: c_int, mode: mode_t) -> c_int |real| {
        let name = path(CStr::from_ptr(text));
        let Some(machine) = machine_with(name) else { return real(text, flags, mode) };
        if name == Path::new("/proc/sys/kernel/random/boot_id") {
            let own = disk(machine, |disk, _| disk.boot_id_file.clone());
            return real(CString::new(own.as_os_str().as_bytes()).unwrap().as_ptr(), flags, mode);
        }
        let is_new = flags & libc::O_CREAT != 0 && { step(CALL_TIME); !name.exists() };
        if is_new && disk(machine, |disk, _| disk.free_bytes == Some(0)) {
            return fail(Errno::ENOSPC);
        }
        let file = own(real(text, flags & !libc::O_TRUNC, mode), Opened::File { appends: flags & libc::O_APPEND != 0 });
        if file >= 0 && is_new {
            disk(machine, |disk, _| disk.note(name, Undo::Remove(name.into())));
        } else if file >= 0 && flags & libc::O_TRUNC != 0 {
            ftruncate64(file, 0);
        }
        file
    }

    fn close(descriptor: c_int) -> c_int |real| {
        with(|kernel| kernel.descriptors.remove(&descriptor));
        real(descriptor)
    }

    fn write(file: c_int, buffer: *const c_void, bytes: usize) -> isize |real| {
        let Some(machine) = machine_of(file) else { return real(file, buffer, bytes) };
        let offset = || match opened(file) {
            Some(Opened::File { appends: true }) => length_of(file),
            _ => libc::lseek(file, 0, libc::SEEK_CUR).unsigned_abs(),
        };
        write_to(machine, file, offset, bytes, |bytes| real(file, buffer, bytes))
    }

    fn pwrite64(file: c_int, buffer: *const c_void, bytes: usize, offset: off_t) -> isize |real| {
        let Some(machine) = machine_of(file) else { return real(file, buffer, bytes, offset) };
        write_to(machine, file, || offset.unsigned_abs(), bytes, |bytes| real(file, buffer, bytes, offset))
    }

    fn ftruncate64(file: c_int, length: off_t) -> c_int |real| {
        if let Some(machine) = machine_of(file) {
            step(CALL_TIME);
let old = length_of(file);
let new = length.unsigned_abs();
            let has_room = disk(machine, |disk, _| {
                disk.remember(file, new.min(old)..old);
                disk.release(old.saturating_sub(new));
                disk.allocate(new.saturating_sub(old)) == new.saturating_sub(old)
            });
            if !has_room {
                return fail(Errno::ENOSPC);
            }
        }
        real(file, length)
    }

    fn fsync(file: c_int) -> c_int |_| {
        sync(file)
    }

    fn fdatasync(file: c_int) -> c_int |_| {
        sync(file)
    }

    fn mkdir(text: *const c_char, mode: mode_t) -> c_int |real| {
        let name = path(CStr::from_ptr(text));
        change_name(name, |_| Undo::Remove(name.into()), || real(text, mode))
    }

    fn rename(from: *const c_char, to: *const c_char) -> c_int |real| {
let before = path(CStr::from_ptr(from));
let now = path(CStr::from_ptr(to));
        change_name(now, |replaced| Undo::Rename { now: now.into(), before: before.into(), replaced }, || real(from, to))
    }

    fn unlink(text: *const c_char) -> c_int |real| {
        remove(path(CStr::from_ptr(text)), || real(text))
    }

    fn rmdir(text: *const c_char) -> c_int |real| {
        remove(path(CStr::from_ptr(text)), || real(text))
    }

    fn unlinkat(directory: c_int, text: *const c_char, flags: c_int) -> c_int |real| {
        let directory_name = path_of(directory).read_link().unwrap_or_default();
        remove(&directory_name.join(path(CStr::from_ptr(text))), || real(directory, text, flags))
    }

    fn statvfs(text: *const c_char, found: *mut libc::statvfs) -> c_int |real| {
        let result = real(text, found);
        if let Some(machine) = Process::current().machine {
            let free_bytes = disk(machine, |disk, _| disk.free_bytes).unwrap_or(AMPLE_BYTES);
(*found).f_frsize = 1;
(*found).f_bavail = free_bytes;
        }
        result
    }
}
