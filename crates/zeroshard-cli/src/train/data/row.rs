//! Tells the forms of a row apart by its fields.

use anyhow::{Context, Result, bail, ensure};
use minijinja::value::ValueKind;
use minijinja::{Value, context};

use crate::llama::Variables;

const MAX_MESSAGES: usize = 1024;
/// A row has one of these.
const FIELDS: [&str; 5] = ["messages", "conversations", "completion", "instruction", "text"];

pub enum Row {
    Text(String),
    /// A prompt and its completion.
    Pair(String, String),
    Chat(Chat),
    /// A chat, which for a model with no template is a pair.
    Instruction(Chat),
}

pub struct Chat {
    pub messages: Vec<Value>,
    /// The messages that are the prompt, if the row says so. Otherwise all the assistant's are answers.
    pub prompt: Option<usize>,
    pub variables: Variables,
}

/// Whether `value` has the fields of a row.
pub fn is_row(value: &Value) -> bool {
    value.kind() == ValueKind::Map && FIELDS.iter().any(|name| field(value, name).is_some())
}

impl Row {
    pub fn new(row: &Value) -> Result<Self> {
        let has = |name| field(row, name).is_some();
        let chat = |messages, prompt| Chat::new(row, messages, prompt);
        if !is_row(row) {
            let keys = row.try_iter().into_iter().flatten().take(8).map(|key| format!("{key:?}"));
            let found = match row.kind() {
                ValueKind::Map => {
                    format!("has the fields [{:.200}]", keys.collect::<Vec<_>>().join(", "))
                }
                kind => format!("is a {kind}"),
            };
            bail!(
                "the row {found}; give an object with text, prompt and completion, messages, \
                 instruction and output, or conversations, or name the file .txt to train on it as text"
            );
        }
        ensure!(
            field(row, "label") != Some(false.into()),
            "its label is false, but every answer is learnt; remove the row"
        );
        let system = optional_text(row, "system")?.map(|text| message("system", text));
        let with_system = |own: Vec<Value>| {
            let system = system.clone().filter(|_| !has_role(&own[0], "system"));
            Vec::from_iter(system.into_iter().chain(own))
        };
        if has("completion") {
            if field(row, "completion").is_some_and(|value| value.kind() == ValueKind::String) {
                return Ok(Self::Pair(text(row, "prompt")?, text(row, "completion")?));
            }
            let (prompt, completion) =
                (with_system(messages(row, "prompt")?), messages(row, "completion")?);
            return chat([&prompt[..], &completion].concat(), Some(prompt.len())).map(Self::Chat);
        }
        if let Some(name) = ["messages", "conversations"].into_iter().find(|name| has(name)) {
            return chat(with_system(messages(row, name)?), None).map(Self::Chat);
        }
        if !has("instruction") {
            return Ok(Self::Text(text(row, "text")?));
        }
        let mut turns = Vec::from_iter(system);
        for pair in
            field(row, "history").iter().flat_map(|all| all.try_iter().into_iter().flatten())
        {
            let texts =
                [0, 1].map(|nth| Some(pair.get_item_by_index(nth).ok()?.as_str()?.to_owned()));
            let (ValueKind::Seq, [Some(question), Some(answer)]) = (pair.kind(), texts) else {
                bail!("history must be a list of [question, answer] pairs");
            };
            turns.extend([message("user", question), message("assistant", answer)]);
        }
        let input =
            optional_text(row, "input")?.map_or(String::new(), |input| format!("\n{input}"));
        turns.push(message("user", text(row, "instruction")? + &input));
        turns.push(message("assistant", text(row, "output")?));
        chat(turns, None).map(Self::Instruction)
    }
}

impl Chat {
    fn new(row: &Value, messages: Vec<Value>, prompt: Option<usize>) -> Result<Self> {
        ensure!(messages.len() <= MAX_MESSAGES, "it has over {MAX_MESSAGES} messages; split it");
        ensure!(
            prompt.is_some() || messages.iter().skip(1).any(|each| has_role(each, "assistant")),
            "no message is an answer; add one with the role \"assistant\""
        );
        let mut variables = Variables::new();
        if let Some(tools) = field(row, "tools").filter(Value::is_true) {
            let parsed = tools.as_str().map(serde_json::from_str::<Value>).transpose();
            let tools =
                parsed.context("tools must be a list, or the JSON of one")?.unwrap_or(tools);
            variables.extend(tools.is_true().then(|| ("tools".into(), tools)));
        }
        if let Some(more) = field(row, "chat_template_kwargs") {
            let pairs = more.as_object().filter(|_| more.kind() == ValueKind::Map);
            let pairs = pairs.and_then(|more| more.try_iter_pairs());
            let pairs = pairs.context("chat_template_kwargs must be an object")?;
            variables.extend(pairs.map(|(name, value)| (name.to_string(), value)));
        }
        Ok(Self { messages, prompt, variables })
    }
}

pub fn has_role(message: &Value, role: &str) -> bool {
    field(message, "role").is_some_and(|own| own.as_str() == Some(role))
}

/// A `null` counts as absent.
fn field(value: &Value, name: &str) -> Option<Value> {
    value.get_attr(name).ok().filter(|value| !value.is_undefined() && !value.is_none())
}

pub fn text(value: &Value, name: &str) -> Result<String> {
    let own = field(value, name).with_context(|| format!("{name} is missing; add it"))?;
    let text =
        own.as_str().with_context(|| format!("{name} is a {}; make it a string", own.kind()));
    text.map(str::to_owned)
}

fn optional_text(value: &Value, name: &str) -> Result<Option<String>> {
    let own = field(value, name).map(|_| text(value, name)).transpose()?;
    Ok(own.filter(|text| !text.is_empty()))
}

fn message(role: &str, content: String) -> Value {
    context!(role, content)
}

/// One or more, with ShareGPT's `from` and `value` as `role` and `content`.
fn messages(row: &Value, name: &str) -> Result<Vec<Value>> {
    let all = field(row, name).filter(|all| all.kind() == ValueKind::Seq && all.is_true());
    let all = all.with_context(|| format!("{name} must be a list of messages"))?;
    let one = |own: Value| {
        let is_shared = field(&own, "from").is_some();
        let given = text(&own, if is_shared { "from" } else { "role" })?;
        let role = match &*given.to_lowercase() {
            "user" | "human" => "user",
            "assistant" | "gpt" => "assistant",
            "tool" | "observation" => "tool",
            "system" => "system",
            "developer" => "developer",
            "ipython" => "ipython",
            _ => bail!("the role {given:.40?} is unknown; use system, user, assistant or tool"),
        };
        ensure!(
            role != "assistant" || field(&own, "weight").is_none_or(|weight| weight == 1.into()),
            "it has a weight, but every answer counts alike; make the row a prompt and a completion"
        );
        if is_shared {
            return Ok(message(role, text(&own, "value")?));
        }
        if field(&own, "tool_calls").is_none() {
            text(&own, "content")?;
        }
        Ok(if role == given { own } else { context!(role, ..own) })
    };
    let numbered = |(own, nth)| one(own).with_context(|| format!("message {nth} of {name}"));
    all.try_iter()?.zip(1..).map(numbered).collect()
}
