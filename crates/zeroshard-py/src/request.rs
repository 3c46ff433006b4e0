//! The engine's requests as Python classes. `Request` in the engine says what each asks for.

use pyo3::prelude::*;
use pythonize::pythonize;
use zeroshard::frontend;

use crate::memory::Buffer;

#[pyclass(frozen, module = "zeroshard._core")]
pub enum Request {
    Log {
        level: u8,
        message: String,
    },
    AllGather {
        part: Py<Buffer>,
        seconds: f64,
    },
    Abort {
        message: String,
    },
    Gone {},
    Gather {
        gather: usize,
        bucket: usize,
        scales: Option<Vec<f32>>,
        keep: bool,
    },
    Gathered {
        gather: usize,
        bucket: usize,
        buffer: Py<Buffer>,
    },
    Expose {
        gather: usize,
    },
    Release {
        gather: usize,
    },
    Hold {
        param: usize,
        factor: f32,
        fresh: bool,
    },
    Discard {
        param: usize,
    },
    Reduce {
        bucket: usize,
        sums: Vec<(usize, bool)>,
        own: Vec<usize>,
        factor: f32,
        held: bool,
        is_last: bool,
        measure: bool,
    },
    SumGroups {},
    FreeGradients {},
    Upload {
        bucket: usize,
    },
    GatherMasters {
        bucket: usize,
        dtype: String,
        shard: Option<Py<Buffer>>,
        keep: bool,
    },
    FinishReduces {},
    Activate {
        bucket: usize,
    },
    Measure {
        params: Vec<usize>,
    },
    Norms {
        params: Vec<usize>,
        order: f32,
    },
    LambMoments {
        batches: Py<PyAny>,
    },
    Update {
        batches: Py<PyAny>,
        foreign: Vec<usize>,
    },
    Muon {
        batches: Py<PyAny>,
        routes: Py<PyAny>,
    },
    Orthogonalize {
        matrix: Py<PyAny>,
        values: Py<Buffer>,
    },
    AllToAll {
        values: Py<Buffer>,
        sent: Vec<usize>,
        received: Vec<usize>,
    },
    Publish {
        buckets: Vec<usize>,
    },
    Amaxes {
        params: Vec<usize>,
    },
    Read {
        param: usize,
        name: String,
    },
    ReadReplica {
        param: usize,
    },
    ReadForeign {
        param: usize,
        name: Option<String>,
    },
    Write {
        param: usize,
        name: String,
        dtype: String,
        values: Py<Buffer>,
    },
}

impl Request {
    pub fn new(py: Python<'_>, request: frontend::Request) -> PyResult<Self> {
        use frontend::Request::*;
        let buffer = |buffer: Buffer| Py::new(py, buffer);
        Ok(match request {
            AllGather { part, timeout } => {
                Self::AllGather { part: buffer(part.into())?, seconds: timeout.as_secs_f64() }
            }
            Abort { message } => Self::Abort { message },
            Gone => Self::Gone {},
            Gather { gather, bucket, scales, keep } => {
                Self::Gather { gather, bucket, scales, keep }
            }
            Gathered { gather, bucket, lease } => {
                Self::Gathered { gather, bucket, buffer: buffer(lease.into())? }
            }
            Expose { gather } => Self::Expose { gather },
            Release { gather } => Self::Release { gather },
            Hold { param, factor, fresh } => Self::Hold { param, factor, fresh },
            Discard { param } => Self::Discard { param },
            Reduce { bucket, sums, own, factor, held, is_last, measure } => {
                Self::Reduce { bucket, sums, own, factor, held, is_last, measure }
            }
            SumGroups => Self::SumGroups {},
            FreeGradients => Self::FreeGradients {},
            Upload { bucket } => Self::Upload { bucket },
            GatherMasters { bucket, dtype, shard, keep } => {
                let shard = shard.map(|shard| buffer(shard.into())).transpose()?;
                Self::GatherMasters { bucket, dtype: dtype.to_string(), shard, keep }
            }
            FinishReduces => Self::FinishReduces {},
            Activate { bucket } => Self::Activate { bucket },
            Measure { params } => Self::Measure { params },
            Norms { params, order } => Self::Norms { params, order },
            LambMoments { batches } => {
                Self::LambMoments { batches: pythonize(py, &batches)?.into() }
            }
            Update { batches, foreign } => {
                Self::Update { batches: pythonize(py, &batches)?.into(), foreign }
            }
            Muon { batches, routes } => Self::Muon {
                batches: pythonize(py, &batches)?.into(),
                routes: pythonize(py, &routes)?.into(),
            },
            Orthogonalize { matrix, values } => Self::Orthogonalize {
                matrix: pythonize(py, &matrix)?.into(),
                values: buffer(values.into())?,
            },
            AllToAll { values, sent, received } => {
                Self::AllToAll { values: buffer(values.into())?, sent, received }
            }
            Publish { buckets } => Self::Publish { buckets },
            Amaxes { params } => Self::Amaxes { params },
            Read { param, name } => Self::Read { param, name: name.into() },
            ReadReplica { param } => Self::ReadReplica { param },
            ReadForeign { param, name } => Self::ReadForeign { param, name },
            Write { param, name, dtype, bytes } => Self::Write {
                param,
                name: name.into(),
                dtype: dtype.to_string(),
                values: buffer(bytes.into())?,
            },
        })
    }
}
