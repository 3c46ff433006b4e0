//! The `zeroshard` command line. It is a library so that the Python wheel can carry it too.

#[cfg(feature = "train")]
mod device;
mod export;
#[cfg(feature = "train")]
mod generate;
mod inspect;
#[cfg(feature = "train")]
mod llama;
mod plan;
#[cfg(feature = "train")]
mod random;
mod stand_in;
#[cfg(feature = "train")]
mod train;

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use clap::error::ErrorKind;
use zeroshard::launch::Launch;

const FAILURE: u8 = 1;
const BAD_USAGE: u8 = 2;

/// ZeRO training: weights, gradients and optimizer state, sharded over ranks
#[derive(Parser)]
#[command(name = "zeroshard", bin_name = "zeroshard", version)]
enum Command {
    /// Train or fine-tune a language model on text or chats
    #[cfg(feature = "train")]
    Train(train::Args),
    /// Continue a prompt with a model, or answer it if the model has a chat template
    #[cfg(feature = "train")]
    Generate(generate::Args),
    /// One rank of `train`, which starts it
    #[cfg(feature = "train")]
    #[command(name = train::RANK_COMMAND, hide = true)]
    TrainRank { descriptor: u32 },
    #[cfg(not(feature = "train"))]
    #[command(name = "train", alias = "generate", hide = true, disable_help_flag = true)]
    WithoutBurn {
        #[arg(allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// Run a program as the ranks of one job, dividing the cores among them
    Launch {
        /// How many processes to start
        #[arg(long, value_name = "N", allow_negative_numbers = true)]
        ranks: usize,
        /// How often to start all ranks again after one has failed
        #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true)]
        max_restarts: u32,
        /// The program and its arguments, after `--`
        #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Run a command so that `import deepspeed`, in it and its children, is zeroshard
    AsDeepspeed {
        /// The command and its arguments, after `--`
        #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// DeepSpeed's launcher for one machine, for which zeroshard is standing in
    #[command(hide = true)]
    Deepspeed(stand_in::Launcher),
    /// Say how much memory, disk and traffic a job needs on each rank
    Plan(plan::Args),
    /// List what a checkpoint holds, and verify every checksum
    Inspect {
        /// A checkpoint, or a folder of them
        checkpoint: PathBuf,
    },
    /// Write a checkpoint's model as plain safetensors, in Hugging Face's layout
    Export(export::Args),
}

/// Runs a command line, whose first word is the program's name, and returns the exit code.
#[doc(hidden)]
pub fn run(args: impl IntoIterator<Item = OsString>) -> u8 {
    match Command::try_parse_from(args) {
        Ok(command) => execute(command).unwrap_or_else(|error| {
            print_error(&format!("{error:#}"));
            FAILURE
        }),
        Err(error) => print_usage(&error),
    }
}

fn execute(command: Command) -> Result<u8> {
    match command {
        #[cfg(feature = "train")]
        Command::Train(args) => train::run(&args),
        #[cfg(feature = "train")]
        Command::TrainRank { descriptor } => train::run_rank(descriptor),
        #[cfg(feature = "train")]
        Command::Generate(args) => generate::run(&args).map(|()| 0),
        #[cfg(not(feature = "train"))]
        Command::WithoutBurn { .. } => anyhow::bail!(
            "the Python package has no `train` or `generate`; in a clone of zeroshard, run `cargo run \
             --release -- train ...`, or `cargo install --path crates/zeroshard-cli`"
        ),
        Command::AsDeepspeed { command } => stand_in::run_as_deepspeed(&command),
        Command::Deepspeed(launcher) => launcher.run(),
        Command::Plan(args) => plan::run(&args).map(|()| 0),
        Command::Inspect { checkpoint } => inspect::run(&checkpoint),
        Command::Export(args) => export::run(&args).map(|()| 0),
        Command::Launch { ranks, max_restarts, command } => {
            let launch = Launch { ranks, port: None, restarts: max_restarts };
            Ok(launch.run_program(&command[0], &command[1..])?)
        }
    }
}

/// Prints help or the version in full, and a mistake on one line.
fn print_usage(error: &clap::Error) -> u8 {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        let _ = error.print();
        return if error.use_stderr() { BAD_USAGE } else { 0 };
    }
    let text = error.to_string();
    let parts = text.trim_start_matches("error: ").split("\n\n").map(str::trim);
    let parts = parts.filter(|part| !part.starts_with("Usage:") && !part.starts_with("For more"));
    print_error(&parts.chain(["see --help"]).collect::<Vec<_>>().join("; "));
    BAD_USAGE
}

/// Prints a result. A closed pipe is no error.
fn say(text: &str) {
    let _ = writeln!(std::io::stdout(), "{text}");
}

/// Writes one line at once, so that ranks can't interleave theirs.
fn print_error(message: &str) {
    let line = message.lines().map(str::trim).collect::<Vec<_>>().join(" ");
    let _ = std::io::stderr().write_all(format!("error: {line}\n").as_bytes());
}
