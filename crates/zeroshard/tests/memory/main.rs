//! Offload, the plan and the budget, with made-up gradients.

mod budget;
#[cfg(target_os = "linux")]
mod footprint;
mod harness;
mod offload;
