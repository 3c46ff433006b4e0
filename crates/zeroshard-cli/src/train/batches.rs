//! Which windows of the text each rank trains on.
//!
//! A window depends only on the seed, the step and its index in the step's global batch. So the
//! number of ranks does not change the data, and there is no loader state to save.

use serde::{Deserialize, Serialize};

use crate::random::Random;

/// The shape of a run's batches.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Batches {
    pub seed: u64,
    pub seq_len: usize,
    /// The sequences in one micro-step, over all ranks.
    pub width: usize,
    /// The micro-steps in one step.
    pub accumulation: usize,
    pub ranks: usize,
}

/// One rank's part of a micro-step.
pub struct MicroBatch<'a> {
    /// Each is `seq_len + 1` tokens: the inputs, and the target of the last one.
    pub windows: Vec<&'a [u32]>,
    /// The factor on this rank's mean loss that makes the mean over ranks the mean over tokens.
    pub weight: f64,
}

impl Batches {
    pub fn tokens_per_step(&self) -> usize {
        self.width * self.accumulation * self.seq_len
    }

    /// `tokens` must be longer than `seq_len`.
    pub fn micro_batch<'a>(
        &self,
        tokens: &'a [u32],
        step: u64,
        micro_step: usize,
        rank: usize,
    ) -> MicroBatch<'a> {
        let border =
            |rank: usize| micro_step * self.width + (rank * self.width).div_ceil(self.ranks);
        let (first, end) = (border(rank), border(rank + 1));
        // A rank with no sequence still runs one, at weight 0, to serve its shards in the same order.
        let windows = (first..end.max(first + 1)).map(|index| {
            let start =
                Random::new([self.seed, step, index as u64]).below(tokens.len() - self.seq_len);
            &tokens[start..=start + self.seq_len]
        });
        MicroBatch {
            windows: windows.collect(),
            weight: ((end - first) * self.ranks) as f64 / self.width as f64,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn starts(tokens: usize, step: u64, [width, accumulation, ranks]: [usize; 3]) -> Vec<u32> {
        let tokens: Vec<u32> = (0..tokens as u32).collect();
        let batches = Batches { seed: 0, seq_len: 8, width, accumulation, ranks };
        let mut starts = Vec::new();
        for micro_step in 0..accumulation {
            for rank in 0..ranks {
                let batch = batches.micro_batch(&tokens, step, micro_step, rank);
                if batch.weight > 0.0 {
                    assert_eq!(batch.weight, (batch.windows.len() * ranks) as f64 / width as f64);
                    starts.extend(batch.windows.iter().map(|window| window[0]));
                }
            }
        }
        starts
    }

    #[test]
    fn a_step_has_the_same_windows_however_it_is_dealt() {
        let whole = starts(10_000, 7, [12, 1, 1]);
        for shape in [[12, 1, 2], [12, 1, 5], [12, 1, 30], [4, 3, 2], [1, 12, 1]] {
            assert_eq!(starts(10_000, 7, shape), whole, "{shape:?}");
        }
        assert_ne!(starts(10_000, 8, [12, 1, 1]), whole);
    }

    #[test]
    fn windows_reach_both_ends_of_the_text() {
        assert_eq!(BTreeSet::from_iter(starts(11, 1, [64, 1, 1])), BTreeSet::from([0, 1, 2]));
    }
}
