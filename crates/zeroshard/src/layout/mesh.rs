//! The ranks as a grid of two axes.

use std::ops::Range;

use crate::config::Settings;
use crate::error::{Error, Result};

/// What a collective costs, which shapes units and shards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fabric {
    /// Little, so a unit that is a large part of the model is cut to save memory.
    Host,
    /// A fixed price each, so a block travels whole.
    Network,
    /// The same between accelerators, whose collectives are slow unless every shard is aligned.
    Accelerators,
}

/// How the ranks are arranged. State is cut over `shard` neighbouring ranks, and `replicate` such
/// groups each hold a copy of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mesh {
    /// The ranks that share one copy of the state.
    pub shard: usize,
    /// The copies.
    pub replicate: usize,
}

impl Mesh {
    /// Stage 0 only replicates, and the others shard over all ranks unless the settings give a size.
    pub fn new(settings: &Settings, ranks: usize) -> Result<Self> {
        let shard = if settings.stage == 0 { 1 } else { settings.shard_size.unwrap_or(ranks) };
        if !ranks.is_multiple_of(shard) {
            return Err(Error::Config(format!(
                "zeroshard.shard_size (or mics_shard_size) is {shard}, which doesn't divide the \
                 {ranks} rank(s); use one of {:?}",
                Self::shard_sizes(ranks)
            )));
        }
        Ok(Self { shard, replicate: ranks / shard })
    }

    /// The sizes that divide `ranks`.
    pub fn shard_sizes(ranks: usize) -> Vec<usize> {
        (1..=ranks).filter(|&size| ranks.is_multiple_of(size)).collect()
    }

    /// The ranks that share a copy of the state with `rank`.
    pub fn group_of(self, rank: usize) -> Range<usize> {
        let first = rank - self.shard_index(rank);
        first..first + self.shard
    }

    /// The number of ranks.
    pub fn size(self) -> usize {
        self.shard * self.replicate
    }

    /// Where `rank` is on the shard axis.
    pub fn shard_index(self, rank: usize) -> usize {
        rank % self.shard
    }
}
