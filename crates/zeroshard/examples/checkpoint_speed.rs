//! Times a save and a load of GPT-2 124M with Adam's state against plain files of as many bytes,
//! and small saves into a full folder against those into an empty one.
//!
//! `cargo run --release -p zeroshard --example checkpoint_speed -- FOLDER [RANKS]`

use std::error::Error;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;
use std::time::Instant;

use zeroshard::checkpoint::{Expected, Extras};
use zeroshard::config::Choice;
use zeroshard::frontend::{
    Dtype, Engine, Event, FutureExt, Gradient, Model, Param, Updater, Weight,
};
use zeroshard::{Config, LoadOptions, SaveOptions, World};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const CONFIG: &str = r#"{"zero_optimization": {"stage": 3}, "optimizer": {"type": "AdamW"}}"#;
const ROUNDS: usize = 5;

fn main() -> Result<()> {
    let mut args = std::env::args().skip(1);
    let scratch = tempfile::tempdir_in(args.next().ok_or("give a folder on the disk to time")?)?;
    let ranks = args.next().map_or(Ok(2), |ranks| ranks.parse())?;
    World::run_threads(ranks, |world| run(&world, scratch.path()))?.into_iter().collect()
}

fn run(world: &World, folder: &Path) -> Result<()> {
    [1_000, 100_000].into_iter().try_for_each(|len| crowded(world, folder, len))?;
    let mut engine = trained(world, gpt2())?;
    let share = 12 * engine.layout().params.iter().map(Param::numel).sum::<usize>() / world.size();
    let mut bytes: Vec<u8> = (0..share).map(|at| (at % 251) as u8).collect();
    let mut rows: Vec<(&str, Vec<f64>)> = Vec::new();
    let mut time = |name, action: &mut dyn FnMut() -> Result<()>| -> Result<()> {
        world.mean(0.0)?;
        let start = Instant::now();
        action()?;
        world.mean(0.0)?;
        match rows.iter_mut().find(|row| row.0 == name) {
            Some(row) => row.1.push(start.elapsed().as_secs_f64()),
            None => rows.push((name, vec![start.elapsed().as_secs_f64()])),
        }
        Ok(())
    };
    let (plain, saves) = (folder.join(format!("plain{}", world.rank())), folder.join("saves"));
    let (extras, expected) = (Extras::default(), Expected::default());
    for _ in 0..ROUNDS {
        time("plain write", &mut || {
            let mut file = File::create(&plain)?;
            file.write_all(&bytes)?;
            file.sync_all()?;
            Ok(File::open(folder)?.sync_all()?)
        })?;
        time("save", &mut || {
            Ok(engine.save_checkpoint(&saves, &SaveOptions::new(), &extras).block_on().map(drop)?)
        })?;
        for [read, load] in [["plain read, cold", "load, cold"], ["plain read", "load"]] {
            if read.ends_with("cold") && world.rank() == 0 {
                evict(folder)?;
            }
            time(read, &mut || Ok(File::open(&plain)?.read_exact(&mut bytes)?))?;
            time(load, &mut || {
                Ok(engine
                    .load_checkpoint(&saves, &LoadOptions::new(), &expected)
                    .block_on()
                    .map(drop)?)
            })?;
        }
        time("plain read, new memory", &mut || Ok(fs::read(&plain).map(drop)?))?;
        let background = SaveOptions::new().tag("background").async_save(true);
        time("async save returns", &mut || {
            Ok(engine.save_checkpoint(&saves, &background, &extras).block_on().map(drop)?)
        })?;
        engine.wait_for_checkpoint().block_on()?;
        fs::remove_file(&plain)?;
        if world.rank() == 0 {
            fs::remove_dir_all(&saves)?;
            File::open(folder)?.sync_all()?;
        }
    }
    if world.rank() == 0 {
        println!("{} bytes on {} rank(s), {ROUNDS} rounds", share * world.size(), world.size());
        for (name, mut times) in rows {
            times.sort_by(f64::total_cmp);
            let (least, median, most) = (times[0], times[ROUNDS / 2], times[ROUNDS - 1]);
            println!("{name:<24} median {median:.2} s, from {least:.2} to {most:.2}");
        }
    }
    Ok(())
}

/// Times the saves of a model of `len` elements into a folder with 1,000 of them, and into an empty one.
fn crowded(world: &World, folder: &Path, len: usize) -> Result<()> {
    let mut engine = trained(world, [("all".into(), len)].into_iter())?;
    let mut save = |into: String, tag: usize| -> Result<f64> {
        let (options, start) = (SaveOptions::new().tag(tag.to_string()), Instant::now());
        engine.save_checkpoint(&folder.join(into), &options, &Extras::default()).block_on()?;
        Ok(1e3 * start.elapsed().as_secs_f64())
    };
    (0..1000).try_for_each(|tag| save(format!("full{len}"), tag).map(drop))?;
    let pair =
        |tag| Ok((save(format!("full{len}"), tag)?, save(format!("empty{len}-{tag}"), tag)?));
    let (mut full, mut empty): (Vec<_>, Vec<_>) = (1000..1101).map(pair).collect::<Result<_>>()?;
    let [full, empty] =
        [&mut full, &mut empty].map(|times| *times.select_nth_unstable_by(50, f64::total_cmp).1);
    if world.rank() == 0 {
        println!("{len} elements: {full:.2} ms beside 1,000 checkpoints, {empty:.2} ms alone");
    }
    Ok(())
}

/// The unit and the length of each of GPT-2's parameters.
fn gpt2() -> impl Iterator<Item = (String, usize)> {
    let block =
        [768 * 2304, 2304, 768 * 768, 768 * 3072, 3072, 3072 * 768].into_iter().chain([768; 6]);
    let blocks = (0..12).flat_map(move |n| block.clone().map(move |len| (format!("h.{n}"), len)));
    let rest = [("wte", 50257 * 768), ("wpe", 1024 * 768), ("ln_f", 768), ("ln_f", 768)];
    rest.map(|(name, len)| (name.to_owned(), len)).into_iter().chain(blocks)
}

/// An engine that has taken one step.
fn trained(world: &World, lens: impl Iterator<Item = (String, usize)>) -> Result<Engine> {
    let param = |(index, (unit, len))| Param {
        name: format!("{unit}.part{index}.weight"),
        shape: vec![len],
        dtype: Dtype::F32,
        group: Some(0),
        frozen: false,
        ..Param::default()
    };
    let config: Config = CONFIG.parse()?;
    let Some(Choice::BuiltIn(hyper)) = config.settings().optimizer else { unreachable!() };
    let (params, updaters) = (lens.enumerate().map(param).collect(), vec![Updater::Kernel(hyper)]);
    let mut engine =
        Engine::new(world, &config, Model { params, updaters, ..Model::default() }).block_on()?;
    engine.begin_backward(Weight::Plain, engine.loss_scale()).block_on()?;
    for (param, spec) in engine.layout().clone().params.iter().enumerate() {
        let values: Vec<f32> = (0..spec.numel()).map(|at| (at % 251) as f32).collect();
        engine.reduce(&[Gradient { param, values: values[..].into() }]).block_on()?;
    }
    engine.handle(Event::EndBackward).block_on()?;
    engine.step(false).block_on()?;
    Ok(engine)
}

/// Drops the files under `path` from the page cache. Only Linux can.
fn evict(path: &Path) -> Result<()> {
    if path.is_dir() {
        return fs::read_dir(path)?.try_for_each(|entry| evict(&entry?.path()));
    }
    #[cfg(target_os = "linux")]
    rustix::fs::fadvise(File::open(path)?, 0, None, rustix::fs::Advice::DontNeed)?;
    Ok(())
}
