//! Operations on each token by itself.

use burn::tensor::activation::{log_softmax, silu};
use burn::tensor::{DType, Int, Tensor, TensorData};

use super::loops::{dot, exp, for_rows, softmax, wide};
use super::node::{Matrix, apply};

/// Divides each row by the root of its mean square plus `eps`, and multiplies it by `weight`.
pub fn rms_norm(x: Tensor<2>, weight: Tensor<1>, eps: f64) -> Tensor<2> {
    let columns = x.dims()[1];
    assert_eq!([columns], weight.dims(), "rms_norm: the weight must be as long as a row");
    apply(
        [x, weight.unsqueeze()],
        |[x, weight]| {
            let (mut output, gains) = (x.clone().dense(), weight.clone().dense());
            let scales = for_rows(
                output.values_mut(),
                columns,
                #[inline(always)]
                |_, row| {
                    let scale = (dot(row, row) / columns as f32 + eps as f32).sqrt().recip();
                    for (value, gain) in row.iter_mut().zip(gains.values()) {
                        *value = *value * scale * gain;
                    }
                    scale
                },
            );
            let derivative = move |grad, _| rms_norm_back(grad, x, weight, &scales).map(Some);
            (output.into_matrix(), Box::new(derivative))
        },
        |[x, weight]| x.clone() * (x.square().mean_dim(1) + eps).sqrt().recip() * weight,
    )
}

fn rms_norm_back(grad: Matrix, x: Matrix, weight: Matrix, scales: &[f32]) -> [Matrix; 2] {
    let (mut grad, x, gains) = (grad.dense(), x.dense(), weight.dense());
    let mut of_gains = vec![0.0; x.columns];
    wide(
        #[inline(always)]
        || {
            let rows = grad.values_mut().chunks_mut(x.columns.max(1)).zip(scales).enumerate();
            for (row, (grad, scale)) in rows {
                let x = x.row(row);
                let sums = of_gains.iter_mut().zip(gains.values());
                for ((grad, x), (sum, gain)) in grad.iter_mut().zip(x).zip(sums) {
                    *sum += *grad * x * scale;
                    *grad *= gain;
                }
                let along = dot(grad, x) * scale * scale / x.len() as f32;
                for (grad, x) in grad.iter_mut().zip(x) {
                    *grad = (*grad - x * along) * scale;
                }
            }
        },
    );
    [grad.into_matrix(), Matrix::new(of_gains, 1, x.columns)]
}

/// `silu(gate) * up`.
pub fn swiglu(gate: Tensor<2>, up: Tensor<2>) -> Tensor<2> {
    #[inline(always)]
    fn sigmoid(x: f32) -> f32 {
        1.0 / (1.0 + exp(-x))
    }
    assert_eq!(gate.dims(), up.dims(), "swiglu: the shapes must be equal");
    let columns = gate.dims()[1];
    apply(
        [gate, up],
        |[gate, up]| {
            let (mut output, gates) = (up.clone().dense(), gate.clone().dense());
            for_rows(
                output.values_mut(),
                columns,
                #[inline(always)]
                |row, ups| {
                    for (up, &gate) in ups.iter_mut().zip(gates.row(row)) {
                        *up *= gate * sigmoid(gate);
                    }
                },
            );
            let derivative = move |grad: Matrix, _| {
                let (grad, mut gates, mut ups) = (grad.dense(), gate.dense(), up.dense());
                wide(
                    #[inline(always)]
                    || {
                        let both = gates.values_mut().iter_mut().zip(ups.values_mut());
                        for ((gate, up), grad) in both.zip(grad.values()) {
                            let open = sigmoid(*gate);
                            let slope = open * (1.0 + *gate * (1.0 - open));
                            (*gate, *up) = (grad * *up * slope, grad * *gate * open);
                        }
                    },
                );
                [Some(gates.into_matrix()), Some(ups.into_matrix())]
            };
            (output.into_matrix(), Box::new(derivative))
        },
        |[gate, up]| silu(gate) * up,
    )
}

/// Rotary positions: turns each head's feature `i` and the one half a head later, as a pair.
///
/// `cos` and `sin` are constants of the shape `[tokens, head_dim / 2]`.
pub fn rotate(x: Tensor<2>, cos: Tensor<2>, sin: Tensor<2>) -> Tensor<2> {
    let ([tokens, columns], half) = (x.dims(), cos.dims()[1]);
    assert!(
        cos.dims() == [tokens, half] && sin.dims() == cos.dims() && columns % (2 * half) == 0,
        "rotate: cos and sin must be [tokens, head_dim / 2]"
    );
    let turn = move |x: Matrix, cos: Matrix, sin: Matrix, sense: f32| {
        let (mut x, cos, sin) = (x.dense(), cos.dense(), sin.dense());
        for_rows(
            x.values_mut(),
            columns,
            #[inline(always)]
            |row, heads| {
                let angles = cos.row(row).iter().zip(sin.row(row));
                for (first, second) in heads.chunks_mut(2 * half).map(|h| h.split_at_mut(half)) {
                    for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(angles.clone()) {
                        (*a, *b) = (*a * cos - *b * sin * sense, *b * cos + *a * sin * sense);
                    }
                }
            },
        );
        x.into_matrix()
    };
    apply(
        [x, cos.detach(), sin.detach()],
        |[x, cos, sin]| {
            let output = turn(x, cos.clone(), sin.clone(), 1.0);
            (output, Box::new(move |grad, _| [Some(turn(grad, cos, sin, -1.0)), None, None]))
        },
        |[x, cos, sin]| {
            let x = x.reshape([tokens, columns / (2 * half), 2 * half]);
            let [a, b] = [0, half].map(|start| x.clone().narrow(2, start, half));
            let [cos, sin] = [cos, sin].map(|table| table.reshape([tokens, 1, half]));
            let first = a.clone() * cos.clone() - b.clone() * sin.clone();
            Tensor::cat(vec![first, b * cos + a * sin], 2).reshape([tokens, columns])
        },
    )
}

/// The mean over rows of the cross-entropy of each row's target, in fp32.
pub fn cross_entropy(logits: Tensor<2>, targets: &[u32]) -> Tensor<1> {
    let [rows, classes] = logits.dims();
    assert!(
        targets.len() == rows && targets.iter().all(|&target| (target as usize) < classes),
        "cross_entropy: each row needs one target, below the number of columns"
    );
    let loss = apply(
        [logits.cast(DType::F32)],
        |[logits]| {
            let mut slopes = logits.dense();
            let losses = for_rows(
                slopes.values_mut(),
                classes,
                #[inline(always)]
                |row, values| {
                    let target = targets[row] as usize;
                    let logit = values[target];
                    let loss = softmax(values) - logit;
                    values[target] -= 1.0;
                    f64::from(loss)
                },
            );
            let derivative = move |grad: Matrix, _| {
                let scale = grad.dense().values()[0] / rows as f32;
                for_rows(
                    slopes.values_mut(),
                    classes,
                    #[inline(always)]
                    |_, values| values.iter_mut().for_each(|value| *value *= scale),
                );
                [Some(slopes.into_matrix())]
            };
            let mean = losses.iter().sum::<f64>() / rows as f64;
            (Matrix::new(vec![mean as f32], 1, 1), Box::new(derivative))
        },
        |[logits]| {
            let targets = TensorData::new(targets.to_vec(), [rows, 1]);
            let targets = Tensor::<2, Int>::from_data(targets, &logits.device());
            -log_softmax(logits, 1).gather(1, targets).mean_dim(0)
        },
    );
    loss.reshape([1])
}
