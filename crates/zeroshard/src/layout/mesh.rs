//! The ranks as a grid of two axes.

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
    /// The mesh of a ZeRO stage: stage 0 only replicates, and the others only shard.
    pub fn of_stage(stage: u8, ranks: usize) -> Self {
        let shard = if stage == 0 { 1 } else { ranks };
        Self { shard, replicate: ranks / shard }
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
