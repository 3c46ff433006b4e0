//! Rows of JSON, and the flags of a fine-tune.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Sandbox, TEXT, assert_close};
use crate::tiny_model::TinyModel;

fn rows() -> Vec<Value> {
    let pairs =
        [("one", " a"), ("two, é", " bb and more"), ("three", " ccc"), ("4", " d"), ("five", " e")];
    pairs.map(|(prompt, completion)| json!({"prompt": prompt, "completion": completion})).into()
}

fn with_rows() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("rows.jsonl", rows().iter().map(|row| format!("{row}\n")).collect::<String>());
    sandbox
}

#[test]
fn a_list_a_folder_and_a_file_of_any_name_train_as_the_lines() {
    let sandbox = with_rows();
    let train = |data: &str| sandbox.train(&format!("{data} --steps 2 --batch 3 --ranks 1"));
    let (want, lines) =
        (train("rows.jsonl"), fs::read_to_string(sandbox.path("rows.jsonl")).unwrap());
    assert!(want.stdout.contains("on 5 rows") && want.stdout.contains("answering the first row"));
    sandbox.write("list.JSON", format!("{:#}", json!(rows())));
    sandbox.write("rows.txt", format!("\u{feff}\r\n{}", lines.replace('\n', "\r\n\r\n")));
    sandbox.write("set/train.jsonl", &lines);
    sandbox.write("set/README.md", "About these rows.");
    sandbox.write("set/held.jsonl", rows()[0].to_string());
    for data in ["list.JSON", "rows.txt", "set --eval set/held.jsonl"] {
        assert_eq!(train(data).results(), want.results(), "{data}");
    }
}

#[test]
fn a_step_is_the_mean_over_its_targets_however_it_is_split() {
    let sandbox = with_rows();
    sandbox.write("ds.json", r#"{"gradient_accumulation_steps": 2}"#);
    let train = |flags: &str| sandbox.train(&format!("rows.jsonl --steps 3 --batch 5 {flags}"));
    let want = train("--ranks 1").results();
    for flags in ["--ranks 2", "--ranks 3 --config ds.json"] {
        assert_close(&train(flags).results(), &want, 1e-4);
    }
}

#[test]
fn flags_take_effect_and_a_resumed_run_keeps_them() {
    let sandbox = with_rows();
    let flags = "rows.jsonl --batch 2 --lr 0.008 --seq-len 8 --eval text.txt";
    let other = sandbox.train(&format!("{flags} --steps 2"));
    let whole = sandbox.train(&format!("{flags} --steps 4 --seed 7"));
    let evaluations = fs::read_to_string(sandbox.path("out/eval_metrics.jsonl")).unwrap();
    assert_close(&whole.column("lr")[..1], &[0.001], 1e-9);
    assert_ne!(whole.column("loss")[0], other.column("loss")[0]);
    assert!(
        whole.stderr.contains("2 of the 5 rows of rows.jsonl are cut to 8"),
        "{}",
        whole.stderr
    );
    assert_eq!(whole.stdout.matches("Validation loss after step").count(), 5);
    assert!(fs::read_to_string(sandbox.path("out/loss.svg")).unwrap().contains("validation"));

    sandbox.train(&format!("{flags} --steps 2 --seed 7"));
    assert_eq!(sandbox.train("rows.jsonl --resume --steps 4").results(), whole.results());
    assert_eq!(fs::read_to_string(sandbox.path("out/eval_metrics.jsonl")).unwrap(), evaluations);

    let own = json!({"optimizer": {"type": "SGD", "params": {"lr": 1}}, "train_micro_batch_size_per_gpu": 1});
    sandbox.write("ds.json", own.to_string());
    let run = sandbox.train("text.txt --seq-len 8 --steps 1 --config ds.json --lr 0.5 --batch 6");
    assert!(run.column("lr") == [0.5] && run.stdout.contains("of 6 x 8 tokens"), "{}", run.stdout);
    let odd = sandbox.train("text.txt --seq-len 8 --steps 1 --config ds.json --batch 3");
    assert!(odd.stdout.contains("of 3 x 8 tokens"), "{}", odd.stdout);
}

#[test]
fn a_folder_of_text_stays_text_and_validation_leaves_the_training_data_out() {
    let sandbox = with_rows();
    sandbox.write("all/text.txt", TEXT);
    sandbox.write("all/button.json", r#"{"text": "Save"}"#);
    sandbox.write("all/log.jsonl", r#"{"step": 1}"#);
    let run = sandbox.train("all --steps 1");
    assert!(
        run.stdout.contains("x 64 tokens") && run.stderr.contains("mostly text"),
        "{}",
        run.stderr
    );
    sandbox.write("two/train.txt", TEXT);
    sandbox.write("two/held.txt", "other words");
    let [folder, file] = ["two", "two/held.txt"].map(|held| {
        sandbox.train(&format!("two/train.txt --steps 1 --eval {held}"));
        fs::read(sandbox.path("out/eval_metrics.jsonl")).unwrap()
    });
    assert_eq!(folder, file);
}

#[test]
fn a_rescued_adapter_exports_and_no_folder_gives_the_wrong_model() {
    let sandbox = Sandbox::new();
    TinyModel::plain().write(&sandbox, "base");
    sandbox.write("ds.json", r#"{"zeroshard": {"rescue": "run", "max_skipped_steps": 0}}"#);
    let run = |line: &str| {
        let output = sandbox.command(line).output().unwrap();
        if output.status.success() {
            Ok(())
        } else {
            Err(String::from_utf8(output.stderr).unwrap())
        }
    };
    let flags = "text.txt --model base --seq-len 8";
    run(&format!("train {flags} --lora 2 --lr 1e30 --config ds.json --out run")).unwrap_err();
    assert!(run("generate run each").unwrap_err().contains("unfinished run"));
    run("export run adapter").unwrap();
    run("generate adapter each --max-tokens 0").unwrap();
    sandbox.train(&format!("{flags} --steps 1"));
    assert!(run("export out adapter").unwrap_err().contains("has an adapter"));
}

#[test]
fn a_bad_row_is_named_by_file_and_line() {
    let sandbox = Sandbox::new();
    let chat = |role: &str| json!({"messages": [{"role": "user", "content": "a"}, {"role": role, "content": "b"}]});
    for (row, cause) in [
        (r#"{"text": "a"#.into(), "it is not JSON"),
        ("[".repeat(1000), "it is not JSON"),
        (r#"{"question": "a"}"#.into(), r#"the row has the fields ["question"]"#),
        ("5".into(), "the row is a number"),
        (r#"{"text": 5}"#.into(), "text is a number"),
        (r#"{"completion": "a"}"#.into(), "prompt is missing"),
        (r#"{"instruction": "a"}"#.into(), "output is missing"),
        (r#"{"prompt": "a", "completion": "b", "label": false}"#.into(), "its label is false"),
        (
            r#"{"messages": [{"role": "assistant", "weight": 0}]}"#.into(),
            "message 1 of messages: it has a weight",
        ),
        (r#"{"messages": []}"#.into(), "messages must be a list"),
        (chat("bot").to_string(), "message 2 of messages: the role \"bot\""),
        (chat("user").to_string(), "no message is an answer"),
        (chat("assistant").to_string(), "it is a chat, but the model has no chat template"),
    ] {
        sandbox.write("bad.jsonl", format!("{{\"text\": \"fine\"}}\n\n{row}\n"));
        sandbox.refuses("bad.jsonl", &format!("bad.jsonl, line 3: {cause}"));
    }
    sandbox.refuses("text.txt --eval bad.jsonl", "bad.jsonl, line 3");
    sandbox.write("cut.json", "[\n{\"text\": \"fine\"},\n");
    sandbox.refuses("cut.json", "no closing ]");
    sandbox.write("none.json", "[]");
    sandbox.refuses("none.json", "has no rows");
    with_rows().refuses("rows.jsonl --seq-len 1", "raise --seq-len");
    for (flags, cause) in
        [("--lr -1", "--lr"), ("--batch 0", "--batch"), ("--lora 4", "add --model")]
    {
        sandbox.refuses(&format!("text.txt {flags}"), cause);
    }
}

#[test]
fn validation_data_in_the_out_folder_is_left_alone() {
    let (sandbox, row) = (with_rows(), rows()[0].to_string());
    sandbox.write("eval.jsonl", &row);
    let mut command = sandbox.command("train rows.jsonl --eval eval.jsonl --steps 1 --out .");
    assert!(command.output().unwrap().status.success());
    assert_eq!(fs::read_to_string(sandbox.path("eval.jsonl")).unwrap(), row);
}
