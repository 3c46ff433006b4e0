//! Turns text into tokens and back: as bytes, or with a model's `tokenizer.json`.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};

use super::json;

/// Text is encoded in pieces of about this size, as the library needs a hundred times a piece's memory.
const PIECE_BYTES: usize = 32 << 10;
/// How many pieces are encoded at once, in parallel.
const PIECES_AT_ONCE: usize = 32;

/// The most bytes of a text that must be encoded in one piece.
const MAX_ONE: usize = 4 << 20;

/// The first byte of a token, and the one after its last.
type Span = (usize, usize);

pub enum Tokenizer {
    Bytes,
    Pretrained(Box<tokenizers::Tokenizer>),
}

impl Tokenizer {
    pub fn from_file(path: &Path) -> Result<Self> {
        let damaged =
            |error| anyhow!("{} is not a tokenizer ({error}); download it again", path.display());
        let mut tokenizer =
            tokenizers::Tokenizer::from_bytes(json::read_text(path)?).map_err(damaged)?;
        // Some files keep the settings of the run that saved them, which would cut or pad the text.
        tokenizer.with_padding(None).with_truncation(None).map_err(damaged)?;
        Ok(Self::Pretrained(Box::new(tokenizer)))
    }

    /// Adds no special tokens.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let Self::Pretrained(tokenizer) = self else {
            return Ok(text.bytes().map(u32::from).collect());
        };
        let mut tokens = Vec::new();
        for group in pieces(text, PIECE_BYTES).chunks(PIECES_AT_ONCE) {
            let encodings =
                tokenizer.encode_batch_fast(group.to_vec(), false).map_err(unencodable)?;
            tokens.extend(encodings.iter().flat_map(|encoding| encoding.get_ids()));
        }
        Ok(tokens)
    }

    /// A short text's tokens, and the bytes of each. With `framed`, the tokenizer adds its special ones.
    pub fn encode_one(&self, text: &str, framed: bool) -> Result<(Vec<u32>, Vec<Span>)> {
        let most = MAX_ONE >> 20;
        ensure!(text.len() <= MAX_ONE, "it is over the limit of {most} MiB; split or shorten it");
        let Self::Pretrained(tokenizer) = self else {
            return Ok((0..)
                .zip(text.bytes())
                .map(|(at, byte)| (u32::from(byte), (at, at + 1)))
                .unzip());
        };
        let encoding = tokenizer.encode(text, framed).map_err(unencodable)?;
        Ok((encoding.get_ids().to_vec(), encoding.get_offsets().to_vec()))
    }

    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        match self {
            Self::Bytes => {
                let bytes: Vec<u8> = tokens.iter().map(|&token| token as u8).collect();
                Ok(String::from_utf8_lossy(&bytes).into_owned())
            }
            Self::Pretrained(tokenizer) => tokenizer
                .decode(tokens, true)
                .map_err(|error| anyhow!("the model's tokenizer can't decode the sample: {error}")),
        }
    }
}

fn unencodable(error: tokenizers::Error) -> anyhow::Error {
    anyhow!("the model's tokenizer can't encode the text ({error}); choose another model")
}

/// A model's text without the control characters, which a terminal would obey.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "\u{fffd}")
}

/// Cuts `text` into pieces of at most `limit` bytes. Where it can, it cuts before the space between
/// two words, since no token of a Llama's tokenizer spans that place.
fn pieces(mut text: &str, limit: usize) -> Vec<&str> {
    let mut pieces = Vec::new();
    while text.len() > limit {
        let is_gap = |bytes: &[u8]| bytes[1] == b' ' && bytes[0] > b' ' && bytes[2] > b' ';
        let gap = text.as_bytes()[..limit].windows(3).rposition(is_gap);
        let (piece, rest) = text.split_at(gap.map_or(text.floor_char_boundary(limit), |at| at + 1));
        pieces.push(piece);
        text = rest;
    }
    pieces.push(text);
    pieces
}

#[cfg(test)]
mod tests {
    use super::pieces;

    #[test]
    fn pieces_end_between_words_or_else_between_characters() {
        assert_eq!(pieces("one two  three\nfour", 12), ["one", " two  three\n", "four"]);
        assert_eq!(pieces("日本語の文", 7), ["日本", "語の", "文"]);
    }
}
