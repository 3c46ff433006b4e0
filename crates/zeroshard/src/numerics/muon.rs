//! Muon: which parameters are its own, which rank orthogonalises each matrix, and how.

use std::cmp::Reverse;
use std::ops::Range;

use serde::Serialize;
use zeroshard_kernels::{Hyper, Method, Rule, Scaling};

use crate::layout::Layout;

/// A rank takes about this many elements of matrices at a time, or one matrix if that is larger.
pub(crate) const BATCH: usize = 1 << 25;

/// Whether the config's Muon trains this parameter, as DeepSpeed decides. Adam has the rest.
pub fn is_for_muon(name: &str, dimensions: usize) -> bool {
    let name = name.to_lowercase();
    dimensions >= 2 && !name.contains("embed") && !name.contains("lm_head")
}

/// The rows and columns of each matrix in a parameter. A convolution's filters are one matrix, and other
/// leading dimensions stack several.
pub(crate) fn matrix_shape(shape: &[usize]) -> [usize; 2] {
    match *shape {
        [rows, a, b, c] => [rows, a * b * c],
        [.., rows, columns] => [rows, columns],
        _ => [1, shape.iter().product()],
    }
}

/// One matrix to orthogonalise.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs)]
pub struct Matrix {
    pub param: usize,
    /// Its first element in the parameter.
    pub start: usize,
    pub shape: [usize; 2],
    /// The rank that does it.
    pub worker: usize,
    pub rule: Rule,
    /// A weight becomes `shrink * weight - rate * update`.
    pub shrink: f64,
    pub rate: f64,
}

impl Matrix {
    pub(crate) fn numel(&self) -> usize {
        self.shape[0] * self.shape[1]
    }

    fn cost(&self) -> u128 {
        let short = self.shape[0].min(self.shape[1]) as u128;
        short * (2 * self.numel() as u128 + short * short)
    }
}

/// Deals the matrices of some parameters to all ranks, in batches of even work.
pub(crate) fn deal(
    layout: &Layout,
    params: impl Iterator<Item = (usize, Hyper)>,
) -> Vec<Vec<Matrix>> {
    let mut matrices = Vec::new();
    for (param, Hyper { lr, weight_decay, rule }) in params {
        let (spec, Rule::Muon { adjust_lr_fn, .. }) = (&layout.params[param], rule) else {
            continue;
        };
        let shape = matrix_shape(&spec.shape);
        let [rows, columns] = shape.map(|len| len as f64);
        let factor = match adjust_lr_fn {
            Scaling::Original => (rows / columns).max(1.0).sqrt(),
            Scaling::MatchRmsAdamw => 0.2 * rows.max(columns).sqrt(),
            Scaling::SpectralUnclamped => (rows / columns).sqrt(),
        };
        let (shrink, rate) = (1.0 - lr * weight_decay, lr * factor);
        let starts = (0..spec.numel()).step_by((shape[0] * shape[1]).max(1));
        matrices.extend(starts.map(|start| Matrix {
            param,
            start,
            shape,
            worker: 0,
            rule,
            shrink,
            rate,
        }));
    }
    matrices.sort_by_key(|matrix| (Reverse(matrix.cost()), matrix.param));
    let idle = vec![(0, 0); layout.mesh.size()];
    let (mut batches, mut loads) = (Vec::<Vec<Matrix>>::new(), idle.clone());
    for matrix in matrices {
        let least =
            |loads: &[(u128, usize)]| (0..loads.len()).min_by_key(|&rank| loads[rank]).unwrap_or(0);
        let held = loads[least(&loads)].1;
        if batches.is_empty() || held > 0 && held + matrix.numel() > BATCH {
            batches.push(Vec::new());
            loads.clone_from(&idle);
        }
        let worker = least(&loads);
        loads[worker] = (loads[worker].0 + matrix.cost(), loads[worker].1 + matrix.numel());
        batches
            .last_mut()
            .into_iter()
            .for_each(|batch| batch.push(Matrix { worker, ..matrix.clone() }));
    }
    batches
}

/// The elements of a matrix that one rank owns.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs)]
pub struct Part {
    /// Its place in the batch.
    pub matrix: usize,
    pub in_matrix: Range<usize>,
    pub in_piece: Range<usize>,
}

/// How a batch travels to its workers and back, as one rank sees it. Each list goes by the other rank.
#[derive(Clone, Debug, Serialize)]
pub struct Route {
    /// The batch.
    pub matrices: Vec<Matrix>,
    /// This rank's parts of each worker's matrices. A worker gets them from its own group.
    pub give: Vec<Vec<Part>>,
    /// Each owner's parts of this rank's matrices.
    pub collect: Vec<Vec<Part>>,
    /// Their updates, which go to every owner.
    pub hand_back: Vec<Vec<Part>>,
    /// The updates of this rank's parts, from each worker.
    pub take: Vec<Vec<Part>>,
}

impl Route {
    pub(crate) fn new(layout: &Layout, rank: usize, matrices: Vec<Matrix>) -> Self {
        let [mut give, mut collect, mut hand_back, mut take] =
            std::array::from_fn(|_| vec![Vec::new(); layout.mesh.size()]);
        for (index, matrix @ &Matrix { param, start, worker, .. }) in matrices.iter().enumerate() {
            let part = |owner: usize| {
                let piece = layout.piece(param, owner).range;
                let (from, to) = (piece.start.max(start), piece.end.min(start + matrix.numel()));
                (from < to).then(|| Part {
                    matrix: index,
                    in_matrix: from - start..to - start,
                    in_piece: from - piece.start..to - piece.start,
                })
            };
            let is_source = |owner: usize| match layout.bucket_of(param).cut {
                None => owner == worker,
                Some(_) => layout.mesh.group_of(worker).contains(&owner),
            };
            give[worker].extend(part(rank).filter(|_| is_source(rank)));
            take[worker].extend(part(rank));
            for owner in (0..layout.mesh.size()).filter(|_| worker == rank) {
                collect[owner].extend(part(owner).filter(|_| is_source(owner)));
                hand_back[owner].extend(part(owner));
            }
        }
        Self { matrices, give, collect, hand_back, take }
    }
}

/// Replaces a matrix's `values` by the result of the Newton-Schulz iteration, in fp32.
pub(crate) fn orthogonalize(
    &Matrix { shape: [rows, columns], rule, .. }: &Matrix,
    values: &mut Vec<f32>,
) {
    let Rule::Muon { ns_steps, ns_coefficients, eps, ns_method, .. } = rule else { return };
    let [a, b, c] = ns_coefficients.map(|x| x as f32);
    let norm = values.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt();
    let norm = if ns_method == Method::Torch { norm.max(eps) } else { norm + eps };
    values.iter_mut().for_each(|x| *x = (f64::from(*x) / norm) as f32);
    // The strides of the matrix, or of its transpose if that is the wide one.
    let (n, m) = (rows.min(columns), rows.max(columns));
    let (wide, square) = (if rows > columns { [1, columns] } else { [columns, 1] }, [n, 1]);
    let mut gram = vec![0.0; n * n];
    for _ in 0..ns_steps as usize {
        multiply(
            [n, m, n],
            1.0,
            (values, wide),
            (values, [wide[1], wide[0]]),
            0.0,
            (&mut gram, square),
        );
        let (mut factor, mut next) = (gram.clone(), values.clone());
        multiply([n, n, n], c, (&gram, square), (&gram, square), b, (&mut factor, square));
        multiply([n, n, m], 1.0, (&factor, square), (values, wide), a, (&mut next, wide));
        *values = next;
    }
}

/// `out = alpha * left * right + beta * out`, for dense matrices with these strides.
fn multiply(
    [m, k, n]: [usize; 3],
    alpha: f32,
    (left, l): (&[f32], [usize; 2]),
    (right, r): (&[f32], [usize; 2]),
    beta: f32,
    (out, o): (&mut [f32], [usize; 2]),
) {
    let holds = |len: usize, [rows, columns]: [usize; 2], [down, across]: [usize; 2]| {
        (rows - 1) * down + (columns - 1) * across + 1 == len && rows * columns == len
    };
    assert!(
        holds(left.len(), [m, k], l)
            && holds(right.len(), [k, n], r)
            && holds(out.len(), [m, n], o)
    );
    let [l, r, o] = [l, r, o].map(|strides| strides.map(|stride| stride as isize));
    // SAFETY: the strides were checked to cover each slice exactly, and `out` is borrowed alone.
    unsafe {
        let (left, right, out) = (left.as_ptr(), right.as_ptr(), out.as_mut_ptr());
        matrixmultiply::sgemm(
            m, k, n, alpha, left, l[0], l[1], right, r[0], r[1], beta, out, o[0], o[1],
        );
    }
}
