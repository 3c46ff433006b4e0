//! A model as the engine sees it: a list of parameters, grouped into units by their names.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use zeroshard_kernels::Dtype;

use super::Fabric;

/// One parameter. A tied weight appears once, under its first name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Param {
    /// Its dotted path in the model.
    pub name: String,
    /// Its whole shape.
    pub shape: Vec<usize>,
    /// The format that the model computes with.
    pub dtype: Dtype,
    /// The optimizer's group that it starts in, if any.
    pub group: Option<usize>,
    /// Whether it starts out untrained. It then costs only its weights, until a gradient arrives.
    pub frozen: bool,
    /// Whether it must stay whole at stage 3, because the front end can't see when it is used.
    pub persistent: bool,
    /// Whether it is the weight of an FP8 layer.
    pub fp8: bool,
    /// Whether its optimizer needs all of it on one rank, in any layout.
    pub whole: bool,
    /// What it really is, if the engine holds only its bytes.
    pub raw: Option<Raw>,
}

/// A frozen parameter that is quantized, or of a dtype that can't train.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Raw {
    /// The format of its elements.
    pub dtype: safetensors::Dtype,
    /// Its shape in them.
    pub shape: Vec<usize>,
}

impl Raw {
    /// Its bytes. A shape that overflows gives a number that no parameter has.
    pub fn bytes(&self) -> usize {
        self.shape.iter().fold(self.dtype.bitsize(), |bits, &len| bits.saturating_mul(len)) / 8
    }
}

impl Param {
    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.shape.iter().product()
    }
}

/// Numbers each parameter's unit, in order of first appearance.
///
/// A unit is the innermost list entry that holds modules, such as `layers.3`, and otherwise the
/// parameter's own module. One that would be a large part of the model is cut into its modules, and
/// such a module into its parameters. Over a network, a list entry stays whole up to half the model.
pub(super) fn find_units(params: &[Param], fabric: Fabric) -> Vec<usize> {
    let total: usize = params.iter().map(Param::numel).sum();
    let limit = (total / 8).clamp(1 << 20, 1 << 28);
    let mut paths: Vec<&str> = params.iter().map(|param| block_of(&param.name)).collect();
    for finer in [module_of, |name| name] as [fn(&str) -> &str; 2] {
        let mut sizes = HashMap::<&str, usize>::new();
        for (path, param) in paths.iter().zip(params) {
            *sizes.entry(path).or_default() += param.numel();
        }
        for (path, param) in paths.iter_mut().zip(params) {
            // Cutting a module gains nothing if this one parameter is most of it.
            let size = sizes[path];
            let is_block = *path != module_of(&param.name) && *path == block_of(&param.name);
            let stays = fabric > Fabric::Host && is_block && 2 * size <= total;
            if size > limit
                && !stays
                && (*path != module_of(&param.name) || size > 2 * param.numel())
            {
                *path = finer(&param.name);
            }
        }
    }
    let mut numbers = HashMap::new();
    let number = |path| {
        let next = numbers.len();
        *numbers.entry(path).or_insert(next)
    };
    paths.into_iter().map(number).collect()
}

fn module_of(name: &str) -> &str {
    name.rsplit_once('.').map_or("", |(module, _)| module)
}

fn block_of(name: &str) -> &str {
    let mut path = module_of(module_of(name));
    while !path.is_empty() {
        if path.rsplit('.').next().is_some_and(|last| last.parse::<usize>().is_ok()) {
            return path;
        }
        path = module_of(path);
    }
    module_of(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn units(params: &[(&str, usize)]) -> Vec<usize> {
        units_over(params, Fabric::Host)
    }

    fn units_over(params: &[(&str, usize)], fabric: Fabric) -> Vec<usize> {
        let param = |&(name, numel): &(&str, usize)| Param {
            name: name.to_owned(),
            shape: vec![numel],
            dtype: Dtype::F32,
            group: Some(0),
            frozen: false,
            ..Param::default()
        };
        find_units(&params.iter().map(param).collect::<Vec<_>>(), fabric)
    }

    #[test]
    fn blocks_experts_and_lone_modules_are_units() {
        let names = [
            "embed.weight",
            "layers.0.attn.q.weight",
            "layers.0.mlp.0.weight",
            "layers.0.experts.0.up.weight",
            "layers.0.experts.1.up.weight",
            "layers.0.scale",
            "layers.1.attn.q.weight",
            "head.weight",
            "head.bias",
        ];
        assert_eq!(units(&names.map(|name| (name, 10))), [0, 1, 1, 2, 3, 1, 4, 5, 5]);
    }

    #[test]
    fn over_a_network_a_block_of_any_size_is_one_unit() {
        let names = ["h.0.up.weight", "h.0.down.weight", "h.1.up.weight", "h.1.down.weight"];
        let params = names.map(|name| (name, 1 << 30));
        assert_eq!(units_over(&params, Fabric::Network), [0, 0, 1, 1]);
        assert_eq!(units_over(&params[..2], Fabric::Network), [0, 1]);
        assert_eq!(units(&params), [0, 1, 2, 3]);
    }

    #[test]
    fn a_unit_that_is_most_of_the_model_is_cut() {
        let big = 1 << 20;
        assert_eq!(units(&[("0.0.weight", big), ("0.1.weight", big)]), [0, 1]);
        assert_eq!(units(&[("list.0", big), ("list.1", big), ("list.2", big)]), [0, 1, 2]);
    }
}
