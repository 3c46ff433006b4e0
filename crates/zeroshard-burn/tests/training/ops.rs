//! The fused operations, against the same ones made of Burn's own.

use burn::module::{Module, Param};
use burn::tensor::{DType, Device, Int, Tensor};
use zeroshard_burn::{Pass, ops};

use crate::harness::*;

/// The output and each input's gradient. Burn's gradient checkpointing takes the plain path.
fn results<const N: usize>(
    device: &Device,
    dtype: DType,
    shapes: [[usize; 2]; N],
    op: &impl Fn([Tensor<2>; N]) -> Tensor<2>,
) -> Vec<Vec<f32>> {
    let make = |shape, seed| {
        Tensor::<2>::from_data((noise(shape, seed, DType::F32) * 2).into_data(), (device, dtype))
    };
    let inputs: [_; N] = std::array::from_fn(|nth| make(shapes[nth], nth).require_grad());
    let output = op(inputs.clone());
    let grads = (output.clone() * make(output.dims(), 9).cast(output.dtype())).sum().backward();
    let all = inputs.iter().filter_map(|input| input.grad(&grads)).chain([output.inner()]);
    all.map(|tensor| tensor.into_data().iter().collect()).collect()
}

#[track_caller]
fn check<const N: usize>(shapes: [[usize; 2]; N], op: impl Fn([Tensor<2>; N]) -> Tensor<2>) {
    for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::BF16, 1e-2)] {
        let [fused, plain] = [device(), device().gradient_checkpointing()]
            .map(|device| results(&device, dtype, shapes, &op));
        assert!(fused.len() == plain.len() && fused.len() > 1);
        for (got, want) in fused.iter().zip(&plain) {
            let (error, size) = (distance(got, want), distance(want, &vec![0.0; want.len()]));
            assert!(size > 0.0 && error <= tolerance * size, "{dtype:?}: {error} of {size}");
        }
    }
}

#[test]
fn operations_on_rows() {
    for [rows, columns] in [[1, 6], [7, 18], [300, 150]] {
        let (shape, half) = ([rows, columns], [rows, 3]);
        check([shape, [1603, columns]], |[x, weight]| ops::linear(x, weight));
        check([[columns, rows], [5, columns]], |[x, weight]| ops::linear(x.transpose(), weight));
        check([shape, [1, columns]], |[x, gain]| ops::rms_norm(x, gain.reshape([-1]), 0.1));
        check([shape, shape], |[gate, up]| ops::swiglu(gate * 4, up));
        check([shape, half, half], |[x, cos, sin]| ops::rotate(x, cos, sin));
        let targets = Vec::from_iter((0..rows).map(|row| (row * 7 % columns) as u32));
        check([shape], |[logits]| ops::cross_entropy(logits * 4, &targets).unsqueeze());
    }
}

#[test]
fn attention_over_packed_sequences_a_window_and_a_past() {
    type FirstKey = fn(usize) -> usize;
    let cases: [(usize, usize, FirstKey); 4] = [
        (5, 5, |_| 0),
        (150, 150, |query| query / 70 * 70),
        (130, 140, |query| query.saturating_sub(3)),
        (1, 9, |_| 2),
    ];
    for (queries, keys, first) in cases {
        let first = Vec::from_iter((0..queries).map(first));
        for (heads, key_heads) in [(1, 1), (6, 2)] {
            let shapes = [[queries, 4 * heads], [keys, 4 * key_heads], [keys, 4 * key_heads]];
            check(shapes, |[q, k, v]| ops::attention(q, k, v, 4, &first));
        }
    }
}

/// A table that is also the head on even batches.
#[derive(Module, Debug)]
struct Tied {
    table: Param<Tensor<2>>,
}

impl Tied {
    fn head(&self, x: Tensor<2>, batch: usize) -> Tensor<1> {
        mse(if batch.is_multiple_of(2) { ops::linear(x, self.table.val()) } else { x }, batch)
    }
}

fn rows(batch: usize) -> Tensor<1, Int> {
    Tensor::from_ints([2, batch as i32 % 9, 2, 7], &device())
}

impl Case for Tied {
    fn build(device: &Device) -> Self {
        Self { table: Param::from_tensor(Tensor::zeros([9, 4], device)) }
    }

    fn loss(&self, batch: usize, _: DType) -> Tensor<1> {
        self.head(self.table.val().select(0, rows(batch)), batch)
    }

    fn sharded_loss(&self, pass: &Pass, batch: usize, _: DType) -> Tensor<1> {
        let x = pass.block(self, (), move |model, ()| ops::embedding(&model.table, rows(batch)));
        pass.block(self, x, move |model, x| model.head(x, batch)).into_tensor()
    }
}

#[test]
fn an_embeddings_rows_add_to_its_whole_gradient() {
    let twin = twin::<Tied>(adamw(), 2, 2);
    for stage in [1, 3] {
        on_ranks(2, |world| {
            let mut engine = engine::<Tied>(&config(stage, "flat", ADAMW, ""), world);
            [0, 2]
                .into_iter()
                .for_each(|at| drop(step(&mut engine, world, at..at + 2, DType::F32)));
            assert_follows(&weights(&engine), &twin[2], &twin[0], 1e-4);
        });
    }
}
