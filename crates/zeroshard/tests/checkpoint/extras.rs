//! What front ends add to a checkpoint comes back as it went in.

use std::collections::BTreeMap;

use serde_json::json;
use tempfile::tempdir;
use zeroshard::checkpoint::{Expected, Extras, Key, ParamState, TensorType};
use zeroshard::frontend::{Engine, FutureExt};
use zeroshard::{LoadOptions, SaveOptions};

use crate::harness::*;

/// One of everything but optimizer state, for [`mlp`] with `head.weight` tied to `0.weight`.
pub fn extras(rank: usize) -> Extras<'static> {
    let key = |name: &str, target: &str| Key { name: name.into(), target: target.into() };
    let names = mlp().into_iter().map(|spec| spec.0).chain(["mean".into(), "seen".into()]);
    let keys = names.map(|name| key(&name, &name)).chain([key("head.weight", "0.weight")]);
    let buffers = [
        ("mean".into(), tensor(TensorType::F32, &[0.5, rank as f32, -2.0])),
        ("seen".into(), tensor(TensorType::I64, &[7_i64])),
    ];
    Extras {
        keys: keys.collect(),
        buffers: buffers.into(),
        shared: [("amax".into(), tensor(TensorType::F8_E4M3, &[1_u8, 2, 3]))].into(),
        per_rank: [("random".into(), tensor(TensorType::U8, &[rank as u8; 5]))].into(),
        values: [("client".into(), json!({"epoch": 3, "loss": 0.1 + 0.2, "rank": rank}))].into(),
        files: [("config.json".into(), br#"{"model_type": "mlp"}"#[..].into())].into(),
        ..Extras::default()
    }
}

pub fn expected() -> Expected {
    let buffers = extras(0).buffers.into_iter().map(|(name, t)| (name, (t.dtype, t.shape)));
    Expected { buffers: buffers.collect(), optimizer: None }
}

#[test]
fn every_rank_gets_rank_0s_extras_and_at_the_same_world_size_its_own() {
    let folder = tempdir().unwrap();
    on_ranks(2, |world| {
        let mut engine = trained(world, &plain(), 1);
        engine
            .save_checkpoint(folder.path(), &SaveOptions::new(), &extras(world.rank()))
            .block_on()
            .unwrap();
    });
    for ranks in 1..=3 {
        on_ranks(ranks, |world| {
            let mut engine = trained(world, &plain(), 0);
            let loaded =
                engine.load_checkpoint(folder.path(), &LoadOptions::new(), &expected()).block_on();
            let per_rank = if ranks == 2 { extras(world.rank()).per_rank } else { [].into() };
            assert_eq!(loaded.unwrap().unwrap().extras, Extras { per_rank, ..extras(0) });
        });
    }
}

#[test]
fn buffers_are_checked_and_cast_and_a_tied_weight_loads_under_either_name() {
    let folder = tempdir().unwrap();
    on_ranks(1, |world| {
        let mut first = trained(world, &plain(), 1);
        first.save_checkpoint(folder.path(), &SaveOptions::new(), &extras(0)).block_on().unwrap();
        assert_refused(&mut first, folder.path(), LoadOptions::new(), &["has mean, seen"]);
        let mut specs = mlp();
        specs[0].0 = "head.weight".into();
        let mut second = engine(world, &plain(), &specs, 1);
        let mut load_with = |name: &str, dtype, len| {
            let mut expected = expected();
            expected.buffers.insert(name.into(), (dtype, vec![len]));
            second.load_checkpoint(folder.path(), &LoadOptions::new(), &expected).block_on()
        };
        for (name, len) in [("mean", 4), ("seen", 1), ("variance", 1)] {
            assert!(load_with(name, TensorType::F32, len).unwrap_err().to_string().contains(name));
        }
        let loaded = load_with("mean", TensorType::BF16, 3).unwrap().unwrap();
        assert_eq!(
            loaded.extras.buffers["mean"],
            tensor(TensorType::BF16, &[0x3f00_u16, 0, 0xc000])
        );
        assert_eq!(state(&second), state(&first));
    });
}

/// The state of an optimizer without kernels, for the parameters that this rank owns a part of.
fn foreign_states(engine: &Engine) -> BTreeMap<usize, ParamState<'static>> {
    let mut states = BTreeMap::new();
    for (index, param) in engine.layout().params.iter().enumerate() {
        let piece = engine.layout().piece(index, engine.world().rank());
        let values = noise(param.numel(), index)[piece.range].to_vec();
        let state = ParamState {
            pieces: [("square_avg".into(), values.into())].into(),
            tensors: [("step".into(), tensor(TensorType::F64, &[index as f64]))].into(),
            scalars: [("eta".into(), json!(index))].into(),
        };
        states.extend((piece.padded_len > 0 && !param.frozen).then_some((index, state)));
    }
    states
}

#[test]
fn the_state_of_an_optimizer_without_kernels_is_cut_again() {
    let shapes = [(4, 3, "tensor"), (2, 0, "flat"), (3, 1, "whole"), (3, 2, "flat")];
    let start = |world: &_, (_, stage, layout)| {
        let config = config(stage, layout, "fp32").with("optimizer", json!(null)).unwrap();
        engine(world, &config, &mlp(), 0)
    };
    let optimizer = Some("RMSprop".to_owned());
    for from in shapes {
        let folder = tempdir().unwrap();
        on_ranks(from.0, |world| {
            let mut engine = start(world, from);
            let (optimizer, states) = (optimizer.clone(), foreign_states(&engine));
            let extras = Extras { optimizer, states, ..Extras::default() };
            engine.save_checkpoint(folder.path(), &SaveOptions::new(), &extras).block_on().unwrap();
            let mut adam = trained(world, &plain(), 0);
            assert_refused(&mut adam, folder.path(), LoadOptions::new(), &["RMSprop", "AdamW"]);
        });
        for to in shapes {
            on_ranks(to.0, |world| {
                let mut engine = start(world, to);
                let expected = Expected { optimizer: optimizer.clone(), ..Expected::default() };
                let loaded = engine
                    .load_checkpoint(folder.path(), &LoadOptions::new(), &expected)
                    .block_on();
                assert_eq!(loaded.unwrap().unwrap().extras.states, foreign_states(&engine));
            });
        }
    }
}

#[test]
fn extras_that_could_not_be_loaded_are_refused_on_every_rank() {
    type Spoil = fn(&mut Extras<'_>);
    let cases: [(Spoil, &str); 4] = [
        (|extras| extras.buffers.get_mut("mean").unwrap().shape = vec![usize::MAX], "mean"),
        (|extras| extras.keys[0].target = "nothing".into(), "nothing"),
        (|extras| extras.files = [("../config.json".into(), [][..].into())].into(), "../config"),
        (
            |e| e.values = [("deep".into(), (0..200).fold(json!(0), |v, _| json!([v])))].into(),
            "simplify",
        ),
    ];
    let folder = tempdir().unwrap();
    on_ranks(2, |world| {
        let mut engine = trained(world, &plain(), 0);
        for (spoil, cause) in cases {
            let mut extras = extras(0);
            spoil(&mut extras);
            let error =
                engine.save_checkpoint(folder.path(), &SaveOptions::new(), &extras).block_on();
            assert!(error.unwrap_err().to_string().contains(cause), "{cause}");
        }
    });
    assert!(names(folder.path()).is_empty());
}
