//! A job that can't fit is refused on every rank, with the numbers and a setting that fits.

use serde_json::json;
use zeroshard::frontend::Dtype;
use zeroshard::{Error, World};

use crate::harness::{config, engine, params};

/// Why 20 fp32 units of `unit` elements are refused on two ranks, if they are.
fn refusal(stage: u8, offload: [&str; 2], unit: usize, limit: Option<f64>) -> Option<String> {
    let folder = tempfile::tempdir().unwrap();
    let keys = Vec::from_iter(limit.map(|limit| ("zeroshard.memory_limit", json!(limit))));
    let (config, params) =
        (config(stage, offload, folder.path(), &keys), params([(unit, Dtype::F32); 20]));
    let body = |world| match engine(&world, &config, &params, true) {
        Ok(_) => None,
        Err(Error::System(message)) => Some(message),
        Err(other) => panic!("{other}"),
    };
    let mut outcomes = World::run_threads(2, body).unwrap();
    assert_eq!(outcomes[0], outcomes[1]);
    outcomes.remove(0)
}

#[test]
fn the_setting_that_a_refusal_offers_fits() {
    let at_stage_0 = |limit| refusal(0, ["none"; 2], 1_000_000, Some(limit));
    assert_eq!(at_stage_0(640e6), None);
    assert_eq!(at_stage_0(0.0), None);
    let message = at_stage_0(639e6).unwrap();
    for part in
        ["needs 640.00 MB", "2 rank(s)", "only 639.00 MB", "stage = 1 a rank needs 200.00 MB"]
    {
        assert!(message.contains(part), "{message}");
    }
    assert!(at_stage_0(399e6).unwrap().contains("stage = 3 a rank"));
    assert_eq!(refusal(3, ["none"; 2], 1_000_000, Some(399e6)), None);

    let both =
        r#"stage = 3 and offload_optimizer.device = "nvme" and offload_param.device = "nvme""#;
    assert!(at_stage_0(60e6).unwrap().contains(both));
    assert_eq!(refusal(3, ["nvme"; 2], 1_000_000, Some(60e6)), None);
    assert!(at_stage_0(1e6).unwrap().contains("no stage or offload fits"));
}

#[test]
fn cpu_offload_saves_a_model_on_the_cpu_nothing() {
    assert!(refusal(1, ["cpu", "none"], 1_000_000, Some(399e6)).unwrap().contains("400.00 MB"));
}

#[cfg(target_os = "linux")]
#[test]
fn without_a_limit_the_free_memory_counts() {
    let message = refusal(1, ["none"; 2], 1_000_000_000_000, None).unwrap();
    assert!(message.contains("needs 400.00 TB"), "{message}");
}
