//! How ranks find each other and get the same anonymous files.
//!
//! Rank 0 listens on a Unix socket named after the job, and admits only processes of the same user
//! that know the job's secret. It stops listening once all have come.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{FdFlags, fcntl_setfd, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use super::os;
use crate::error::{Doing, Error, Result};
use crate::job::Job;
use crate::patience::Patience;
use crate::presence::{Process, which_ended};

const RETRY: Duration = Duration::from_millis(2);
/// How long a process that has connected gets to say who it is.
const GREETING: Duration = Duration::from_secs(5);

/// Connections from rank 0 to every other rank.
pub(super) enum Star {
    /// Rank 0, with its connections to ranks 1 and up.
    Hub(Vec<UnixStream>),
    Spoke(UnixStream),
}

impl Star {
    pub fn connect(job: Job, timeout: Duration, processes: &[Process]) -> Result<Self> {
        let mut wait = Wait { patience: Patience::default(), timeout, processes };
        let address = os::socket_address(&job.key.name()).doing("name the job's socket")?;
        match job.rank {
            0 if job.size == 1 => Ok(Star::Hub(Vec::new())),
            0 => {
                let listener = UnixListener::bind_addr(&address)
                    .doing("open the job's socket (does another process have RANK=0?)")?;
                let spokes = admit(&listener, job, &mut wait);
                if let Some(path) = address.as_pathname() {
                    let _ = std::fs::remove_file(path);
                }
                spokes.map(Star::Hub)
            }
            _ => call(&address, job, &mut wait).map(Star::Spoke),
        }
    }

    /// Gives every rank the same new file of `len` zeroed bytes.
    pub fn share_file(&mut self, len: usize) -> Result<File> {
        match self {
            Star::Hub(spokes) => {
                let file = os::anonymous_file().doing("create shared memory")?;
                file.set_len(len as u64).doing(&format!("create {len} bytes of shared memory"))?;
                for (index, spoke) in spokes.iter().enumerate() {
                    send_file(spoke, &file).map_err(|_| Error::Exited(vec![index + 1]))?;
                }
                Ok(file)
            }
            Star::Spoke(hub) => receive_file(hub).doing("get shared memory from rank 0"),
        }
    }

    /// Gives every rank's file to all `ranks`, in rank order.
    pub fn trade_files(&mut self, own: &File, ranks: usize) -> Result<Vec<File>> {
        let files: io::Result<Vec<File>> = match self {
            Star::Hub(spokes) => {
                let files = [own.try_clone()].into_iter().chain(spokes.iter().map(receive_file));
                files.collect::<io::Result<Vec<_>>>().and_then(|files| {
                    for spoke in spokes {
                        files.iter().try_for_each(|file| send_file(spoke, file))?;
                    }
                    Ok(files)
                })
            }
            Star::Spoke(hub) => {
                send_file(hub, own).and_then(|()| (0..ranks).map(|_| receive_file(hub)).collect())
            }
        };
        files.doing("open the other ranks' files (is `ulimit -n` too low?)")
    }
}

/// The wait for the other ranks to start.
struct Wait<'a> {
    patience: Patience,
    timeout: Duration,
    processes: &'a [Process],
}

impl Wait<'_> {
    /// Pauses, unless the `missing` ranks are too late or any has ended.
    fn pause(&mut self, missing: Vec<usize>) -> Result<()> {
        let (waited, ended) = (self.patience.waited()?, which_ended(self.processes));
        if !ended.is_empty() {
            return Err(Error::Exited(ended));
        }
        if waited > self.timeout {
            return Err(Error::Late(missing, self.timeout));
        }
        std::thread::sleep((waited / 8).clamp(RETRY, 25 * RETRY));
        Ok(())
    }
}

/// What a rank says first: the secret, its rank and the job's size.
fn greeting(job: Job) -> [u128; 3] {
    [job.key.0[1], job.rank as u128, job.size as u128]
}

fn admit(listener: &UnixListener, job: Job, wait: &mut Wait<'_>) -> Result<Vec<UnixStream>> {
    listener.set_nonblocking(true).doing("open the job's socket")?;
    let mut spokes: Vec<Option<UnixStream>> = (1..job.size).map(|_| None).collect();
    while spokes.iter().any(Option::is_none) {
        let stream = match listener.accept() {
            Ok((stream, _)) => stream,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                wait.pause((1..job.size).filter(|rank| spokes[rank - 1].is_none()).collect())?;
                continue;
            }
            Err(error) => return Err(error).doing("accept another rank"),
        };
        let Some([_, rank, size]) = listen_to(&stream).filter(|said| said[0] == job.key.0[1])
        else {
            continue;
        };
        match spokes.get_mut((rank as usize).wrapping_sub(1)) {
            Some(slot @ None) if size == job.size as u128 => *slot = Some(stream),
            _ => {
                return Err(Error::Setup(format!(
                    "a process joined as rank {rank} of {size}, which doesn't fit rank 0's job of \
                     {}; give each process its own RANK and the same WORLD_SIZE",
                    job.size
                )));
            }
        }
    }
    Ok(spokes.into_iter().flatten().collect())
}

fn listen_to(mut stream: &UnixStream) -> Option<[u128; 3]> {
    let mut said = [0u128; 3];
    os::is_same_user(stream).then_some(())?;
    stream.set_nonblocking(false).ok()?;
    stream.set_read_timeout(Some(GREETING)).ok()?;
    stream.read_exact(bytemuck::cast_slice_mut(&mut said)).ok()?;
    Some(said)
}

fn call(address: &SocketAddr, job: Job, wait: &mut Wait<'_>) -> Result<UnixStream> {
    let mut stream = loop {
        match UnixStream::connect_addr(address) {
            Ok(stream) if os::is_same_user(&stream) => break stream,
            _ => wait.pause(vec![0])?,
        }
    };
    stream.write_all(bytemuck::cast_slice(&greeting(job))).doing("greet rank 0")?;
    // Longer than rank 0 waits, so that rank 0 is the one to say who is missing.
    wait.timeout = wait.timeout.saturating_add(GREETING);
    stream.set_read_timeout(Some(wait.timeout)).doing("greet rank 0")?;
    let has_answer =
        || poll(&mut [PollFd::new(&stream, PollFlags::IN)], Some(&Default::default())) == Ok(1);
    while !has_answer() {
        // With an answer, a rank that has ended may simply be done.
        wait.pause(vec![0]).or_else(|error| if has_answer() { Ok(()) } else { Err(error) })?;
    }
    Ok(stream)
}

fn send_file(stream: &UnixStream, file: &File) -> io::Result<()> {
    let files = [file.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut extra = SendAncillaryBuffer::new(&mut space);
    extra.push(SendAncillaryMessage::ScmRights(&files));
    retry_on_intr(|| sendmsg(stream, &[IoSlice::new(&[0])], &mut extra, SendFlags::empty()))?;
    Ok(())
}

fn receive_file(stream: &UnixStream) -> io::Result<File> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut extra = RecvAncillaryBuffer::new(&mut space);
    retry_on_intr(|| {
        recvmsg(stream, &mut [IoSliceMut::new(&mut [0])], &mut extra, RecvFlags::empty())
    })?;
    let file = extra.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    let file =
        file.ok_or_else(|| io::Error::other("it exited or refused this rank; see its error"))?;
    fcntl_setfd(&file, FdFlags::CLOEXEC)?;
    Ok(file.into())
}
