//! The layout and a step's scalars, as JSON for the Python side.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use zeroshard::config::LayoutKind;
use zeroshard::frontend::{Engine, Layout, Update};

/// What `rank` needs to know of `layout`. `_plan.py` explains the fields.
pub fn layout(layout: &Layout, rank: usize) -> String {
    let params = layout.places.iter().enumerate().map(|(index, place)| {
        let piece = layout.piece(index, rank);
        json!({
            "index": index, "shape": layout.params[index].shape,
            "bucket": place.bucket, "offset": place.offset, "joined": layout.joined_offset(index),
            "start": piece.range.start, "stop": piece.range.end, "at": piece.at,
            "padded": piece.padded_len,
        })
    });
    let buckets = layout.buckets.iter().enumerate().map(|(index, bucket)| {
        let owners = if bucket.cut == Some(LayoutKind::Whole) { layout.ranks } else { 0 };
        json!({
            "index": index, "dtype": bucket.dtype, "params": bucket.params, "cut": bucket.cut,
            "group": layout.gather_group(index, false),
            "in_fp8": bucket.fp8.then(|| [layout.as_fp8(index), layout.gather_group(index, true)]),
            "kept": bucket.kept, "frozen": bucket.frozen, "gathered_len": bucket.gathered_len,
            "shard_len": layout.shard_len(index, rank),
            "shard_lens": (0..owners).map(|owner| layout.shard_len(index, owner)).collect::<Vec<_>>(),
        })
    });
    json!({"params": params.collect::<Vec<_>>(), "buckets": buckets.collect::<Vec<_>>()})
        .to_string()
}

/// The parameters of `update` in batches that share their scalars.
pub fn batches(engine: &Engine, update: &Update) -> String {
    let mut batches = BTreeMap::new();
    for &param in &update.params {
        if let Some(step) = engine.step_of(update, param) {
            let key = (engine.layout().params[param].group, step.count);
            batches.entry(key).or_insert((step, Vec::new())).1.push(param);
        }
    }
    let batches = batches.into_values().map(|(step, params)| {
        let step_size = step.hyper.step_size(step.count);
        json!({"hyper": step.hyper, "count": step.count, "step_size": step_size, "params": params})
    });
    Value::from_iter(batches).to_string()
}
