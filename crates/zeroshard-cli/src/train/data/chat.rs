//! Turns a row into tokens, and marks those that the loss covers, as TRL does.

use anyhow::{Result, anyhow, bail};

use super::row::{Chat, Row, has_role, text};
use crate::llama::{Manners, Sequence, Template, Tokenizer};

pub struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    end: &'a str,
    /// A template that can't be read matters only to a chat.
    template: Result<Option<Template>>,
}

impl<'a> Encoder<'a> {
    pub fn new(tokenizer: &'a Tokenizer, manners: &'a Manners) -> Self {
        Self { tokenizer, end: manners.end(), template: manners.template() }
    }

    /// One sequence, or [more](Self::turn_by_turn).
    pub fn encode(&self, row: &Row) -> Result<Vec<Sequence>> {
        let template = self.template.as_ref().map_err(|error| anyhow!("{error}"));
        match (row, template) {
            (Row::Text(text), _) => self.pair(None, text),
            (Row::Pair(prompt, completion), _) => self.pair(Some(prompt), completion),
            (Row::Instruction(chat), Ok(None)) => {
                let texts = chat.messages.iter().map(|message| text(message, "content"));
                let mut texts = texts.collect::<Result<Vec<_>>>()?;
                let output = texts.pop().unwrap_or_default();
                self.pair(Some(&(texts.join("\n") + "\n")), &output)
            }
            (Row::Chat(chat) | Row::Instruction(chat), template) => match template? {
                Some(template) if template.marks_answers && chat.prompt.is_none() => {
                    Ok(vec![self.as_marked(chat, template)?])
                }
                Some(template) => self.turn_by_turn(chat, template),
                None => bail!(
                    "it is a chat, but the model has no chat template; choose an instruct --model, \
                     or give prompt and completion as strings"
                ),
            },
        }
    }

    fn pair(&self, prompt: Option<&str>, completion: &str) -> Result<Vec<Sequence>> {
        let end = if completion.ends_with(self.end) { "" } else { self.end };
        let ids = |text: &str| self.tokenizer.encode_one(text, true).map(|(ids, _)| ids);
        let whole = ids(&[prompt.unwrap_or(""), completion, end].concat())?;
        let start = shared_len(&prompt.map_or(Ok(Vec::new()), ids)?, &whole);
        Ok(vec![(0..).zip(whole).map(|(at, token)| (token, at >= start)).collect()])
    }

    fn as_marked(&self, chat: &Chat, template: &Template) -> Result<Sequence> {
        let (text, answers) = template.render(&chat.messages, false, &chat.variables)?;
        let (ids, spans) = self.tokenizer.encode_one(&text, false)?;
        let is_answer = |(start, end)| answers.iter().any(|own| start < own.end && own.start < end);
        Ok(ids.into_iter().zip(spans.into_iter().map(is_answer)).collect())
    }

    /// An answer is what its message adds to the prompt for it. Where the template rewrites earlier
    /// turns, as one does that drops their reasoning, a new sequence starts.
    fn turn_by_turn(&self, chat: &Chat, template: &Template) -> Result<Vec<Sequence>> {
        let ids = |len: usize, prompts: bool| {
            let (text, _) = template.render(&chat.messages[..len], prompts, &chat.variables)?;
            self.tokenizer.encode_one(&text, false).map(|(ids, _)| ids)
        };
        let all = 1..chat.messages.len();
        let answers = match chat.prompt {
            Some(len) => vec![(len, all.end)],
            None => {
                let own = all.filter(|&at| has_role(&chat.messages[at], "assistant"));
                own.map(|at| (at, at + 1)).collect()
            }
        };
        let (mut sequences, mut last) = (Vec::new(), Sequence::new());
        for (from, to) in answers {
            let whole = ids(to, false)?;
            if !whole.starts_with(&Vec::from_iter(last.iter().map(|(token, _)| *token))) {
                sequences.push(std::mem::take(&mut last));
            }
            let start = shared_len(&ids(from, true)?, &whole);
            last.extend((last.len()..whole.len()).map(|at| (whole[at], at >= start)));
        }
        sequences.push(last);
        Ok(sequences)
    }
}

fn shared_len(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
