//! `zeroshard plan`: what a job needs on each rank, at every stage, before it starts.

mod adapters;
mod cluster;
mod shapes;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use zeroshard::Config;
use zeroshard::config::{Choice, Offload, TransportKind};
use zeroshard::frontend::comm::MAX_RANKS;
use zeroshard::frontend::{Hyper, Param, Rule, Updater, muon};
use zeroshard::plan::{Plan, Runner, show_bytes};

use crate::say;

const MOST_RANKS: usize = 1 << 20;
const COLUMNS: [&str; 7] = ["stage", "device", "host", "disk", "sent a step", "state", "in use"];

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("size").required(true))]
pub struct Args {
    /// A DeepSpeed JSON config
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// How many ranks share the model
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    ranks: usize,
    /// The number of parameters, such as 7.5e9 or 7.5B
    #[arg(long, value_name = "COUNT", group = "size", allow_hyphen_values = true)]
    #[arg(value_parser = shapes::parse_count)]
    params: Option<usize>,
    /// A safetensors folder, or a model in the Hugging Face cache; only its shapes are read
    #[arg(long, value_name = "NAME_OR_FOLDER", group = "size")]
    model: Option<PathBuf>,
    /// What runs the model [default: by zeroshard.transport, and cpu for "auto"]
    #[arg(long, value_name = "WHAT")]
    on: Option<Target>,
    #[command(flatten)]
    adapters: adapters::Adapters,
    #[command(flatten)]
    links: cluster::Links,
    /// Print JSON, with sizes in bytes
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Target {
    /// PyTorch on one machine's CPUs
    Cpu,
    /// PyTorch over torch.distributed: on GPUs, or on several machines
    Gpu,
    /// Burn, as in `zeroshard train`
    Burn,
}

pub fn run(args: &Args) -> Result<()> {
    let ranks = args.ranks;
    ensure!(
        (1..=MOST_RANKS).contains(&ranks),
        "--ranks must be from 1 to {MOST_RANKS}, not {ranks}"
    );
    let config = Config::from_file(&args.config)?;
    config.warnings().iter().for_each(|warning| eprintln!("warning: {warning}"));
    let (given, accumulation) = (config.settings(), config.batch(ranks)?.accumulation);
    let (runner, mut notes) = (runner(args, given.transport), Vec::new());
    notes.push(
        "Activations are not counted, nor gradients that backward has yet to hand over.".into(),
    );

    let shapes = match (&args.model, args.params) {
        (Some(model), _) => shapes::of_model(model)?,
        (None, count) => {
            let shapes = shapes::of_count(count.unwrap_or(0));
            let units = shapes.len();
            notes.push(format!(
                "--params assumes {units} equal unit(s); --model reads the real ones."
            ));
            shapes
        }
    };
    let param = |(name, shape)| Param {
        name,
        shape,
        dtype: given.precision,
        group: Some(0),
        frozen: false,
        ..Param::default()
    };
    let params: Vec<Param> = shapes.into_iter().map(param).collect();
    let count: usize = params.iter().map(Param::numel).sum();
    let params = args.adapters.apply(params, &mut notes)?;
    let hyper = match &given.optimizer {
        Some(Choice::BuiltIn(hyper)) => *hyper,
        _ => {
            notes
                .push("The config names no built-in optimizer, so Adam's state is assumed.".into());
            let rule =
                Rule::Adam { betas: [0.0; 2], eps: 0.0, decoupled: false, bias_correction: true };
            Hyper { lr: 0.0, weight_decay: 0.0, rule }
        }
    };
    let offloads = [&given.offload_optimizer, &given.offload_param];
    if runner != Runner::Torch && offloads.iter().any(|to| matches!(to, Offload::Cpu { .. })) {
        notes
            .push("On a CPU, device and host are one memory, so cpu offload saves nothing.".into());
    }
    if matches!(runner, Runner::Copies | Runner::Mpi) {
        notes
            .push("Burn has its own copy of the weights that stay whole, which is counted.".into());
    }

    if let Some(size) = given.shard_size {
        notes.push(match runner {
            Runner::Mpi => "shard_size has no effect over MPI.".into(),
            _ => format!("From stage 1 on, state is cut over groups of {size} rank(s)."),
        });
    }
    if given.fp8.enabled {
        notes.push("FP8 saves no training state. At stage 3 it gathers less than is shown.".into());
    }

    let (optimizer, updater) = (hyper.rule.name(), Updater::Kernel(hyper));
    let side = given.side_optimizer.map(Updater::Kernel);
    let is_aside =
        |param: &Param| args.model.is_some() && !muon::is_for_muon(&param.name, param.shape.len());
    let of = |param| side.as_ref().filter(|_| is_aside(param)).or(Some(&updater));
    let updaters = Vec::from_iter(params.iter().map(|param| of(param).filter(|_| !param.frozen)));
    if side.is_some() && args.model.is_none() {
        notes.push(
            "--params counts each unit as one matrix of Muon's, and nothing for Adam.".into(),
        );
    }
    let plan_of = |config: &Config| -> Result<Plan> {
        Ok(Plan::new(&params, &updaters, config.settings(), (ranks, accumulation), runner)?)
    };
    let plan_at = |stage: u8| -> Result<Plan> {
        let config = config.with("zero_optimization.stage", stage)?;
        plan_of(&config)
    };
    let own = plan_at(given.stage)?;
    let estimates = args.links.estimate(&config, ranks, plan_of)?;
    // An offload section that the config's own stage ignores may be incomplete.
    let plans = (0..=3).filter_map(|stage| Some((stage, plan_at(stage).ok()?))).collect::<Vec<_>>();
    let on = match runner {
        Runner::Views => "PyTorch on one machine's CPUs",
        Runner::Copies => "Burn on one machine",
        Runner::Mpi => "Burn over MPI",
        Runner::Torch => "PyTorch over torch.distributed",
    };
    if args.json {
        let mut all = to_json(given.stage, &own);
        let stages = plans.iter().map(|(stage, plan)| to_json(*stage, plan));
        (all["ranks"], all["params"], all["on"]) = (ranks.into(), count.into(), on.into());
        (all["stages"], all["notes"]) = (stages.collect(), notes.into());
        if let Some(estimates) = &estimates {
            all["communication_estimate"] = estimates.to_json();
        }
        say(&format!("{all:#}"));
    } else {
        let precision = given.precision;
        say(&format!(
            "{count} parameters in {precision} with {optimizer}, on {ranks} rank(s) of {on}\n\
             Bytes for each rank:\n\n{}\n\n\
             * is the config's stage. Device, host and disk hold the training state, and the \
             units and buffers in use.\n{}",
            table(&plans, given.stage),
            notes.join("\n")
        ));
        estimates.iter().for_each(|estimates| say(&estimates.to_text()));
    }
    Ok(())
}

fn runner(args: &Args, transport: TransportKind) -> Runner {
    let one_machine = args.ranks <= MAX_RANKS;
    match (args.on, transport) {
        (Some(Target::Burn), TransportKind::Mpi) | (None, TransportKind::Mpi) => Runner::Mpi,
        (Some(Target::Burn), _) if one_machine => Runner::Copies,
        (Some(Target::Burn), _) => Runner::Mpi,
        (Some(Target::Gpu), _) | (_, TransportKind::Torch) => Runner::Torch,
        _ if one_machine => Runner::Views,
        _ => Runner::Torch,
    }
}

fn to_json(stage: u8, Plan { memory, sent, shard_size, .. }: &Plan) -> Value {
    json!({
        "stage": stage, "shard_size": shard_size, "device_bytes": memory.device, "host_bytes": memory.host,
        "disk_bytes": memory.disk, "sent_bytes_per_step": sent,
        "bytes_by_kind": {
            "weights": memory.weights, "masters": memory.masters, "gradients": memory.gradients,
            "moments": memory.moments, "gathered": memory.gathered, "buffers": memory.buffers,
        },
    })
}

fn table(plans: &[(u8, Plan)], own: u8) -> String {
    let row = |mark: &str, cells: [String; 7]| {
        let rest: String = cells[1..].iter().map(|cell| format!("{cell:>13}")).collect();
        format!("{mark} {:>5}{rest}", cells[0])
    };
    let rows = plans.iter().map(|(stage, Plan { memory: m, sent, .. })| {
        let sizes = [0, m.device, m.host, m.disk, *sent, m.total(), m.gathered + m.buffers];
        let mut cells = sizes.map(show_bytes);
        cells[0] = stage.to_string();
        row(if *stage == own { "*" } else { " " }, cells)
    });
    [row(" ", COLUMNS.map(String::from))].into_iter().chain(rows).collect::<Vec<_>>().join("\n")
}
