//! Tags, which checkpoint is the newest, and what is deleted.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use tempfile::tempdir;
use zeroshard::checkpoint::{Extras, find};
use zeroshard::frontend::FutureExt;
use zeroshard::{LoadOptions, SaveOptions};

use crate::harness::*;

fn newest(folder: &Path) -> Option<String> {
    Some(find(folder, None).unwrap()?.file_name()?.to_str()?.into())
}

#[test]
fn the_newest_is_the_last_saved_that_may_be_latest() {
    let scratch = tempdir().unwrap();
    let folder = &scratch.path().join("deep/down");
    on_ranks(1, |world| {
        let mut engine = trained(world, &plain(), 2);
        assert!(load(&mut engine, folder, LoadOptions::new()).unwrap().is_none());
        for (tag, save_latest, expected) in
            [("z", true, "z"), ("a", true, "a"), ("best", false, "a"), ("a", false, "a")]
        {
            save(&mut engine, folder, SaveOptions::new().tag(tag).save_latest(save_latest));
            assert_eq!(newest(folder).unwrap(), expected);
        }
        assert_eq!(names(&folder.join("a")), ["rank0.save4.safetensors", MANIFEST]);
        let best = load(&mut engine, &folder.join("best"), LoadOptions::new()).unwrap().unwrap();
        assert_eq!(best.path, folder.join("best"));
        assert_refused(&mut engine, folder, LoadOptions::new().tag("worst"), &["worst", "down/a"]);
    });
}

#[test]
fn keeping_the_newest_deletes_the_empty_folder_that_a_kill_leaves() {
    let scratch = tempdir().unwrap();
    let folder = scratch.path();
    for empty in ["global_step1", "global_step3", "logs"] {
        fs::create_dir(folder.join(empty)).unwrap();
    }
    on_ranks(1, |world| save(&mut trained(world, &plain(), 2), folder, SaveOptions::new().keep(1)));
    assert_eq!(names(folder), ["global_step2", "global_step3", "latest", "logs"]);
}

#[test]
fn keeping_the_newest_deletes_nothing_but_our_own_older_files() {
    let (scratch, elsewhere) = (tempdir().unwrap(), tempdir().unwrap());
    let folder = scratch.path();
    on_ranks(1, |world| {
        let mut engine = trained(world, &plain(), 0);
        save(&mut engine, elsewhere.path(), SaveOptions::new());
        std::os::unix::fs::symlink(elsewhere.path().join("global_step0"), folder.join("link"))
            .unwrap();
        for foreign in ["global_step1/notes.txt", "global_step9/model.safetensors"] {
            fs::create_dir(folder.join(foreign).parent().unwrap()).unwrap();
            fs::write(folder.join(foreign), "").unwrap();
        }
        for _ in 0..4 {
            train(&mut engine, 1);
            save(&mut engine, folder, SaveOptions::new().keep(2));
        }
        let kept =
            ["global_step1", "global_step3", "global_step4", "global_step9", "latest", "link"];
        assert_eq!(names(folder), kept);
        assert_eq!(names(&folder.join("global_step1")), ["notes.txt"]);
        assert_eq!(names(&folder.join("link")).len(), 2);

        save(&mut engine, folder, SaveOptions::new().tag("best").save_latest(false).keep(1));
        assert_eq!(newest(folder).unwrap(), "global_step4");
        assert_eq!(fs::read_to_string(folder.join("latest")).unwrap(), "global_step4");
        for tag in ["latest", "after"] {
            save(&mut engine, folder, SaveOptions::new().tag(tag));
            assert_eq!(newest(folder).unwrap(), tag);
        }
    });
}

#[test]
fn bad_options_are_refused_on_every_rank_and_write_nothing() {
    let scratch = tempdir().unwrap();
    let folder = &scratch.path().join("saves");
    on_ranks(2, |world| {
        let mut engine = trained(world, &plain(), 0);
        let outside = scratch.path().join("outside").display().to_string();
        let mut cases = vec![
            (SaveOptions::new().keep(0), "at least 1"),
            (SaveOptions::new().tag(format!("rank{}", world.rank())), "same on every rank"),
        ];
        for tag in ["", ".", "..", "../outside", "a/b", "a\\b", "a\0", &outside] {
            cases.push((SaveOptions::new().tag(tag), "the tag"));
            assert_refused(&mut engine, folder, LoadOptions::new().tag(tag), &["the tag"]);
        }
        for (options, cause) in cases {
            let error = engine
                .save_checkpoint(folder, &options, &Extras::default())
                .block_on()
                .unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        }
    });
    assert!(names(scratch.path()).is_empty());
}

#[test]
fn ranks_that_share_no_folder_are_told_so() {
    let folders = [tempdir().unwrap(), tempdir().unwrap()];
    on_ranks(2, |world| {
        let (mut engine, folder) = (trained(world, &plain(), 0), folders[world.rank()].path());
        let error =
            engine.save_checkpoint(folder, &SaveOptions::new(), &Extras::default()).block_on();
        let message = error.unwrap_err().to_string();
        assert!(message.contains("rank 1") && message.contains("shared file system"), "{message}");
    });
}

#[test]
fn a_background_save_commits_while_the_ranks_do_nothing() {
    let folder = tempdir().unwrap();
    on_ranks(2, |world| {
        let mut engine = trained(world, &plain(), 1);
        save(&mut engine, folder.path(), SaveOptions::new().async_save(true));
        let start = Instant::now();
        while newest(folder.path()).is_none() {
            assert!(start.elapsed() < Duration::from_secs(60));
            std::thread::sleep(Duration::from_millis(5));
        }
    });
}

#[test]
fn a_background_failure_surfaces_once_at_the_next_save_or_load() {
    let scratch = tempdir().unwrap();
    let folder = scratch.path();
    // The manifest can't be put where a folder is.
    let obstacle = folder.join("blocked").join(MANIFEST);
    fs::create_dir_all(&obstacle).unwrap();
    on_ranks(2, |world| {
        let mut engine = trained(world, &plain(), 1);
        let blocked = SaveOptions::new().tag("blocked").async_save(true);
        save(&mut engine, folder, blocked.clone());
        let error =
            engine.save_checkpoint(folder, &SaveOptions::new(), &Extras::default()).block_on();
        assert!(error.unwrap_err().to_string().contains("background save"));
        save(&mut engine, folder, blocked);
        assert_refused(&mut engine, folder, LoadOptions::new(), &["background save", "blocked"]);
        fs::remove_dir(&obstacle).ok();
        assert!(load(&mut engine, folder, LoadOptions::new()).unwrap().is_none());
    });
}
