//! A model's chat template, rendered as transformers renders it.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use anyhow::{Result, anyhow};
use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind, Value};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

const NAME: &str = "chat_template";
/// The instructions after which a template is taken to be endless.
const FUEL: u64 = 50_000_000;
/// What a `generation` block is wrapped in. Unicode keeps these two characters for such a use.
const MARKS: [&str; 2] = ["\u{fdd0}answer\u{fdd0}", "\u{fdd1}answer\u{fdd1}"];

/// A template's variables by name.
pub type Variables = BTreeMap<String, Value>;

pub struct Template {
    environment: Environment<'static>,
    /// Whether it says itself which text is the assistant's.
    pub marks_answers: bool,
}

impl Template {
    /// `tokens` are the special tokens, such as `eos_token`.
    pub fn new(source: &str, tokens: &BTreeMap<String, String>) -> Result<Self> {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_fuel(Some(FUEL));
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", to_json);
        environment
            .add_filter("generation", |text: &str| format!("{}{text}{}", MARKS[0], MARKS[1]));
        environment
            .add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
        environment.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(failure)
        });
        tokens.iter().for_each(|(name, token)| environment.add_global(name.clone(), token.clone()));
        let rewritten = source.split("{%").map(as_filter).collect::<Vec<_>>().join("{%");
        let marks_answers = rewritten != source;
        environment.add_template_owned(NAME, rewritten).map_err(|error| {
            anyhow!(
                "the model's chat template can't be read ({error}); fix its chat_template.jinja"
            )
        })?;
        Ok(Self { environment, marks_answers })
    }

    /// The text, and the bytes of it that the template marks as answers. With `prompts`, it ends with
    /// the opening of an answer.
    pub fn render(
        &self,
        messages: &[Value],
        prompts: bool,
        more: &Variables,
    ) -> Result<(String, Vec<Range<usize>>)> {
        let own = [("tools", Value::from(())), ("documents", Value::from(()))];
        let mut variables = Variables::from_iter(own.map(|(name, value)| (name.into(), value)));
        variables.extend(more.clone());
        variables.insert("messages".into(), messages.to_vec().into());
        variables.insert("add_generation_prompt".into(), prompts.into());
        let marked = self.environment.get_template(NAME).and_then(|own| own.render(variables));
        let marked =
            marked.map_err(|error| anyhow!("the model's chat template refuses it: {error}"))?;
        let (mut text, mut answers) = (String::new(), Vec::new());
        for piece in marked.split(MARKS[0]) {
            if let Some((answer, _)) = piece.split_once(MARKS[1]) {
                answers.push(text.len()..text.len() + answer.len());
            }
            text += &piece.replace(MARKS[1], "");
        }
        Ok((text, answers))
    }
}

/// Jinja has no `generation` tag, which transformers adds. `tag` is what follows a `{%`.
fn as_filter(tag: &str) -> String {
    let inside = tag.split_once("%}").map(|(inside, _)| inside.trim_matches(['-', '+', ' ']));
    match inside {
        Some("generation") => tag.replacen("generation", "filter generation", 1),
        Some("endgeneration") => tag.replacen("endgeneration", "endfilter", 1),
        _ => tag.to_owned(),
    }
}

fn failure(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// Python's `json.dumps`, with `ensure_ascii` off.
fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<u8>>("indent")?.map(|width| vec![b' '; width.into()]);
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(failure("tojson with ensure_ascii is not supported"));
    }
    options.assert_all_used()?;
    let mut bytes = Vec::new();
    match &indent {
        Some(indent) => {
            let formatter = PrettyFormatter::with_indent(indent);
            value.serialize(&mut Serializer::with_formatter(&mut bytes, formatter))
        }
        None => value.serialize(&mut Serializer::with_formatter(&mut bytes, Spaced)),
    }
    .map_err(failure)?;
    String::from_utf8(bytes).map_err(failure)
}

/// One line, with a space after each comma and colon.
struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: ?Sized + io::Write>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> io::Result<()> {
        out.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + io::Write>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(b": ")
    }
}
