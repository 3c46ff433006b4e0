//! A rank's place in a job, and how the launcher passes it through the environment.

use std::io::Read;
use std::str::FromStr;
use std::time::Duration;

use crate::error::{Doing, Error, Result};
use crate::presence::Process;
use crate::shm::Shm;
use crate::transport::Transport;

/// The most ranks that can share one machine's memory.
pub const MAX_RANKS: usize = 256;

pub(crate) const KEY_VARIABLE: &str = "ZEROSHARD_JOB";

/// A job's random name, which anyone may see, and its secret, which only its ranks know.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Key(pub(crate) [u128; 2]);

impl Key {
    /// A key for a new job.
    pub fn random() -> Result<Self> {
        let mut key = [0u128; 2];
        std::fs::File::open("/dev/urandom")
            .and_then(|mut source| source.read_exact(bytemuck::cast_slice_mut(&mut key)))
            .doing("read /dev/urandom")?;
        Ok(Self(key))
    }

    /// That of the job that our launcher started this process for.
    pub(crate) fn from_env() -> Option<Self> {
        std::env::var(KEY_VARIABLE).ok()?.parse().ok()
    }

    /// The job's name.
    pub fn name(self) -> String {
        format!("zeroshard-{:x}", self.0[0])
    }
}

impl std::fmt::Display for Key {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:x}-{:x}", self.0[0], self.0[1])
    }
}

impl FromStr for Key {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = |half| u128::from_str_radix(half, 16).ok();
        let halves = text.split_once('-').and_then(|(a, b)| Some([parse(a)?, parse(b)?]));
        halves.map(Self).ok_or_else(|| {
            Error::Setup(format!("{KEY_VARIABLE} is malformed; leave it to `zeroshard launch`"))
        })
    }
}

/// One rank of a job on one machine.
#[derive(Clone, Copy)]
pub struct Job {
    /// The same on all of the job's ranks.
    pub key: Key,
    /// This rank, from 0.
    pub rank: usize,
    /// How many ranks there are.
    pub size: usize,
}

impl Job {
    /// The job that the launcher described, or a job of one rank if there was no launcher.
    pub fn from_env() -> Result<Self> {
        if let Ok(key) = std::env::var(KEY_VARIABLE) {
            return Ok(Self {
                key: key.parse()?,
                rank: number("RANK")?,
                size: number("WORLD_SIZE")?,
            });
        }
        if let Some(ranks @ 2..) = mpi_ranks() {
            return Err(Error::Setup(format!(
                "mpirun or srun started {ranks} ranks, but this program was built without MPI; \
                 build it with `--features mpi`, or on one machine run \
                 `zeroshard launch --ranks N -- PROGRAM`"
            )));
        }
        if number("WORLD_SIZE").is_ok_and(|size| size > 1) {
            return Err(Error::Setup(
                "WORLD_SIZE says that there are several ranks, but they were not started by \
                 zeroshard; run `zeroshard launch --ranks N -- PROGRAM`"
                    .into(),
            ));
        }
        Ok(Self { key: Key::random()?, rank: 0, size: 1 })
    }
}

/// Meets the other ranks over the transport that suits their launcher.
pub fn connect_from_env(timeout: Duration) -> Result<Box<dyn Transport>> {
    #[cfg(feature = "mpi")]
    if let (None, Some(ranks)) = (std::env::var_os(KEY_VARIABLE), mpi_ranks()) {
        return Ok(Box::new(crate::mpi::Mpi::connect(ranks, timeout)?));
    }
    let job = Job::from_env()?;
    let processes = (0..job.size.min(MAX_RANKS)).map(|rank| Process { rank, pid: None });
    Ok(Box::new(Shm::connect_watching(job, timeout, processes.collect())?))
}

/// The number of ranks, if an MPI launcher started this process.
pub(crate) fn mpi_ranks() -> Option<usize> {
    // One task of `srun` is often just a shell on a compute node.
    let several = |variable| number(variable).ok().filter(|&ranks| ranks > 1);
    let others = || ["PMI_SIZE", "SLURM_STEP_NUM_TASKS"].into_iter().find_map(several);
    number("OMPI_COMM_WORLD_SIZE").ok().or_else(others)
}

/// Refuses a number of ranks that one machine can't run.
pub(crate) fn check_size(size: usize) -> Result<()> {
    if (1..=MAX_RANKS).contains(&size) {
        return Ok(());
    }
    Err(Error::Setup(format!("the number of ranks must be from 1 to {MAX_RANKS}, not {size}")))
}

fn number(variable: &str) -> Result<usize> {
    std::env::var(variable).ok().and_then(|text| text.parse().ok()).ok_or_else(|| {
        Error::Setup(format!("{variable} must be a whole number; `zeroshard launch` sets it"))
    })
}
