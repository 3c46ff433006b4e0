//! The types that keys have, and the ways people write a value of each.

use serde_json::Value;

use super::document::excerpt;
use super::hjson::literal;

/// What a key's value may be.
#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Flag,
    /// An integer between two bounds, both included.
    Whole(u64, u64),
    /// A number of elements. It is a hint, so fractions are rounded.
    Size,
    Number(Range),
    /// A number, or a list with one for each parameter group.
    PerGroup(Range),
    /// Two numbers below 1. One that is `"auto"` reads as null.
    Betas,
    /// Three numbers.
    Triple,
    /// One of these lower-case words.
    Word(&'static [&'static str]),
    Text,
    /// A section whose keys are in the table.
    Section,
    /// A section that may also hold keys that the table lacks.
    OpenSection,
    /// A section that reads as a flag: on if its `enabled` is, or else if a nested section's is.
    OptIn,
    /// A section or list that reads as a flag: on unless it is empty or its `enabled` is false.
    OptOut,
    /// Text that is free to be empty, in capitals or a number.
    Name,
    Any,
}

/// The numbers that a key accepts, as a test and in words.
#[derive(Clone, Copy, Debug)]
pub struct Range(pub fn(f64) -> bool, pub &'static str);

pub const NON_NEGATIVE: Range = Range(|x| x >= 0.0, "a number, 0 or more");
pub const FRACTION: Range = Range(|x| (0.0..=1.0).contains(&x), "a number from 0 to 1");
pub const BETA: Range = Range(|x| (0.0..1.0).contains(&x), "a number from 0 to below 1");

/// The bound of a [`Kind::Whole`] that has no natural one.
pub const LARGE: u64 = i64::MAX as u64;

impl Kind {
    /// Brings `value` to this kind's one form, or says what is wrong with it and what to write.
    pub fn read(self, value: &Value) -> Result<Value, String> {
        self.convert(value).ok_or_else(|| {
            let (shown, wanted) = (excerpt(&value.to_string()), self.describe());
            match value.as_str() {
                Some(text) if is_template(text) || is_variable_name(text) => {
                    format!("is the unfilled placeholder {shown}; replace it with {wanted}")
                }
                _ => format!("is {shown}, but must be {wanted}"),
            }
        })
    }

    fn convert(self, value: &Value) -> Option<Value> {
        let number = |value: &Value, Range(accepts, _)| {
            unquote(value).as_f64().filter(|&x| accepts(x)).map(Value::from)
        };
        match (self, value) {
            (Kind::Flag, _) => flag(value).map(Value::from),
            (Kind::Whole(min, max), _) => {
                let x = unquote(value).as_f64().filter(|x| x.fract() == 0.0)?;
                (min as f64..=max as f64).contains(&x).then(|| (x as u64).into())
            }
            (Kind::Size, _) => Some((number(value, NON_NEGATIVE)?.as_f64()?.round() as u64).into()),
            (Kind::PerGroup(range), Value::Array(items)) if !items.is_empty() => {
                items.iter().map(|item| number(item, range)).collect()
            }
            (Kind::Number(range) | Kind::PerGroup(range), _) => number(value, range),
            (Kind::Betas, Value::Array(items)) if items.len() == 2 => {
                let beta =
                    |item| if is_auto(item) { Some(Value::Null) } else { number(item, BETA) };
                items.iter().map(beta).collect()
            }
            (Kind::Triple, Value::Array(items)) if items.len() == 3 => {
                items.iter().map(|item| unquote(item).as_f64()).collect()
            }
            (Kind::Word(words), Value::String(text)) => {
                words.iter().find(|word| word.eq_ignore_ascii_case(text.trim())).map(|&w| w.into())
            }
            (Kind::Text, Value::String(text)) => {
                // A name such as `ADAMW` is capitals too, so here it takes an underscore.
                let unfilled = is_template(text) || (is_variable_name(text) && text.contains('_'));
                (!unfilled && !text.trim().is_empty()).then(|| text.trim().into())
            }
            (Kind::Name, Value::String(text)) => (!is_template(text)).then(|| value.clone()),
            (Kind::Name, Value::Number(number)) => Some(number.to_string().into()),
            (Kind::OptIn, _) => opted_in(value).map(Value::from),
            (Kind::OptOut, Value::Array(items)) => Some((!items.is_empty()).into()),
            (Kind::OptOut, Value::Object(map)) if !map.contains_key("enabled") => {
                Some((!map.is_empty()).into())
            }
            (Kind::OptOut, _) => opted_in(value).map(Value::from),
            (Kind::Any, Value::String(text)) if is_template(text) => None,
            (Kind::Any, Value::Array(items)) => {
                items.iter().map(|item| self.convert(item)).collect()
            }
            // PyTorch takes "none" as a word.
            (Kind::Any, _) if unquote(value).is_null() => Some(value.clone()),
            (Kind::Any, _) => Some(unquote(value)),
            _ => None,
        }
    }

    /// What to write, for errors and the reference page.
    pub fn describe(self) -> String {
        match self {
            Kind::Flag => "true or false".into(),
            Kind::Whole(min, LARGE) => format!("a whole number, {min} or more"),
            Kind::Whole(min, max) => format!("a whole number from {min} to {max}"),
            Kind::Size => "a count, 0 or more".into(),
            Kind::Number(Range(_, words)) => words.into(),
            Kind::PerGroup(Range(_, words)) => {
                format!("{words}, or a list with one for each group")
            }
            Kind::Betas => "a list of two numbers from 0 to below 1".into(),
            Kind::Triple => "a list of three numbers".into(),
            Kind::Word(words) => format!("one of {}", words.join(", ")),
            Kind::Text | Kind::Name => "text".into(),
            Kind::Section | Kind::OpenSection => "a section in braces".into(),
            Kind::OptIn | Kind::OptOut => "a section whose \"enabled\" is true or false".into(),
            Kind::Any => "a value".into(),
        }
    }
}

pub fn is_auto(value: &Value) -> bool {
    value.as_str().is_some_and(|text| text.trim().eq_ignore_ascii_case("auto"))
}

/// Whether two values are equal, taking `1` and `1.0` as one number.
pub fn same(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Number(a), Value::Number(b)) => a.as_f64() == b.as_f64(),
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(a, b))
        }
        _ => a == b,
    }
}

fn unquote(value: &Value) -> Value {
    value.as_str().and_then(literal).unwrap_or_else(|| value.clone())
}

fn flag(value: &Value) -> Option<bool> {
    let value = unquote(value);
    value.as_bool().or(value.as_f64().filter(|&x| x == 0.0 || x == 1.0).map(|x| x == 1.0))
}

fn opted_in(value: &Value) -> Option<bool> {
    match value {
        Value::Object(map) => match map.get("enabled") {
            Some(enabled) => opted_in(enabled),
            None => (map.values().filter(|inner| inner.is_object()))
                .try_fold(false, |on, inner| Some(on | opted_in(inner)?)),
        },
        _ if value.is_null() || is_auto(value) => Some(false),
        _ => flag(value),
    }
}

/// Whether `text` has a shell's or a template engine's marks: `$X`, `${X}`, `{{ x }}`, `<x>`.
fn is_template(text: &str) -> bool {
    text.starts_with(['$', '<']) || text.contains("${") || text.contains("{{")
}

/// Whether `text` looks like `BATCH_SIZE`, the kind of word that a script replaces with `sed`.
fn is_variable_name(text: &str) -> bool {
    text.len() > 4 && text.chars().all(|c| c.is_ascii_uppercase() || c == '_')
}
