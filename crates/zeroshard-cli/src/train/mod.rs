//! `zeroshard train`: the parent checks the input and starts the ranks, which train.

mod batches;
mod console;
mod curve;
mod data;
mod handoff;
mod job;
mod memory;
mod metrics;
mod rank;
mod recipe;
mod resume;
mod sample;
mod saves;
mod start;
mod validation;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use zeroshard::launch::{Launch, is_rank};
use zeroshard_burn::{Error, World};

pub use self::console::show_logs;
use self::handoff::{Received, Sent};
use self::job::Job;
pub use self::saves::MODEL;
use crate::{FAILURE, device, say};

/// The hidden subcommand that the parent starts as each rank.
pub const RANK_COMMAND: &str = "__job";

const DEFAULT_RANKS: usize = 2;

#[derive(Clone, clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// Plain text, or JSONL or JSON with texts, prompts and completions, or chats; or a folder of such files
    data: PathBuf,
    /// Data to measure the validation loss on, before, during and after training
    #[arg(long, value_name = "FILE")]
    eval: Option<PathBuf>,
    /// A model to fine-tune: a Hugging Face hub name or a folder [default: a small new byte-level Llama]
    #[arg(long, value_name = "NAME_OR_FOLDER")]
    model: Option<PathBuf>,
    /// Train adapters of this rank, and leave the model's own weights frozen
    #[arg(long, value_name = "RANK", value_parser = clap::value_parser!(u16).range(1..=1024))]
    lora: Option<u16>,
    /// The learning rate [default: 3e-3; 1e-4 with --model; 5e-4 with --lora]
    #[arg(long, value_name = "X")]
    lr: Option<f64>,
    /// Sequences in a step, over all ranks [default: 16, or 4 with --model]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    batch: Option<u32>,
    /// Decides the order of the data, and new weights [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// How many processes share the work [default: 2]
    #[arg(long, value_name = "N")]
    ranks: Option<usize>,
    /// Where the model runs; the shards stay in the host's memory
    #[arg(long, value_enum, default_value_t)]
    device: device::Kind,
    /// What is sharded: 0 nothing, 1 optimizer state, 2 also gradients, 3 also weights
    /// [default: the config's, else 3]
    #[arg(long, value_name = "S", value_parser = clap::value_parser!(u8).range(0..=3))]
    stage: Option<u8>,
    /// A DeepSpeed JSON config: optimizer, schedule, batch sizes, precision
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// How many optimizer steps to take [default: 500, or 20 with --model; at least one pass over rows]
    #[arg(long, value_name = "K", value_parser = clap::value_parser!(u64).range(1..=1_000_000_000))]
    steps: Option<u64>,
    /// Tokens in a sequence [default: 64, or 128 with --model; rows are cut at 1024]
    #[arg(long, value_name = "T")]
    seq_len: Option<usize>,
    /// A folder for checkpoints, metrics, a loss curve and the finished model [default: nothing is written]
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
    /// Print each sequence's tokens and which are targets, as JSON, and don't train
    #[arg(long, hide = true, conflicts_with = "out")]
    print_tokens: bool,
}

/// Runs the command and returns its exit code.
pub fn run(args: &Args) -> Result<u8> {
    if is_rank() {
        return run_launched(args);
    }
    let ranks = args.ranks.unwrap_or(DEFAULT_RANKS);
    show_logs();
    let (job, words) = Job::prepare(args, ranks)?;
    if args.print_tokens {
        for piece in job.training.find(&words).pieces(job.batches.seq_len) {
            say(&serde_json::to_string(&data::sequence(piece))?);
        }
        return Ok(0);
    }
    let sent = Sent::new(&job, &words)?;
    drop(words);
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
    if world.rank() == 0 {
        show_logs();
    }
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
