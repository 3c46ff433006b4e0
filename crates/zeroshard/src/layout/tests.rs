//! What every layout must satisfy, for random models, settings and world sizes.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;
use crate::config::Config;

fn params() -> impl Strategy<Value = Vec<Param>> {
    let shape = prop::collection::vec(prop_oneof![0..4usize, 0..40usize], 0..3);
    let dtype = select(&[Dtype::F32, Dtype::Bf16, Dtype::F16][..]);
    let rare = || prop::bool::weighted(0.2);
    prop::collection::vec((0..4usize, shape, dtype, rare(), rare()), 0..24).prop_map(|params| {
        let param = |(index, (layer, shape, dtype, frozen, persistent))| {
            let name = format!("layers.{layer}.fc.{index}");
            Param { name, shape, dtype, group: Some(0), frozen, persistent, ..Param::default() }
        };
        params.into_iter().enumerate().map(param).collect()
    })
}

fn settings() -> impl Strategy<Value = Settings> {
    let layout = select(&[LayoutKind::Flat, LayoutKind::Tensor, LayoutKind::Whole][..]);
    let limit = |most: usize| prop_oneof![1 => Just(0), 3 => 0..most, 1 => Just(usize::MAX)];
    let defaults = Config::default().settings().clone();
    (0..=3u8, layout, any::<bool>(), limit(600), limit(60), limit(200)).prop_map(
        move |(stage, layout, pack, bucket_size, each, all)| Settings {
            stage,
            layout,
            pack,
            bucket_size,
            param_persistence_threshold: each,
            model_persistence_threshold: all,
            ..defaults.clone()
        },
    )
}

fn layouts() -> impl Strategy<Value = (Layout, Settings)> {
    layouts_over(select(&[Fabric::Host, Fabric::Network, Fabric::Accelerators][..]))
}

fn layouts_over(
    fabric: impl Strategy<Value = Fabric>,
) -> impl Strategy<Value = (Layout, Settings)> {
    (params(), settings(), 1..=9usize, 1..=2usize, fabric).prop_map(
        |(params, settings, shard, replicate, fabric)| {
            (Layout::new(params, &settings, Mesh { shard, replicate }, fabric), settings)
        },
    )
}

fn pieces(layout: &Layout, param: usize) -> Vec<Piece> {
    (0..layout.mesh.shard).map(|rank| layout.piece(param, rank)).collect()
}

/// Whether `ranges` lie within `len` and share no element.
fn are_apart(ranges: impl Iterator<Item = Range<usize>>, len: usize) -> bool {
    let mut ranges: Vec<_> = ranges.filter(|range| !range.is_empty()).collect();
    ranges.sort_by_key(|range| range.start);
    ranges.push(len..len);
    ranges.is_sorted_by(|a, b| a.end <= b.start)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 400,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn pieces_tile_each_parameter_once_in_rank_order((layout, _) in layouts()) {
        for (index, param) in layout.params.iter().enumerate() {
            let mut end = 0;
            for (rank, Piece { range, .. }) in pieces(&layout, index).into_iter().enumerate() {
                if !layout.counts(index, rank) {
                    prop_assert_eq!(range, 0..param.numel());
                } else if !range.is_empty() {
                    prop_assert_eq!(range.start, std::mem::replace(&mut end, range.end));
                }
            }
            prop_assert_eq!(end, param.numel());
        }
    }

    #[test]
    fn replicas_own_the_same_pieces_and_count_once((layout, _) in layouts()) {
        for (index, param) in layout.params.iter().enumerate() {
            let ranks = 0..layout.mesh.size();
            let counted = ranks.clone().filter(|&rank| layout.counts(index, rank));
            let numel: usize = counted.map(|rank| layout.piece(index, rank).range.len()).sum();
            prop_assert_eq!(numel, param.numel());
            for rank in ranks.skip(layout.mesh.shard) {
                prop_assert_eq!(layout.piece(index, rank), layout.piece(index, rank - layout.mesh.shard));
            }
        }
    }

    #[test]
    fn pieces_fit_their_shard_and_never_overlap((layout, _) in layouts()) {
        for (index, bucket) in layout.buckets.iter().enumerate() {
            let lens = (0..layout.mesh.shard).map(|rank| layout.shard_len(index, rank));
            prop_assert_eq!(lens.clone().max(), Some(bucket.shard_len));
            for (rank, len) in lens.enumerate() {
                let pieces = bucket.params.iter().map(|&param| layout.piece(param, rank));
                // An empty piece is sliced out of the shard too.
                prop_assert!(pieces.clone().all(|p| p.range.len() <= p.padded_len && p.at <= len));
                prop_assert!(are_apart(pieces.map(|p| p.at..p.at + p.padded_len), len));
            }
        }
    }

    #[test]
    fn buckets_hold_each_parameter_once_and_aligned((layout, settings) in layouts()) {
        let mut all: Vec<_> = layout.buckets.iter().flat_map(|b| b.params.clone()).collect();
        all.sort();
        prop_assert_eq!(all, Vec::from_iter(0..layout.params.len()));
        for (index, bucket) in layout.buckets.iter().enumerate() {
            let members = bucket.params.iter().map(|&p| (&layout.params[p], layout.places[p]));
            let unit = layout.places[bucket.params[0]].unit;
            for (param, place) in members.clone() {
                prop_assert_eq!((place.bucket, place.unit), (index, unit));
                prop_assert_eq!((param.dtype, param.frozen), (bucket.dtype, bucket.frozen));
                prop_assert_eq!(place.offset * param.dtype.size() % ALIGN, 0);
            }
            let ranges = members.map(|(param, place)| place.offset..place.offset + param.numel());
            prop_assert!(are_apart(ranges.clone(), bucket.gathered_len));
            if settings.layout == LayoutKind::Tensor && bucket.params.len() > 1 {
                let numel: usize = ranges.map(|range| range.len()).sum();
                let most = if settings.pack { settings.bucket_size } else { 0 };
                prop_assert!(numel <= most);
            }
        }
    }

    #[test]
    fn the_stage_and_the_thresholds_say_what_stays_whole((layout, settings) in layouts()) {
        let mut left = settings.model_persistence_threshold;
        for (index, param) in layout.params.iter().enumerate() {
            let small = param.numel() <= settings.param_persistence_threshold.min(left);
            left -= if small { param.numel() } else { 0 };
            let expected = match settings.stage {
                0 => (None, true),
                3 if small || param.persistent => (None, true),
                stage => (Some(settings.layout), stage < 3),
            };
            prop_assert_eq!((layout.bucket_of(index).cut, layout.bucket_of(index).kept), expected);
        }
    }

    #[test]
    fn between_accelerators_shards_are_aligned_and_join_into_the_gathered_buffer(
        (layout, _) in layouts_over(Just(Fabric::Accelerators))
    ) {
        for bucket in layout.buckets.iter().filter(|b| b.cut == Some(LayoutKind::Flat)) {
            prop_assert_eq!(bucket.shard_len % SHARD_ALIGN, 0);
            for &param in &bucket.params {
                for (rank, piece) in pieces(&layout, param).into_iter().enumerate() {
                    let gathered = layout.places[param].offset + piece.range.start;
                    prop_assert!(piece.range.is_empty() || rank * bucket.shard_len + piece.at == gathered);
                }
            }
        }
    }

    #[test]
    fn flat_cuts_a_bucket_evenly((layout, _) in layouts_over(Just(Fabric::Host))) {
        for bucket in layout.buckets.iter().filter(|b| b.cut == Some(LayoutKind::Flat)) {
            let mut start = 0;
            for &param in &bucket.params {
                for (rank, piece) in pieces(&layout, param).into_iter().enumerate() {
                    let position = rank * bucket.shard_len + piece.at;
                    prop_assert!(piece.range.is_empty() || position == start + piece.range.start);
                }
                start += layout.params[param].numel();
            }
            prop_assert_eq!(bucket.shard_len, start.div_ceil(layout.mesh.shard));
        }
    }

    #[test]
    fn tensor_cuts_each_parameter_into_equal_padded_pieces((layout, _) in layouts()) {
        for (index, param) in layout.params.iter().enumerate() {
            if layout.bucket_of(index).cut == Some(LayoutKind::Tensor) {
                let len = param.numel().div_ceil(layout.mesh.shard);
                for (rank, piece) in pieces(&layout, index).into_iter().enumerate() {
                    prop_assert_eq!(piece.padded_len, len);
                    prop_assert_eq!(piece.range.start, param.numel().min(rank * len));
                }
            }
        }
    }

    #[test]
    fn whole_gives_each_parameter_to_the_least_loaded_rank((layout, _) in layouts()) {
        let mut loads = [vec![0; layout.mesh.shard], vec![0; layout.mesh.shard]];
        for (index, param) in layout.params.iter().enumerate() {
            if layout.bucket_of(index).cut == Some(LayoutKind::Whole) {
                let loads = &mut loads[usize::from(param.frozen)];
                let least = (0..layout.mesh.shard).min_by_key(|&rank| (loads[rank], rank)).unwrap();
                prop_assert_eq!(layout.piece(index, least).range, 0..param.numel());
                loads[least] += param.numel();
            }
        }
    }
}
