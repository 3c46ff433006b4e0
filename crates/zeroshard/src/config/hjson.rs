//! Parses Hjson, the relaxed JSON that DeepSpeed reads.
//!
//! Serde-based readers give no line for a key that parses. And by the letter of Hjson an unquoted
//! word runs to the end of its line, so `False,` is the text "False,". Here it ends at a comma, a
//! closing bracket, a double quote or a comment, as its author meant.

use std::collections::HashMap;

use serde_json::{Number, Value};

use super::document::{MAX_DEPTH, Member, Node, Origin, Section, excerpt};
use crate::error::{Error, Result};

/// Parses a whole config, whose lines end with `\n`. The outer braces are optional.
pub fn parse(text: &str, origin: &Origin) -> Result<Section> {
    let mut parser = Parser { rest: text, line: 1, depth: 1, path: Vec::new(), origin };
    parser.skip_blanks()?;
    if parser.rest.is_empty() {
        return parser.fail("there are no settings; write {} to take every default");
    }
    if !parser.eat("{") {
        return parser.members(None);
    }
    let section = parser.members(Some(parser.line))?;
    parser.skip_separator()?;
    if !parser.rest.is_empty() {
        return parser.expected("nothing after the closing }", "check that the braces pair up");
    }
    Ok(section)
}

/// The boolean, null or finite number that a word spells, in any letter case.
pub fn literal(word: &str) -> Option<Value> {
    match word.trim().to_ascii_lowercase().as_str() {
        "true" => Some(true.into()),
        "false" => Some(false.into()),
        "null" | "none" => Some(Value::Null),
        number => (number.parse::<i64>().ok().map(Number::from))
            .or_else(|| Number::from_f64(number.parse().ok()?))
            .map(Value::Number),
    }
}

fn starts_comment(text: &str) -> bool {
    ["#", "//", "/*"].iter().any(|opener| text.starts_with(opener))
}

struct Parser<'a> {
    rest: &'a str,
    line: usize,
    depth: usize,
    /// The keys that enclose the current position.
    path: Vec<String>,
    origin: &'a Origin,
}

impl<'a> Parser<'a> {
    /// Reads keys up to the brace that closes the one on line `opened`, or else to the end.
    fn members(&mut self, opened: Option<usize>) -> Result<Section> {
        let mut section = Section::new();
        let mut lines = HashMap::new();
        loop {
            self.skip_blanks()?;
            match opened {
                Some(line) if self.rest.is_empty() => return self.unclosed(line, "{", "}"),
                Some(_) if self.eat("}") => return Ok(section),
                None if self.rest.is_empty() => return Ok(section),
                _ => {}
            }
            let line = self.line;
            let name = self.key()?;
            self.path.push(name.clone());
            if let Some(first) = lines.insert(name.clone(), line) {
                return self.fail(&format!("duplicate key, first given on line {first}; keep one"));
            }
            section.push(Member { name, line: Some(line), node: self.value()? });
            self.path.pop();
            self.skip_separator()?;
        }
    }

    fn key(&mut self) -> Result<String> {
        let start = (self.rest, self.line);
        let name = if self.rest.starts_with(['"', '\'']) {
            Some(self.quoted()?)
        } else {
            let ends = |c: char| c.is_whitespace() || ":,{}[]\"“”„‘’".contains(c);
            let word = self.take(self.rest.find(ends).unwrap_or(self.rest.len()));
            (!word.is_empty()).then(|| word.to_owned())
        };
        self.skip_blanks()?;
        match name {
            Some(name) if self.eat(":") => Ok(name),
            _ => {
                (self.rest, self.line) = start;
                let remedy = "write \"key\": value with straight quotes, and no comma in a number";
                self.expected("a key and a colon", remedy)
            }
        }
    }

    fn value(&mut self) -> Result<Node> {
        self.skip_blanks()?;
        if self.rest.starts_with(['"', '\'']) {
            return Ok(Node::Leaf(self.quoted()?.into()));
        }
        if self.rest.starts_with("{{") || !self.rest.starts_with(['{', '[']) {
            return self.unquoted().map(Node::Leaf);
        }
        if self.depth == MAX_DEPTH {
            return self.fail(&format!("nested more than {MAX_DEPTH} deep; flatten it"));
        }
        self.depth += 1;
        let node = match self.take(1) {
            "{" => Node::Section(self.members(Some(self.line))?),
            _ => Node::Leaf(self.items(self.line)?.into()),
        };
        self.depth -= 1;
        Ok(node)
    }

    fn items(&mut self, opened: usize) -> Result<Vec<Value>> {
        let mut items = Vec::new();
        loop {
            self.skip_blanks()?;
            if self.eat("]") {
                return Ok(items);
            }
            if self.rest.is_empty() || self.rest.starts_with(['}', ':']) {
                return self.unclosed(opened, "[", "]");
            }
            items.push(self.value()?.to_value());
            self.skip_separator()?;
        }
    }

    fn unquoted(&mut self) -> Result<Value> {
        // Braces are counted so that `${NAME}` and `{{ name }}` stay whole, to be reported as such.
        let mut braces = 0_usize;
        let first_comment = std::cell::OnceCell::new();
        let end = self.rest.char_indices().find(|&(at, c)| match c {
            '{' => {
                braces += 1;
                false
            }
            '}' if braces > 0 => {
                braces -= 1;
                false
            }
            '\n' | ',' | '}' | ']' | '"' => true,
            // A path or an address may hold `#` or `//`, but a number can't.
            _ if starts_comment(&self.rest[at..]) => {
                let word = &self.rest[..at];
                word.ends_with(char::is_whitespace)
                    || *first_comment.get_or_init(|| literal(word).is_some())
            }
            _ => false,
        });
        let word = self.rest[..end.map_or(self.rest.len(), |(at, _)| at)].trim_end();
        if word.is_empty() || word.starts_with(':') {
            return self.expected("a value", "write one, or remove the key");
        }
        self.take(word.len());
        Ok(literal(word).unwrap_or_else(|| word.into()))
    }

    fn quoted(&mut self) -> Result<String> {
        if self.eat("'''") {
            let Some(end) = self.rest.find("'''") else {
                return self.unclosed(self.line, "'''", "'''");
            };
            let lines: Vec<_> = self.take(end).trim().lines().map(str::trim_start).collect();
            self.eat("'''");
            return Ok(lines.join("\n"));
        }
        let quote = self.take(1);
        let mut text = String::new();
        while !self.eat(quote) {
            match self.rest.chars().next() {
                None | Some('\n') => return self.unclosed(self.line, quote, quote),
                Some('\\') => text.push_str(&self.escape()?),
                Some(c) => text.push_str(self.take(c.len_utf8())),
            }
        }
        Ok(text)
    }

    fn escape(&mut self) -> Result<String> {
        if self.eat("\\'") {
            return Ok("'".into());
        }
        // A short escape, a UTF-16 unit or a surrogate pair.
        for len in [2, 6, 12] {
            let escape = self.rest.get(..len).unwrap_or("\\");
            if let Ok(text) = serde_json::from_str(&format!("\"{escape}\"")) {
                self.take(len);
                return Ok(text);
            }
        }
        self.expected("an escape such as \\n", "write a backslash as \\\\")
    }

    fn skip_blanks(&mut self) -> Result<()> {
        loop {
            let text = self.rest.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
            self.take(self.rest.len() - text.len());
            if self.eat("/*") {
                let Some(end) = self.rest.find("*/") else {
                    return self.unclosed(self.line, "/*", "*/");
                };
                self.take(end + 2);
            } else if starts_comment(text) {
                self.take(text.find('\n').unwrap_or(text.len()));
            } else {
                return Ok(());
            }
        }
    }

    fn skip_separator(&mut self) -> Result<()> {
        self.skip_blanks()?;
        self.eat(",");
        self.skip_blanks()
    }

    fn take(&mut self, len: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(len);
        self.rest = rest;
        self.line += taken.matches('\n').count();
        taken
    }

    fn eat(&mut self, token: &str) -> bool {
        let found = self.rest.starts_with(token);
        if found {
            self.take(token.len());
        }
        found
    }

    fn expected<T>(&self, what: &str, remedy: &str) -> Result<T> {
        let found = match self.rest.lines().next() {
            Some(line) => format!("`{}`", excerpt(line.trim_end())),
            None => "the end".into(),
        };
        self.fail(&format!("expected {what}, but found {found}; {remedy}"))
    }

    fn unclosed<T>(&mut self, line: usize, opener: &str, closer: &str) -> Result<T> {
        self.line = line;
        self.fail(&format!("the {opener} that opens here is never closed; add the {closer}"))
    }

    fn fail<T>(&self, problem: &str) -> Result<T> {
        let message = match self.path.as_slice() {
            [] => problem.to_owned(),
            path => format!("{}: {problem}", excerpt(&path.join("."))),
        };
        Err(Error::Config(self.origin.at(Some(self.line), message)))
    }
}
