//! `zeroshard train`: the parent checks the input and starts the ranks, which train.

mod batches;
mod console;
mod handoff;
mod job;
mod memory;
mod metrics;
mod rank;
mod recipe;
mod resume;
mod sample;
mod saves;
mod text;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use zeroshard::launch::{Launch, is_rank};
use zeroshard_burn::{Error, World};

use self::handoff::{Received, Sent};
use self::job::Job;
use crate::FAILURE;

/// The hidden subcommand that the parent starts as each rank.
pub const RANK_COMMAND: &str = "__job";

const DEFAULT_RANKS: usize = 2;

#[derive(Clone, clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// A text file, or a folder of them
    text: PathBuf,
    /// A Llama to fine-tune: a Hugging Face hub name or a folder [default: a small new byte-level one]
    #[arg(long, value_name = "NAME_OR_FOLDER")]
    model: Option<PathBuf>,
    /// How many processes share the work [default: 2]
    #[arg(long, value_name = "N")]
    ranks: Option<usize>,
    /// What is sharded: 0 nothing, 1 optimizer state, 2 also gradients, 3 also weights
    /// [default: the config's, else 3]
    #[arg(long, value_name = "S", value_parser = clap::value_parser!(u8).range(0..=3))]
    stage: Option<u8>,
    /// A DeepSpeed JSON config: optimizer, schedule, batch sizes, precision
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// How many optimizer steps to take [default: 500, or 20 with --model]
    #[arg(long, value_name = "K", value_parser = clap::value_parser!(u64).range(1..=1_000_000_000))]
    steps: Option<u64>,
    /// Tokens in a sequence [default: 64, or 128 with --model]
    #[arg(long, value_name = "T")]
    seq_len: Option<usize>,
    /// A folder for checkpoints, metrics.jsonl and the finished model [default: nothing is written]
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
    /// Go on from the newest checkpoint in --out, with that run's values for flags not given
    #[arg(long, requires = "out")]
    resume: bool,
    /// Save a checkpoint every K steps [default: every 10 s, or less often if saving is slow]
    #[arg(long, value_name = "K", requires = "out", value_parser = clap::value_parser!(u64).range(1..))]
    save_every: Option<u64>,
    /// How often to start all ranks again, from the newest checkpoint, after one has failed
    #[arg(long, value_name = "N", requires = "out")]
    max_restarts: Option<u32>,
}

/// Runs the command and returns its exit code.
pub fn run(args: &Args) -> Result<u8> {
    if is_rank() {
        return run_launched(args);
    }
    let ranks = args.ranks.unwrap_or(DEFAULT_RANKS);
    let sent = Job::prepare(args, ranks).and_then(|(job, tokens)| Sent::new(&job, &tokens))?;
    let program =
        std::env::current_exe().context("can't find this program's own file to start the ranks")?;
    let launch = Launch { ranks, port: None, restarts: args.max_restarts.unwrap_or(0) };
    Ok(launch.run_program(
        program.as_os_str(),
        &[RANK_COMMAND.into(), sent.descriptor().to_string().into()],
    )?)
}

/// Runs one rank of the job that the parent left at `descriptor`.
pub fn run_rank(descriptor: u32) -> Result<u8> {
    let received = Received::open(descriptor)?;
    let world = World::from_env()?;
    report_once(rank::train(&received.job, received.tokens(), &world), &world)
}

/// Under `zeroshard launch` there is no parent to check the input, so every rank does.
fn run_launched(args: &Args) -> Result<u8> {
    let world = World::from_env()?;
    let prepared = (|| {
        let (asked, started) = (args.ranks.unwrap_or(world.size()), world.size());
        ensure!(
            asked == started,
            "--ranks is {asked}, but the launcher started {started}; leave --ranks out"
        );
        ensure!(
            args.max_restarts.is_none(),
            "the launcher restarts the ranks; give --max-restarts to it"
        );
        Job::prepare(args, started)
    })();
    let failed = world.all_gather(&[f64::from(prepared.is_err())])?;
    if failed.iter().position(|flag| flag[0] != 0.0).is_some_and(|first| first != world.rank()) {
        return Ok(FAILURE);
    }
    let (job, tokens) = prepared?;
    report_once(rank::train(&job, &tokens, &world), &world)
}

/// Every rank gets the engine's errors, so those are left to rank 0 to print.
fn report_once(result: Result<u8>, world: &World) -> Result<u8> {
    let is_shared =
        |error: &anyhow::Error| !matches!(error.downcast_ref(), None | Some(Error::System(_)));
    match result {
        Err(error) if world.rank() > 0 && is_shared(&error) => Ok(FAILURE),
        result => result,
    }
}
