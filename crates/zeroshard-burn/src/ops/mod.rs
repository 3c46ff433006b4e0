//! The operations of a transformer, each as one node of the autodiff graph.
//!
//! Activations are `[tokens, features]`. On the Flex back end each operation is a loop or two in fp32,
//! which keeps only its inputs for backward. On any other it is made of Burn's own operations. They need
//! no engine. Shapes that don't fit panic, as in Burn.
//!
//! ```
//! use burn::tensor::{Device, Tensor};
//! use zeroshard_burn::ops::{cross_entropy, linear, rms_norm};
//!
//! let device = Device::flex().autodiff();
//! let (x, head) = (Tensor::ones([2, 8], &device), Tensor::zeros([5, 8], &device).require_grad());
//! let logits = linear(rms_norm(x, Tensor::ones([8], &device), 1e-6), head.clone());
//! let loss = cross_entropy(logits, &[3, 0]);
//! assert!(head.grad(&loss.backward()).is_some());
//! assert!((loss.into_scalar::<f32>() - 5f32.ln()).abs() < 1e-6);
//! ```

mod attention;
mod loops;
mod node;
mod products;
mod rows;

pub use attention::attention;
pub use products::{embedding, linear};
pub use rows::{cross_entropy, rms_norm, rotate, swiglu};

/// Has the C library keep freed memory for the next tensor, for the rest of the process's life.
///
/// Otherwise it returns large blocks to the system, and each step faults their pages in anew. This does
/// nothing except with glibc's allocator.
pub fn keep_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: these calls only set parameters of the allocator, under its own lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_MAX, 0);
        libc::mallopt(libc::M_TRIM_THRESHOLD, libc::c_int::MAX);
    }
}
