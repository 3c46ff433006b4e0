//! What a checkpoint holds that only a front end knows.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use zeroshard_kernels::{Cpu, Dtype, Floats, FloatsMut};

use super::TensorType;

/// A whole tensor of any dtype.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tensor<'a> {
    /// The format of its elements.
    pub dtype: TensorType,
    /// Its shape.
    pub shape: Vec<usize>,
    /// Its elements in row-major order, little-endian, at any alignment.
    #[serde(serialize_with = "in_one_piece")]
    pub bytes: Cow<'a, [u8]>,
}

fn in_one_piece<S: serde::Serializer>(bytes: &[u8], to: S) -> Result<S::Ok, S::Error> {
    to.serialize_bytes(bytes)
}

/// Tensors by name.
pub type Tensors<'a> = BTreeMap<String, Tensor<'a>>;

/// One entry of the model's state dict.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Key {
    /// The entry's name.
    pub name: String,
    /// The parameter or buffer that holds it. The names of a tied weight share one.
    pub target: String,
}

/// What an optimizer without kernels keeps for one parameter.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ParamState<'a> {
    /// This rank's pieces of tensors that are cut like the weight. A save drops padding at the end,
    /// and a load returns none.
    pub pieces: BTreeMap<String, Cow<'a, [f32]>>,
    /// Tensors that every owner has whole. The lowest rank that gives one is saved.
    pub tensors: Tensors<'a>,
    /// Likewise, plain values.
    pub scalars: BTreeMap<String, Value>,
}

/// What a save takes from a front end, and a load gives back. All but `per_rank` and `states` is
/// taken from rank 0 and returned to every rank.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Extras<'a> {
    /// The state dict's entries in order. If empty, they are the parameters and then the buffers.
    pub keys: Vec<Key>,
    /// The model's buffers. An export has them, and a load returns the [expected](Expected) ones.
    pub buffers: Tensors<'a>,
    /// Other tensors.
    pub shared: Tensors<'a>,
    /// This rank's own tensors. A load returns them only at the world size that saved them, and
    /// not if it is of the module only.
    pub per_rank: Tensors<'a>,
    /// Plain values.
    pub values: BTreeMap<String, Value>,
    /// The name of the optimizer, if it has no kernels. An updater that is one of several has its own.
    pub optimizer: Option<String>,
    /// That optimizer's state, by index of the parameter, for those that this rank owns a part of.
    pub states: BTreeMap<usize, ParamState<'a>>,
    /// Small files that an export writes beside the weights, by file name.
    pub files: BTreeMap<String, Cow<'a, [u8]>>,
}

/// What a front end needs a checkpoint to match, beyond the parameters.
#[derive(Clone, Debug, Default)]
pub struct Expected {
    /// The dtype and shape of each buffer. One saved in another of fp32, bf16 and fp16 is cast.
    pub buffers: BTreeMap<String, (TensorType, Vec<usize>)>,
    /// The name of the optimizer, if it has no kernels. An updater that is one of several has its own.
    pub optimizer: Option<String>,
}

/// A checkpoint that an engine has loaded.
#[derive(Clone, Debug)]
pub struct Loaded {
    /// Its folder.
    pub path: PathBuf,
    /// The world size that saved it.
    pub ranks: usize,
    /// What the front end must restore.
    pub extras: Extras<'static>,
    /// The parameters and buffers that it lacks. Empty if the load was strict.
    pub missing: Vec<String>,
    /// Those that only it has. Empty if the load was strict.
    pub unexpected: Vec<String>,
}

impl Tensor<'static> {
    /// The tensor in `dtype`, if it is in that already or can be cast to it.
    pub(crate) fn to_type(&self, dtype: TensorType) -> Option<Self> {
        if self.dtype == dtype { Some(self.clone()) } else { self.to_floats(float_type(dtype)?) }
    }
}

impl Tensor<'_> {
    /// The tensor in `dtype`, if it is in one of the three formats that weights can have.
    pub(crate) fn to_floats(&self, dtype: Dtype) -> Option<Tensor<'static>> {
        let aligned: Vec<f32> = bytemuck::pod_collect_to_vec(&self.bytes);
        let from = &bytemuck::cast_slice(&aligned)[..self.bytes.len()];
        let mut scratch = Vec::new();
        let bytes = cast(Floats::new(float_type(self.dtype)?, from), dtype, &mut scratch).bytes();
        let (dtype, shape) = (tensor_type(dtype), self.shape.clone());
        Some(Tensor { dtype, shape, bytes: bytes.to_vec().into() })
    }
}

pub(crate) fn tensor_type(dtype: Dtype) -> TensorType {
    match dtype {
        Dtype::F32 => TensorType::F32,
        Dtype::Bf16 => TensorType::BF16,
        Dtype::F16 => TensorType::F16,
        Dtype::Byte => TensorType::U8,
    }
}

pub(super) fn float_type(dtype: TensorType) -> Option<Dtype> {
    [Dtype::F32, Dtype::Bf16, Dtype::F16].into_iter().find(|&float| tensor_type(float) == dtype)
}

/// `len` bytes of `scratch`, aligned for any float format.
pub(super) fn bytes_in(scratch: &mut Vec<f32>, len: usize) -> &mut [u8] {
    if scratch.len() < len.div_ceil(4) {
        *scratch = Vec::new();
        *scratch = vec![0.0; len.div_ceil(4)];
    }
    &mut bytemuck::cast_slice_mut(scratch)[..len]
}

/// `values` in `dtype`: themselves, or a copy in `scratch`.
pub(crate) fn cast<'a>(values: Floats<'a>, dtype: Dtype, scratch: &'a mut Vec<f32>) -> Floats<'a> {
    if values.dtype() == dtype {
        return values;
    }
    let bytes = bytes_in(scratch, values.numel() * dtype.size());
    Cpu::best().cast(values, FloatsMut::new(dtype, bytes));
    Floats::new(dtype, bytes)
}
