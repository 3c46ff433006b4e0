//! The system calls behind shared memory. Linux has a direct way for each; other Unixes get a
//! portable one.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

pub(crate) use self::imp::*;

/// Marks `rank` as alive until this process ends or closes `file`. A record lock is released even
/// while the process is a zombie, and a forked child doesn't inherit it.
pub(super) fn hold_lock(file: &File, rank: usize) -> io::Result<()> {
    record_lock(file, rank, libc::F_SETLK).map(drop)
}

/// Whether another process holds `rank`'s lock.
pub(super) fn is_locked(file: &File, rank: usize) -> bool {
    record_lock(file, rank, libc::F_GETLK)
        .map_or(true, |lock| lock.l_type != libc::F_UNLCK as libc::c_short)
}

fn record_lock(file: &File, byte: usize, command: libc::c_int) -> io::Result<libc::flock> {
    // SAFETY: `flock` is plain integers, for which zero is valid.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    lock.l_type = libc::F_WRLCK as _;
    lock.l_start = byte as _;
    lock.l_len = 1;
    // SAFETY: the descriptor is open, and both commands take a pointer to one `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(lock),
    }
}

#[cfg(target_os = "linux")]
mod imp {
    use std::fs::File;
    use std::io;
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixStream};
    use std::sync::atomic::AtomicU32;
    use std::time::Duration;

    use rustix::thread::futex;

    pub fn anonymous_file() -> io::Result<File> {
        Ok(rustix::fs::memfd_create("zeroshard", rustix::fs::MemfdFlags::CLOEXEC)?.into())
    }

    pub fn socket_address(name: &str) -> io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(name)
    }

    pub fn is_same_user(stream: &UnixStream) -> bool {
        let peer = rustix::net::sockopt::socket_peercred(stream);
        peer.is_ok_and(|peer| peer.uid == rustix::process::geteuid())
    }

    /// Sleeps while `word` holds `seen`, for at most `limit`. May return early.
    pub fn sleep_on(word: &AtomicU32, seen: u32, limit: Duration) {
        let _ = futex::wait(word, futex::Flags::empty(), seen, limit.try_into().ok().as_ref());
    }

    pub fn wake_all(word: &AtomicU32) {
        let _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
    }
}

#[cfg(not(target_os = "linux"))]
mod imp {
    use std::fs::File;
    use std::io;
    use std::os::fd::AsRawFd;
    use std::os::unix::net::{SocketAddr, UnixStream};
    use std::sync::atomic::AtomicU32;
    use std::time::Duration;

    pub fn anonymous_file() -> io::Result<File> {
        tempfile::tempfile()
    }

    pub fn socket_address(name: &str) -> io::Result<SocketAddr> {
        SocketAddr::from_pathname(std::env::temp_dir().join(name))
    }

    pub fn is_same_user(stream: &UnixStream) -> bool {
        let (mut user, mut group) = (0, 0);
        // SAFETY: the descriptor is open, and both pointers are to live integers.
        let known = unsafe { libc::getpeereid(stream.as_raw_fd(), &mut user, &mut group) } == 0;
        known && user == rustix::process::geteuid().as_raw()
    }

    pub fn sleep_on(_: &AtomicU32, _: u32, limit: Duration) {
        std::thread::sleep(limit.min(Duration::from_micros(200)));
    }

    pub fn wake_all(_: &AtomicU32) {}
}
