//! FP8 scales, and the casts for CPU tensors.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use zeroshard::frontend::fp8::{self, OPERANDS, Scales};
use zeroshard::frontend::{Cpu, Fp8, lock};

use crate::config::Config;
use crate::engine::Engine;
use crate::memory::{Buffer, HostTensor};
use crate::raise;

/// The scales of an engine's FP8 layers, or of one layer on its own. Lists go by layer.
#[pyclass(frozen, module = "zeroshard._core")]
pub struct Fp8Scales(Arc<Mutex<Scales>>);

#[pymethods]
impl Fp8Scales {
    #[staticmethod]
    fn of(py: Python<'_>, engine: &Engine) -> PyResult<Self> {
        engine.local(py, |engine| Self(Arc::clone(engine.fp8())))
    }

    #[staticmethod]
    fn alone(config: &Config) -> Self {
        Self(Arc::new(Mutex::new(Scales::new(config.0.settings().fp8, [0]))))
    }

    /// The three operands' scales, then the scale and the amax of the weight if it is sharded.
    fn table(&self) -> Vec<[f32; 5]> {
        let scales = lock(&self.0);
        let row = |param| {
            let ([input, weight, grad], (scale, amax)) =
                (OPERANDS.map(|o| scales.scale(param, o)), scales.sharded_weight(param));
            [input, weight, grad, scale, amax]
        };
        scales.params().into_iter().map(row).collect()
    }

    fn history(&self, param: usize) -> [Vec<f32>; 3] {
        OPERANDS.map(|operand| lock(&self.0).history(param, operand))
    }

    fn observe(&self, amaxes: Vec<[f32; 3]>) {
        let mut scales = lock(&self.0);
        for (param, amaxes) in scales.params().into_iter().zip(amaxes) {
            OPERANDS
                .into_iter()
                .zip(amaxes)
                .for_each(|(operand, amax)| scales.observe(param, operand, amax));
        }
    }

    /// Ends a micro-step of a layer that has no engine.
    fn advance(&self) {
        lock(&self.0).advance(&[]);
    }
}

fn format(e5m2: bool) -> Fp8 {
    if e5m2 { Fp8::E5M2 } else { Fp8::E4M3 }
}

/// Gives the bytes, the scale and the amax.
#[pyfunction]
pub fn fp8_cast(
    py: Python<'_>,
    tensor: HostTensor,
    e5m2: bool,
    scale: Option<f32>,
) -> PyResult<(Buffer, f32, f32)> {
    let values = tensor.floats().map_err(raise)?;
    let mut bytes = vec![0; values.numel()];
    let (scale, amax) = py.detach(|| fp8::cast(values, format(e5m2), scale, &mut bytes));
    Ok((bytes.into(), scale, amax))
}

/// Gives fp32 values, without a scale.
#[pyfunction]
pub fn fp8_widen(py: Python<'_>, bytes: HostTensor, e5m2: bool) -> Buffer {
    let mut values = vec![0.0; bytes.as_ref().len()];
    py.detach(|| Cpu::best().dequantize(bytes.as_ref(), format(e5m2), &mut values));
    values.into()
}
