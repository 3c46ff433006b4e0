//! The table of what each rank holds, beside what unsharded training would.

use anyhow::Result;
use zeroshard_burn::{MemoryReport, World};

const COLUMNS: [&str; 6] = ["weights", "masters", "gradients", "moments", "total", "share"];

/// Every rank must call it.
pub fn table(report: &MemoryReport, world: &World) -> Result<String> {
    let own = [report.weights, report.masters, report.gradients, report.moments, report.total()];
    let unsharded = report.unsharded as f64;
    let mebibytes = |bytes: &f64| format!("{:.2}", bytes / f64::from(1 << 20));
    let mut lines = vec!["Memory held, in MiB, without activations:".to_owned(), row("", COLUMNS)];
    for (rank, held) in world.all_gather(&own.map(|bytes| bytes as f64))?.iter().enumerate() {
        let share = format!("{:.0}%", 100.0 * held[own.len() - 1] / unsharded);
        lines.push(row(&format!("rank {rank}"), held.iter().map(mebibytes).chain([share])));
    }
    lines.push(row("unsharded", ["", "", "", "", &mebibytes(&unsharded), "100%"]));
    Ok(lines.join("\n"))
}

fn row(label: &str, cells: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    cells
        .into_iter()
        .fold(format!("  {label:<9}"), |line, cell| format!("{line}{:>11}", cell.as_ref()))
}
