//! Sharded training against Burn's own unsharded training, with ranks as threads.

mod blocks;
mod checkpoint;
mod divergence;
mod fp8;
mod harness;
mod models;
mod muon;
mod offload;
mod ops;
mod ownership;
mod parity;
mod precision;
mod same_bits;
mod state;
