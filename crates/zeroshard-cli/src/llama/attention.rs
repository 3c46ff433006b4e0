//! What attention knows beside its inputs: where each token stands, and the keys and values of earlier ones.

use std::cell::RefCell;
use std::rc::Rc;

use burn::tensor::{Device, Tensor, TensorData};
use zeroshard_burn::ops;

use super::config::LlamaConfig;
use super::family::Reach;

/// One layer's keys and values of the tokens so far.
type Past = Rc<RefCell<Option<[Tensor<2>; 2]>>>;

/// What a sequence's earlier tokens left, so that each is computed once.
pub struct Cache {
    pub len: usize,
    layers: Vec<Past>,
}

impl Cache {
    pub fn new(config: &LlamaConfig) -> Self {
        Self { len: 0, layers: (0..config.layers).map(|_| Past::default()).collect() }
    }
}

/// The tokens of one pass, as one layer sees them.
#[derive(Clone)]
pub struct Context {
    head_dim: usize,
    /// Cosines and sines, if the layer has rotary positions.
    angles: Option<[Tensor<2>; 2]>,
    first_keys: Rc<[usize]>,
    past: Option<Past>,
}

impl Context {
    /// Each layer's, for sequences of these `lengths` that lie end to end. With a cache there is one.
    pub fn all(
        config: &LlamaConfig,
        lengths: &[usize],
        cache: Option<&Cache>,
        device: &Device,
    ) -> Vec<Self> {
        let (head_dim, known) = (config.head_dim, cache.map_or(0, |cache| cache.len));
        let positions = Vec::from_iter(lengths.iter().flat_map(|len| known..known + len));
        let rates =
            Vec::from_iter((0..head_dim / 2).map(|pair| config.rope.frequency(pair, head_dim)));
        let angles = [f64::cos, f64::sin].map(|wave| {
            let angles =
                positions.iter().flat_map(|&at| rates.iter().map(move |rate| at as f64 * rate));
            let values = angles.map(|angle| wave(angle) as f32).collect();
            Tensor::from_data(TensorData::new(values, [positions.len(), rates.len()]), device)
        });
        let of_layer = |layer: usize| {
            let Reach { window, is_rotary } = config.reach(layer);
            let earlier = |position: usize| window.map_or(position, |most| position.min(most - 1));
            Self {
                head_dim,
                angles: is_rotary.then(|| angles.clone()),
                first_keys: (known..).zip(&positions).map(|(own, &at)| own - earlier(at)).collect(),
                past: cache.map(|cache| Rc::clone(&cache.layers[layer])),
            }
        };
        (0..config.layers).map(of_layer).collect()
    }

    /// Takes and returns `[tokens, heads * head_dim]`; `k` and `v` may have fewer heads than `q`.
    pub fn attend(&self, q: Tensor<2>, k: Tensor<2>, v: Tensor<2>) -> Tensor<2> {
        let rotate = |x| match self.angles.clone() {
            Some([cos, sin]) => ops::rotate(x, cos, sin),
            None => x,
        };
        let mut both = [rotate(k), v];
        if let Some(past) = &self.past {
            if let Some(old) = past.take() {
                both = [0, 1].map(|nth| Tensor::cat(vec![old[nth].clone(), both[nth].clone()], 0));
            }
            past.replace(Some(both.clone()));
        }
        let [k, v] = both;
        ops::attention(rotate(q), k, v, self.head_dim, &self.first_keys)
    }
}
