//! The estimate of a step's communication for each stage and `shard_size`, from the links' speeds.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use zeroshard::Config;
use zeroshard::frontend::Mesh;
use zeroshard::plan::{Cluster, Plan, show_bytes};

const CAVEAT: &str = "This is an estimate from the speeds given, not a measurement. It adds up \
                      all collectives of a step, though most overlap with compute.";

#[derive(clap::Args)]
#[command(next_help_heading = "Estimating communication")]
pub struct Links {
    /// GB/s from one rank to the others on its machine, in one direction
    #[arg(long, value_name = "GB_PER_S", allow_negative_numbers = true)]
    link_speed: Option<f64>,
    /// GB/s from one machine to the others, over all its network cards
    #[arg(long, value_name = "GB_PER_S", allow_negative_numbers = true, requires = "link_speed")]
    network_speed: Option<f64>,
    /// The ranks on one machine
    #[arg(long, value_name = "N", default_value_t = 8, requires = "link_speed")]
    machine_size: usize,
    /// Microseconds that each step of a collective takes to start
    #[arg(long, value_name = "US", default_value_t = 10.0, requires = "link_speed")]
    #[arg(allow_negative_numbers = true)]
    latency: f64,
}

/// A stage, its plan at some `shard_size`, and its seconds.
pub struct Estimates(Vec<(u8, Plan, f64)>);

impl Links {
    /// `None` unless a speed is given.
    pub fn estimate(
        &self,
        config: &Config,
        ranks: usize,
        plan_of: impl Fn(&Config) -> Result<Plan>,
    ) -> Result<Option<Estimates>> {
        let Some(link) = self.link_speed else { return Ok(None) };
        let machine_size = self.machine_size.min(ranks);
        ensure!(machine_size > 0, "--machine-size must be at least 1");
        ensure!(
            ranks == machine_size || self.network_speed.is_some(),
            "{ranks} ranks take several machines of {machine_size}; give --network-speed, or \
             another --machine-size"
        );
        let network = self.network_speed.unwrap_or(link);
        for (flag, speed) in [("--link-speed", link), ("--network-speed", network)] {
            ensure!(speed > 0.0 && speed.is_finite(), "{flag} must be above 0, not {speed}");
        }
        let latency = self.latency;
        ensure!(
            latency >= 0.0 && latency.is_finite(),
            "--latency must be 0 or more, not {latency}"
        );
        let cluster = Cluster {
            machine_size,
            link: 1e9 * link,
            network: 1e9 * network,
            latency: 1e-6 * latency,
        };

        // A group of less than a machine saves little traffic and takes much more memory.
        let mut sizes = Mesh::shard_sizes(ranks);
        sizes.retain(|&size| {
            let is_regular =
                size.is_multiple_of(machine_size) && (size / machine_size).is_power_of_two();
            is_regular || size == ranks || Some(size) == config.settings().shard_size
        });
        let choices = (1..=3).flat_map(|stage| sizes.iter().map(move |&size| (stage, size)));
        let estimate = |(stage, size): (u8, usize)| {
            let config = config.with("zero_optimization.mics_shard_size", 0).ok()?;
            let config = config.with("zeroshard.shard_size", size).ok()?;
            let plan = plan_of(&config.with("zero_optimization.stage", stage).ok()?).ok()?;
            let seconds = plan.seconds(&cluster);
            (stage == 0 || plan.shard_size == size).then_some((stage, plan, seconds))
        };
        Ok(Some(Estimates([(0, 1)].into_iter().chain(choices).filter_map(estimate).collect())))
    }
}

impl Estimates {
    pub fn to_json(&self) -> Value {
        let rows = self.0.iter().map(|(stage, plan, seconds)| {
            json!({
                "stage": stage, "shard_size": plan.shard_size, "device_bytes": plan.memory.device,
                "sent_bytes_per_step": plan.sent, "seconds_per_step": seconds,
            })
        });
        json!({"note": CAVEAT, "choices": Value::from_iter(rows)})
    }

    pub fn to_text(&self) -> String {
        let row = |cells: [String; 5]| cells.map(|cell| format!("{cell:>13}")).concat();
        let head = ["stage", "shard_size", "device", "sent a step", "seconds"].map(String::from);
        let rows = self.0.iter().map(|(stage, plan, seconds)| {
            let [device, sent] = [plan.memory.device, plan.sent].map(show_bytes);
            let (stage, size) = (stage.to_string(), plan.shard_size.to_string());
            row([stage, size, device, sent, format!("{seconds:.3}")])
        });
        let rows: Vec<_> = [row(head)].into_iter().chain(rows).collect();
        format!("\nCommunication in one step:\n\n{}\n\n{CAVEAT}", rows.join("\n"))
    }
}
