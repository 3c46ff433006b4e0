//! Finds the rows of a JSON list or of JSON Lines, with the line on which each starts.

use anyhow::{Result, anyhow};
use minijinja::Value;
use serde_json::Deserializer;

/// Each row, or what is wrong with it, after which there are no more. Objects keep their keys' order.
pub fn values(text: &str) -> impl Iterator<Item = (usize, Result<Value>)> {
    let listed = text.trim_start().strip_prefix('[');
    let (mut rest, mut line, mut counted) = (Some(listed.unwrap_or(text)), 1, 0);
    std::iter::from_fn(move || {
        let here =
            rest.take()?.trim_start_matches(|c: char| c.is_whitespace() || ",\u{feff}".contains(c));
        let start = text.len() - here.len();
        (line, counted) = (line + text[counted..start].matches('\n').count(), start);
        if here.trim_end() == if listed.is_some() { "]" } else { "" } {
            return None;
        }
        let mut stream = Deserializer::from_str(here).into_iter();
        let value = match stream.next() {
            Some(Ok(value)) => {
                rest = Some(&here[stream.byte_offset()..]);
                Ok(value)
            }
            Some(Err(error)) => {
                let full = error.to_string();
                let cause = full.rsplit_once(" at line ").map_or(&*full, |(cause, _)| cause);
                let (line, column) = (line + error.line().saturating_sub(1), error.column());
                Err(anyhow!("it is not JSON ({cause}, at {line}:{column}); fix or remove the row"))
            }
            None => Err(anyhow!("the list has no closing ]; the file may be cut short")),
        };
        Some((line, value))
    })
}
