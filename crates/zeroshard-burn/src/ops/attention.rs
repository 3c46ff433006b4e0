//! Causal grouped-query attention, a few queries at a time, so that no matrix of scores is kept.

use std::ops::Range;

use burn::tensor::{Tensor, TensorData, activation};
use gemm::Parallelism::None as Alone;
use rayon::prelude::*;

use super::loops::{dot, softmax, wide};
use super::node::{Dense, Matrix, apply};
use super::products::{View, multiply};

/// The queries whose scores are computed together.
const TILE: usize = 64;

/// Scaled dot-product attention of `[tokens, heads * head_dim]` matrices. Keys and values may have fewer
/// heads than the queries, and more tokens, which come before them.
///
/// Query `i` sees the keys from `first_keys[i]` up to its own token. That separates sequences which lie
/// end to end, and makes a sliding window.
pub fn attention(
    queries: Tensor<2>,
    keys: Tensor<2>,
    values: Tensor<2>,
    head_dim: usize,
    first_keys: &[usize],
) -> Tensor<2> {
    let ([tokens, width], [known, key_width]) = (queries.dims(), keys.dims());
    assert!(
        values.dims() == keys.dims() && key_width % head_dim == 0 && width % key_width == 0,
        "attention: keys and values must have one shape, whose heads divide those of the queries"
    );
    let own = known.saturating_sub(tokens)..known;
    let seen = Vec::from_iter(first_keys.iter().zip(own).map(|(&first, own)| first..own + 1));
    assert!(
        seen.len() == tokens && first_keys.len() == tokens && !seen.iter().any(Range::is_empty),
        "attention: each query needs a first key, at or before its own"
    );
    let plan = Plan { seen, head_dim, key_heads: key_width / head_dim, group: width / key_width };
    apply(
        [queries, keys, values],
        |inputs| {
            let (plan, dense) = (plan.clone(), inputs.clone().map(Matrix::dense));
            let [output] = plan.by_key_heads(|head| plan.forward(head, &dense));
            let derivative = move |grad: Matrix, _| {
                let (grad, dense) = (grad.dense(), inputs.map(Matrix::dense));
                plan.by_key_heads(|head| plan.backward(head, &dense, &grad)).map(Some)
            };
            (output, Box::new(derivative))
        },
        |inputs| plan.plain(inputs),
    )
}

#[derive(Clone)]
struct Plan {
    /// The keys of each query.
    seen: Vec<Range<usize>>,
    head_dim: usize,
    key_heads: usize,
    /// The query heads of one key head.
    group: usize,
}

/// Some queries of one head, and all keys that any of them sees.
struct Tile {
    queries: Range<usize>,
    keys: Range<usize>,
    /// The head's features among those of all query heads, and of all key heads.
    features: [Range<usize>; 2],
    /// Its place in its group.
    member: usize,
}

/// A matrix's columns for one key head.
struct Strip {
    values: Vec<f32>,
    columns: usize,
}

impl Strip {
    fn zeros(rows: usize, columns: usize) -> Self {
        Self { values: vec![0.0; rows * columns], columns }
    }

    /// Adds `part` to the `nth` head of some rows.
    fn add(&mut self, rows: &Range<usize>, nth: usize, part: &[f32]) {
        let (head_dim, own) =
            (part.len() / rows.len(), &mut self.values[rows.start * self.columns..]);
        for (row, part) in own.chunks_mut(self.columns).zip(part.chunks(head_dim)) {
            row[nth * head_dim..].iter_mut().zip(part).for_each(|(sum, value)| *sum += value);
        }
    }
}

impl Plan {
    fn scale(&self) -> f32 {
        (self.head_dim as f32).sqrt().recip()
    }

    fn by_key_heads<const N: usize>(
        &self,
        work: impl Fn(usize) -> [Strip; N] + Sync,
    ) -> [Matrix; N] {
        let strips: Vec<_> = match rayon::current_num_threads() {
            1 => (0..self.key_heads).map(&work).collect(),
            _ => (0..self.key_heads).into_par_iter().map(&work).collect(),
        };
        std::array::from_fn(|nth| {
            let Strip { values, columns } = &strips[0][nth];
            let (rows, mut whole) =
                (values.len() / columns, Vec::with_capacity(values.len() * strips.len()));
            for (row, own) in (0..rows).flat_map(|row| strips.iter().map(move |own| (row, own))) {
                whole.extend_from_slice(&own[nth].values[row * columns..][..*columns]);
            }
            Matrix::new(whole, rows, columns * strips.len())
        })
    }

    fn tiles(&self, key_head: usize) -> impl Iterator<Item = Tile> {
        let features = |head: usize| head * self.head_dim..(head + 1) * self.head_dim;
        self.seen.chunks(TILE).enumerate().flat_map(move |(nth, seen)| {
            let first = seen.iter().map(|keys| keys.start).min().unwrap_or(0);
            (0..self.group).map(move |member| Tile {
                queries: nth * TILE..nth * TILE + seen.len(),
                keys: first..seen[seen.len() - 1].end,
                features: [key_head * self.group + member, key_head].map(features),
                member,
            })
        })
    }

    /// The tile's part of the queries, keys and values, with its probabilities in `weights`.
    fn weigh<'a>(
        &self,
        tile: &Tile,
        inputs: &'a [Dense; 3],
        weights: &mut Vec<f32>,
    ) -> [View<'a>; 3] {
        let queries = inputs[0].view().part(&tile.queries, &tile.features[0]);
        let [keys, values] =
            [1, 2].map(|nth| inputs[nth].view().part(&tile.keys, &tile.features[1]));
        multiply(weights, self.scale(), queries, keys.t(), Alone);
        wide(
            #[inline(always)]
            || {
                let rows = weights.chunks_mut(tile.keys.len());
                for (row, seen) in rows.zip(&self.seen[tile.queries.clone()]) {
                    row[..seen.start - tile.keys.start].fill(f32::NEG_INFINITY);
                    row[seen.end - tile.keys.start..].fill(f32::NEG_INFINITY);
                    softmax(row);
                }
            },
        );
        [queries, keys, values]
    }

    fn forward(&self, key_head: usize, inputs: &[Dense; 3]) -> [Strip; 1] {
        let mut output = Strip::zeros(self.seen.len(), self.group * self.head_dim);
        let (mut weights, mut part) = (Vec::new(), Vec::new());
        for tile in self.tiles(key_head) {
            let [_, _, values] = self.weigh(&tile, inputs, &mut weights);
            multiply(&mut part, 1.0, View::new(&weights, tile.keys.len()), values, Alone);
            output.add(&tile.queries, tile.member, &part);
        }
        [output]
    }

    fn backward(&self, key_head: usize, inputs: &[Dense; 3], grad: &Dense) -> [Strip; 3] {
        let mut of_queries = Strip::zeros(self.seen.len(), self.group * self.head_dim);
        let [mut of_keys, mut of_values] =
            [(); 2].map(|()| Strip::zeros(inputs[1].rows, self.head_dim));
        let [mut weights, mut of_scores, mut part] = Default::default();
        for tile in self.tiles(key_head) {
            let [queries, keys, values] = self.weigh(&tile, inputs, &mut weights);
            let (grad, len) = (grad.view().part(&tile.queries, &tile.features[0]), tile.keys.len());
            multiply(&mut part, 1.0, View::new(&weights, len).t(), grad, Alone);
            of_values.add(&tile.keys, 0, &part);
            multiply(&mut of_scores, self.scale(), grad, values.t(), Alone);
            wide(
                #[inline(always)]
                || {
                    for (row, weights) in of_scores.chunks_mut(len).zip(weights.chunks(len)) {
                        let mean = dot(row, weights);
                        for (value, weight) in row.iter_mut().zip(weights) {
                            *value = (*value - mean) * weight;
                        }
                    }
                },
            );
            multiply(&mut part, 1.0, View::new(&of_scores, len), keys, Alone);
            of_queries.add(&tile.queries, tile.member, &part);
            multiply(&mut part, 1.0, View::new(&of_scores, len).t(), queries, Alone);
            of_keys.add(&tile.keys, 0, &part);
        }
        [of_queries, of_keys, of_values]
    }

    fn plain(&self, [queries, keys, values]: [Tensor<2>; 3]) -> Tensor<2> {
        let (shape, known, device) = (queries.dims(), keys.dims()[0], queries.device());
        let hide = |seen: &Range<usize>, key| if seen.contains(&key) { 0.0 } else { f32::MIN };
        let mask = self.seen.iter().flat_map(|seen| (0..known).map(move |key| hide(seen, key)));
        let mask = TensorData::new(mask.collect(), [1, 1, shape[0], known]);
        let split = |x: Tensor<2>, group: usize| {
            let tokens = x.dims()[0];
            x.reshape([tokens, self.key_heads, group, self.head_dim]).permute([1, 2, 0, 3])
        };
        let scores = split(queries, self.group).matmul(split(keys, 1).transpose()) * self.scale();
        let weights = activation::softmax(scores + Tensor::from_data(mask, &device), 3);
        weights.matmul(split(values, 1)).permute([2, 0, 1, 3]).reshape(shape)
    }
}
