//! Which windows or rows each rank trains on.
//!
//! Each depends only on the seed, the step and its index in the step's global batch. So the number of
//! ranks does not change the data, and there is no loader state to save.

use serde::{Deserialize, Serialize};

use super::data::{Data, targets};
use crate::random::Random;

/// The shape of a run's batches.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Batches {
    pub seed: u64,
    pub seq_len: usize,
    /// The sequences in one step, over all ranks.
    pub sequences: usize,
    /// The micro-steps in one step.
    pub accumulation: usize,
    pub ranks: usize,
}

/// Draws the steps' sequences.
pub struct Dealer<'a> {
    batches: Batches,
    data: Data<'a>,
    /// An epoch, and the order of its rows.
    order: Option<(u64, Vec<usize>)>,
}

impl<'a> Dealer<'a> {
    /// A text must be longer than `seq_len`.
    pub fn new(batches: Batches, data: Data<'a>) -> Self {
        Self { batches, data, order: None }
    }

    /// The global batch of a step, which counts from 1. A window has the target of its last token too.
    pub fn draw(&mut self, step: u64) -> Vec<&'a [u32]> {
        let (Batches { seed, seq_len, sequences, .. }, data) = (self.batches, self.data);
        let one = |index: u64| {
            let Some(rows) = data.rows() else {
                let start = Random::new([seed, step, index]).below(data.tokens.len() - seq_len);
                return &data.tokens[start..=start + seq_len];
            };
            let place = (step - 1) * sequences as u64 + index;
            let epoch = place / rows as u64;
            self.order.take_if(|(known, _)| *known != epoch);
            let (_, order) =
                self.order.get_or_insert_with(|| (epoch, shuffled(rows, [seed, epoch])));
            data.row(order[(place % rows as u64) as usize])
        };
        (0..sequences as u64).map(one).collect()
    }
}

fn shuffled(len: usize, key: [u64; 2]) -> Vec<usize> {
    let (mut order, mut random) = (Vec::from_iter(0..len), Random::new(key));
    (1..len).for_each(|at| order.swap(at, random.below(at + 1)));
    order
}

impl Batches {
    /// The most sequences that a rank runs at once.
    pub fn width(&self) -> usize {
        self.sequences.div_ceil(self.accumulation.saturating_mul(self.ranks))
    }

    /// One rank's part of a micro-step, and the factor on its mean loss that makes the step's mean one
    /// over all targets.
    pub fn deal<'a, 'b>(
        &self,
        batch: &'b [&'a [u32]],
        micro_step: usize,
        rank: usize,
    ) -> (&'b [&'a [u32]], f64) {
        let (slots, slot) = (self.accumulation * self.ranks, micro_step * self.ranks + rank);
        let [first, end] = [slot, slot + 1].map(|slot| (slot * batch.len()).div_ceil(slots));
        let count = |pieces: &[&[u32]]| pieces.iter().map(|piece| targets(piece)).sum::<usize>();
        let weight = (count(&batch[first..end]) * slots) as f64 / count(batch) as f64;
        // A rank with no sequence still runs one, at weight 0, to serve its shards in the same order.
        (if first < end { &batch[first..end] } else { &batch[..1] }, weight)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn starts(data: Data<'_>, step: u64, [sequences, accumulation, ranks]: [usize; 3]) -> Vec<u32> {
        let batches = Batches { seed: 0, seq_len: 8, sequences, accumulation, ranks };
        let (batch, slots) = (Dealer::new(batches, data).draw(step), accumulation * ranks);
        let dealt = (0..slots).map(|slot| batches.deal(&batch, slot / ranks, slot % ranks));
        assert!((dealt.clone().map(|(_, weight)| weight).sum::<f64>() - slots as f64).abs() < 1e-9);
        let dealt = dealt.filter(|(_, weight)| *weight > 0.0);
        dealt.flat_map(|(own, _)| own.iter().map(|piece| piece[0])).collect()
    }

    #[test]
    fn a_step_has_the_same_sequences_however_it_is_dealt() {
        let tokens = Vec::from_iter(0..10_000);
        for data in [Data::new(&tokens, &[]), Data::new(&tokens, &[2, 9, 20, 24, 99])] {
            let whole = starts(data, 7, [12, 1, 1]);
            for shape in [[12, 1, 2], [12, 1, 5], [12, 1, 30], [12, 3, 2], [12, 5, 2], [12, 12, 1]]
            {
                assert_eq!(starts(data, 7, shape), whole, "{shape:?}");
            }
            assert_ne!(starts(data, 8, [12, 1, 1]), whole);
        }
    }

    #[test]
    fn windows_reach_both_ends_of_the_text() {
        let found = starts(Data::new(&Vec::from_iter(0..11), &[]), 1, [64, 1, 1]);
        assert_eq!(BTreeSet::from_iter(found), BTreeSet::from([0, 1, 2]));
    }

    #[test]
    fn an_epoch_has_each_row_once_in_an_order_of_its_own() {
        let (tokens, ends) = (Vec::from_iter(0..20), Vec::from_iter((2..=20).step_by(2)));
        let steps = (1..=5).flat_map(|step| starts(Data::new(&tokens, &ends), step, [4, 1, 2]));
        let all = Vec::from_iter(steps);
        assert!(all.chunks(10).all(|epoch| BTreeSet::from_iter(epoch).len() == 10));
        assert_ne!(all[..10], all[10..]);
    }
}
