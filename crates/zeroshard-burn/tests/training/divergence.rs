//! Ranks that do different things finish, or fail together and say why.

use burn::nn::Linear;
use burn::tensor::DType;
use zeroshard_burn::{Engine, World};

use crate::harness::*;
use crate::models::{Mlp, Routed};

#[test]
fn ranks_that_use_different_layers_equal_one_process() {
    let twin = twin::<Routed>(adamw(), 4, 3);
    for stage in 0..=3 {
        on_ranks(3, |world| {
            let mut engine = engine::<Routed>(&config(stage, "flat", ADAMW, ""), world);
            (0..4).for_each(|at| drop(step(&mut engine, world, 3 * at..3 * at + 3, DType::F32)));
            let got = weights(&engine);
            assert_follows(&got, &twin[4], &twin[0], 1e-4);
            assert_eq!(
                got["experts.4.weight"], twin[0]["experts.4.weight"],
                "an unused layer must not decay"
            );
        });
    }
}

#[test]
fn uneven_batch_counts_are_each_counted_once() {
    // Rank 0 has batches 0 to 4 and rank 1 has 10 to 12. Each window's batches, and its divisor:
    let windows: [(&[usize], f64); 3] = [(&[0, 1, 10, 11], 4.0), (&[2, 3, 12], 4.0), (&[4], 2.0)];
    let (mut twin, mut optimizer) = (seeded::<Linear>(0), burn::optim::SgdConfig::new().init());
    let start = flat(tensors(&twin));
    for (batches, divisor) in windows {
        let sum = batches.iter().map(|&batch| twin.loss(batch, DType::F32)).reduce(|a, b| a + b);
        twin = twin_step(twin, &mut optimizer, sum.unwrap() / divisor);
    }
    let want = flat(tensors(&twin));
    on_ranks(2, |world| {
        let mut engine =
            engine::<Linear>(&config(3, "flat", SGD, r#""gradient_accumulation_steps": 2"#), world);
        for batch in [0..5, 10..13][world.rank()].clone() {
            let loss = engine.forward(|model, _| model.loss(batch, DType::F32)).unwrap();
            engine.backward(loss).unwrap();
            engine.step().unwrap();
        }
        assert_eq!(engine.join().unwrap().last().unwrap().step, 3);
        assert_follows(&weights(&engine), &want, &start, 1e-4);
    });
}

#[test]
fn calls_that_do_not_match_fail_on_every_rank() {
    on_ranks(3, |world| {
        let mut engine = engine::<Linear>(&config(2, "flat", SGD, ""), world);
        let error = if world.rank() == 0 {
            engine.state_dict().unwrap_err()
        } else {
            engine.step().unwrap_err()
        };
        assert!(
            error
                .to_string()
                .contains("rank 0 called state_dict, while rank 1 and rank 2 called step"),
            "{error}"
        );
    });
}

#[test]
fn different_models_or_configs_are_named() {
    on_ranks(2, |world| {
        let error =
            Engine::new(seeded::<Linear>(0), &config(world.rank() as u8, "flat", SGD, ""), world)
                .err()
                .unwrap();
        assert!(
            error
                .to_string()
                .contains("rank 0 has the setting stage = 0, but rank 1 has the setting stage = 1"),
            "{error}"
        );
        let layers = seeded::<Mlp>(0).layers[world.rank()..].to_vec();
        let error = Engine::new(layers, &config(1, "flat", SGD, ""), world).err().unwrap();
        assert!(error.to_string().contains("parameter 1.weight of shape [5, 5]"), "{error}");
    });
}

#[test]
fn a_rank_that_ends_early_is_named() {
    let errors = World::run_threads(2, |world| {
        let mut engine = engine::<Linear>(&config(2, "flat", SGD, ""), &world);
        (world.rank() == 0).then(|| world.mean(0.0).and(engine.step()).unwrap_err().to_string())
    });
    assert_eq!(errors.unwrap()[0].as_deref(), Some("rank 1 exited while rank 0 was in mean"));
}

#[test]
fn reproducible_refuses_a_sum_out_of_order() {
    on_ranks(2, |world| {
        let config = config(2, "flat", SGD, "").with("zeroshard.reproducible", true).unwrap();
        let mut engine = engine::<Routed>(&config, world);
        let loss = engine.forward(|model, pass| {
            let [a, b] = [[1, 0], [0, 1]][world.rank()].map(|at| &model.experts[at]);
            let x = pass.block(a, (), |layer, ()| layer.forward(noise([1, 3], 0, DType::F32)));
            mse(pass.block(b, x, Linear::forward).into_tensor(), 0)
        });
        engine.backward(loss.unwrap()).unwrap();
        assert!(
            engine
                .step()
                .unwrap_err()
                .to_string()
                .contains("rank 0's gradient of experts.1.weight")
        );
    });
}
