//! What the engine asks of the code that holds its buffers and moves its bytes.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use zeroshard_comm::Result;
use zeroshard_kernels::{Floats, Squares};

use crate::config::Settings;
use crate::host::{Homes, Lease, Shards};
use crate::layout::Layout;

/// Connects a process to the other ranks, and makes executors that use that connection.
pub trait Link: Send {
    /// A short name for the summary.
    fn name(&self) -> &'static str;

    /// Whether a rank reads the others' weights without their help. Gathers then need no agreement,
    /// and reducing is cheap enough to do in every micro-step.
    fn shares_memory(&self) -> bool;

    /// Sets how long to wait for the other ranks.
    fn set_timeout(&mut self, timeout: Duration);

    /// Gives every rank's message to every rank.
    fn exchange(&mut self, message: &[u8]) -> Result<Vec<Vec<u8>>>;

    /// Tells the other ranks, as far as possible, that this one gives up and why.
    fn abort(&mut self, message: &str);

    /// Makes the executor of a new engine. Every rank calls it.
    fn executor(&mut self, setup: &Setup<'_>) -> Result<Box<dyn Executor>>;
}

/// What an executor is made for.
pub struct Setup<'a> {
    /// The engine's number in its world.
    pub engine: usize,
    /// This rank.
    pub rank: usize,
    /// Who owns what.
    pub layout: &'a Arc<Layout>,
    /// The engine's settings.
    pub settings: &'a Settings,
    /// Where [`Shards`] keep their bytes, with the files of `nvme` offload.
    pub homes: &'a Homes,
}

/// One of the buffers that a parameter has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Slot {
    /// The weights at their best precision: the fp32 master, where there is one.
    Weight,
    /// The summed gradient, still scaled and undivided.
    Grad,
    /// One of the optimizer's moments.
    Moment(usize),
}

/// A gradient that a backward pass made.
#[derive(Clone, Copy, Debug)]
pub struct Gradient<'a> {
    /// Its parameter.
    pub param: usize,
    /// Its elements, unless the executor holds them itself.
    pub values: Option<Floats<'a>>,
}

/// The sums to make over one bucket.
#[derive(Clone, Debug, PartialEq)]
pub struct Reduction {
    /// The bucket.
    pub bucket: usize,
    /// Its parameters that some rank has a gradient for.
    pub summands: Vec<Summand>,
}

/// The gradients of one parameter in a [`Reduction`].
#[derive(Clone, Debug, PartialEq)]
pub struct Summand {
    /// The parameter.
    pub param: usize,
    /// Whether they are the window's first, and so replace what the buffer holds.
    pub fresh: bool,
    /// The ranks that have one, in order.
    pub senders: Vec<Sender>,
}

/// A rank that has a gradient.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sender {
    /// The rank.
    pub rank: usize,
    /// The gradient's factor.
    pub factor: f32,
    /// Whether it is an fp32 sum that the rank [held](Executor::hold).
    pub held: bool,
}

/// A gradient that is not finite.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Fault {
    /// Its parameter.
    pub param: usize,
    /// The rank that made it.
    pub rank: usize,
}

/// Holds one engine's buffers on one rank. It decides nothing.
pub trait Executor: Send {
    /// Assembles `bucket`'s weights, on a rank that `wants` them. The others only send their shard.
    /// Returns them, unless the executor hands them to the model itself.
    fn gather(&mut self, bucket: usize, wants: bool) -> Result<Option<Lease>>;

    /// [`gather`](Self::gather) as E4M3 bytes, with one of `scales` for each of the bucket's
    /// parameters.
    fn gather_fp8(&mut self, bucket: usize, scales: &[f32], wants: bool) -> Result<Option<Lease>>;

    /// The largest magnitude in this rank's piece of each of `params`, in the compute dtype.
    fn amaxes(&mut self, params: &[usize]) -> Result<Vec<f32>>;

    /// Adds `factor` times a gradient to this rank's own whole sum, to be reduced later.
    fn hold(&mut self, gradient: Gradient<'_>, factor: f32, fresh: bool) -> Result<()>;

    /// Adds the ranks' gradients to their owners' sums. `own` has this rank's, unless they are held.
    fn reduce(&mut self, reduction: &Reduction, own: &[Gradient<'_>]) -> Result<()>;

    /// Gives a frozen bucket its masters, gradients and moments. A reduce does so by itself.
    fn activate(&mut self, bucket: usize) -> Result<()>;

    /// The squares of this rank's summed gradients of `params`, and the first fault that it has
    /// seen since the last call.
    fn measure(&mut self, params: &[usize]) -> Result<(Squares, Option<Fault>)>;

    /// Makes the new weights of `buckets` what the model sees. All ranks have finished writing.
    fn publish(&mut self, buckets: &[usize]) -> Result<()>;

    /// This rank's piece of `param`, without padding.
    fn read(&mut self, param: usize, slot: Slot) -> Result<Vec<f32>>;

    /// Overwrites this rank's piece of `param`. New weights need a [`publish`](Self::publish).
    fn write(&mut self, param: usize, slot: Slot, piece: Floats<'_>) -> Result<()>;

    /// The buffers that the kernels update, if they are on the host.
    fn shards(&mut self) -> Option<&mut Shards>;

    /// The bytes of gathered weights in use, now and at their peak, if the executor allocates them.
    fn gathered_bytes(&self) -> [usize; 2];
}
