//! Which rank holds what, for a Linear 16 -> 32 on two ranks.

use burn::nn::Linear;
use burn::tensor::DType;
use zeroshard_burn::{Config, Engine};

use crate::harness::*;

/// The name and length of each piece of `kind` that this rank holds.
fn held(engine: &Engine<Linear>, kind: &str) -> Vec<(String, usize)> {
    let state = engine.local_state().unwrap().into_iter();
    state.filter_map(|(name, state)| Some((name, state.get(kind)?.len()))).collect()
}

/// Trains three steps with the twin's losses, and returns what `look` then sees on each rank.
fn after_training<T: Send>(
    config: &Config,
    look: impl Fn(&mut Engine<Linear>) -> T + Sync,
) -> Vec<T> {
    let (mut twin, mut optimizer, mut losses) = (seeded::<Linear>(0), adamw(), Vec::<f32>::new());
    for at in [0, 2, 4] {
        losses.extend([at, at + 1].map(|batch| twin.loss(batch, DType::F32).into_scalar::<f32>()));
        let loss = mean_loss(&twin, at..at + 2);
        twin = twin_step(twin, &mut optimizer, loss);
    }
    on_ranks(2, |world| {
        let mut engine = engine::<Linear>(config, world);
        for at in [0, 2, 4] {
            let (_, own) = step(&mut engine, world, at..at + 2, DType::F32);
            assert!((own[0] - losses[at + world.rank()]).abs() < 1e-5);
        }
        look(&mut engine)
    })
}

fn one_each() -> [Vec<(String, usize)>; 2] {
    [vec![("weight".into(), 512)], vec![("bias".into(), 32)]]
}

#[test]
fn whole_layout_gives_each_rank_the_state_of_one_parameter() {
    for stage in [1, 2] {
        for kind in ["exp_avg", "exp_avg_sq"] {
            assert_eq!(
                after_training(&config(stage, "whole", ADAMW, ""), |engine| held(engine, kind)),
                one_each()
            );
        }
    }
}

#[test]
fn at_stage_2_only_the_owner_has_a_gradient() {
    let grads = after_training(&config(2, "whole", ADAMW, ""), |engine| {
        assert_eq!(held(engine, "grad"), []);
        let loss = engine.forward(|model, _| model.loss(0, DType::F32)).unwrap();
        engine.backward(loss).unwrap();
        held(engine, "grad")
    });
    assert_eq!(grads, one_each());
}

#[test]
fn at_stage_3_parameters_up_to_the_threshold_stay_whole() {
    let threshold = "zero_optimization.stage3_param_persistence_threshold";
    for (limit, weight) in [(256, 256), (32, 256), (512, 512)] {
        let config = config(3, "tensor", ADAMW, "").with(threshold, limit).unwrap();
        for kind in ["weight", "exp_avg"] {
            let want = vec![("bias".to_owned(), 32), ("weight".to_owned(), weight)];
            assert_eq!(after_training(&config, |engine| held(engine, kind)), [want.clone(), want]);
        }
    }
}

#[test]
fn stage_3_halves_what_a_rank_holds() {
    for report in after_training(&config(3, "flat", ADAMW, ""), |engine| engine.memory_report()) {
        assert_eq!((report.unsharded, report.total()), (544 * 16, 272 * 16));
    }
}
