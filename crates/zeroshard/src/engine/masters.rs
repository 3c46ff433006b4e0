//! Whole masters, for a state dict or an export. Over torch.distributed they cost one gather.

use std::collections::BTreeMap;

use zeroshard_kernels::Dtype;

use super::Engine;
use crate::checkpoint::cast;
use crate::error::Result;
use crate::store::MASTER;

impl Engine {
    /// Gives `take` the bytes of each of `params` in turn, in `dtype`, unless this rank doesn't
    /// `keep` them. Every rank must call it with the same parameters.
    pub async fn read_masters(
        &self,
        call: &str,
        (params, dtype): (&[usize], Dtype),
        keep: bool,
        mut take: impl FnMut(usize, Vec<u8>),
    ) -> Result<()> {
        self.meet(call, None).await?;
        let by_bucket = self.driver().executor(self.id).gathers_masters();
        let mut ahead = BTreeMap::new();
        for (at, &param) in params.iter().enumerate() {
            if !by_bucket || self.layout.bucket_of(param).cut.is_none() {
                let whole = self.read_whole(param, MASTER).await?;
                let bytes = || cast(whole[..].into(), dtype, &mut Vec::new()).bytes().to_vec();
                ahead.insert(param, keep.then(bytes).unwrap_or_default());
            } else if !ahead.contains_key(&param) {
                let bucket = self.layout.places[param].bucket;
                ahead.extend(self.gather_masters(bucket, &params[at..], dtype, keep).await?);
            }
            ahead.remove(&param).filter(|_| keep).into_iter().for_each(|bytes| take(param, bytes));
        }
        Ok(())
    }

    /// Those of `wanted` that are in `bucket`.
    async fn gather_masters(
        &self,
        bucket: usize,
        wanted: &[usize],
        dtype: Dtype,
        keep: bool,
    ) -> Result<Vec<(usize, Vec<u8>)>> {
        let (layout, rank, size) = (&self.layout, self.world.rank(), dtype.size());
        let members = &layout.buckets[bucket].params;
        let mut shard = None;
        if self.settings().offloads() || members.iter().any(|param| self.written.contains(param)) {
            let shard = shard.insert(vec![0.0; layout.shard_len(bucket, rank)]);
            for &param in members {
                let piece = self.read_piece(param, MASTER).await?;
                shard[layout.piece(param, rank).at..][..piece.len()].copy_from_slice(&piece);
            }
        }
        let shard =
            shard.map(|shard| cast(shard[..].into(), dtype, &mut Vec::new()).bytes().to_vec());
        let joined =
            self.driver().executor(self.id).gather_masters((bucket, dtype), shard, keep).await;
        let whole = |&param: &usize| {
            let (mut bytes, mut start) = (Vec::new(), 0);
            bytes.reserve_exact(if keep { size * layout.params[param].numel() } else { 0 });
            for owner in (0..layout.mesh.shard).filter(|_| keep) {
                let piece = layout.piece(param, owner);
                bytes.extend(
                    &(*joined).as_ref()[size * (start + piece.at)..][..size * piece.range.len()],
                );
                start += layout.shard_len(bucket, owner);
            }
            (param, bytes)
        };
        Ok(members.iter().filter(|param| wanted.contains(param)).map(whole).collect())
    }
}
