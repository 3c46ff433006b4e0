//! Fails a save at each of its file operations in turn.

use std::ops::Range;
use std::path::Path;

use pollster::FutureExt;
use zeroshard_kernels::Dtype;

use crate::checkpoint::faults::PLANS;
use crate::checkpoint::{Checkpoint, Expected, Extras, LoadOptions, Progress, SaveOptions, list};
use crate::frontend::{Engine, MASTER, Model, Param, lock};
use crate::{Config, Error, Result, World};

fn engine(world: &World) -> Engine {
    let config: Config = r#"{"zero_optimization": {"stage": 2}}"#.parse().unwrap();
    let (name, shape, dtype) = ("weight".into(), vec![9], Dtype::F32);
    let params = vec![Param {
        name,
        shape,
        dtype,
        group: None,
        frozen: true,
        persistent: false,
        fp8: false,
    }];
    Engine::new(world, &config, Model { params, ..Model::default() }).block_on().unwrap()
}

fn save(engine: &mut Engine, folder: &Path, options: &SaveOptions, value: f32) -> Result<()> {
    engine.write(0, MASTER, [value; 9][..].into()).block_on().unwrap();
    engine.save_checkpoint(folder, options, &Extras::default()).block_on()?;
    engine.wait_for_checkpoint().block_on()
}

fn latest(engine: &mut Engine, folder: &Path) -> Vec<f32> {
    engine
        .load_checkpoint(folder, &LoadOptions::new(), &Expected::default())
        .block_on()
        .unwrap()
        .unwrap();
    engine.read("read", 0, MASTER).block_on().unwrap()
}

/// Saves over an old checkpoint while the `failing` operations fail, and returns all operations.
fn save_with_faults(options: &SaveOptions, failing: Range<usize>) -> Vec<String> {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path();
    let outcomes = World::run_threads(3, |world| {
        let (mut engine, leads) = (engine(&world), world.rank() == 0);
        save(&mut engine, folder, &SaveOptions::new().tag("old"), 1.0).unwrap();
        if leads {
            lock(&PLANS).insert(folder.into(), (failing.clone(), Vec::new()));
        }
        let saved = save(&mut engine, folder, options, 2.0);
        world.mean(0.0).unwrap();
        let log = leads.then(|| lock(&PLANS).remove(folder).unwrap().1);
        for found in list(folder).unwrap().iter().filter(|found| found.manifest.is_some()) {
            Checkpoint::open(&found.path).unwrap().verify(&Progress::default()).unwrap();
        }
        let found = latest(&mut engine, folder);

        save(&mut engine, folder, &SaveOptions::new().keep(1), 3.0).unwrap();
        assert_eq!(latest(&mut engine, folder), [3.0; 9]);
        (saved, found, log)
    });
    let outcomes = outcomes.unwrap();
    let (saved, found, Some(log)) = &outcomes[0] else { unreachable!() };
    assert!(outcomes.iter().all(|(other, ..)| other == saved), "{outcomes:?}");
    let commit = log.iter().position(|op| op.starts_with("replace") && op.ends_with(".json"));
    let committed = commit.is_some_and(|commit| !failing.contains(&commit));
    assert_eq!(*found, [if committed { 2.0 } else { 1.0 }; 9], "{failing:?} of {log:#?}");
    match saved {
        Ok(()) => assert!(committed),
        Err(Error::Checkpoint(message)) => assert!(message.contains("space"), "{message}"),
        Err(other) => panic!("{other:?}"),
    }
    assert_eq!(list(folder).unwrap().len(), 1, "the next save left something of {log:#?}");
    log.clone()
}

#[test]
fn a_failure_or_a_kill_at_any_operation_leaves_the_old_or_the_new_checkpoint_whole() {
    for (tag, async_save) in [("old", false), ("new", false), ("old", true), ("new", true)] {
        let options = SaveOptions::new().tag(tag).async_save(async_save).keep(1);
        for at in 0..save_with_faults(&options, 0..0).len() {
            save_with_faults(&options, at..at + 1);
            // After a kill, nothing cleans up.
            save_with_faults(&options, at..usize::MAX);
        }
    }
}

#[test]
fn every_file_and_folder_is_synced_before_it_counts() {
    let log = save_with_faults(&SaveOptions::new().tag("new").keep(1), 0..0);
    for rank in 0..3 {
        let file = format!("new/rank{rank}.save2.safetensors");
        let mut log = log.iter();
        for expected in [
            "create the folder new",
            "sync ",
            &format!("sync {file}.partial"),
            &format!("replace {file}"),
            "sync new",
            "sync new/zeroshard-checkpoint.json.partial",
            "replace new/zeroshard-checkpoint.json",
            "sync new",
            "delete old/zeroshard-checkpoint.json",
        ] {
            assert!(log.any(|op| op == expected), "{expected} is absent or out of order");
        }
    }
}

#[test]
fn a_background_save_with_a_failed_rank_ends_without_the_ranks_meeting() {
    let options = SaveOptions::new().tag("new").async_save(true);
    let scratch = tempfile::tempdir().unwrap();
    let failing = scratch.path().join("new/rank1.save1.safetensors");
    lock(&PLANS).insert(failing, (0..1, Vec::new()));
    World::run_threads(2, |world| {
        engine(&world)
            .save_checkpoint(scratch.path(), &options, &Extras::default())
            .block_on()
            .unwrap();
    })
    .unwrap();
    assert!(list(scratch.path()).unwrap().is_empty());
}
