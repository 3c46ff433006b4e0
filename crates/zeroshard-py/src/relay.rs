//! The link and the executor that hand their work to Python's torch executor.

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use zeroshard::config::Offload;
use zeroshard::frontend::comm::{Memory, Result};
use zeroshard::frontend::{
    Executor, Fault, Floats, Gradient, Layout, Lease, Link, Reduction, Setup, Shards, Slot, Squares,
};

use crate::memory::Pointer;
use crate::task::Asker;

pub struct RelayLink {
    pub asker: Asker,
    pub timeout: Duration,
}

impl Link for RelayLink {
    fn name(&self) -> &'static str {
        "torch"
    }

    fn shares_memory(&self) -> bool {
        false
    }

    fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    fn exchange(&mut self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.asker.ask(None, "exchange", (message.to_vec(), self.timeout.as_secs_f64()))
    }

    fn abort(&mut self, message: &str) {
        let _ = self.asker.ask(None, "abort", (message.to_owned(),));
    }

    fn executor(&mut self, setup: &Setup<'_>) -> Result<Box<dyn Executor>> {
        let offloads = [&setup.settings.offload_optimizer, &setup.settings.offload_param];
        let offloaded = offloads.iter().any(|offload| **offload != Offload::None);
        Ok(Box::new(Relay {
            asker: self.asker.clone(),
            engine: setup.engine,
            rank: setup.rank,
            layout: Arc::clone(setup.layout),
            host: offloaded.then(|| Shards::new(setup, Memory::zeroed)).transpose()?,
        }))
    }
}

struct Relay {
    asker: Asker,
    engine: usize,
    rank: usize,
    layout: Arc<Layout>,
    /// With offload, the state that Python streams gradients to and weights from.
    host: Option<Shards>,
}

impl Relay {
    fn ask<A>(&self, method: &'static str, args: A) -> Result<Vec<Vec<u8>>>
    where
        A: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        self.asker.ask(Some(self.engine), method, args)
    }
}

/// Python's name for a slot.
fn slot_name(slot: Slot) -> String {
    match slot {
        Slot::Weight => "weight".into(),
        Slot::Grad => "grad".into(),
        Slot::Moment(index) => format!("moment{index}"),
    }
}

impl Executor for Relay {
    fn gather(&mut self, bucket: usize, wants: bool) -> Result<Option<Lease>> {
        self.ask("gather", (bucket, wants)).map(|_| None)
    }

    fn gather_fp8(&mut self, bucket: usize, scales: &[f32], wants: bool) -> Result<Option<Lease>> {
        self.ask("gather_fp8", (bucket, scales.to_vec(), wants)).map(|_| None)
    }

    fn amaxes(&mut self, params: &[usize]) -> Result<Vec<f32>> {
        match &self.host {
            Some(host) => params.iter().map(|&param| host.amax(param)).collect(),
            None => {
                Ok(bytemuck::pod_collect_to_vec(&self.ask("amaxes", (params.to_vec(),))?.concat()))
            }
        }
    }

    fn hold(&mut self, gradient: Gradient<'_>, factor: f32, fresh: bool) -> Result<()> {
        self.ask("hold", (gradient.param, factor, fresh)).map(drop)
    }

    fn reduce(&mut self, reduction: &Reduction, _: &[Gradient<'_>]) -> Result<()> {
        self.host.iter_mut().try_for_each(|host| host.activate(reduction.bucket))?;
        let (mut sums, mut own) = (Vec::new(), Vec::new());
        for summand in &reduction.summands {
            sums.push((summand.param, summand.fresh));
            let mine = summand.senders.iter().filter(|sender| sender.rank == self.rank);
            own.extend(mine.map(|sender| (summand.param, sender.factor, sender.held)));
        }
        self.ask("reduce", (reduction.bucket, sums, own)).map(drop)
    }

    fn activate(&mut self, bucket: usize) -> Result<()> {
        self.host.iter_mut().try_for_each(|host| host.activate(bucket))?;
        self.ask("activate", (bucket,)).map(drop)
    }

    fn measure(&mut self, params: &[usize]) -> Result<(Squares, Option<Fault>)> {
        let on_device = if self.host.is_some() { Vec::new() } else { params.to_vec() };
        let answer = self.ask("measure", (on_device,))?;
        let words = |part: usize| {
            answer.get(part).into_iter().flat_map(|bytes| bytes.as_chunks().0).copied()
        };
        let squares = match &mut self.host {
            Some(host) => host.grad_squares(params)?,
            None => words(0).map(|norm| Squares::of_norm(f32::from_ne_bytes(norm))).sum(),
        };
        let faults = words(1)
            .map(|param| Fault { param: u32::from_ne_bytes(param) as usize, rank: self.rank });
        Ok((squares, faults.min()))
    }

    fn publish(&mut self, buckets: &[usize]) -> Result<()> {
        self.ask("publish", (buckets.to_vec(),)).map(drop)
    }

    fn read(&mut self, param: usize, slot: Slot) -> Result<Vec<f32>> {
        if slot == Slot::Grad {
            self.ask("settle", ())?;
        }
        if let Some(host) = &self.host {
            return host.read(param, slot);
        }
        let mut piece = vec![0.0f32; self.layout.piece(param, self.rank).range.len()];
        self.ask("read", (param, slot_name(slot), piece.as_mut_ptr() as usize))?;
        Ok(piece)
    }

    fn write(&mut self, param: usize, slot: Slot, piece: Floats<'_>) -> Result<()> {
        match &mut self.host {
            Some(host) => host.write(param, slot, piece)?,
            None => drop(self.ask("write", (param, slot_name(slot), Pointer::to(piece)))?),
        }
        Ok(())
    }

    fn shards(&mut self) -> Option<&mut Shards> {
        self.host.as_mut()
    }

    fn gathered_bytes(&self) -> [usize; 2] {
        [0; 2]
    }
}
