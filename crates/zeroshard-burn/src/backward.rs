//! Backward, block by block, with each gradient reduced as soon as it is complete.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;
use std::sync::Weak;

use burn::tensor::{Gradients, IndexingUpdateOp, Tensor};
use zeroshard::frontend::{Floats, FutureExt, Gradient, lock};
use zeroshard::{Error, Result};

use crate::block::{Edge, Node, Tape, captured_tensor, draw_seed};
use crate::weights::{Leaf, Shared, burn_dtype};

/// Gradients that a block further back may still add to. Holding them until then makes each arrive
/// once a backward, which keeps the bits independent of the world size.
#[derive(Default)]
struct Pending {
    sums: BTreeMap<usize, Tensor<1>>,
    /// For each parameter, the blocks still to come that read it.
    uses: HashMap<usize, usize>,
}

impl Tape {
    /// Differentiates `loss` through the code outside blocks, and then through each block it reached.
    pub fn backward(&mut self, shared: &Shared, loss: Tensor<1>) -> Result<()> {
        let mut grads = loss.backward();
        self.exits.iter().for_each(|exit| exit.pass_back(&mut grads));
        let blocks = self.take_reached();
        let mut pending = Pending::default();
        for &param in blocks.iter().flat_map(|block| &block.params) {
            *pending.uses.entry(param).or_default() += 1;
        }
        pending.add(shared, &self.leaves, &mut grads);
        drop(grads);
        shared.check()?;
        pending.flush(shared)?;

        let next_seed = (!blocks.is_empty()).then(|| draw_seed(&shared.devices[0]));
        for block in blocks {
            self.through(shared, &block, &mut pending)?;
            shared.check()?;
            block.params.iter().for_each(|&param| *pending.uses.entry(param).or_default() -= 1);
            pending.flush(shared)?;
        }
        // Recomputing rewound the generator to numbers that were already used.
        next_seed.into_iter().for_each(|seed| shared.devices[0].seed(seed));
        Ok(())
    }

    /// The blocks that gradients will reach, last first. Others stay for another loss.
    fn take_reached(&mut self) -> Vec<Rc<Node>> {
        let mut needed = HashSet::new();
        let mut reached = Vec::new();
        for block in self.blocks.iter().rev() {
            let grad = block.grad.take();
            if grad.is_some() || needed.contains(&Rc::as_ptr(block)) {
                needed.extend(block.parents.iter().map(Rc::as_ptr));
                reached.push(Rc::clone(block));
            }
            block.grad.set(grad);
        }
        reached
    }

    fn through(&self, shared: &Shared, block: &Node, pending: &mut Pending) -> Result<()> {
        let Some(grad) = block.grad.take() else { return Ok(()) };
        let graph = block.graph.take().ok_or_else(|| {
            Error::Usage(
                "backward has already passed this block; add the losses and call backward once"
                    .into(),
            )
        })?();
        if !graph.output.is_tracked() {
            return Ok(());
        }
        let mut grads = (graph.output * grad.autodiff()).sum().backward();
        graph.inputs.iter().for_each(|input| input.pass_back(&mut grads));
        pending.add(shared, &graph.leaves, &mut grads);
        drop(graph.leaves);
        // A weight that outlives its graph must keep its value past the step.
        graph.loans.iter().filter_map(Weak::upgrade).for_each(|loan| loan.fetch());
        let captured = self.leaves.iter().any(|leaf| leaf.tensor.take_grad(&mut grads).is_some())
            || self.exits.iter().any(|exit| exit.tensor.take_grad(&mut grads).is_some());
        if captured { Err(captured_tensor()) } else { Ok(()) }
    }
}

impl Edge {
    fn pass_back(&self, grads: &mut Gradients) {
        if let Some(grad) = self.tensor.take_grad(grads) {
            self.from.grad.set(Some(plus(self.from.grad.take(), grad)));
        }
    }
}

fn plus(sum: Option<Tensor<1>>, grad: Tensor<1>) -> Tensor<1> {
    match sum {
        Some(sum) => sum + grad,
        None => grad,
    }
}

impl Pending {
    fn add(&mut self, shared: &Shared, leaves: &[Leaf], grads: &mut Gradients) {
        for Leaf { param, tensor, rows } in leaves {
            let Some(grad) = tensor.take_grad(grads) else { continue };
            let sum = match (self.sums.remove(param), rows) {
                (sum, None) => plus(sum, grad),
                (sum, Some(rows)) => {
                    let spec = &shared.layout.params[*param];
                    let zeros = || Tensor::zeros([spec.numel()], (&grad.device(), grad.dtype()));
                    let in_rows = |flat: Tensor<1>| flat.reshape([-1, spec.shape[1] as i64]);
                    let sum = in_rows(sum.unwrap_or_else(zeros));
                    sum.select_assign(0, rows.clone(), in_rows(grad), IndexingUpdateOp::Add)
                        .reshape([-1])
                }
            };
            self.sums.insert(*param, sum);
        }
    }

    fn flush(&mut self, shared: &Shared) -> Result<()> {
        let is_complete =
            |param: &usize, _: &mut _| self.uses.get(param).is_none_or(|&uses| uses == 0);
        let complete = self.sums.extract_if(.., is_complete).map(|(param, grad)| {
            let dtype = shared.layout.params[param].dtype;
            (param, dtype, grad.cast(burn_dtype(dtype)).into_data())
        });
        let complete: Vec<_> = complete.collect();
        let gradients = complete.iter().map(|(param, dtype, data)| Gradient {
            param: *param,
            values: Floats::new(*dtype, data.as_bytes()),
        });
        let gradients: Vec<_> = gradients.collect();
        lock(&shared.core).reduce(&gradients).block_on()
    }
}
