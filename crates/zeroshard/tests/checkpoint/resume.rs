//! A resumed run equals the uninterrupted one, whatever shape it resumes in.

use std::fs;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use tempfile::tempdir;
use zeroshard::frontend::FutureExt;
use zeroshard::{LoadOptions, SaveOptions};

use crate::harness::*;

fn shape() -> impl Strategy<Value = (usize, u8, &'static str)> {
    (1..=5_usize, 0..=3_u8, select(&["flat", "tensor", "whole"][..]))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_model_loads_bit_for_bit_at_any_world_size_stage_and_layout(
        params in vec((vec(0..9_usize, 0..4), prop::bool::weighted(0.2)), 1..8),
        precision in select(&["fp32", "bf16", "fp16"][..]),
        moments in select(&["fp32", "bf16", "8bit"][..]),
        (from, to, async_save) in (shape(), shape(), any::<bool>()),
    ) {
        let spec = |(n, (shape, frozen))| (format!("{}.{n}.weight", n / 3), shape, frozen);
        let specs: Vec<Spec> = params.into_iter().enumerate().map(spec).collect();
        let folder = tempdir().unwrap();
        let config = |stage, layout, precision| {
            config(stage, layout, precision).with("zeroshard.optimizer_state", moments).unwrap()
        };
        let (saved, later) = on_ranks(from.0, |world| {
            let mut engine = engine(world, &config(from.1, from.2, precision), &specs, 0);
            train(&mut engine, 3);
            save(&mut engine, folder.path(), SaveOptions::new().async_save(async_save));
            let saved = state(&engine);
            train(&mut engine, 3);
            (saved, state(&engine))
        })
        .remove(0);
        on_ranks(to.0, |world| {
            let mut engine = engine(world, &config(to.1, to.2, precision), &specs, 1);
            load(&mut engine, folder.path(), LoadOptions::new()).unwrap().unwrap();
            assert_eq!(state(&engine), saved);
            train(&mut engine, 3);
            let resumed = state(&engine);
            assert_eq!((resumed.loss_scale, &resumed.hypers), (later.loss_scale, &later.hypers));
            // Dividing by 3 or 5 ranks rounds.
            if from.0 == to.0 || from.0.is_power_of_two() && to.0.is_power_of_two() {
                assert_eq!(resumed, later);
            }
        });
    }
}

#[test]
fn masters_and_moments_load_at_another_precision() {
    for (from, to) in [("fp32", "bf16"), ("bf16", "fp16"), ("fp16", "fp32")] {
        let folder = tempdir().unwrap();
        let specs: Vec<_> = mlp().into_iter().filter(|spec| !spec.2).collect();
        on_ranks(2, |world| {
            let mut first = engine(world, &config(3, "flat", from), &specs, 0);
            train(&mut first, 3);
            save(&mut first, folder.path(), SaveOptions::new());
            let mut second = engine(world, &config(1, "whole", to), &specs, 1);
            let loss_scale = second.loss_scale();
            load(&mut second, folder.path(), LoadOptions::new()).unwrap();
            assert_eq!(state(&second), State { loss_scale, ..state(&first) });
        });
    }
}

#[test]
fn a_parameter_that_was_unfrozen_keeps_its_master_and_a_load_can_go_back_before_that() {
    let folder = tempdir().unwrap();
    on_ranks(2, |world| {
        let config = config(3, "flat", "bf16");
        let mut first = trained(world, &config, 2);
        save(&mut first, folder.path(), SaveOptions::new());
        let early = state(&first);
        train_where(&mut first, 2, |_| true);
        save(&mut first, folder.path(), SaveOptions::new());
        train_where(&mut first, 2, |_| true);
        let late = state(&first);

        let mut second = engine(world, &config, &mlp(), 1);
        load(&mut second, folder.path(), LoadOptions::new()).unwrap();
        train_where(&mut second, 2, |_| true);
        assert_eq!(state(&second), late);

        load(&mut second, folder.path(), LoadOptions::new().tag("global_step2")).unwrap();
        assert_eq!(state(&second), early);
        train_where(&mut second, 4, |_| true);
        assert_eq!(state(&second), late);
    });
}

#[test]
fn each_rank_writes_an_even_share_and_frozen_weights_stay_narrow() {
    const LEN: usize = 150_000;
    let specs = [("a".into(), vec![LEN], false), ("b".into(), vec![LEN], true)];
    for stage in [1, 0] {
        let folder = tempdir().unwrap();
        on_ranks(3, |world| {
            let mut first = engine(world, &config(stage, "flat", "bf16"), &specs, 0);
            train(&mut first, 1);
            save(&mut first, folder.path(), SaveOptions::new());
            let mut second = engine(world, &config(1 - stage, "tensor", "bf16"), &specs, 1);
            load(&mut second, folder.path(), LoadOptions::new()).unwrap();
            assert!(state(&second) == state(&first));
        });
        let file = |rank| folder.path().join(format!("global_step1/rank{rank}.save1.safetensors"));
        let lens = [0, 1, 2].map(|rank| fs::metadata(file(rank)).unwrap().len() as usize);
        let share = (12 + 2) * LEN / 3;
        assert!(lens.iter().all(|len| (share..share + 1000).contains(len)), "{lens:?}");
    }
}

#[test]
fn a_load_replaces_the_window_by_the_saved_one() {
    let folder = tempdir().unwrap();
    on_ranks(2, |world| {
        let config = plain().with("gradient_accumulation_steps", 2).unwrap();
        let mut engine = trained(world, &config, 1);
        save(&mut engine, folder.path(), SaveOptions::new());
        backward(&mut engine, |param| !param.frozen);
        engine.step(false).block_on().unwrap();
        save(&mut engine, folder.path(), SaveOptions::new().tag("inside"));
        let straight = state(&trained(world, &config, 2));
        for (tag, micro_steps) in [("global_step1", 2), ("inside", 1)] {
            backward(&mut engine, |_| true);
            load(&mut engine, folder.path(), LoadOptions::new().tag(tag)).unwrap();
            for _ in 0..micro_steps {
                backward(&mut engine, |param| !param.frozen);
                engine.step(false).block_on().unwrap();
            }
            assert_eq!(state(&engine), straight);
        }
    });
}
