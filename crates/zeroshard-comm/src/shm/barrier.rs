//! A barrier between processes that notices when one of them is gone, late or has given up.

use std::fs::File;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};
use std::time::Duration;

use super::os;
use crate::error::{Doing, Error, Result};
use crate::job::Job;
use crate::memory::{Alias, Memory};
use crate::patience::Patience;
use crate::presence::Process;

/// A waiting rank first spins, then yields its core, which matters when ranks outnumber cores, and
/// then sleeps, waking now and then to look at the others.
const SPINS: usize = 200;
const YIELD_FOR: Duration = Duration::from_micros(300);
const CHECK_EVERY: Duration = Duration::from_millis(50);

#[repr(C, align(128))]
struct Header {
    /// Arrivals at all barriers so far.
    arrivals: AtomicU64,
    /// Changes whenever sleepers should look again.
    signal: AtomicU32,
    sleepers: AtomicU32,
    /// Set by the first rank that gives up, which then writes the message and its length.
    aborting: AtomicBool,
    message_len: AtomicU32,
    message: [AtomicU8; 2048],
}

#[repr(C, align(128))]
struct Seat {
    /// The barriers that this rank has arrived at.
    arrivals: AtomicU64,
    /// Zero until the rank holds its lock.
    pid: AtomicU32,
    left: AtomicBool,
}

pub(super) fn file_size(ranks: usize) -> usize {
    size_of::<Header>() + ranks * size_of::<Seat>()
}

pub(super) struct Barrier {
    file: File,
    memory: Alias,
    job: Job,
    pub timeout: Duration,
    /// For ranks that end before they hold their lock. It may be empty.
    processes: Vec<Process>,
}

impl Barrier {
    pub fn new(file: File, job: Job, timeout: Duration, processes: Vec<Process>) -> Result<Self> {
        let memory = Memory::in_file(&file, 0..file_size(job.size))?.alias();
        os::hold_lock(&file, job.rank).doing("lock shared memory")?;
        let barrier = Self { file, memory, job, timeout, processes };
        barrier.seats()[job.rank].pid.store(std::process::id(), SeqCst);
        Ok(barrier)
    }

    fn header(&self) -> &Header {
        // SAFETY: the mapping is page-aligned, starts with a `Header` and lives as long as `self`.
        // All fields are atomics, for which zero is valid.
        unsafe { &*self.memory.address().cast() }
    }

    fn seats(&self) -> &[Seat] {
        // SAFETY: as for `header`; `file_size` puts one `Seat` for each rank after it.
        unsafe {
            let first = self.memory.address().add(size_of::<Header>());
            std::slice::from_raw_parts(first.cast(), self.job.size)
        }
    }

    /// Returns once every rank has called it as often as this one.
    pub fn wait(&mut self) -> Result<()> {
        let header = self.header();
        self.check_abort()?;
        let round = self.seats()[self.job.rank].arrivals.fetch_add(1, SeqCst) + 1;
        let target = round * self.job.size as u64;
        if header.arrivals.fetch_add(1, SeqCst) + 1 == target {
            self.wake();
            return Ok(());
        }
        let passed = || header.arrivals.load(SeqCst) >= target;
        for _ in 0..SPINS {
            if passed() {
                return Ok(());
            }
            std::hint::spin_loop();
        }
        let mut patience = Patience::default();
        while !passed() {
            let waited = patience.waited()?;
            if waited < YIELD_FOR {
                std::thread::yield_now();
                continue;
            }
            header.sleepers.fetch_add(1, SeqCst);
            let signal = header.signal.load(SeqCst);
            if !passed() {
                os::sleep_on(&header.signal, signal, CHECK_EVERY);
            }
            header.sleepers.fetch_sub(1, SeqCst);
            // Twice, since the last rank may arrive and then give up while this one looks.
            if !passed()
                && let Err(error) = self.check_ranks(round, waited)
                && !passed()
            {
                return Err(error);
            }
        }
        Ok(())
    }

    /// Makes every rank's current or next wait fail with `message`.
    pub fn abort(&self, message: &str) {
        let header = self.header();
        if !header.aborting.swap(true, SeqCst) {
            let written = header.message.iter().zip(message.bytes());
            let len = written.map(|(cell, byte)| cell.store(byte, Relaxed)).count();
            header.message_len.store(len as u32, SeqCst);
            self.wake();
        }
    }

    fn wake(&self) {
        let header = self.header();
        if header.sleepers.load(SeqCst) > 0 {
            header.signal.fetch_add(1, SeqCst);
            os::wake_all(&header.signal);
        }
    }

    pub fn check_abort(&self) -> Result<()> {
        let header = self.header();
        let cells = header.message.iter().take(header.message_len.load(SeqCst) as usize);
        let message: Vec<u8> = cells.map(|cell| cell.load(Relaxed)).collect();
        match message.is_empty() {
            true => Ok(()),
            false => Err(Error::Aborted(String::from_utf8_lossy(&message).into_owned())),
        }
    }

    fn check_ranks(&self, round: u64, waited: Duration) -> Result<()> {
        // In this order: a rank may arrive, or give its reason, just before it exits.
        let mut gone = self.gone();
        let is_missing = |rank: &usize| self.seats()[*rank].arrivals.load(SeqCst) < round;
        gone.retain(is_missing);
        self.check_abort()?;
        if !gone.is_empty() {
            return Err(Error::Exited(gone));
        }
        let missing: Vec<usize> = (0..self.job.size).filter(is_missing).collect();
        if waited > self.timeout && !missing.is_empty() {
            return Err(Error::Late(missing, self.timeout));
        }
        Ok(())
    }

    pub fn gone(&self) -> Vec<usize> {
        (0..self.job.size).filter(|&rank| self.is_gone(rank)).collect()
    }

    fn is_gone(&self, rank: usize) -> bool {
        let seat = &self.seats()[rank];
        let pid = seat.pid.load(SeqCst);
        if pid == 0 {
            return self.processes.get(rank).is_some_and(Process::has_ended);
        }
        // A process can't see its own locks, so ranks that are threads go by `left` alone.
        let is_process = pid != std::process::id();
        seat.left.load(SeqCst) || is_process && !os::is_locked(&self.file, rank)
    }
}

impl Drop for Barrier {
    fn drop(&mut self) {
        let seat = &self.seats()[self.job.rank];
        // A forked child, such as a data loader's worker, is not the rank.
        if seat.pid.load(SeqCst) == std::process::id() {
            seat.left.store(true, SeqCst);
            self.wake();
        }
    }
}
