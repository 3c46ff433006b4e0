//! Executors hold an engine's buffers and move its bytes. They decide nothing.
//!
//! The host executor does all of that in Rust. The torch executor lives in the front end, which gets
//! its work as [`Request`]s. With offload its state is in a [`Store`] all the same.
//!
//! May import: `layout`, `numerics`, `schedule`, `store`.

mod host;
mod mailbox;
mod muon;
mod request;

use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use zeroshard_comm::{Error, Result, Transport};
use zeroshard_kernels::{Cpu, Dtype, Floats, FloatsMut, MOMENTS, Squares, Step};

use self::host::Host;
pub use self::host::Lease;
pub use self::mailbox::{Answer, Mailbox};
pub use self::request::{Batch, Request};
use crate::layout::Layout;
use crate::numerics::fp8::Scales;
use crate::numerics::norm;
use crate::schedule::{Gather, Hold, Query, Reduction};
use crate::store::{GRAD, Store, WEIGHT};
use crate::sync::lock;

/// The host transport, which all engines of a world share.
pub(crate) type SharedTransport = Arc<Mutex<Box<dyn Transport>>>;

/// A gradient that a backward pass made in host memory.
#[derive(Clone, Copy, Debug)]
pub struct Gradient<'a> {
    /// Its parameter.
    pub param: usize,
    /// Its elements.
    pub values: Floats<'a>,
}

/// A gradient that is not finite, and the rank that made it if that is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Fault {
    pub param: usize,
    pub rank: Option<usize>,
}

/// The executor of one engine on one rank.
pub(crate) struct Executor {
    engine: usize,
    rank: usize,
    layout: Arc<Layout>,
    mailbox: Mailbox,
    /// The state, unless the front end has it.
    pub store: Option<Store>,
    /// What moves the bytes, unless the front end does.
    host: Option<Host>,
    pub fp8: Arc<Mutex<Scales>>,
    /// The bytes of sharded weights that this rank has gathered for itself.
    pub bytes_gathered: usize,
    /// Whether the front end measures each gradient that it sends, which says whose is not finite.
    /// An accelerator spares that pass unless the last step was skipped.
    pub measures_sent: bool,
    pub was_skipped: bool,
    /// Whether Muon's matrix products are left to it. PyTorch has faster ones.
    pub orthogonalizes: bool,
    /// The parameters of the gradients that it has so measured since the last `measure`.
    sent: Vec<usize>,
}

impl Executor {
    /// With a `transport`, every rank must call it, and there must be a `store`.
    pub fn new(
        (engine, rank): (usize, usize),
        layout: &Arc<Layout>,
        mut store: Option<Store>,
        (transport, mailbox): (Option<&SharedTransport>, &Mailbox),
        fp8: Arc<Mutex<Scales>>,
    ) -> Result<Self> {
        let host =
            transport.zip(store.as_mut()).map(|(transport, store)| Host::new(transport, store));
        let (layout, mailbox, host) = (Arc::clone(layout), mailbox.clone(), host.transpose()?);
        Ok(Self {
            engine,
            rank,
            layout,
            mailbox,
            store,
            host,
            fp8,
            bytes_gathered: 0,
            measures_sent: true,
            was_skipped: false,
            orthogonalizes: true,
            sent: Vec::new(),
        })
    }

    fn on_host(&mut self) -> Option<(&mut Host, &mut Store)> {
        self.host.as_mut().zip(self.store.as_mut())
    }

    pub fn send(&self, request: Request) {
        self.mailbox.send(Some(self.engine), request);
    }

    /// The front end's answer, which must be `len` floats.
    async fn ask(&mut self, request: Request, len: usize) -> Result<Vec<f32>> {
        let answer = self.mailbox.ask(Some(self.engine), request, 4 * len).await?;
        Ok(bytemuck::pod_collect_to_vec((*answer).as_ref()))
    }

    /// The same for `len` elements of `param`, which may come in its own dtype. PyTorch's casts would
    /// change the bits of a NaN.
    async fn ask_for(&mut self, param: usize, request: Request, len: usize) -> Result<Vec<f32>> {
        let answer = self.mailbox.ask_any(Some(self.engine), request).await;
        let (bytes, mut values) = ((*answer).as_ref(), vec![0.0; len]);
        let dtypes = [Dtype::F32, self.layout.params[param].dtype];
        let dtype = dtypes.into_iter().find(|dtype| bytes.len() == len * dtype.size());
        let odd =
            || Error::Setup(format!("the executor gave {} bytes for {len} elements", bytes.len()));
        Cpu::best().cast(Floats::new(dtype.ok_or_else(odd)?, bytes), values[..].as_mut().into());
        Ok(values)
    }

    pub async fn gather(&mut self, Gather { number, keep }: Gather) -> Result<()> {
        let layout = Arc::clone(&self.layout);
        let gather = &layout.gathers[number];
        if keep && !layout.buckets[gather.buckets[0]].kept {
            self.bytes_gathered += gather.bytes;
        }
        if self.host.is_some() {
            // So that this gather gets the memory of the one that was just released.
            self.mailbox.deliver().await;
        }
        for &bucket in &gather.buckets {
            let scale = |&param: &usize| lock(&self.fp8).sharded_weight(param).0;
            let scales = gather
                .fp8
                .then(|| layout.buckets[bucket].params.iter().map(scale).collect::<Vec<_>>());
            match self.on_host() {
                Some((host, store)) => {
                    let lease = host.gather(store, bucket, scales.as_deref(), keep)?;
                    lease.into_iter().for_each(|lease| {
                        self.send(Request::Gathered { gather: number, bucket, lease })
                    });
                }
                None => self.send(Request::Gather { gather: number, bucket, scales, keep }),
            }
        }
        Ok(())
    }

    /// On the host, this and the next two use up the first gradient that `gradients` has for each
    /// of their parameters.
    pub fn hold(&mut self, hold: Hold, gradients: &mut Vec<Gradient<'_>>) -> Result<()> {
        let Hold { param, factor, fresh } = hold;
        match (self.on_host(), take(gradients, param)) {
            (Some((host, store)), Some(values)) => host.hold(&store.layout, hold, values)?,
            _ => self.send(Request::Hold { param, factor, fresh }),
        }
        Ok(())
    }

    pub fn discard(&mut self, param: usize, gradients: &mut Vec<Gradient<'_>>) {
        if take(gradients, param).is_none() && self.host.is_none() {
            self.send(Request::Discard { param });
        }
    }

    pub fn reduce(
        &mut self,
        reduction: Reduction,
        gradients: &mut Vec<Gradient<'_>>,
    ) -> Result<()> {
        let Reduction { bucket, summands, is_last } = &reduction;
        self.store.iter_mut().try_for_each(|store| store.activate(*bucket))?;
        let own: Vec<_> = summands.iter().filter(|summand| summand.own).map(|s| s.param).collect();
        let sender =
            summands.iter().flat_map(|s| &s.senders).find(|sender| sender.rank == self.rank);
        let (factor, held) = sender.map_or((1.0, false), |sender| (sender.factor, sender.held));
        if let Some((host, store)) = self.on_host() {
            let values = |&param: &usize| Some(Gradient { param, values: take(gradients, param)? });
            let own: Vec<_> = own.iter().filter(|_| !held).filter_map(values).collect();
            return host.reduce(store, &reduction, &own);
        }
        let (measure, is_last) = (self.measures_sent || self.was_skipped, *is_last);
        self.sent.extend(own.iter().filter(|_| measure));
        let sums = summands.iter().map(|summand| (summand.param, summand.fresh)).collect();
        self.send(Request::Reduce { bucket: *bucket, sums, own, factor, held, is_last, measure });
        Ok(())
    }

    /// Completes the sums of a hybrid mesh. Every rank must call it. The host's always are complete.
    pub fn sum_groups(&self) {
        if self.host.is_none() && self.layout.is_hybrid() {
            self.send(Request::SumGroups);
        }
    }

    /// Gives a frozen bucket its masters. A reduce does so by itself.
    pub fn activate(&mut self, bucket: usize) -> Result<()> {
        match &mut self.store {
            Some(store) => store.activate(bucket)?,
            None => self.send(Request::Activate { bucket }),
        }
        Ok(())
    }

    /// The squares of this rank's summed gradients of `params`, and the first fault that it has seen
    /// since the last call.
    pub async fn measure(&mut self, params: &[usize]) -> Result<(Squares, Option<Fault>)> {
        if let Some((host, store)) = self.on_host() {
            return Ok((store.grad_squares(params)?, host.fault.take()));
        }
        let (sent, rank) = (std::mem::take(&mut self.sent), self.rank);
        let asked = if self.store.is_some() { Vec::new() } else { params.to_vec() };
        let len = sent.len() + asked.len();
        let norms = self.ask(Request::Measure { params: asked }, len).await?;
        let (own, mut sums) = (&norms[..sent.len()], norms[sent.len()..].to_vec());
        let squares = match &mut self.store {
            Some(store) => store.grad_squares(params)?,
            None => sums.iter().map(|&norm| Squares::of_norm(norm)).sum(),
        };
        if self.store.is_some() && !squares.is_finite() {
            sums = self.grad_norms(params.to_vec(), 2.0).await?;
        }
        let first = |params: &[usize], norms: &[f32], rank| {
            let faults = params.iter().zip(norms).filter(|(_, norm)| !norm.is_finite());
            faults.map(|(&param, _)| Fault { param, rank }).min()
        };
        Ok((squares, first(&sent, own, Some(rank)).or(first(params, &sums, None))))
    }

    /// This rank's answer to `query`, when `params` have gradients. Of ranks that have the same piece,
    /// one answers for it.
    pub async fn answer(&mut self, query: Query, params: &[usize]) -> Result<Vec<u8>> {
        let (layout, rank) = (Arc::clone(&self.layout), self.rank);
        let counts = |param: usize| {
            layout.counts(param, rank) && !layout.piece(param, rank).range.is_empty()
        };
        if matches!(query, Query::Whole(_) | Query::Norms(_)) {
            self.sum_groups();
        }
        let floats = match query {
            Query::Whole(param) if counts(param) => self.read(param, GRAD).await?,
            Query::Moment(param, nth) if counts(param) => self.read(param, MOMENTS[nth]).await?,
            Query::Foreign(param, name) if counts(param) => {
                let request = Request::ReadForeign { param, name };
                let answer = self.mailbox.ask_any(Some(self.engine), request).await;
                return Ok((*answer).as_ref().to_vec());
            }
            Query::Whole(_) | Query::Moment(..) | Query::Foreign(..) => Vec::new(),
            Query::Norms(order) => {
                let own: Vec<_> = params.iter().copied().filter(|&param| counts(param)).collect();
                let mut norms = self.grad_norms(own, order).await?.into_iter();
                let next = |&param: &usize| counts(param).then(|| norms.next()).flatten();
                params.iter().map(next).map(Option::unwrap_or_default).collect()
            }
        };
        Ok(bytemuck::cast_slice(&floats).to_vec())
    }

    async fn grad_norms(&mut self, params: Vec<usize>, order: f32) -> Result<Vec<f32>> {
        if self.store.is_some() && self.host.is_none() {
            self.ask(Request::FinishReduces, 0).await?;
        }
        let len = params.len();
        let Some(store) = &mut self.store else {
            return self.ask(Request::Norms { params, order }, len).await;
        };
        let of_piece = |param| {
            Ok(if order == 2.0 {
                store.grad_squares(&[param])?.norm()
            } else {
                norm(store.read(param, GRAD)?, order)
            } as f32)
        };
        params.into_iter().map(of_piece).collect()
    }

    /// Advances Lamb's moments. Returns the squares of each piece and of its coming update.
    pub async fn lamb_moments(&mut self, steps: &[(usize, Step)]) -> Result<Vec<[Squares; 2]>> {
        if let Some(store) = &mut self.store {
            return store.lamb_moments(steps);
        }
        let request = Request::LambMoments { batches: Batch::all(steps) };
        let norms = self.ask(request, 2 * steps.len()).await?;
        Ok(norms.as_chunks().0.iter().map(|norms| norms.map(Squares::of_norm)).collect())
    }

    /// Applies `steps`, and casts their masters and those of the `foreign` optimizer to 16 bits.
    pub async fn update(&mut self, steps: &[(usize, Step)], foreign: Vec<usize>) -> Result<()> {
        let Some(store) = &mut self.store else {
            self.send(Request::Update { batches: Batch::all(steps), foreign });
            return Ok(());
        };
        store.cast_masters(&foreign)?;
        if self.host.is_some() {
            return store.update(steps);
        }
        // A bucket at a time, so that one goes up to the device while the host updates the next.
        let (bucket_of, mut steps) =
            (|param: usize| self.layout.places[param].bucket, steps.to_vec());
        steps.sort_by_key(|&(param, _)| bucket_of(param));
        for steps in steps.chunk_by(|a, b| bucket_of(a.0) == bucket_of(b.0)) {
            store.update(steps)?;
            self.mailbox.send(Some(self.engine), Request::Upload { bucket: bucket_of(steps[0].0) });
            self.mailbox.deliver().await;
        }
        Ok(())
    }

    /// Whether whole masters come from the front end, a bucket at a time.
    pub fn gathers_masters(&self) -> bool {
        self.host.is_none()
    }

    /// The shards of a bucket's masters, joined. They are empty for a rank that doesn't `keep` them.
    pub async fn gather_masters(
        &mut self,
        (bucket, dtype): (usize, Dtype),
        shard: Option<Vec<u8>>,
        keep: bool,
    ) -> Answer {
        let request = Request::GatherMasters { bucket, dtype, shard, keep };
        self.mailbox.ask_any(Some(self.engine), request).await
    }

    /// Makes the new weights of `buckets` what the model sees. Over shared memory, all ranks must
    /// have finished writing.
    pub fn publish(&mut self, buckets: Vec<usize>) -> Result<()> {
        match self.on_host() {
            Some((host, store)) => host.publish(store, &buckets)?,
            None => self.send(Request::Publish { buckets }),
        }
        Ok(())
    }

    /// The largest magnitude in this rank's piece of each of `params`, in the compute dtype.
    pub async fn amaxes(&mut self, params: &[usize]) -> Result<Vec<f32>> {
        match &self.store {
            Some(store) => params.iter().map(|&param| store.amax(param)).collect(),
            None => self.ask(Request::Amaxes { params: params.to_vec() }, params.len()).await,
        }
    }

    /// This rank's piece of `param`, without padding.
    pub async fn read(&mut self, param: usize, name: &'static str) -> Result<Vec<f32>> {
        if name == GRAD && self.host.is_none() {
            self.ask(Request::FinishReduces, 0).await?;
        }
        let len = self.layout.piece(param, self.rank).range.len();
        match &self.store {
            Some(store) => store.read(param, name),
            None => self.ask_for(param, Request::Read { param, name }, len).await,
        }
    }

    /// This rank's whole copy of a weight that stays whole.
    pub async fn read_replica(&mut self, param: usize) -> Result<Vec<f32>> {
        match self.on_host() {
            Some((_, store)) => Ok(store.replica(param)),
            None => {
                self.ask_for(
                    param,
                    Request::ReadReplica { param },
                    self.layout.params[param].numel(),
                )
                .await
            }
        }
    }

    /// Overwrites this rank's piece of `param`. New weights need a [`publish`](Self::publish).
    pub async fn write(
        &mut self,
        param: usize,
        name: &'static str,
        piece: Floats<'_>,
    ) -> Result<()> {
        if self.store.is_some() && self.host.is_none() {
            self.ask(Request::FinishReduces, 0).await?;
        }
        let Some(store) = &mut self.store else {
            let dtype =
                if name == WEIGHT { self.layout.params[param].dtype } else { piece.dtype() };
            let mut bytes = vec![0; piece.numel() * dtype.size()];
            Cpu::best().cast(piece, FloatsMut::new(dtype, &mut bytes));
            // It waits for the answer, so that the copies don't pile up.
            return self.ask(Request::Write { param, name, dtype, bytes }, 0).await.map(drop);
        };
        store.write(param, name, 0, piece)
    }

    /// The bytes of gathered weights in use, now and at their peak, if the executor allocates them.
    pub fn leased_bytes(&self) -> Option<[usize; 2]> {
        self.host.as_ref().map(|host| host.pool.bytes())
    }
}

fn take<'a>(gradients: &mut Vec<Gradient<'a>>, param: usize) -> Option<Floats<'a>> {
    Some(gradients.remove(gradients.iter().position(|gradient| gradient.param == param)?).values)
}
