//! Llama and the language models that are built like it, and how Hugging Face stores them.

pub mod adapter;
mod attention;
mod config;
mod decoding;
mod family;
pub mod files;
pub mod hub;
mod json;
mod layer;
mod manners;
mod model;
mod rope;
mod source;
mod template;
mod tokenizer;
mod weights;

pub use adapter::Lora;
pub use config::LlamaConfig;
pub use decoding::Decoding;
pub use manners::Manners;
pub use model::{Llama, Sequence};
pub use template::{Template, Variables};
pub use tokenizer::{Tokenizer, printable};
