//! Blocks: pieces of a forward pass whose weights and gradients exist only while they are needed.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::{Arc, Weak};

use burn::module::Module;
use burn::tensor::{Device, Distribution, Int, Tensor};
use zeroshard::Error;

use crate::loan::Loan;
use crate::survey::{Hollow, map, survey};
use crate::weights::{Leaf, Scope, Shared, Tap};

/// One forward pass. [`Engine::forward`](crate::Engine::forward) passes it to its closure.
pub struct Pass {
    shared: Arc<Shared>,
    training: bool,
    tape: RefCell<Tape>,
}

/// What backward needs from forward passes.
#[derive(Default)]
pub(crate) struct Tape {
    /// The parameters that were used outside blocks.
    pub leaves: Vec<Leaf>,
    pub blocks: Vec<Rc<Node>>,
    /// The blocks' outputs that were used outside blocks.
    pub exits: Vec<Edge>,
}

/// One call of a block.
pub(crate) struct Node {
    /// The parameters that it read.
    pub params: Vec<usize>,
    /// The blocks that it took its inputs from.
    pub parents: Vec<Rc<Node>>,
    /// The flat gradient of its output, summed so far.
    pub grad: Cell<Option<Tensor<1>>>,
    /// Gives its graph, kept or recomputed. Backward takes it.
    pub graph: Cell<Option<Box<dyn FnOnce() -> Graph>>>,
}

/// One block's autodiff graph.
pub(crate) struct Graph {
    /// Flat.
    pub output: Tensor<1>,
    pub leaves: Vec<Leaf>,
    pub inputs: Vec<Edge>,
    pub loans: Vec<Weak<Loan>>,
}

/// A leaf of one graph that stands for a block's output.
pub struct Edge {
    pub(crate) from: Rc<Node>,
    pub(crate) tensor: Box<dyn Tap>,
}

/// The output of a [block](Pass::block). Clone it to feed several blocks.
#[derive(Clone)]
pub struct Activation<const D: usize> {
    value: Tensor<D>,
    /// The block that made it and the leaf that stands for it outside blocks, when training.
    source: Option<(Rc<Node>, Tensor<D>)>,
}

impl<const D: usize> Activation<D> {
    /// The tensor, for code outside blocks such as a head and a loss. Gradients flow back from it.
    pub fn into_tensor(self) -> Tensor<D> {
        self.source.map_or(self.value, |(_, exit)| exit)
    }
}

fn edge<const D: usize>(from: &Rc<Node>, leaf: &Tensor<D>) -> Edge {
    Edge { from: Rc::clone(from), tensor: Box::new(leaf.clone()) }
}

/// What a block can take: `()`, an [`Activation`], or a pair or a `Vec` of these.
pub trait Inputs: sealed::Open + 'static {}

impl<T: sealed::Open + 'static> Inputs for T {}

mod sealed {
    use super::{Activation, Edge, Tensor, edge};

    pub trait Open {
        type Tensors;

        /// The tensors for a block's closure. With `tracked`, they are new leaves.
        fn open(&self, tracked: bool, edges: &mut Vec<Edge>) -> Self::Tensors;
    }

    impl Open for () {
        type Tensors = ();

        fn open(&self, _: bool, _: &mut Vec<Edge>) {}
    }

    impl<const D: usize> Open for Activation<D> {
        type Tensors = Tensor<D>;

        fn open(&self, tracked: bool, edges: &mut Vec<Edge>) -> Tensor<D> {
            let Some((node, _)) = &self.source else { return self.value.clone() };
            let tensor = self.value.clone().autodiff().set_require_grad(tracked);
            edges.push(edge(node, &tensor));
            tensor
        }
    }

    impl<A: Open, B: Open> Open for (A, B) {
        type Tensors = (A::Tensors, B::Tensors);

        fn open(&self, tracked: bool, edges: &mut Vec<Edge>) -> Self::Tensors {
            (self.0.open(tracked, edges), self.1.open(tracked, edges))
        }
    }

    impl<A: Open> Open for Vec<A> {
        type Tensors = Vec<A::Tensors>;

        fn open(&self, tracked: bool, edges: &mut Vec<Edge>) -> Self::Tensors {
            self.iter().map(|input| input.open(tracked, edges)).collect()
        }
    }
}

pub(crate) fn captured_tensor() -> Error {
    Error::Usage(
        "a block used a tensor that needs gradients but is neither an input nor a parameter of its \
         module; pass it as an input, or make its module part of the block's (a tuple is a module)"
            .into(),
    )
}

impl Pass {
    pub(crate) fn new(shared: &Arc<Shared>, training: bool) -> Self {
        Self { shared: Arc::clone(shared), training, tape: RefCell::default() }
    }

    pub(crate) fn into_tape(self) -> Tape {
        self.tape.into_inner()
    }

    /// Runs `forward` on `module`, a part of the model, as one block.
    ///
    /// The block's gradients are reduced and freed as soon as backward has passed it. If its weights
    /// are sharded, they are gathered for the call and released after it, and backward gathers them
    /// again. With FP8 layers, or on another back end than Flex, backward then also repeats the call,
    /// with the same random numbers.
    ///
    /// `forward` gets `inputs` as tensors. It may capture constants, such as tokens or a mask.
    ///
    /// ```
    /// # use burn::nn::{Linear, LinearConfig};
    /// # use burn::tensor::{Device, Tensor, activation::relu};
    /// # use zeroshard_burn::{Config, Engine, World};
    /// # let config: Config = r#"{"zero_optimization": {"stage": 3}, "optimizer": {"type": "SGD"}}"#.parse()?;
    /// # let device = Device::flex().autodiff();
    /// # let batch = Tensor::<2>::ones([2, 8], &device);
    /// let layers: Vec<Linear> = (0..4).map(|_| LinearConfig::new(8, 8).init(&device)).collect();
    /// let mut engine = Engine::new(layers, &config, &World::from_env()?)?;
    ///
    /// let loss = engine.forward(|layers, pass| {
    ///     let mut x = pass.block(&layers[0], (), move |layer, ()| layer.forward(batch.clone()));
    ///     for layer in &layers[1..] {
    ///         x = pass.block(layer, x, |layer, x| x.clone() + layer.forward(relu(x)));
    ///     }
    ///     x.into_tensor().square().mean()
    /// })?;
    /// engine.backward(loss)?;
    /// assert!(engine.step()?.is_some_and(|report| report.grad_norm > 0.0));
    /// # Ok::<(), zeroshard_burn::Error>(())
    /// ```
    pub fn block<M: Module + 'static, I: Inputs, const D: usize>(
        &self,
        module: &M,
        inputs: I,
        forward: impl Fn(&M, I::Tensors) -> Tensor<D> + 'static,
    ) -> Activation<D> {
        self.run(module, inputs, forward, false)
    }

    /// Like [`block`](Self::block), but backward always repeats the call, so that it keeps no activations.
    pub fn recomputed_block<M: Module + 'static, I: Inputs, const D: usize>(
        &self,
        module: &M,
        inputs: I,
        forward: impl Fn(&M, I::Tensors) -> Tensor<D> + 'static,
    ) -> Activation<D> {
        self.run(module, inputs, forward, true)
    }

    fn run<M: Module + 'static, I: Inputs, const D: usize>(
        &self,
        module: &M,
        inputs: I,
        forward: impl Fn(&M, I::Tensors) -> Tensor<D> + 'static,
        always_recompute: bool,
    ) -> Activation<D> {
        let shared = Arc::clone(&self.shared);
        let mut template = map(module.clone(), &mut Hollow(&shared.indices));
        let entries = survey(&template);
        let mut params = entries.iter().filter_map(|entry| shared.indices.get(&entry.id));
        let is_stuck =
            |&param: &usize| !shared.layout.bucket_of(param).kept && !shared.can_lend(param);
        let recompute = always_recompute || params.any(is_stuck);
        let is_lending = self.training && !recompute;
        let call = move |template: M, tracked: bool| {
            let ((module, scope), mut edges) =
                (Scope::open(&shared, template, tracked, is_lending), Vec::new());
            let output = scope.enter(|| forward(&module, inputs.open(tracked, &mut edges)));
            let graph = Graph {
                output: output.clone().reshape([-1]),
                leaves: scope.take_leaves(),
                inputs: edges,
                // SAFETY: `forward` has returned.
                loans: unsafe { scope.give_back() },
            };
            (output, graph, scope.params_read())
        };
        if !self.training {
            return Activation { value: call(template, false).0, source: None };
        }

        // Every block reseeds, so that a model draws the same random numbers at every stage.
        let device = self.shared.devices[0].clone();
        let seed = draw_seed(&device);
        device.seed(seed);
        let (output, graph, params) = call(template.clone(), !recompute);
        let parents = graph.inputs.iter().map(|edge| Rc::clone(&edge.from)).collect();
        let graph: Box<dyn FnOnce() -> Graph> = if recompute {
            if output.is_tracked() {
                self.shared.fail(captured_tensor());
            }
            if entries.iter().any(|entry| entry.is_buffer) {
                // New running state, so that the repeat doesn't count the batch twice.
                template = template.valid().train();
            }
            Box::new(move || {
                device.seed(seed);
                call(template, true).1
            })
        } else {
            Box::new(move || graph)
        };

        let node =
            Rc::new(Node { params, parents, grad: Cell::new(None), graph: Cell::new(Some(graph)) });
        let value = output.inner();
        let exit = value.clone().autodiff().require_grad();
        let mut tape = self.tape.borrow_mut();
        tape.exits.push(edge(&node, &exit));
        tape.blocks.push(Rc::clone(&node));
        Activation { value, source: Some((node, exit)) }
    }
}

/// A seed from Burn's own generator, so that the user's seed still decides everything.
pub(crate) fn draw_seed(device: &Device) -> u64 {
    let parts =
        Tensor::<1, Int>::random([3], Distribution::Uniform(0.0, f64::from(1 << 21)), device);
    parts.into_data().iter::<i64>().fold(0, |seed, part| seed << 21 ^ part as u64)
}
