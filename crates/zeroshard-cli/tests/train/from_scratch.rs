//! Training the built-in model.

use std::io::Write;

use serde_json::json;

use crate::support::{BINARY, Run, Sandbox, TEXT, assert_close};

const SHORT: &str = "--steps 3 --seq-len 8";

/// The `share` column of a rank's row in the memory table, in percent.
fn share(run: &Run, rank: usize) -> f64 {
    let row =
        run.stdout.lines().find(|line| line.trim().starts_with(&format!("rank {rank} "))).unwrap();
    row.split_whitespace().last().unwrap().trim_end_matches('%').parse().unwrap()
}

#[test]
fn the_default_run_learns_and_reports() {
    let run = Sandbox::new().train("text.txt --steps 40 --seq-len 16");
    assert_eq!(run.column("step"), (1..=40).map(f64::from).collect::<Vec<_>>());
    for key in ["loss", "lr", "grad_norm", "tokens_per_s"] {
        assert!(run.column(key).iter().all(|value| *value > 0.0), "{key}");
    }
    let loss = run.column("loss");
    assert_close(&loss[..1], &[256f64.ln()], 0.03);
    assert!(loss[39] < loss[0] / 3.0, "{loss:?}");

    assert!(run.stdout.contains("stage 3") && run.stdout.contains("unsharded"), "{}", run.stdout);
    assert!(run.stdout.contains("\n  each rank ho"), "no sample in {}", run.stdout);
    assert!((0..2).all(|rank| (49.0..=52.0).contains(&share(&run, rank))), "{}", run.stdout);
    let is_progress = |line: &str| line.starts_with("step ") && line.ends_with("tokens/s");
    assert!(
        run.stderr.lines().all(is_progress) && run.stderr.contains("step 40/40  loss "),
        "{}",
        run.stderr
    );
}

#[test]
fn the_stage_changes_the_memory_and_no_bit() {
    let sandbox = Sandbox::new();
    let runs =
        [0, 1, 2, 3].map(|stage| sandbox.train(&format!("text.txt {SHORT} --stage {stage}")));
    assert!(runs.iter().all(|run| run.results() == runs[0].results()));
    let shares = runs.map(|run| share(&run, 0));
    assert!(shares[0] > shares[1] && shares[1] >= shares[2] && shares[2] > shares[3], "{shares:?}");
}

#[test]
fn the_number_of_ranks_changes_only_the_rounding() {
    let sandbox = Sandbox::new();
    let [one, three] =
        [1, 3].map(|ranks| sandbox.train(&format!("text.txt {SHORT} --ranks {ranks}")));
    assert_close(&three.results(), &one.results(), 1e-4);
}

#[test]
fn ranks_and_accumulation_trade_for_each_other_exactly() {
    let sandbox = Sandbox::new();
    sandbox.write("ds.json", r#"{"train_batch_size": 4, "train_micro_batch_size_per_gpu": 1}"#);
    let [one, two] = [1, 2]
        .map(|ranks| sandbox.train(&format!("text.txt {SHORT} --config ds.json --ranks {ranks}")));
    assert!(one.stdout.contains("3 steps of 4 x 8 tokens"), "{}", one.stdout);
    assert_eq!(one.column("grad_norm"), two.column("grad_norm"));
    assert_close(&one.results(), &two.results(), 1e-12);
}

#[test]
fn the_config_is_honoured_and_the_stage_flag_beats_it() {
    let sandbox = Sandbox::new();
    sandbox.write("ds.json", r#"{"zero_optimization": {"stage": 1}, "optimizer": {"type": "SGD", "params": {"lr": 0.25}}}"#);
    let own = sandbox.train(&format!("text.txt {SHORT} --config ds.json"));
    assert!(own.stdout.contains("stage 1") && own.stdout.contains("SGD"), "{}", own.stdout);
    assert_eq!(own.column("lr"), [0.25; 3]);
    assert!(
        sandbox
            .train(&format!("text.txt {SHORT} --config ds.json --stage 2"))
            .stdout
            .contains("stage 2")
    );
}

#[test]
fn auto_values_are_filled_and_an_unknown_key_is_reported_once() {
    let sandbox = Sandbox::new();
    let config = json!({"gradient_clipping": "auto", "train_batch_size": "auto", "gradient_acumulation_steps": 2,
        "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
        "scheduler": {"type": "WarmupDecayLR",
            "params": {"warmup_max_lr": "auto", "warmup_num_steps": 2, "total_num_steps": "auto"}}});
    sandbox.write("ds.json", config.to_string());
    let run = sandbox.train("text.txt --steps 6 --seq-len 8 --config ds.json");
    assert_close(&run.column("lr")[3..], &[3e-3, 2.25e-3, 1.5e-3], 1e-9);
    let warnings: Vec<_> =
        run.stderr.lines().filter(|line| line.starts_with("warning: ")).collect();
    assert!(
        matches!(warnings[..], [line] if line.contains("gradient_acumulation_steps")),
        "{}",
        run.stderr
    );
}

#[test]
fn sixteen_bits_follow_fp32() {
    let sandbox = Sandbox::new();
    let full = sandbox.train(&format!("text.txt {SHORT}"));
    for section in
        [r#""bf16": {"enabled": true}"#, r#""fp16": {"enabled": true, "initial_scale_power": 8}"#]
    {
        sandbox.write("ds.json", format!("{{{section}}}"));
        let half = sandbox.train(&format!("text.txt {SHORT} --config ds.json"));
        assert_ne!(half.results(), full.results());
        assert_close(&half.results(), &full.results(), 0.03);
    }
}

#[test]
fn a_step_that_overflows_is_recorded_as_skipped() {
    let sandbox = Sandbox::new();
    sandbox.write("ds.json", r#"{"fp16": {"enabled": true, "initial_scale_power": 40}}"#);
    let run = sandbox.train(&format!("text.txt {SHORT} --config ds.json"));
    assert_eq!(run.column("step"), [1.0, 2.0, 3.0]);
    assert!(
        run.metrics.iter().all(|line| line["skipped"].is_string() && line["grad_norm"].is_null())
    );
}

#[test]
fn every_encoding_trains_as_the_clean_file() {
    let sandbox = Sandbox::new();
    let train = |text: &str| sandbox.train(&format!("{text} {SHORT} --ranks 1")).results();
    let (clean, marked) = (train("text.txt"), format!("\u{feff}{}", TEXT.replace('\n', "\r\n")));
    for (name, bytes) in [
        ("bom", format!("\u{feff}{TEXT}").into_bytes()),
        ("crlf", TEXT.replace('\n', "\r\n").into_bytes()),
        ("utf16le", marked.encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("utf16be", marked.encode_utf16().flat_map(u16::to_be_bytes).collect()),
        ("latin1", TEXT.chars().map(|c| c as u8).collect()),
    ] {
        sandbox.write(name, bytes);
        assert_eq!(train(name), clean, "{name}");
    }
}

#[test]
fn an_encoding_that_is_in_doubt_is_named() {
    let sandbox = Sandbox::new();
    sandbox.write("mixed", [TEXT.as_bytes(), b"caf\xe9\n"].concat());
    let warnings = |text: &str| sandbox.train(&format!("{text} {SHORT} --ranks 1")).stderr;
    assert!(
        warnings("mixed").contains("line 5 of mixed is not UTF-8, so the whole file is read as ")
    );
    assert!(!warnings("text.txt").contains("UTF-8"));
    let damaged = [0xfeff, 0xd800].into_iter().chain(TEXT.encode_utf16());
    sandbox.write("damaged", Vec::from_iter(damaged.flat_map(u16::to_le_bytes)));
    assert!(warnings("damaged").contains("damaged has damaged UTF-16"));
    let unmarked = TEXT.repeat(50) + "\u{2500}";
    sandbox.write("wide", Vec::from_iter(unmarked.encode_utf16().flat_map(u16::to_le_bytes)));
    let output = sandbox.command("train wide").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("UTF-16 with no byte-order mark"));
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn a_folder_a_pipe_and_the_launcher_train_as_the_file() {
    let sandbox = Sandbox::new();
    let plain = sandbox.train(&format!("text.txt {SHORT}")).results();

    TEXT.lines()
        .zip(1..)
        .for_each(|(line, n)| sandbox.write(&format!("parts/{n}.txt"), format!("{line}\n")));
    assert_eq!(sandbox.train(&format!("parts {SHORT}")).results(), plain);

    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(TEXT.as_bytes()).unwrap();
    drop(writer);
    assert_eq!(
        sandbox
            .finish(sandbox.command(&format!("train /dev/stdin {SHORT}")).stdin(reader))
            .results(),
        plain
    );

    let mut launch = sandbox.command("launch --ranks 2 --");
    let launched =
        sandbox.finish(launch.args([BINARY, "train", "text.txt"]).args(SHORT.split(' ')));
    assert_eq!((launched.results(), launched.stdout.matches("Sample").count()), (plain, 1));
}
