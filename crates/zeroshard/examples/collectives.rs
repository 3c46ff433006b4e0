//! Times the engine's gather and reduce of one fp32 bucket, beside a `memcpy` of as many bytes.
//!
//! ```text
//! cargo run --release -p zeroshard --example collectives [-- --json]
//! ```
//!
//! That starts 2 ranks over shared memory. Built with `--features mpi`, it also runs under `mpirun`.
//! All ranks copy at once, so that `memcpy` competes for memory as the collectives do.

use std::error::Error;
use std::ffi::OsString;
use std::hint::black_box;
use std::process::ExitCode;
use std::time::Instant;

use zeroshard::frontend::comm::Memory;
use zeroshard::frontend::{Dtype, Engine, FutureExt, Gradient, MASTER, Model, Param, Weight};
use zeroshard::launch::{is_rank, launch};
use zeroshard::{Config, Result, World};

const RANKS: usize = 2;
const SAMPLES: usize = 9;
/// A sample repeats its operation until it has moved this much.
const SAMPLE_BYTES: usize = 16 << 20;

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let args: Vec<OsString> = std::env::args_os().skip(1).collect();
    let json = match &args[..] {
        [] => false,
        [flag] if flag == "--json" => true,
        _ => return Err("the only option is --json".into()),
    };
    if !is_rank() {
        return Ok(launch(RANKS, std::env::current_exe()?.as_os_str(), &args)?.into());
    }
    let world = World::from_env()?;
    if !json && world.rank() == 0 {
        println!("over      KiB  memcpy GB/s  gather GB/s  of memcpy  reduce GB/s  of memcpy");
    }
    for bytes in (12..=26).step_by(2).map(|power| 1usize << power) {
        let (transport, [memcpy, gather, reduce]) = measure(&world, bytes)?;
        let line = match json {
            true => serde_json::json!({
                "transport": transport, "ranks": world.size(), "bytes": bytes,
                "memcpy_gb_s": memcpy, "gather_gb_s": gather, "reduce_gb_s": reduce,
            })
            .to_string(),
            false => format!(
                "{transport:<4} {:>8} {memcpy:>12.2} {gather:>12.2} {:>9.0}% {reduce:>12.2} {:>9.0}%",
                bytes >> 10,
                100.0 * gather / memcpy,
                100.0 * reduce / memcpy,
            ),
        };
        if world.rank() == 0 {
            println!("{line}");
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// The transport's name, and the speeds of `memcpy`, gather and reduce in GB/s of the whole bucket.
fn measure(world: &World, bytes: usize) -> Result<(&'static str, [f64; 3])> {
    let config = Config::default()
        .with("zero_optimization.stage", 3)?
        .with("zero_optimization.stage3_param_persistence_threshold", 0)?;
    let param = Param {
        name: "weight".into(),
        shape: vec![bytes / 4],
        dtype: Dtype::F32,
        group: Some(0),
        frozen: false,
        ..Param::default()
    };
    let model = Model { params: vec![param], ..Model::default() };
    let engine = Engine::new(world, &config, model).block_on()?;
    // Aligned and in huge pages, as the engine's own buffers are. Others can slow `memcpy` tenfold.
    let (mut source, mut copy) = (Memory::zeroed(bytes)?, Memory::zeroed(bytes)?);
    let values: &mut [f32] = bytemuck::cast_slice_mut(source.bytes_mut());
    values.fill(1.0);
    let values = &*values;
    engine.write(0, MASTER, values.into()).block_on()?;
    engine.publish("initialize", &[0]).block_on()?;
    engine.begin_backward(Weight::Plain, 1.0).block_on()?;

    let gradient = Gradient { param: 0, values: values.into() };
    let speeds = [
        speed(world, bytes, || {
            black_box(copy.bytes_mut()).copy_from_slice(black_box(bytemuck::cast_slice(values)));
            Ok(())
        })?,
        speed(world, bytes, || engine.gather(0).block_on().map(|leases| drop(black_box(leases))))?,
        speed(world, bytes, || engine.reduce(&[gradient]).block_on())?,
    ];
    Ok((if engine.summary(None, None).contains("over mpi") { "mpi" } else { "shm" }, speeds))
}

/// The median speed of the slowest rank, in GB/s.
fn speed(world: &World, bytes: usize, mut operation: impl FnMut() -> Result<()>) -> Result<f64> {
    let repeats = SAMPLE_BYTES.div_ceil(bytes);
    operation()?;
    let mut seconds = Vec::new();
    for _ in 0..SAMPLES {
        world.all_gather(&[])?;
        let start = Instant::now();
        (0..repeats).try_for_each(|_| operation())?;
        let all = world.all_gather(&[start.elapsed().as_secs_f64()])?;
        seconds.push(all.concat().into_iter().fold(0.0, f64::max));
    }
    seconds.sort_by(f64::total_cmp);
    Ok((bytes * repeats) as f64 / seconds[SAMPLES / 2] / 1e9)
}
