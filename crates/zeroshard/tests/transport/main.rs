//! The engine over each transport, with made-up gradients.

#[cfg(feature = "mpi")]
mod hosts;
#[cfg(feature = "mpi")]
mod mpi;
mod processes;
mod program;
mod training;
mod unshared;
