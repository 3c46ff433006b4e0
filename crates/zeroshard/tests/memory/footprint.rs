//! What Linux counts for two rank processes, against the plan and the report.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;
use zeroshard::World;
use zeroshard::config::Choice;
use zeroshard::frontend::comm::Key;
use zeroshard::frontend::{Dtype, Engine, FutureExt, Updater};
use zeroshard::plan::{Plan, Runner};

use crate::harness::{config, engine, fill, made_up, params, step};

const CASE: &str = "ZEROSHARD_TEST_CASE";
const UNITS: usize = 24;

/// The stage, the offload devices, whether the model has views, whether it is bf16, the elements
/// of a unit, and the steps after the second.
type Case<'a> = (u8, [&'a str; 2], bool, bool, usize, usize);

/// This process's share of the pages that no file on disk backs, with shared pages split evenly.
fn resident() -> usize {
    let text = std::fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let lines =
        text.lines().filter(|line| line.starts_with("Pss_Anon") || line.starts_with("Pss_Shmem"));
    lines.map(|line| line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10).sum()
}

/// The blocks of the different files under `folder` that this process has open.
fn on_disk(folder: &Path) -> std::collections::BTreeMap<u64, usize> {
    let links = std::fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let ours = links.filter(|link| link.read_link().is_ok_and(|file| file.starts_with(folder)));
    let files = ours.map(|link| link.metadata().unwrap());
    files.map(|file| (file.ino(), 512 * file.blocks() as usize)).collect()
}

#[test]
#[ignore = "the other tests start it as their ranks"]
fn rank() {
    let Ok(case) = std::env::var(CASE) else { return };
    let (folder, case): (PathBuf, Case<'_>) = serde_json::from_str(&case).unwrap();
    let (stage, offload, views, bf16, unit, steps) = case;
    // The kernel fills up a partly used huge page whenever it likes, which would look like growth.
    rustix::thread::disable_transparent_huge_pages(unit < 1 << 20).unwrap();
    let params = params([(unit, if bf16 { Dtype::Bf16 } else { Dtype::F32 }); UNITS]);
    let (config, world) = (config(stage, offload, &folder, &[]), World::from_env().unwrap());
    let runner = if views { Runner::Views } else { Runner::Copies };
    let Some(Choice::BuiltIn(hyper)) = config.settings().optimizer else { unreachable!() };
    let plan = Plan::new(
        &params,
        &[Some(&Updater::Kernel(hyper)); UNITS],
        config.settings(),
        (2, 1),
        runner,
    )
    .unwrap()
    .memory;
    let source = made_up(2 * unit, Dtype::Bf16, 0);
    // Both ranks are at rest while they count, or shared pages would be split differently.
    let count = || world.mean(0.0).and_then(|_| world.mean(resident() as f64)).unwrap();
    let before = count();

    let mut engine = engine(&world, &config, &params, views).unwrap();
    fill(&engine, &source);
    let mut copies = Vec::new();
    let mut train = |engine: &mut Engine, steps| {
        for _ in 0..steps {
            step(engine, &source, |_| ());
            copies.clear();
            let kept = engine.layout().buckets.iter().filter(|bucket| !views && bucket.kept);
            copies.extend(kept.map(|bucket| engine.gather(bucket.gather).block_on().unwrap()));
        }
        count() - before
    };
    let (early, late) = (train(&mut engine, 2), train(&mut engine, steps));
    let files = on_disk(&folder).into_iter().flat_map(|(file, bytes)| [file as f64, bytes as f64]);
    let files = world.all_gather(&files.collect::<Vec<_>>()).unwrap().concat();
    let files = std::collections::BTreeMap::from_iter(files.chunks(2).map(|f| (f[0] as u64, f[1])));
    let (disk, planned) = (files.values().sum::<f64>() / 2.0, (plan.device + plan.host) as f64);
    if world.rank() == 0 {
        println!(
            "{case:?}: planned {planned} and {}, counted {early}, {late} and {disk}",
            plan.disk
        );
    }
    let report = engine.memory_report();
    assert_eq!((report.peak, report.disk, report.gathered), (plan.peak, plan.disk, 0));
    assert!((disk - plan.disk as f64).abs() <= 0.01 * plan.disk as f64);
    assert!(late <= early + f64::from(256 << 10), "memory grew from {early} to {late}");
    // A small model's memory is mostly buffers that it fills only in part.
    assert!(unit < 1 << 20 || (late - planned).abs() <= 0.1 * planned);
}

fn check(case: Case<'_>) {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let text = json!([folder.path().canonicalize().unwrap(), case]).to_string();
    let key = Key::random().unwrap().to_string();
    let ranks = ["0", "1"].map(|rank| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "footprint::rank", "--ignored", "--nocapture"]);
        command.envs([
            (CASE, &*text),
            ("ZEROSHARD_JOB", &key),
            ("RANK", rank),
            ("WORLD_SIZE", "2"),
        ]);
        command.env("RAYON_NUM_THREADS", "1").spawn().unwrap()
    });
    assert_eq!(ranks.map(|mut rank| rank.wait().unwrap().success()), [true; 2], "{case:?}");
}

#[test]
fn every_stage_and_offload_is_within_a_tenth_of_the_plan() {
    let optimizers =
        (0..=3).flat_map(|stage| ["none", "cpu", "nvme"].map(|to| (stage, [to, "none"])));
    let params = [["cpu", "cpu"], ["none", "nvme"], ["nvme", "nvme"]].map(|offload| (3, offload));
    let modes = optimizers.filter(|&(stage, [to, _])| stage > 0 || to == "none").chain(params);
    for (number, (stage, offload)) in modes.enumerate() {
        check((stage, offload, true, number % 2 == 1, 1 << 20, 1));
    }
    check((0, ["none"; 2], false, false, 1 << 20, 1));
    check((2, ["nvme", "none"], false, true, 1 << 20, 1));
}

#[test]
fn memory_does_not_grow_over_200_steps() {
    for (stage, offload) in (0..=3).flat_map(|stage| ["none", "nvme"].map(|to| (stage, [to; 2]))) {
        check((stage, offload, true, true, 10_000, 200));
    }
}
