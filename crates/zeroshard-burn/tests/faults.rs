//! Jobs that are struck at random, with restarts and a rescue, end as undisturbed ones do.
//!
//! `ZEROSHARD_TEST_FAULTS` sets how many faults. This program starts itself as the ranks.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use burn::nn::{Dropout, DropoutConfig, Linear, LinearConfig};
use burn::tensor::{DType, Device, Distribution, Tensor};
use rustix::process::{Signal, getpid, kill_process};
use serde_json::json;
use zeroshard::frontend::xxh3_64;
use zeroshard::launch::{Launch, restarts_so_far};
use zeroshard_burn::{Config, Engine, LoadOptions, SaveOptions, World};

const RANKS: usize = 3;
const FAULTS_A_JOB: u32 = 10;

fn variable(name: &str) -> u64 {
    std::env::var(name).map_or(0, |text| text.parse().unwrap())
}

/// Runs in the job's folder. The last attempt ends at step `STEPS`, or soon after it has resumed.
#[test]
#[ignore = "it is one rank of the other test"]
fn rank() {
    let (world, device) = (World::from_env().unwrap(), Device::flex().autodiff());
    let (job, attempt) = (variable("JOB"), restarts_so_far());
    let config = json!({"optimizer": {"type": "AdamW"}, "zeroshard": {"rescue": "saves"},
        "zero_optimization": {"stage": 1 + job % 3, "stage3_param_persistence_threshold": 0},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 1000}}});
    device.seed(world.rank() as u64);
    let layer = || LinearConfig::new(64, 64).init(&device);
    let model: (Linear, Dropout, Linear) = (layer(), DropoutConfig::new(0.5).init(), layer());
    let mut engine =
        Engine::new(model, &config.to_string().parse::<Config>().unwrap(), &world).unwrap();
    engine.load_checkpoint("saves", &LoadOptions::new()).unwrap();
    let mut log = File::options().append(true).create(true).open("log").unwrap();
    let mut note =
        |what: &str, steps: u64| log.write_all(format!("{what} {steps}\n").as_bytes()).unwrap();
    (world.rank() == 0).then(|| note("resumed", engine.steps()));
    world.mean(0.0).unwrap();

    let dice = |of: u64, sides: u64| xxh3_64(format!("{job} {attempt} {of}").as_bytes()) % sides;
    let is_struck = variable("STEPS") == 0 && attempt < FAULTS_A_JOB;
    let (delay, start) = (Duration::from_micros(dice(0, 60_000)), Instant::now());
    let is_victim = is_struck && dice(1, RANKS as u64) == world.rank() as u64;
    let signal = [None, Some(Signal::KILL), Some(Signal::TERM)][dice(2, 3) as usize];
    if let Some(signal) = signal.filter(|_| is_victim) {
        std::thread::spawn(move || {
            std::thread::sleep(delay);
            kill_process(getpid(), signal)
        });
    }
    let may_panic = || assert!(!is_victim || signal.is_some() || start.elapsed() < delay);
    let last = if variable("STEPS") > 0 { variable("STEPS") } else { engine.steps() + 3 };
    while is_struck || engine.steps() < last {
        let x = Tensor::<2>::random([64, 64], Distribution::Default, &device);
        let loss = engine.forward(|(first, dropout, second), _| {
            let hidden = dropout.forward(first.forward(x));
            may_panic();
            second.forward(hidden).square().mean()
        });
        engine.backward(loss.unwrap()).unwrap();
        may_panic();
        engine.step().unwrap();
        note("finished", engine.steps());
        if engine.steps().is_multiple_of(16) {
            let options = SaveOptions::new().keep(2).async_save(engine.steps().is_multiple_of(32));
            engine.save_checkpoint("saves", &options, 0.into()).unwrap();
        }
    }
    engine.save_checkpoint("saves", &SaveOptions::new().tag("end").keep(1), 0.into()).unwrap();
    engine.save_model(".", DType::F32).unwrap();
}

/// Returns the job's log, and what its ranks said.
fn run(folder: &Path, job: u64, steps: u64) -> (Vec<(bool, u64)>, String) {
    let said = File::create(folder.join("said")).unwrap();
    let code = Launch { ranks: RANKS, port: None, restarts: FAULTS_A_JOB }.run(|_| {
        let mut rank = Command::new(std::env::current_exe().unwrap());
        rank.args(["--ignored", "--exact", "--nocapture", "rank"]).current_dir(folder);
        rank.env("JOB", job.to_string()).env("STEPS", steps.to_string());
        rank.stdout(Stdio::null()).stderr(said.try_clone().unwrap());
        rank
    });
    let said = fs::read_to_string(folder.join("said")).unwrap();
    assert_eq!(code.unwrap(), 0, "job {job}: {said}");
    let counts =
        ["saves", "saves/end"].map(|name| fs::read_dir(folder.join(name)).unwrap().count());
    assert_eq!(counts, [2, RANKS + 1], "job {job} has left files over");
    let entry = |line: &str| {
        (line.starts_with("resumed"), line.split_once(' ').unwrap().1.parse().unwrap())
    };
    (fs::read_to_string(folder.join("log")).unwrap().lines().map(entry).collect(), said)
}

#[test]
fn faults_cost_no_bit_and_outside_the_update_no_step() {
    let (jobs, mut losses) =
        (variable("ZEROSHARD_TEST_FAULTS").max(30) / u64::from(FAULTS_A_JOB), 0);
    for job in 0..jobs {
        let [struck, calm] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let (log, said) = run(struck.path(), job, 0);
        run(calm.path(), job, log.last().unwrap().1);
        let [got, want] =
            [&struck, &calm].map(|at| fs::read(at.path().join("model.safetensors")).unwrap());
        assert!(got == want, "job {job}: {said}");

        let attempts = Vec::from_iter(log.chunk_by(|_, next| !next.0));
        assert_eq!(attempts.len() as u32, FAULTS_A_JOB + 1, "job {job}: {said}");
        let is_loss = |pair: &&[&[(bool, u64)]]| pair[0].iter().any(|entry| entry.1 > pair[1][0].1);
        let lost = attempts.windows(2).filter(is_loss).count();
        assert!(lost <= said.matches("half applied").count(), "job {job}: {said}");
        losses += lost;
    }
    println!("{losses} of {} faults lost finished steps", jobs * u64::from(FAULTS_A_JOB));
}
