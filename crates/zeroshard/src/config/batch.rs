//! Solves total = micro-batch x accumulation x ranks for the sizes that a config leaves out.

use super::settings::{Batch, BatchSizes};

pub const TOTAL: &str = "train_batch_size";
pub const MICRO: &str = "train_micro_batch_size_per_gpu";
pub const ACCUMULATION: &str = "gradient_accumulation_steps";

/// The sizes in effect on `ranks` ranks, at least one, or the arithmetic that fails.
pub fn solve(sizes: BatchSizes, ranks: usize) -> Result<Batch, String> {
    let BatchSizes { total, micro, accumulation } = sizes;
    let Some(total) = total else {
        return Ok(Batch { micro, accumulation: accumulation.unwrap_or(1) });
    };
    // Each size is below 2^32, so no product overflows.
    let product = |sizes: &[Option<usize>]| {
        sizes.iter().flatten().fold(ranks as u128, |product, &size| product * size as u128)
    };
    let quotient = |sizes: &[Option<usize>]| {
        let divisor = product(sizes);
        (total as u128).is_multiple_of(divisor).then(|| (total as u128 / divisor) as usize)
    };
    match (micro, accumulation, quotient(&[micro, accumulation])) {
        (Some(_), Some(accumulation), Some(1)) | (Some(_), None, Some(accumulation)) => {
            return Ok(Batch { micro, accumulation });
        }
        (None, _, micro @ Some(_)) => {
            return Ok(Batch { micro, accumulation: accumulation.unwrap_or(1) });
        }
        _ => {}
    }

    let given = product(&[micro, accumulation]);
    let mut factors: Vec<_> = [(MICRO, micro), (ACCUMULATION, accumulation)]
        .into_iter()
        .filter_map(|(key, size)| Some(format!("{key} {}", size?)))
        .collect();
    factors.push(format!("{ranks} {}", if ranks == 1 { "rank" } else { "ranks" }));
    let result = if factors.len() > 1 { format!(" = {given}") } else { String::new() };
    let below = total as u128 / given * given;
    let (relation, totals) = match (micro, accumulation) {
        (Some(_), Some(_)) => ("equal to", given.to_string()),
        _ if below == 0 => ("a multiple of", given.to_string()),
        _ => ("a multiple of", format!("{below} or {}", below + given)),
    };
    let mut fixes = vec![format!("{TOTAL} to {totals}")];
    fixes.extend(micro.and(quotient(&[accumulation])).map(|fit| format!("{MICRO} to {fit}")));
    fixes
        .extend(accumulation.and(quotient(&[micro])).map(|fit| format!("{ACCUMULATION} to {fit}")));
    let (factors, fixes) = (factors.join(" x "), fixes.join(", or "));
    Err(format!("{TOTAL} {total} is not {relation} {factors}{result}; set {fixes}"))
}
