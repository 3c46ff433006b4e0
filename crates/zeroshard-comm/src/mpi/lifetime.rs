//! Initialises MPI, and finalises it when the process exits.
//!
//! MPI wants both calls on one thread, and both block with no deadline. So they have a thread of
//! their own, which sleeps in between, and which the process can stop waiting for.

use std::ffi::c_int;
use std::io::Write;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use mpi::Threading;
use mpi::topology::Communicator;

use super::peers::Peers;
use super::wire::Wire;
use crate::error::{Doing, Error, Result};

/// How long a failed rank stays, so that the others can name it before the launcher kills them.
const GRACE: Duration = Duration::from_secs(3);

/// This process's place in the MPI job.
pub(super) struct Started {
    pub rank: usize,
    pub size: usize,
    pub wire: Wire,
    pub keeper: Keeper,
}

/// The thread that initialised MPI.
pub(super) struct Keeper {
    finalize: Sender<()>,
    /// Disconnects once MPI is finalised.
    finalized: Receiver<()>,
    process: u32,
}

/// What the exit handler needs.
struct Departure {
    rank: usize,
    peers: Arc<Mutex<Peers>>,
    keeper: Keeper,
}

static AT_EXIT: Mutex<Option<Departure>> = Mutex::new(None);

pub(super) fn initialize(timeout: Duration) -> Result<Started> {
    let (report, started) = mpsc::channel();
    let thread = std::thread::Builder::new().name("zeroshard-mpi".into());
    thread.spawn(move || keep(&report)).doing("start MPI's thread")?;
    started.recv_timeout(timeout).map_err(|_| {
        Error::Aborted(format!(
            "not all ranks had started MPI after {} s; check that every rank calls \
             World::from_env, and that the hosts reach each other",
            timeout.as_secs_f64()
        ))
    })?
}

fn keep(report: &Sender<Result<Started>>) {
    let refuse = |message: &str| drop(report.send(Err(Error::Setup(message.into()))));
    let Some((universe, threading)) = mpi::initialize_with_threading(Threading::Serialized) else {
        return refuse(
            "MPI is already initialised; leave that to World::from_env, and call it before any \
             other use of MPI",
        );
    };
    let (finalize, asked) = mpsc::channel();
    let (_finalizing, finalized) = mpsc::channel();
    if threading < Threading::Serialized {
        refuse("this MPI library lacks MPI_THREAD_SERIALIZED; use one built with thread support");
    } else {
        let world = universe.world();
        let (rank, size) = (world.rank() as usize, world.size() as usize);
        let keeper = Keeper { finalize, finalized, process: std::process::id() };
        let _ = report.send(Wire::new(&world).map(|wire| Started { rank, size, wire, keeper }));
        if asked.recv().is_ok() {
            return drop(universe);
        }
    }
    // Exiting without finalising makes the launcher end the other ranks.
    std::mem::forget(universe);
}

/// Makes the process take leave of `peers` when it exits.
pub(super) fn leave_at_exit(rank: usize, peers: Arc<Mutex<Peers>>, keeper: Keeper) -> Result<()> {
    *AT_EXIT.lock().unwrap_or_else(PoisonError::into_inner) =
        Some(Departure { rank, peers, keeper });
    match register() {
        0 => Ok(()),
        _ => Err(std::io::ErrorKind::OutOfMemory).doing("register an exit handler"),
    }
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn register() -> c_int {
    use std::ffi::c_void;
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn handler(status: c_int, _: *mut c_void) {
        leave(status);
    }
    // SAFETY: the declaration is glibc's, and the handler ignores its argument.
    unsafe { on_exit(handler, std::ptr::null_mut()) }
}

/// Only glibc tells a handler the exit status. Elsewhere a rank that failed by itself stays until
/// the others notice, in their next call.
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn register() -> c_int {
    extern "C" fn handler() {
        leave(0);
    }
    // SAFETY: the handler is a plain function that doesn't unwind.
    unsafe { libc::atexit(handler) }
}

fn leave(status: c_int) {
    let state = AT_EXIT.try_lock().ok().and_then(|mut state| state.take());
    // A forked child is not the rank.
    let state = state.filter(|state| state.keeper.process == std::process::id());
    let Some(Departure { rank, peers, keeper }) = state else { return };
    // If another thread is in a round, MPI can't be called from this one.
    let Ok(mut peers) = peers.try_lock() else { return };
    let failed = status != 0 || peers.has_failed();
    let limit = if failed { GRACE } else { peers.timeout };
    match peers.leave(limit) {
        Ok(()) => {
            let _ = keeper.finalize.send(());
            let _ = keeper.finalized.recv_timeout(limit.max(GRACE));
        }
        Err(_) if failed => {}
        Err(cause) => {
            let _ = writeln!(
                std::io::stderr(),
                "zeroshard: {cause} while rank {rank} was exiting; raise zeroshard.timeout_s if a \
                 rank has long work left after the others have finished"
            );
        }
    }
}
