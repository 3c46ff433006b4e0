//! The layout, as one rank needs it. `_bridge/layout.py` explains the fields.

use serde_json::{Value, json};
use zeroshard::config::LayoutKind;
use zeroshard::frontend::Layout;

pub fn describe(layout: &Layout, rank: usize) -> Value {
    let params = layout.places.iter().enumerate().map(|(index, place)| {
        let piece = layout.piece(index, rank);
        json!({
            "index": index, "shape": layout.params[index].shape, "numel": layout.params[index].numel(),
            "bucket": place.bucket, "offset": place.offset, "joined": layout.joined_offset(index),
            "start": piece.range.start, "stop": piece.range.end, "at": piece.at,
            "padded": piece.padded_len, "block": layout.first_block(index, rank),
        })
    });
    let buckets = layout.buckets.iter().enumerate().map(|(index, bucket)| {
        let owners = if bucket.cut == Some(LayoutKind::Whole) { layout.mesh.shard } else { 0 };
        json!({
            "index": index, "dtype": bucket.dtype, "params": bucket.params, "cut": bucket.cut,
            "gather": bucket.gather, "fp8_gather": bucket.fp8_gather,
            "kept": bucket.kept, "frozen": bucket.frozen, "gathered_len": bucket.gathered_len,
            "blocks": bucket.blocks, "shard_len": layout.shard_len(index, rank),
            "shard_lens": (0..owners).map(|owner| layout.shard_len(index, owner)).collect::<Vec<_>>(),
        })
    });
    let group_size = if layout.is_hybrid() { layout.mesh.shard } else { layout.mesh.size() };
    json!({
        "params": Value::from_iter(params), "buckets": Value::from_iter(buckets),
        "gathers": layout.gathers, "group_size": group_size,
    })
}
