//! Saving as a run goes, stopping it, and going on.

use std::fs;
use std::process::Stdio;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::support::{Sandbox, assert_close};
use crate::tiny_model::TinyModel;

fn model(sandbox: &Sandbox) -> Vec<u8> {
    fs::read(sandbox.path("out/model/model.safetensors")).unwrap()
}

fn steps_logged(sandbox: &Sandbox) -> usize {
    fs::read_to_string(sandbox.path("out/metrics.jsonl")).map_or(0, |text| text.lines().count())
}

#[test]
fn a_run_that_is_stopped_or_killed_resumes_bit_for_bit() {
    for (signal, code) in
        [(Signal::TERM, Some(143)), (Signal::INT, Some(130)), (Signal::KILL, None)]
    {
        let sandbox = Sandbox::new();
        let every = if code.is_some() { 1000 } else { 3 };
        let line = format!("train text.txt --seq-len 8 --steps 900 --save-every {every} --out out");
        let mut command = sandbox.command(&line);
        let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let start = Instant::now();
        while steps_logged(&sandbox) < 5 {
            assert!(start.elapsed() < Duration::from_secs(120));
            std::thread::sleep(Duration::from_millis(2));
        }
        kill_process(Pid::from_child(&child), signal).unwrap();
        let stopped = child.wait_with_output().unwrap();
        let done = steps_logged(&sandbox);
        assert_eq!(stopped.status.code(), code);
        assert!(code.is_none() || sandbox.path(&format!("out/global_step{done}")).exists());

        let resumed = sandbox.train(&format!("text.txt --resume --steps {}", done + 3));
        let resumed_model = model(&sandbox);
        let straight = sandbox.train(&format!("text.txt --seq-len 8 --steps {}", done + 3));
        assert!(resumed.stdout.contains("Resuming after step"), "{}", resumed.stdout);
        assert_eq!(resumed.results(), straight.results());
        assert!(resumed_model == model(&sandbox));
    }
}

#[test]
fn a_run_that_loses_a_rank_starts_again_and_ends_alike() {
    let sandbox = Sandbox::new();
    sandbox.write("rescue.json", json!({"zeroshard": {"rescue": "out"}}).to_string());
    for how in ["--save-every 7", "--config rescue.json"] {
        let line = format!("text.txt --seq-len 8 --steps 60 {how}");
        let (straight, straight_model) = (sandbox.train(&line), model(&sandbox));
        fs::remove_dir_all(sandbox.path("out")).unwrap();
        let mut command = sandbox.command(&format!("train {line} --out out --max-restarts 1"));
        let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let start = Instant::now();
        while steps_logged(&sandbox) < 10 {
            assert!(start.elapsed() < Duration::from_secs(120));
            std::thread::sleep(Duration::from_millis(2));
        }
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", child.id()));
        let Ok(children) = children else { return drop(child.wait_with_output()) };
        let last = children.split_whitespace().last().unwrap().parse().unwrap();
        kill_process(Pid::from_raw(last).unwrap(), Signal::KILL).unwrap();
        let output = child.wait_with_output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && said.contains("restart 1 of 1"), "{said}");
        assert!(model(&sandbox) == straight_model);
        assert_eq!(sandbox.train("text.txt --resume").results(), straight.results());
    }
}

#[test]
fn a_fine_tune_resumes_on_other_ranks_and_comes_out_as_a_model() {
    let sandbox = Sandbox::new();
    TinyModel::with(json!({"tie_word_embeddings": true})).write(&sandbox, "base");
    sandbox.write("base/tokenizer_config.json", "{}");
    sandbox.write("ds.json", json!({"optimizer": {"type": "Adam"}}).to_string());
    let line = "text.txt --model base --config ds.json --seq-len 8";
    let straight = sandbox.train(&format!("{line} --steps 5"));
    sandbox.train(&format!("{line} --steps 3 --save-every 1"));
    assert!(
        !sandbox.path("out/global_step1").exists() && sandbox.path("out/global_step2").exists()
    );
    let resumed = sandbox.train("text.txt --resume --ranks 3 --stage 1 --steps 5");
    assert_close(&resumed.results(), &straight.results(), 1e-4);
    assert_eq!(sandbox.train("text.txt --resume").results(), resumed.results());

    fs::rename(sandbox.path("out/model"), sandbox.path("tuned")).unwrap();
    assert!(sandbox.path("tuned/tokenizer_config.json").exists());
    let again = sandbox.train("text.txt --model tuned --seq-len 8 --steps 1");
    assert!(again.column("loss")[0] < straight.column("loss")[0]);
}

#[test]
fn an_earlier_run_is_not_overwritten_and_its_output_is_not_read_as_text() {
    let sandbox = Sandbox::new();
    sandbox.refuses("text.txt --resume", "--out");
    let first = sandbox.train(". --resume --seq-len 8 --steps 2");
    assert!(first.stderr.contains("has no checkpoint"), "{}", first.stderr);
    sandbox.refuses("text.txt --out out", "add --resume");
    sandbox.refuses("text.txt --out out --resume --steps 1", "already");
    assert_eq!(steps_logged(&sandbox), 2);
    let same = sandbox.train(". --resume --steps 3");
    assert!(!same.stderr.contains("warning"), "{}", same.stderr);

    sandbox.write("text.txt", "quite another text to train on");
    let changed = sandbox.train("text.txt --resume --steps 4 --seq-len 9").stderr;
    assert!(changed.contains("the text is not") && changed.contains("16 x 9"), "{changed}");
}
