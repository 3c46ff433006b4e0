//! Makes a computation on host memory and its derivative one node of Burn's graph.

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops};
use burn::backend::flex::FlexTensor;
use burn::backend::{Autodiff, Flex};
use burn::tensor::{DType, Tensor, TensorData};

/// A matrix on the host, of any float dtype and strides.
#[derive(Clone)]
pub(super) struct Matrix(FlexTensor);

/// A matrix of fp32 numbers, row by row.
pub(super) struct Dense {
    tensor: FlexTensor,
    pub rows: usize,
    pub columns: usize,
}

impl Matrix {
    pub fn new(values: Vec<f32>, rows: usize, columns: usize) -> Self {
        Self(FlexTensor::from_data(TensorData::new(values, [rows, columns])))
    }

    pub fn dense(self) -> Dense {
        let (mut tensor, shape) =
            (self.cast(DType::F32), |t: &FlexTensor| t.layout().shape().dims());
        if tensor.layout().contiguous_offsets().is_none() {
            tensor = tensor.to_contiguous();
        }
        let [rows, columns] = shape(&tensor);
        Dense { tensor, rows, columns }
    }

    fn cast(self, dtype: DType) -> FlexTensor {
        let tensor = Tensor::<2>::from_primitive::<Flex>(self.0).cast(dtype);
        tensor.try_into_primitive::<Flex>().expect("a cast stays on its back end")
    }
}

impl Dense {
    pub fn values(&self) -> &[f32] {
        self.tensor.as_slice().unwrap_or_default()
    }

    /// They are copied first if another tensor shares them.
    pub fn values_mut(&mut self) -> &mut [f32] {
        let start = self.tensor.layout().start_offset();
        &mut self.tensor.storage_mut()[start..start + self.rows * self.columns]
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.values()[row * self.columns..][..self.columns]
    }

    pub fn into_matrix(self) -> Matrix {
        Matrix(self.tensor)
    }
}

/// From the output's gradient and which inputs need theirs, gives at least those.
pub(super) type Derivative<const N: usize> =
    Box<dyn FnOnce(Matrix, [bool; N]) -> [Option<Matrix>; N] + Send>;

/// Runs `fused` on the Flex back end, and `plain` on any other. The result has the first input's dtype.
pub(super) fn apply<const N: usize>(
    inputs: [Tensor<2>; N],
    fused: impl FnOnce([Matrix; N]) -> (Matrix, Derivative<N>),
    plain: impl FnOnce([Tensor<2>; N]) -> Tensor<2>,
) -> Tensor<2> {
    let (dtypes, has_graph) =
        (inputs.each_ref().map(Tensor::dtype), inputs.iter().any(Tensor::is_autodiff));
    let values = all(inputs.clone().map(|input| input.inner().try_into_primitive::<Flex>().ok()));
    let nodes = inputs.clone().map(|input| {
        let primitive = has_graph.then(|| input.autodiff().try_into_primitive::<Autodiff<Flex>>());
        Some(primitive?.ok()?.node())
    });
    let nodes = all(nodes);
    // Burn's gradient checkpointing is another back end too.
    let Some(values) = values.filter(|_| nodes.is_some() == has_graph) else {
        return plain(inputs.map(|input| input.cast(DType::F32))).cast(dtypes[0]);
    };
    drop(inputs);
    let (output, derivative) = fused(values.map(Matrix));
    let output = output.cast(dtypes[0]);
    let Some(nodes) = nodes else { return Tensor::from_primitive::<Flex>(output) };
    let node = Fused { derivative, dtypes }.prepare::<NoCheckpointing>(nodes);
    Tensor::from_primitive::<Autodiff<Flex>>(node.compute_bound().stateless(output))
}

fn all<T, const N: usize>(options: [Option<T>; N]) -> Option<[T; N]> {
    Vec::from_iter(options.into_iter().flatten()).try_into().ok()
}

struct Fused<const N: usize> {
    derivative: Derivative<N>,
    dtypes: [DType; N],
}

impl<const N: usize> std::fmt::Debug for Fused<N> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Fused")
    }
}

impl<const N: usize> Backward<Flex, N> for Fused<N> {
    type State = ();

    fn backward(self, ops: Ops<(), N>, grads: &mut Gradients, _: &mut Checkpointer) {
        let needs = ops.parents.each_ref().map(Option::is_some);
        let own = (self.derivative)(Matrix(grads.consume::<Flex>(&ops.node)), needs);
        for ((parent, grad), dtype) in ops.parents.into_iter().zip(own).zip(self.dtypes) {
            if let (Some(parent), Some(grad)) = (parent, grad) {
                grads.register::<Flex>(parent.id, grad.cast(dtype));
            }
        }
    }
}
