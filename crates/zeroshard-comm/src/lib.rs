//! Collectives between host ranks, and the launcher that starts them.
//!
//! This crate is internal to `zeroshard` and makes no promise of a stable API.

mod board;
mod disk;
mod error;
mod exchange;
mod job;
pub mod launch;
mod memory;
#[cfg(feature = "mpi")]
mod mpi;
mod patience;
mod presence;
mod shm;
mod transport;

pub use board::Board;
pub use disk::DiskFile;
pub use error::{Error, Result, name_ranks};
pub use exchange::Exchange;
pub use job::{Job, Key, MAX_RANKS, connect_from_env};
pub use memory::{Alias, Memory, PeerMemory};
pub use patience::{Patience, interrupt_with};
pub use presence::{Process, Sign, which_ended};
pub use shm::Shm;
pub use transport::{Shared, Transport};
