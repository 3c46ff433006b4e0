//! The Llama family of language models, and how Hugging Face stores them.

mod attention;
mod config;
pub mod files;
pub mod hub;
mod json;
mod layer;
mod model;
mod rope;
mod source;
mod tokenizer;
mod weights;

pub use config::LlamaConfig;
pub use model::Llama;
pub use tokenizer::Tokenizer;
