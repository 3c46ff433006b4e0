//! Loading only some of a checkpoint, and loading it into another model or optimizer.

use serde_json::json;
use tempfile::tempdir;
use zeroshard::{LoadOptions, SaveOptions};

use crate::harness::*;

#[test]
fn each_flag_leaves_its_part_of_the_state_alone() {
    let folder = tempdir().unwrap();
    on_ranks(2, |world| {
        let config = config(3, "tensor", "fp16");
        let mut first = trained(world, &config, 3);
        save(&mut first, folder.path(), SaveOptions::new());
        let (saved, fresh) = (state(&first), state(&engine(world, &config, &mlp(), 1)));
        let loaded = |options| {
            let mut engine = engine(world, &config, &mlp(), 1);
            load(&mut engine, folder.path(), options).unwrap();
            state(&engine)
        };
        let State { moments, loss_scale, hypers, .. } = fresh.clone();
        let without_optimizer = State { moments, loss_scale, ..saved.clone() };
        assert_eq!(loaded(LoadOptions::new().optimizer(false)), without_optimizer);
        assert_eq!(loaded(LoadOptions::new().schedule(false)), State { hypers, ..saved.clone() });
        let module = State { weights: saved.weights, ..fresh };
        assert_eq!(loaded(LoadOptions::new().module_only(true)), module);
    });
}

#[test]
fn a_restarted_schedule_survives_the_next_save() {
    let folder = tempdir().unwrap();
    on_ranks(1, |world| {
        save(&mut trained(world, &plain(), 5), folder.path(), SaveOptions::new());
        let mut restarted = trained(world, &plain(), 0);
        load(&mut restarted, folder.path(), LoadOptions::new().schedule(false)).unwrap();
        train(&mut restarted, 3);
        save(&mut restarted, folder.path(), SaveOptions::new());
        let mut resumed = trained(world, &plain(), 0);
        load(&mut resumed, folder.path(), LoadOptions::new()).unwrap();
        assert_eq!(
            (resumed.steps(), resumed.updaters()),
            (8, trained(world, &plain(), 3).updaters())
        );
    });
}

#[test]
fn a_model_that_does_not_match_is_named() {
    let folder = tempdir().unwrap();
    on_ranks(2, |world| {
        let mut first = trained(world, &plain(), 1);
        save(&mut first, folder.path(), SaveOptions::new());
        let lenient = LoadOptions::new().strict(false);
        let mut specs = mlp();
        specs[4].0 = "head.bias".into();
        let mut renamed = engine(world, &plain(), &specs, 1);
        let causes = ["lacks head.bias", "has 2.bias"];
        assert_refused(&mut renamed, folder.path(), LoadOptions::new(), &causes);
        let own = state(&renamed).weights.remove(4);
        let loaded = load(&mut renamed, folder.path(), lenient.clone()).unwrap().unwrap();
        assert_eq!([loaded.missing, loaded.unexpected], [["head.bias"], ["2.bias"]]);
        assert_eq!(state(&renamed).weights, [&state(&first).weights[..4], &[own]].concat());

        specs[0].1 = vec![7, 13];
        let mut reshaped = engine(world, &plain(), &specs, 1);
        assert_refused(&mut reshaped, folder.path(), lenient, &["0.weight", "[13, 7]", "[7, 13]"]);
    });
}

#[test]
fn the_state_of_another_optimizer_is_refused_unless_it_is_skipped() {
    let folder = tempdir().unwrap();
    on_ranks(2, |world| {
        save(&mut trained(world, &plain(), 1), folder.path(), SaveOptions::new());
        for name in ["Lion", "Lamb", "SGD"] {
            let config = plain().with("optimizer", json!({"type": name})).unwrap();
            let mut engine = trained(world, &config, 0);
            assert_refused(&mut engine, folder.path(), LoadOptions::new(), &["AdamW", name]);
            load(&mut engine, folder.path(), LoadOptions::new().optimizer(false)).unwrap();
        }
        let mut inference = engine(world, &Default::default(), &mlp(), 1);
        load(&mut inference, folder.path(), LoadOptions::new()).unwrap();
    });
}

#[test]
fn frozen_parameters_can_be_left_out() {
    let folder = tempdir().unwrap();
    on_ranks(2, |world| {
        let mut first = trained(world, &plain(), 1);
        save(&mut first, folder.path(), SaveOptions::new().exclude_frozen(true));
        let mut second = engine(world, &plain(), &mlp(), 1);
        let mut expected = state(&first);
        expected.weights[2] = state(&second).weights.remove(2);
        load(&mut second, folder.path(), LoadOptions::new()).unwrap();
        assert_eq!(state(&second), expected);
    });
}
