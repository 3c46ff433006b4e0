//! Fails a save at each of its file operations in turn.

use std::ops::Range;
use std::path::Path;

use pollster::FutureExt;
use zeroshard_kernels::Dtype;

use crate::checkpoint::faults::{NO_RENAMES, PLANS};
use crate::checkpoint::{Checkpoint, Expected, Extras, LoadOptions, Progress, SaveOptions, list};
use crate::frontend::{Engine, MASTER, Model, Param, lock};
use crate::{Config, Error, Result, World};

fn engine(world: &World) -> Engine {
    let config: Config = r#"{"zero_optimization": {"stage": 2}}"#.parse().unwrap();
    let (name, shape, dtype) = ("weight".into(), vec![9], Dtype::F32);
    let params = vec![Param { name, shape, dtype, group: None, frozen: true, ..Param::default() }];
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
        // Only the deleting of older files may fail without an error.
        Ok(()) => assert!(
            failing.start > log.iter().position(|op| op == "replace latest").unwrap()
                || failing.is_empty()
        ),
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
            "sync new/zeroshard-checkpoint.json.save2.partial",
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

#[test]
fn a_bucket_that_cannot_rename_is_refused_and_keeps_what_it_has() {
    for async_save in [false, true] {
        let scratch = tempfile::Builder::new().suffix(NO_RENAMES).tempdir().unwrap();
        let (disk, bucket) = (tempfile::tempdir().unwrap(), scratch.path());
        World::run_threads(2, |world| {
            let (mut engine, options) = (engine(&world), SaveOptions::new().tag("best"));
            save(&mut engine, disk.path(), &options, 1.0).unwrap();
            if world.rank() == 0 {
                std::fs::rename(disk.path().join("best"), bucket.join("best")).unwrap();
            }
            let error =
                save(&mut engine, bucket, &options.async_save(async_save), 2.0).unwrap_err();
            assert!(error.to_string().contains("mounted buckets"), "{error}");
            assert_eq!(latest(&mut engine, bucket), [1.0; 9]);
        })
        .unwrap();
        assert_eq!(std::fs::read_dir(bucket.join("best")).unwrap().count(), 3);
    }
}

#[test]
fn of_two_jobs_that_save_one_tag_at_once_one_checkpoint_is_whole() {
    let scratch = tempfile::tempdir().unwrap();
    let (folder, turn) = (scratch.path(), std::sync::Barrier::new(4));
    let job = |value: f32| {
        let rounds = |world: World| {
            let mut engine = engine(&world);
            let round = |round: u16| {
                let options = SaveOptions::new().tag("best").async_save(round.is_multiple_of(3));
                turn.wait();
                let saved = save(&mut engine, folder, &options, value + f32::from(round));
                turn.wait();
                let loaded = engine
                    .load_checkpoint(folder, &LoadOptions::new(), &Expected::default())
                    .block_on();
                (saved, loaded.map(|_| engine.read("read", 0, MASTER).block_on().unwrap()))
            };
            Vec::from_iter((0..60).map(round))
        };
        World::run_threads(2, rounds).unwrap().swap_remove(0)
    };
    let (first, second) = std::thread::scope(|scope| {
        let other = scope.spawn(|| job(1000.0));
        (job(0.0), other.join().unwrap())
    });
    for (round, ((a, loaded), (b, _))) in first.into_iter().zip(second).enumerate() {
        let values = [(&a, 0.0), (&b, 1000.0)].into_iter().filter(|(saved, _)| saved.is_ok());
        let values = Vec::from_iter(values.map(|(_, value)| vec![value + round as f32; 9]));
        assert!(values.contains(&loaded.unwrap()), "{a:?} and {b:?}");
        for error in [a, b].into_iter().filter_map(Result::err) {
            assert!(error.to_string().contains("another job"), "{error}");
        }
    }
}

#[test]
fn in_a_large_folder_a_save_still_follows_what_another_process_put_there() {
    let (scratch, other) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let folder = scratch.path();
    World::run_threads(1, |world| {
        let mut engine = engine(&world);
        for tag in 0..40 {
            save(&mut engine, folder, &SaveOptions::new().tag(tag.to_string()), 1.0).unwrap();
        }
        for (tag, number) in [("copied", 500), ("7", 900)] {
            std::fs::create_dir_all(other.path().join(format!("x/rank0.save{number}.safetensors")))
                .unwrap();
            save(&mut engine, other.path(), &SaveOptions::new().tag(tag), 2.0).unwrap();
            if std::fs::remove_dir_all(folder.join(tag)).is_ok() {
                std::fs::write(folder.join("latest"), tag).unwrap();
            }
            std::fs::rename(other.path().join(tag), folder.join(tag)).unwrap();
            assert_eq!(latest(&mut engine, folder), [2.0; 9]);
            save(&mut engine, folder, &SaveOptions::new().tag("0"), 3.0).unwrap();
            assert_eq!(latest(&mut engine, folder), [3.0; 9]);
        }
    })
    .unwrap();
}
