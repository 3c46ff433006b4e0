//! Checkpoints through the engine's own calls, with made-up gradients and ranks as threads.

mod damage;
mod export;
mod extras;
mod fixture;
mod folder;
mod harness;
mod options;
mod resume;
