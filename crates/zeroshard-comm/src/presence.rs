//! What processes on one machine can tell of each other without a connection.

use std::os::unix::net::{SocketAddr, UnixDatagram};

use crate::job::Key;
use crate::shm::os::socket_address;

/// A name that one process at a time can show. It goes when that drops it, or ends in any way.
pub struct Sign(#[expect(dead_code)] UnixDatagram, SocketAddr);

impl Sign {
    /// Shows `name`, unless another process does.
    pub fn show(name: &str) -> Option<Self> {
        let address = socket_address(name).ok()?;
        // Where a socket is a file, a killed process leaves it behind.
        if let Some(path) = address.as_pathname().filter(|_| !Self::is_shown(name)) {
            let _ = std::fs::remove_file(path);
        }
        Some(Self(UnixDatagram::bind_addr(&address).ok()?, address))
    }

    /// Whether some process shows `name`.
    pub fn is_shown(name: &str) -> bool {
        let connect = || UnixDatagram::unbound()?.connect_addr(&socket_address(name)?);
        connect().is_ok()
    }

    /// Asks our launcher, if it started this rank, not to kill the ranks for now.
    pub fn busy() -> Option<Self> {
        Self::show(&busy(Key::from_env()?, std::env::var("RANK").ok()?.parse().ok()?))
    }
}

impl Drop for Sign {
    fn drop(&mut self) {
        self.1.as_pathname().into_iter().for_each(|path| _ = std::fs::remove_file(path));
    }
}

/// The sign of a rank that is writing a rescue.
pub(crate) fn busy(key: Key, rank: usize) -> String {
    format!("{}-{rank}-busy", key.name())
}

/// The launcher's sign for a rank that has ended.
pub(crate) fn ended(key: Key, rank: usize) -> String {
    format!("{}-{rank}-ended", key.name())
}

/// The process of one rank.
#[derive(Clone, Copy, Debug)]
pub struct Process {
    /// Its rank in the launcher's job.
    pub rank: usize,
    /// Its id, if that is known and it runs on this machine.
    pub pid: Option<u32>,
}

impl Process {
    /// Whether it is known to have ended. Its sockets can't tell: a forked child may hold them.
    pub fn has_ended(&self) -> bool {
        match self.pid.filter(|_| std::fs::exists("/proc/self/stat").unwrap_or(false)) {
            Some(pid) => match std::fs::read(format!("/proc/{pid}/stat")) {
                // The state follows the name, which is in brackets. Z is a zombie.
                Ok(stat) => stat.rsplit(|&byte| byte == b')').take(1).any(|s| s.starts_with(b" Z")),
                Err(error) => error.kind() == std::io::ErrorKind::NotFound,
            },
            None => Key::from_env().is_some_and(|key| Sign::is_shown(&ended(key, self.rank))),
        }
    }
}

/// The places of those of `processes` that have ended.
pub fn which_ended(processes: &[Process]) -> Vec<usize> {
    (0..processes.len()).filter(|&rank| processes[rank].has_ended()).collect()
}
