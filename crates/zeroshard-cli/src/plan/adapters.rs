//! Which parameters are trained and how the others are held, with LoRA and QLoRA.

use zeroshard::frontend::{Dtype, Param};
use zeroshard::plan::show_bytes;

/// bitsandbytes keeps an fp32 scale for this many 4-bit codes.
const SCALE_BLOCK: usize = 64;

#[derive(clap::Args)]
pub struct Adapters {
    /// Freeze the model, and train adapters of this rank on every matrix of its blocks
    #[arg(long, value_name = "RANK", conflicts_with = "params")]
    #[arg(allow_negative_numbers = true, value_parser = clap::value_parser!(u16).range(1..))]
    lora: Option<u16>,
    /// The same, with those matrices in 4 bits
    #[arg(long, value_name = "RANK", conflicts_with_all = ["params", "lora"])]
    #[arg(allow_negative_numbers = true, value_parser = clap::value_parser!(u16).range(1..))]
    qlora: Option<u16>,
}

impl Adapters {
    /// The parameters that the engine would get for the model of `params`.
    pub fn apply(&self, params: Vec<Param>, notes: &mut Vec<String>) -> anyhow::Result<Vec<Param>> {
        let Some(rank) = self.lora.or(self.qlora).map(usize::from) else { return Ok(params) };
        let (mut all, mut adapted, mut trained) = (Vec::new(), 0, 0);
        for param in params {
            let frozen = Param { group: None, frozen: true, ..param.clone() };
            let Some((layer, [rows, columns])) = block_matrix(&param) else {
                all.push(frozen);
                continue;
            };
            all.push(match self.qlora {
                None => frozen,
                Some(_) => {
                    Param { shape: vec![param.numel().div_ceil(2)], dtype: Dtype::Byte, ..frozen }
                }
            });
            all.extend([("A", [rank, columns]), ("B", [rows, rank])].map(|(half, shape)| Param {
                name: format!("{layer}.lora_{half}.weight"),
                shape: shape.into(),
                ..param.clone()
            }));
            (adapted, trained) = (adapted + param.numel(), trained + rank * (rows + columns));
        }
        anyhow::ensure!(
            adapted > 0,
            "--model has no matrix in a numbered block, such as layers.0, to adapt; leave out \
             --lora and --qlora"
        );
        notes.push(format!(
            "The model is frozen, and {trained} parameters of adapters are trained."
        ));
        notes.extend(self.qlora.map(|_| {
            format!(
                "Each rank also holds all scales: {}, or a quarter of that with double quantization.",
                show_bytes(4 * adapted.div_ceil(SCALE_BLOCK))
            )
        }));
        Ok(all)
    }
}

/// The layer and the shape of a weight such as `layers.3.mlp.up_proj.weight`.
fn block_matrix(param: &Param) -> Option<(&str, [usize; 2])> {
    let layer = param.name.strip_suffix(".weight")?;
    let is_in_block = layer.split('.').any(|part| part.parse::<usize>().is_ok());
    Some((layer, param.shape[..].try_into().ok().filter(|_| is_in_block)?))
}
