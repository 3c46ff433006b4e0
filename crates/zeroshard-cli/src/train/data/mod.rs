//! What a run trains on: one long text, or rows that each stand alone.

mod chat;
mod files;
mod json;
mod row;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use self::chat::Encoder;
pub use self::files::{Input, read};
use self::row::Row;
use crate::llama::{Manners, Sequence, Tokenizer};

/// Set on a token that is no target, such as one of a prompt. Vocabularies end far below it.
const UNTRAINED: u32 = 1 << 31;

/// Tokens, and for rows where each ends.
#[derive(Clone, Copy)]
pub struct Data<'a> {
    pub tokens: &'a [u32],
    ends: &'a [u32],
}

/// Where some data lies in a job's words.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Place {
    start: usize,
    tokens: usize,
    rows: usize,
}

impl Place {
    pub fn find(self, words: &[u32]) -> Data<'_> {
        let (tokens, rest) = words[self.start..].split_at(self.tokens);
        Data { tokens, ends: &rest[..self.rows] }
    }
}

impl<'a> Data<'a> {
    /// None for a text.
    pub fn rows(self) -> Option<usize> {
        Some(self.ends.len()).filter(|&rows| rows > 0)
    }

    pub fn row(self, row: usize) -> &'a [u32] {
        let start = row.checked_sub(1).map_or(0, |before| self.ends[before]);
        &self.tokens[start as usize..self.ends[row] as usize]
    }

    /// All of it in order: the rows, or windows in which each token but the first is a target once.
    pub fn pieces(self, seq_len: usize) -> Vec<&'a [u32]> {
        let window = |start: usize| &self.tokens[start..self.tokens.len().min(start + seq_len + 1)];
        match self.rows() {
            Some(rows) => (0..rows).map(|row| self.row(row)).collect(),
            None => (0..self.tokens.len().saturating_sub(1)).step_by(seq_len).map(window).collect(),
        }
    }

    /// The most tokens that the model sees at once.
    pub fn longest(self, seq_len: usize) -> usize {
        let rows = self.rows().and_then(|rows| (0..rows).map(|row| self.row(row).len() - 1).max());
        rows.unwrap_or(seq_len)
    }
}

#[cfg(test)]
impl<'a> Data<'a> {
    pub fn new(tokens: &'a [u32], ends: &'a [u32]) -> Self {
        Self { tokens, ends }
    }
}

/// A row's or a window's tokens, and whether each is a target.
pub fn sequence(piece: &[u32]) -> Sequence {
    piece.iter().map(|word| (word & !UNTRAINED, word & UNTRAINED == 0)).collect()
}

/// How many targets a row or a window has.
pub fn targets(piece: &[u32]) -> usize {
    piece.iter().skip(1).filter(|&word| word & UNTRAINED == 0).count()
}

/// Appends the tokens of `input`, which was read from `path`, to `words`. Rows are cut to `seq_len`.
pub fn encode(
    (path, input): (&Path, &Input),
    (tokenizer, manners): (&Tokenizer, &dyn Fn() -> Result<Manners>),
    seq_len: usize,
    words: &mut Vec<u32>,
) -> Result<Place> {
    let start = words.len();
    let files = match input {
        Input::Rows(files) => files,
        Input::Text(text) => {
            words.extend(tokenizer.encode(text)?);
            return Ok(Place { start, tokens: words.len() - start, rows: 0 });
        }
    };
    let (manners, name) = (manners()?, path.display());
    let encoder = Encoder::new(tokenizer, &manners);
    let (mut ends, mut count, mut cut, mut empty) = (Vec::new(), 0, 0, 0);
    for (file, text) in files {
        for (line, value) in json::values(text) {
            let sequences = value.and_then(|value| encoder.encode(&Row::new(&value)?));
            for own in sequences.with_context(|| format!("{}, line {line}", file.display()))? {
                let word =
                    |&(token, is_target): &_| if is_target { token } else { token | UNTRAINED };
                let row = Vec::from_iter(own.iter().take(seq_len).map(word));
                (count, cut) = (count + 1, cut + usize::from(own.len() > seq_len));
                if targets(&row) == 0 {
                    empty += 1;
                    continue;
                }
                words.extend(row);
                ends.push(
                    u32::try_from(words.len() - start)
                        .context("too many tokens; train on a part")?,
                );
            }
        }
    }
    ensure!(count > 0, "{name} has no rows; give some to train on");
    ensure!(
        !ends.is_empty(),
        "no row of {name} has anything to learn within its first {seq_len} tokens; raise --seq-len"
    );
    if cut > 0 {
        tracing::warn!(
            "{cut} of the {count} rows of {name} are cut to {seq_len} tokens; see --seq-len"
        );
    }
    if empty > 0 {
        tracing::warn!(
            "{empty} of the {count} rows of {name} are left out, as they have nothing to learn"
        );
    }
    let place = Place { start, tokens: words.len() - start, rows: ends.len() };
    words.extend(ends);
    Ok(place)
}
