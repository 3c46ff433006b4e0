//! Operations with a weight matrix.

use std::ops::Range;

use burn::module::Param;
use burn::tensor::{Int, Tensor};

use super::node::{Dense, Matrix, apply};
use crate::weights::Scope;

/// The columns of a product that are transposed at a time, so that they are still in the cache.
const STRIP: usize = 1536;

/// `x` times the transpose of a `[outputs, inputs]` weight, which is how PyTorch stores it.
pub fn linear(x: Tensor<2>, weight: Tensor<2>) -> Tensor<2> {
    assert_eq!(x.dims()[1], weight.dims()[1], "linear: the weight must be [outputs, inputs]");
    apply(
        [x, weight],
        |[x, weight]| {
            let output = product(x.clone().dense().view(), weight.clone().dense().view().t());
            let derivative = move |grad: Matrix, [of_x, of_weight]: [bool; 2]| {
                let grad = grad.dense();
                [
                    of_x.then(|| product(grad.view(), weight.dense().view())),
                    of_weight.then(|| product(grad.view().t(), x.dense().view())),
                ]
            };
            (output, Box::new(derivative))
        },
        |[x, weight]| x.matmul(weight.transpose()),
    )
}

/// The `rows` of a table. Inside an engine's pass, its gradient stays those rows until it is reduced.
pub fn embedding(table: &Param<Tensor<2>>, rows: Tensor<1, Int>) -> Tensor<2> {
    let whole = table.val();
    let scope = Scope::current().filter(|_| whole.is_require_grad());
    match scope.and_then(|scope| Some((*scope.shared.indices.get(&table.id)?, scope))) {
        Some((param, scope)) => {
            let rows = rows.inner();
            scope.track_rows(param, whole.inner().select(0, rows.clone()), rows)
        }
        None => whole.select(0, rows),
    }
}

/// Part of a matrix, or its transpose.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    values: &'a [f32],
    shape: [usize; 2],
    strides: [usize; 2],
}

impl Dense {
    pub(super) fn view(&self) -> View<'_> {
        View::new(self.values(), self.columns)
    }
}

impl<'a> View<'a> {
    pub fn new(values: &'a [f32], columns: usize) -> Self {
        Self { values, shape: [values.len() / columns.max(1), columns], strides: [columns, 1] }
    }

    pub fn t(self) -> Self {
        let swap = |[a, b]: [usize; 2]| [b, a];
        Self { shape: swap(self.shape), strides: swap(self.strides), ..self }
    }

    pub fn part(self, rows: &Range<usize>, columns: &Range<usize>) -> Self {
        assert!(rows.end <= self.shape[0] && columns.end <= self.shape[1]);
        let start = rows.start * self.strides[0] + columns.start * self.strides[1];
        Self { values: &self.values[start..], shape: [rows.len(), columns.len()], ..self }
    }
}

fn product(a: View<'_>, b: View<'_>) -> Matrix {
    let ([rows, _], [_, columns], mut values) = (a.shape, b.shape, Vec::new());
    // The library copies its right operand, slowly if that is a transpose. For few rows it is quicker
    // to have it copy those, and to transpose the result.
    if b.strides[1] == 1 || !(2..=256).contains(&rows) {
        multiply(&mut values, 1.0, a, b, gemm::Parallelism::Rayon(0));
        return Matrix::new(values, rows, columns);
    }
    let mut result = vec![0.0; rows * columns];
    for start in (0..columns).step_by(STRIP) {
        let strip = start..columns.min(start + STRIP);
        let part = b.part(&(0..b.shape[0]), &strip);
        multiply(&mut values, 1.0, part.t(), a.t(), gemm::Parallelism::Rayon(0));
        for (first, some) in strip.step_by(16).zip(values.chunks(16 * rows)) {
            for (row, out) in result.chunks_mut(columns).enumerate() {
                let pairs = out[first..].iter_mut().zip(some.chunks_exact(rows));
                pairs.for_each(|(value, column)| *value = column[row]);
            }
        }
    }
    Matrix::new(result, rows, columns)
}

/// Makes `out` the product of `a` and `b`, times `scale`.
pub(super) fn multiply(
    out: &mut Vec<f32>,
    scale: f32,
    a: View<'_>,
    b: View<'_>,
    threads: gemm::Parallelism,
) {
    let ([rows, depth], columns) = (a.shape, b.shape[1]);
    assert_eq!(depth, b.shape[0]);
    out.clear();
    out.reserve(rows * columns);
    let [[a_down, a_across], [b_down, b_across]] = [a, b].map(|v| v.strides.map(|s| s as isize));
    // SAFETY: a view's shape and strides stay within its values, and `out` has room for the product,
    // all of which is written and none read.
    unsafe {
        #[rustfmt::skip]
        gemm::gemm(
            rows, columns, depth,
            out.as_mut_ptr(), 1, columns as isize, false,
            a.values.as_ptr(), a_across, a_down,
            b.values.as_ptr(), b_across, b_down,
            0.0, scale, false, false, false, threads,
        );
        out.set_len(rows * columns);
    }
}
