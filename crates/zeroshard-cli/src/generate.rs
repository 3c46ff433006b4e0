//! `zeroshard generate`: runs a model on a prompt, and prints its text as it comes.

use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use minijinja::context;
use zeroshard::checkpoint;

use crate::device;
use crate::llama::{Decoding, Llama, LlamaConfig, Lora, Manners, Tokenizer, hub, printable};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// A Hugging Face hub name, a model's or an adapter's folder, or the --out of `train`
    model: PathBuf,
    /// What to answer, if the model has a chat template, and else what to continue
    prompt: String,
    /// A system message before the prompt
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    system: Option<String>,
    /// Continue the prompt, even if the model has a chat template
    #[arg(long)]
    raw: bool,
    /// The most tokens to add
    #[arg(long, value_name = "N", default_value_t = 256)]
    max_tokens: usize,
    /// Sample at this temperature [default: take the likeliest token]
    #[arg(long, value_name = "T")]
    temperature: Option<f64>,
    /// Sample only from the likeliest tokens, up to this probability
    #[arg(long, value_name = "P", requires = "temperature")]
    top_p: Option<f64>,
    /// Decides the sample [default: 0]
    #[arg(long, value_name = "N", requires = "temperature")]
    seed: Option<u64>,
    /// Where the model runs
    #[arg(long, value_enum, default_value_t)]
    device: device::Kind,
}

pub fn run(args: &Args) -> Result<()> {
    let (temperature, top_p) = (args.temperature.unwrap_or(0.0), args.top_p.unwrap_or(1.0));
    ensure!(
        (0.0..=1e6).contains(&temperature),
        "--temperature must be 0 or more, not {temperature}"
    );
    ensure!(top_p > 0.0 && top_p <= 1.0, "--top-p must be above 0 and at most 1, not {top_p}");
    crate::train::show_logs();
    let device = args.device.open()?;
    device::name(&device).inspect(|name| tracing::info!("Computing on {name}"));
    let own = find(&args.model)?;
    let (lora, base) = Lora::open(&own)?.unzip();
    let base =
        base.map_or(Ok(own.clone()), |base| hub::resolve(&base).context("the adapter's base"))?;
    let config = LlamaConfig::from_file(&base.join(hub::CONFIG))?;
    let manners = Manners::read(&[&own, &base])?;
    let model = Llama::pretrained(&config, &base, lora.as_ref(), &device)?;
    let tokenizer = [&own, &base].map(|folder| folder.join(hub::TOKENIZER));
    let tokenizer = Tokenizer::from_file(&tokenizer[usize::from(!tokenizer[0].is_file())])?;

    let template = if args.raw { None } else { manners.template()? };
    let prompt = match &template {
        Some(template) => {
            let system = args.system.iter().map(|text| context!(role => "system", content => text));
            let messages =
                Vec::from_iter(system.chain([context!(role => "user", content => args.prompt)]));
            tokenizer
                .encode_one(&template.render(&messages, true, &Default::default())?.0, false)?
                .0
        }
        None => {
            ensure!(args.system.is_none(), "the model has no chat template; leave --system out");
            tokenizer.encode_one(&args.prompt, true)?.0
        }
    };
    config.check_tokens(&prompt)?;
    let (len, most) = (prompt.len(), config.max_positions);
    ensure!((1..most).contains(&len), "the prompt has {len} tokens; give from 1 to {}", most - 1);

    zeroshard_burn::ops::keep_freed_memory();
    let mut decoding = Decoding::new(&config, &manners, prompt, args.seed.unwrap_or(0));
    (decoding.temperature, decoding.top_p) = (temperature, top_p);
    let (first, mut screen) = (if template.is_some() { len } else { 0 }, Screen::default());
    let mut has_ended = false;
    while !has_ended && decoding.tokens.len() < len.saturating_add(args.max_tokens).min(most) {
        let text = tokenizer.decode(&decoding.tokens[first..])?;
        // The next token may complete a character.
        if screen.show(text.trim_end_matches('\u{fffd}')).is_err() {
            return Ok(());
        }
        has_ended =
            !decoding.advance(|new, cache| Ok(model.next_logits(None, new, cache, &device)))?;
    }
    let _ = screen.show(&(tokenizer.decode(&decoding.tokens[first..])? + "\n"));
    if !has_ended {
        let added = decoding.tokens.len() - len;
        let why = if added < args.max_tokens {
            "the model's context is full"
        } else {
            "see --max-tokens"
        };
        let _ = writeln!(std::io::stderr(), "Stopped after {added} tokens; {why}");
    }
    Ok(())
}

/// The folder that has the model. A run's is the finished one, unless it has trained on since.
fn find(model: &Path) -> Result<PathBuf> {
    let finished = model.join(crate::train::MODEL);
    let is_run = model.is_dir() && !model.join(hub::TOKENIZER).exists();
    if let Some(newest) = is_run.then(|| checkpoint::find(model, None)).transpose()?.flatten() {
        let written = |folder: &Path| {
            let files = folder.read_dir().into_iter().flatten().flatten();
            files.filter_map(|file| file.metadata().and_then(|own| own.modified()).ok()).max()
        };
        ensure!(
            written(&finished).is_some(),
            "{} is an unfinished run; finish it with --resume, or `zeroshard export` it",
            model.display()
        );
        if written(&newest) > written(&finished) {
            let newest = newest.display();
            tracing::warn!("{newest} is newer than the finished model; `zeroshard export` it");
        }
    }
    if is_run && finished.is_dir() { Ok(finished) } else { hub::resolve(model) }
}

/// Standard output, with the bytes of the text that it has had.
#[derive(Default)]
struct Screen(usize);

impl Screen {
    /// Prints what is new in `text`. It fails if nobody is reading any more.
    fn show(&mut self, text: &str) -> std::io::Result<()> {
        let (mut out, new) = (std::io::stdout(), &text[text.ceil_char_boundary(self.0)..]);
        self.0 += new.len();
        let new = if out.is_terminal() { printable(new) } else { new.to_owned() };
        out.write_all(new.as_bytes()).and_then(|()| out.flush())
    }
}
