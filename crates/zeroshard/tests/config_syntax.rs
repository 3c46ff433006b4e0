//! The ways a config can be written and saved, its limits, and errors about its text.

use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use zeroshard::{Config, Error};

const SAMPLE: &str = r#"# réglages
{
  "train_batch_size": 32, // over all ranks
  "fp16": {"enabled": True, "loss_scale": "auto"},
  "optimizer": {"type": "Adam", "params": {"lr": 1e-4, "betas": [0.8, 0.9]}},
  "scheduler": {"type": "OneCycle", "params": {"cycle_min_lr": 0, "cycle_max_lr": [1]}},
  zero_optimization: {stage: 2, offload_optimizer: {device: 'cpu'}},
  "_comment": "\u00e9\n" /* the end */
}
"#;

fn error(text: &str) -> String {
    match text.parse::<Config>() {
        Err(Error::Config(message)) => message,
        other => panic!("{text} gave {other:?}"),
    }
}

fn from_bytes(bytes: &[u8]) -> zeroshard::Result<Config> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("ds.json");
    std::fs::write(&path, bytes).unwrap();
    Config::from_file(path)
}

#[test]
fn relaxed_forms_mean_what_strict_json_does() {
    let wanted = json!({"a": false, "b": [1, 2.5], "c": {"d": "cpu"}});
    for text in [
        r#"{"a": false, "b": [1, 2.5], "c": {"d": "cpu"}}"#,
        r#"{"a": False, "b": [1, 2.5,], "c": {"d": "cpu",},}"#,
        "{\n\"a\": FALSE\n\"b\": [1\n2.5]\n\"c\": {\"d\": \"cpu\"}\n}",
        r#"{"a": false "b": [+1, 25e-1] "c": {"d": "cpu"}}"#,
        "{a: False, b: [1, 2.5], c: {d: cpu}}",
        "{'a': False, 'b': [1, 2.5], 'c': {'d': '''\n  cpu\n  '''}}",
        "a: False, # off\nb: [1/* one */, 2.5// half\n]\nc: {\n\td: cpu # host\n}",
        "\u{feff}/* a\nb */ {a\u{a0}: false,\r\n// x\rb: [1, 2.5], c: {d: cpu}} # end",
    ] {
        assert_eq!(text.parse::<Config>().unwrap().value(), wanted, "{text}");
    }
}

#[test]
fn text_keeps_what_only_looks_like_syntax() {
    for (text, wanted) in [
        (r#"{a: "x # y // z, }"}"#, "x # y // z, }"),
        (r#"{a: "\"\\\/\t\u00e9\ud83d\ude00\'"}"#, "\"\\/\té😀'"),
        ("{a: https://example.org/x#y # note\n}", "https://example.org/x#y"),
        ("{a: 2 words\n}", "2 words"),
    ] {
        assert_eq!(text.parse::<Config>().unwrap().value()["a"], wanted, "{text}");
    }
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let wanted = SAMPLE.parse::<Config>().unwrap();
    assert_eq!(wanted.settings().stage, 2);
    for (line_end, mark) in [("\n", ""), ("\r\n", "\u{feff}"), ("\r", "")] {
        let plain = SAMPLE.replace('\n', line_end);
        let text = format!("{mark}{plain}");
        for bytes in [
            text.as_bytes().to_vec(),
            text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            plain.chars().map(|c| c as u8).collect(),
        ] {
            let config = from_bytes(&bytes).unwrap();
            assert_eq!(config.value(), wanted.value());
            let message = config.batch(3).unwrap_err().to_string();
            assert!(message.contains("ds.json, line 3: train_batch_size"), "{message}");
        }
    }
}

#[test]
fn errors_give_line_key_and_cause() {
    for (text, wanted) in [
        (
            "{\nfp16: {\nenabled: true\nenabled: true}}",
            "line 4: fp16.enabled: duplicate key, first given on line 3",
        ),
        ("{\nfp16: {\nenabled: true\n", "line 2: fp16: the { that opens here is never closed"),
        ("{\na: [1,\n2}", "line 2: a: the [ that opens here is never closed"),
        ("{\na: \"b,\nc: 1}", "line 2: a: the \" that opens here is never closed"),
        ("{\n/* a\n}", "line 2: the /* that opens here is never closed"),
        ("{\na: ,\n}", "line 2: a: expected a value"),
        ("{\ngradient_clipping: 0,5\n}", "line 2: expected a key and a colon, but found `5`"),
        ("{\n“stage”: 1}", "line 2: expected a key and a colon, but found `“stage”: 1}`"),
        ("{\na: \"C:\\data\"}", "line 2: a: expected an escape"),
        ("{}\n}", "line 2: expected nothing after the closing }"),
        ("[1]", "config: expected a key and a colon"),
        (" # nothing", "config: there are no settings"),
        (
            "{\n\ntrain_batch_size: 7.5}",
            "line 3: train_batch_size is 7.5, but must be a whole number",
        ),
        ("{\nbfloat16: {enabled: 2}}", "line 2: bfloat16.enabled is 2, but must be true or false"),
    ] {
        let message = error(text);
        assert!(message.contains(wanted), "{message}");
    }
}

#[test]
fn placeholders_are_errors() {
    for value in ["GLOBAL_BATCH", "\"BATCH\"", "$B", "${B}", "\"${B}\"", "{{ b }}", "<size>"] {
        let message = error(&format!("{{\n\"train_batch_size\": {value},\n\"fp16\": {{}}}}"));
        assert!(
            message.contains("line 2: train_batch_size is the unfilled placeholder"),
            "{message}"
        );
    }
    for text in [
        "steps_per_print: LOG_EVERY",
        "amp: {enabled: USE_AMP}",
        "optimizer: {type: OPTIMIZER_NAME}",
        "optimizer: {type: RMSprop, params: {lr: ${LR}}}",
        "zero_optimization: {offload_param: {nvme_path: \"${SCRATCH}/swap\"}}",
    ] {
        let message = error(text);
        assert!(message.contains("placeholder") || message.contains("USE_AMP"), "{message}");
    }
}

#[test]
fn size_is_limited() {
    let padded = |len: usize| format!("{{}}{}", " ".repeat(len - 2));
    assert!(from_bytes(padded(1 << 20).as_bytes()).is_ok());
    let message = from_bytes(padded((1 << 20) + 1).as_bytes()).unwrap_err().to_string();
    assert!(message.contains("ds.json: larger than 1 MiB"), "{message}");
    assert!(error(&padded((1 << 20) + 1)).contains("larger than 1 MiB"));
    #[cfg(unix)]
    assert!(Config::from_file("/dev/zero").unwrap_err().to_string().contains("larger than 1 MiB"));
}

#[test]
fn depth_is_limited() {
    for (open, close) in [("[", "]"), ("{a:", "}")] {
        let nested = |depth| format!("{{a: {}1{}}}", open.repeat(depth), close.repeat(depth));
        assert!(nested(31).parse::<Config>().is_ok());
        assert!(error(&nested(32)).contains("nested more than 32 deep"));
        assert!(error(&nested(200_000)).contains("nested more than 32 deep"));
    }
    let nested = |depth| (0..depth).fold(json!(1), |inner, _| json!([inner]));
    assert!(Config::default().with("a", nested(31)).is_ok());
    assert!(Config::default().with("a", nested(32)).is_err());
    assert!(Config::default().with(&["a"; 100_000].join("."), 1).is_err());
}

#[test]
fn long_configs_are_read_promptly() {
    let start = Instant::now();
    let keys: String = (0..5000).map(|i| format!("k{i}: 1\n")).collect();
    let config = keys.parse::<Config>().unwrap();
    assert_eq!(config.warnings().last().unwrap(), "config: 4900 more unknown keys are ignored");
    let config = format!("{}: {}", "k".repeat(400_000), "x#".repeat(200_000)).parse::<Config>();
    assert!(config.unwrap().warnings()[0].len() < 300);
    assert!(start.elapsed() < Duration::from_secs(60));
}

#[test]
fn an_unreadable_file_is_named() {
    let message = Config::from_file("no/such.json").unwrap_err().to_string();
    assert!(message.starts_with("no/such.json: can't read the config"), "{message}");
}

fn json_values() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        any::<String>().prop_map(Value::from),
    ];
    leaf.prop_recursive(3, 20, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::vec((any::<String>(), inner), 0..4).prop_map(Value::from_iter),
        ]
    })
}

fn loads_or_explains(text: &str) -> bool {
    match text.parse::<Config>() {
        Ok(config) => config.warnings().iter().all(|warning| !warning.contains('\n')),
        Err(error) => error.to_string().starts_with("config") && !error.to_string().contains('\n'),
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn json_is_read_exactly(value in json_values()) {
        let document = json!({"_comment": value});
        for text in [format!("{document}"), format!("{document:#}")] {
            prop_assert_eq!(&text.parse::<Config>().unwrap().value(), &document);
        }
    }

    #[test]
    fn any_bytes_load_or_give_one_line(bytes: Vec<u8>) {
        prop_assert!(loads_or_explains(&zeroshard::text::decode(&bytes)));
    }

    #[test]
    fn a_damaged_config_loads_or_gives_one_line(
        edits in prop::collection::vec((any::<usize>(), 0..6_usize, r#"[{}\[\]:,"'\\#/*\n e9é-]{0,3}"#), 1..4),
    ) {
        let mut text: Vec<char> = SAMPLE.chars().collect();
        for (at, cut, patch) in edits {
            let at = at % text.len();
            text.splice(at..(at + cut).min(text.len()), patch.chars());
        }
        prop_assert!(loads_or_explains(&String::from_iter(text)));
    }
}
