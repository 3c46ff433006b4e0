//! What the engine asks of its front end.

use std::time::Duration;

use serde::Serialize;
use zeroshard_kernels::{Dtype, Hyper, Step};

use super::Lease;
use crate::numerics::muon::{Matrix, Route};

/// One piece of work for the front end. Where it says "answer", the engine waits for a tensor.
#[allow(missing_docs)]
pub enum Request {
    /// Answer with every rank's `part`, joined in rank order.
    AllGather { part: Vec<u8>, timeout: Duration },
    /// Tell the other ranks, as far as possible, that this one gives up and why.
    Abort { message: String },
    /// Answer with a byte for each rank, which is 1 if it is known to have ended.
    Gone,
    /// Start to gather one bucket of a gather: in FP8 if there are `scales`, one for each parameter.
    Gather { gather: usize, bucket: usize, scales: Option<Vec<f32>>, keep: bool },
    /// The host executor has gathered one.
    Gathered { gather: usize, bucket: usize, lease: Lease },
    /// Wait for a gather that was kept, and give its weights to the model, unless it has them.
    Expose { gather: usize },
    /// Drop a gather that was kept.
    Release { gather: usize },
    /// Add `factor` times a gradient to this rank's own whole sum, which starts anew if `fresh`.
    Hold { param: usize, factor: f32, fresh: bool },
    /// Drop a gradient.
    Discard { param: usize },
    /// Start to sum a bucket over the ranks. This rank gives `factor` times its gradients of `own`,
    /// or its `held` sums of them, and zeros for the rest. Each of `sums` is a parameter whose piece
    /// of the result goes into its gradient, and whether it replaces that.
    /// Until one `is_last`, more buckets of the unit follow. To `measure` is to note the norms of
    /// this rank's gradients. On a hybrid mesh the sum is over the rank's group.
    Reduce {
        bucket: usize,
        sums: Vec<(usize, bool)>,
        own: Vec<usize>,
        factor: f32,
        held: bool,
        is_last: bool,
        measure: bool,
    },
    /// Add the groups' sums together, where that is still to do.
    SumGroups,
    /// Free the sums.
    FreeGradients,
    /// Answer, with nothing, once the sums that were started are in place, and no copy to or from
    /// the host is under way.
    FinishReduces,
    /// Give a frozen bucket its masters.
    Activate { bucket: usize },
    /// Finish the sums. Answer with the norm that the reduces have noted since the last time,
    /// and then of this rank's piece of the summed gradient of each of `params`.
    Measure { params: Vec<usize> },
    /// Finish the sums. Answer with the norm of this rank's piece of the gradient of each of `params`.
    Norms { params: Vec<usize>, order: f32 },
    /// Advance Lamb's moments. Answer with the norms of each piece and of its coming update.
    LambMoments { batches: Vec<Batch> },
    /// Apply the step, and cast the masters of `batches` and of `foreign` to the model's dtype. But
    /// for Lamb, it leaves the gradients multiplied by `grad_scale`.
    Update { batches: Vec<Batch>, foreign: Vec<usize> },
    /// Scale the gradients and advance the momentum of `batches`, then update the masters along `routes`.
    Muon { batches: Vec<Batch>, routes: Vec<Route> },
    /// Answer with the result of Muon's iteration on a matrix's `values`.
    Orthogonalize { matrix: Matrix, values: Vec<f32> },
    /// Send the ranks their `sent` elements of `values`. Answer with the `received` ones, in rank order.
    AllToAll { values: Vec<f32>, sent: Vec<usize>, received: Vec<usize> },
    /// The host has updated this bucket, and goes on to the next. Start to fetch its weights.
    Upload { bucket: usize },
    /// Gather a bucket's masters in `dtype`, with this rank's `shard` if it is given. A rank that is
    /// to `keep` them answers with all shards, joined in rank order.
    GatherMasters { bucket: usize, dtype: Dtype, shard: Option<Vec<u8>>, keep: bool },
    /// Make the new weights of `buckets` what the model sees.
    Publish { buckets: Vec<usize> },
    /// Answer with the largest magnitude in this rank's piece of each of `params`.
    Amaxes { params: Vec<usize> },
    /// Answer with this rank's piece of some state: in the weight's dtype if it is that, or else in fp32.
    Read { param: usize, name: &'static str },
    /// Answer with this rank's whole copy of a weight that stays whole.
    ReadReplica { param: usize },
    /// Answer with bytes of any length: one part of the state of the front end's own optimizer, or
    /// with no `name` an outline of it.
    ReadForeign { param: usize, name: Option<String> },
    /// Overwrite this rank's piece of some state, and answer with nothing.
    Write { param: usize, name: &'static str, dtype: Dtype, bytes: Vec<u8> },
}

/// Parameters whose updates share their scalars, so that one fused call can do them all.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs)]
pub struct Batch {
    pub hyper: Hyper,
    /// The names of the rule's moments.
    pub moments: &'static [&'static str],
    pub count: u64,
    pub step_size: f64,
    pub grad_scale: f32,
    pub params: Vec<usize>,
    /// For Lamb, each parameter's trust ratio.
    pub trusts: Vec<f64>,
}

impl Batch {
    /// Each run of `steps` that have the same settings and have had as many updates.
    pub(super) fn all(steps: &[(usize, Step)]) -> Vec<Self> {
        let key = |(_, step): &(usize, Step)| (step.hyper, step.count);
        let batch = |steps: &[(usize, Step)]| {
            let Step { hyper, count, grad_scale, .. } = steps[0].1;
            let (params, trusts) = steps.iter().map(|(param, step)| (*param, step.trust)).unzip();
            let (moments, step_size) = (hyper.rule.moments(), hyper.step_size(count));
            Self { hyper, moments, count, step_size, grad_scale, params, trusts }
        };
        steps.chunk_by(|a, b| key(a) == key(b)).map(batch).collect()
    }
}
