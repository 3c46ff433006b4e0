//! `zeroshard as-deepspeed`, and the `deepspeed` launcher that it puts on the path.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use zeroshard::launch::Launch;

/// The Python package sets it to its interpreter, together with the paths of the stand-in.
const PYTHON_VARIABLE: &str = "ZEROSHARD_PYTHON";
/// DeepSpeed reads it without being asked.
const DEFAULT_HOSTFILE: &str = "/job/hostfile";

fn python() -> Result<OsString> {
    std::env::var_os(PYTHON_VARIABLE).context(
        "this command comes with the Python package; install that with pip, and run \
         `python -m zeroshard as-deepspeed -- COMMAND`",
    )
}

/// Becomes `command`.
pub fn run_as_deepspeed(command: &[OsString]) -> Result<u8> {
    python()?;
    let error = Command::new(&command[0]).args(&command[1..]).exec();
    bail!("could not start {}: {error}; check the command after --", command[0].display())
}

#[derive(clap::Args)]
#[command(rename_all = "snake_case", args_override_self = true, infer_long_args = true)]
#[command(allow_negative_numbers = true)]
pub struct Launcher {
    /// How many ranks to start. The default is one for each GPU, or one
    #[arg(long, alias = "num_accelerators", value_name = "N")]
    num_gpus: Option<i64>,
    /// The GPUs to use, as in localhost:0,1
    #[arg(long, short, value_name = "GPUS", conflicts_with = "exclude")]
    include: Option<String>,
    /// The GPUs to leave out, written the same way
    #[arg(long, short, value_name = "GPUS")]
    exclude: Option<String>,
    /// The port on loopback at which the ranks meet. The default is a free one
    #[arg(long, value_name = "PORT")]
    master_port: Option<u16>,
    /// Run SCRIPT as a module
    #[arg(long, conflicts_with = "no_python")]
    module: bool,
    /// Run SCRIPT by itself, and not with Python
    #[arg(long)]
    no_python: bool,
    /// Don't pass --local_rank to SCRIPT
    #[arg(long)]
    no_local_rank: bool,
    /// Refused: several machines go through torchrun
    #[arg(long, short = 'H', value_name = "FILE")]
    hostfile: Option<String>,
    /// Only 1
    #[arg(long, value_name = "N")]
    num_nodes: Option<i64>,
    #[command(flatten)]
    _idle: Idle,
    /// The script and its arguments
    #[arg(value_name = "SCRIPT", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// DeepSpeed's flags that change nothing on one machine.
#[derive(clap::Args)]
struct Idle {
    #[arg(long = "master_addr", hide = true)]
    _master_addr: Option<String>,
    #[arg(long = "node_rank", hide = true)]
    _node_rank: Option<i64>,
    #[arg(long = "launcher", hide = true)]
    _launcher: Option<String>,
    #[arg(long = "force_multi", hide = true)]
    _force_multi: bool,
    #[arg(long = "enable_each_rank_log", hide = true, value_parser = ["None"])]
    _enable_each_rank_log: Option<String>,
    #[arg(long = "no_ssh_check", hide = true)]
    _no_ssh_check: bool,
    #[arg(long = "bind_cores_to_rank", hide = true)]
    _bind_cores_to_rank: bool,
}

impl Launcher {
    pub fn run(&self) -> Result<u8> {
        self.check_one_machine()?;
        let python = python()?;
        let gpus = match (&self.include, &self.exclude) {
            (Some(included), _) => slots("--include", included)?,
            (_, Some(excluded)) => {
                let excluded = slots("--exclude", excluded)?;
                let is_left = |gpu: &usize| excluded.as_ref().is_some_and(|all| !all.contains(gpu));
                let left = Vec::from_iter((0..count_gpus(&python, true)?).filter(is_left));
                ensure!(!left.is_empty(), "--exclude leaves no GPU; exclude fewer");
                Some(left)
            }
            _ => None,
        };
        let ranks = match (&gpus, self.num_gpus.and_then(|count| usize::try_from(count).ok())) {
            (Some(_), Some(_)) => bail!("--num_gpus cannot be used with --include or --exclude"),
            (Some(gpus), _) => gpus.len(),
            (_, Some(count)) => count,
            _ => count_gpus(&python, false)?.max(1),
        };
        let visible = gpus.map(|gpus| Vec::from_iter(gpus.iter().map(usize::to_string)).join(","));
        Ok(Launch { ranks, port: self.master_port, restarts: 0 }.run(|rank| {
            let mut command = Command::new(if self.no_python { &self.command[0] } else { &python });
            if !self.no_python {
                command.arg("-u").args(self.module.then_some("-m")).arg(&self.command[0]);
            }
            command.args((!self.no_local_rank).then(|| format!("--local_rank={rank}")));
            command.args(&self.command[1..]).env("LOCAL_SIZE", ranks.to_string());
            command.envs([("CROSS_RANK", "0"), ("CROSS_SIZE", "1")]);
            command.envs(visible.iter().map(|gpus| ("CUDA_VISIBLE_DEVICES", gpus)));
            command
        })?)
    }

    fn check_one_machine(&self) -> Result<()> {
        let text = std::fs::read(self.hostfile.as_deref().unwrap_or(DEFAULT_HOSTFILE)).ok();
        let text = text.filter(|bytes| !bytes.is_empty()).map(|b| zeroshard::text::decode(&b));
        // Scripts pass these to say that there is none.
        let is_named =
            self.hostfile.iter().any(|name| !["", "None", "/dev/null"].contains(&&**name));
        let nodes = self.num_nodes.filter(|&nodes| nodes > 1);
        let is_remote = |filter: &String| filter.contains('@');
        if !is_named && text.is_none() && nodes.is_none() && !self.include.iter().any(is_remote) {
            return Ok(());
        }
        let lines = text.iter().flat_map(|text| text.lines());
        let hosts = lines.map(|line| line.split('#').next().unwrap_or_default().trim());
        let hosts = Vec::from_iter(hosts.filter_map(|line| line.split_once("slots=")));
        let (first, slots) = hosts.first().map_or(("FIRST_HOST", "gpu"), |(a, b)| (a.trim(), b));
        let nodes = nodes.map_or(hosts.len().to_string(), |nodes| nodes.to_string());
        let command = Vec::from_iter(self.command.iter().map(|word| word.to_string_lossy()));
        bail!(
            "zeroshard is standing in for DeepSpeed, and reads no hostfile and starts no ranks on \
             other machines; run this on each machine, with I from 0: zeroshard as-deepspeed -- \
             torchrun --nnodes {} --node-rank I --nproc-per-node {slots} --master-addr {first} {}{}",
            if nodes == "0" { "N" } else { &nodes },
            if self.module { "-m " } else { "" },
            command.join(" ")
        )
    }
}

/// The GPUs in `localhost:0,1`, or `None` for all of them.
fn slots(flag: &str, filter: &str) -> Result<Option<Vec<usize>>> {
    let advice = || format!("{flag} is {filter:?}; write this machine's GPUs as localhost:0,1");
    let (host, slots) = filter.split_once(':').map_or((filter, None), |(a, b)| (a, Some(b)));
    ensure!(host == "localhost", advice());
    let parse = |slots: &str| slots.split(',').map(|slot| slot.trim().parse()).collect();
    let slots: Option<std::collections::BTreeSet<usize>> = slots
        .map(parse)
        .transpose()
        .map_err(|_: std::num::ParseIntError| anyhow::anyhow!(advice()))?;
    Ok(slots.map(Vec::from_iter))
}

/// The GPUs that PyTorch sees, or with `all`, those that the machine has.
fn count_gpus(python: &OsString, all: bool) -> Result<usize> {
    let mut command = Command::new(python);
    command.args(["-c", "import torch; print(torch.cuda.device_count())"]);
    if all {
        command.env_remove("CUDA_VISIBLE_DEVICES");
    }
    let count = command
        .output()
        .ok()
        .and_then(|output| String::from_utf8_lossy(&output.stdout).lines().last()?.parse().ok());
    count.context("PyTorch could not count the GPUs; give --num_gpus")
}
