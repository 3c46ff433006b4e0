//! Recognises files that are given as a config but are something else.

/// What a file is, what to do about it, and keys of which it has at least two.
const KINDS: &[(&str, &str, &[&str])] = &[
    (
        "a config of Accelerate's",
        "give it to `accelerate launch --config_file`, under `zeroshard as-deepspeed --`",
        &["compute_environment", "distributed_type", "deepspeed_config", "num_processes"],
    ),
    (
        "a model's config.json",
        "pass the file that has zero_optimization",
        &["architectures", "model_type", "transformers_version", "vocab_size"],
    ),
    (
        "an adapter's config",
        "pass the file that has zero_optimization",
        &["peft_type", "base_model_name_or_path", "target_modules"],
    ),
    (
        "a trainer's arguments",
        "pass the file that its `deepspeed` names",
        &[
            "model_name_or_path",
            "base_model",
            "output_dir",
            "learning_rate",
            "per_device_train_batch_size",
            "num_train_epochs",
            "deepspeed",
        ],
    ),
];

/// The problem with a document that has these `keys`, if it seems to be another kind of file.
pub fn recognise(keys: &[&str]) -> Option<String> {
    // Scripts keep settings of their own in a DeepSpeed config.
    let is_ours = |key: &&str| key.starts_with("zero") || key.starts_with("train_");
    let is_ours = keys.iter().any(|key| is_ours(key) && *key != "train_on_inputs");
    let has_two = |marks: &[&str]| marks.iter().filter(|mark| keys.contains(mark)).count() >= 2;
    // Accelerate's has `zero_stage` and its like, which a line by line reading can't tell from ours.
    let kinds = &KINDS[..if is_ours { 1 } else { KINDS.len() }];
    let (kind, remedy, _) = kinds.iter().find(|(.., marks)| has_two(marks))?;
    Some(format!("this seems to be {kind}, and not a DeepSpeed config; {remedy}"))
}

/// The same for text that can't be parsed, such as YAML with lists.
pub fn recognise_text(text: &str) -> Option<String> {
    let keys = text.lines().filter_map(|line| line.split_once([':', '=']));
    recognise(&Vec::from_iter(keys.map(|(key, _)| key.trim().trim_matches('"'))))
}
