//! Gives a module parameters that gather their weights when they are first read.

use std::any::Any;
use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use burn::module::{Module, Param, ParamId};
use burn::tensor::{AllocationProperty, Bytes, DType, Device, Gradients, Int, Tensor, TensorData};
use zeroshard::frontend::fp8::Scales;
use zeroshard::frontend::{self, Dtype, FutureExt, Layout, lock};
use zeroshard::{Error, Result};

use crate::loan::Loan;
use crate::survey::{Each, map, stand_in};

/// Flat weights without autodiff, by parameter.
type Cache = HashMap<usize, Tensor<1>>;

/// The part of an engine that lazy parameters and blocks hold on to.
pub(crate) struct Shared {
    pub core: Mutex<frontend::Engine>,
    pub layout: Arc<Layout>,
    /// Each parameter's index in the layout.
    pub indices: HashMap<ParamId, usize>,
    pub devices: Vec<Device>,
    pub fp8: Arc<Mutex<Scales>>,
    /// Held from the start of a step to its mark, which SIGTERM must not part.
    pub stepping: Mutex<()>,
    /// The weights that stay whole between uses.
    kept: Mutex<Cache>,
    /// Counts the changes of the weights.
    version: AtomicU64,
    /// The first error in code that Burn gives no way to return one from.
    failure: Mutex<Option<Error>>,
}

pub(crate) fn burn_dtype(dtype: Dtype) -> DType {
    match dtype {
        Dtype::F32 => DType::F32,
        Dtype::Bf16 => DType::BF16,
        Dtype::F16 => DType::F16,
        Dtype::Byte => DType::U8,
    }
}

impl Shared {
    pub fn new(
        core: frontend::Engine,
        indices: HashMap<ParamId, usize>,
        devices: Vec<Device>,
    ) -> Self {
        let (layout, fp8, core) =
            (Arc::clone(core.layout()), Arc::clone(core.fp8()), Mutex::new(core));
        Self {
            core,
            layout,
            indices,
            devices,
            fp8,
            stepping: Mutex::default(),
            kept: Mutex::default(),
            version: AtomicU64::new(0),
            failure: Mutex::default(),
        }
    }

    /// Gathers the kept weights again, after they have changed.
    pub fn refresh(&self) -> Result<()> {
        self.version.fetch_add(1, Ordering::Relaxed);
        let mut kept = lock(&self.kept);
        kept.clear();
        let buckets = self.layout.buckets.iter().filter(|bucket| bucket.kept);
        let gathers = BTreeSet::from_iter(buckets.map(|bucket| bucket.gather));
        gathers.into_iter().try_for_each(|gather| self.gather(gather, &mut kept))
    }

    pub fn version(&self) -> u64 {
        self.version.load(Ordering::Relaxed)
    }

    /// The bytes of a gather's buckets.
    pub fn buckets(&self, gather: usize) -> Result<HashMap<usize, bytes::Bytes>> {
        let leases = lock(&self.core).gather(gather).block_on()?.into_iter();
        Ok(leases.map(|(bucket, lease)| (bucket, bytes::Bytes::from_owner(lease))).collect())
    }

    /// A parameter's bucket, and its bytes in that.
    pub fn place_of(&self, param: usize) -> (usize, Range<usize>) {
        let (place, spec) = (self.layout.places[param], &self.layout.params[param]);
        let size = spec.dtype.size();
        (place.bucket, place.offset * size..(place.offset + spec.numel()) * size)
    }

    /// Whether a graph can have tensors of `param` without keeping it gathered.
    pub fn can_lend(&self, param: usize) -> bool {
        self.devices[param] == Device::flex() && self.layout.bucket_of(param).fp8_gather.is_none()
    }

    fn tensor(&self, param: usize, bytes: Bytes) -> Tensor<1> {
        let spec = &self.layout.params[param];
        let dtype = burn_dtype(spec.dtype);
        let data = TensorData::from_bytes(bytes, [spec.numel()], dtype);
        Tensor::from_data(data, (&self.devices[param], dtype))
    }

    /// On the CPU the tensors are views of the gathered buffer, which Burn copies before a write.
    fn gather(&self, gather: usize, cache: &mut Cache) -> Result<()> {
        for (bucket, buffer) in self.buckets(gather)? {
            for &param in &self.layout.buckets[bucket].params {
                let bytes = buffer.slice(self.place_of(param).1);
                let bytes = Bytes::from_shared(bytes, AllocationProperty::Other);
                cache.insert(param, self.tensor(param, bytes));
            }
        }
        Ok(())
    }

    pub fn fail(&self, error: Error) {
        lock(&self.failure).get_or_insert(error);
    }

    /// Returns the error of any [`fail`](Self::fail) since the last call.
    pub fn check(&self) -> Result<()> {
        lock(&self.failure).take().map_or(Ok(()), Err)
    }
}

/// A leaf of an autodiff graph, of any rank.
pub(crate) trait Tap: Send {
    /// Removes the leaf's gradient from `grads`, and returns it flat.
    fn take_grad(&self, grads: &mut Gradients) -> Option<Tensor<1>>;
}

impl<const D: usize> Tap for Tensor<D> {
    fn take_grad(&self, grads: &mut Gradients) -> Option<Tensor<1>> {
        Some(self.grad_remove(grads)?.reshape([-1]))
    }
}

/// A parameter's tensor in one autodiff graph.
pub(crate) struct Leaf {
    pub param: usize,
    pub tensor: Box<dyn Tap>,
    /// The parameter's rows that the tensor has, if not all.
    pub rows: Option<Tensor<1, Int>>,
}

/// One use of a module. The weights that it gathers live as long as the module or its graph.
pub(crate) struct Scope {
    pub shared: Arc<Shared>,
    /// Whether parameters that are trained join the autodiff graph.
    tracked: bool,
    /// Whether sharded weights are [loans](Loan).
    is_lending: bool,
    gathered: Mutex<Cache>,
    /// By gather.
    loans: Mutex<HashMap<usize, Arc<Loan>>>,
    /// The buckets that were gathered in FP8.
    in_fp8: Mutex<HashMap<usize, bytes::Bytes>>,
    leaves: Mutex<Vec<Leaf>>,
    /// The parameters that were read, trained or not.
    read: Mutex<Vec<usize>>,
}

thread_local! {
    static CURRENT: RefCell<Option<Arc<Scope>>> = const { RefCell::new(None) };
}

impl Scope {
    /// Runs `forward` with this as the [current](Self::current) scope.
    pub fn enter<T>(self: &Arc<Self>, forward: impl FnOnce() -> T) -> T {
        struct Restore(Option<Arc<Scope>>);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0.take());
            }
        }
        let _outer = Restore(CURRENT.replace(Some(Arc::clone(self))));
        forward()
    }

    /// The scope whose module is running. A module has no other way to reach its engine.
    pub fn current() -> Option<Arc<Self>> {
        CURRENT.with_borrow(Clone::clone)
    }

    /// Returns `module` with lazy parameters that read the engine's weights.
    pub fn open<M: Module>(
        shared: &Arc<Shared>,
        module: M,
        tracked: bool,
        is_lending: bool,
    ) -> (M, Arc<Self>) {
        let (shared, (gathered, loans, in_fp8, leaves, read)) =
            (Arc::clone(shared), Default::default());
        let scope =
            Arc::new(Self { shared, tracked, is_lending, gathered, loans, in_fp8, leaves, read });
        (map(module, &mut Lazy { scope: &scope, made: HashMap::new() }), scope)
    }

    pub fn take_leaves(&self) -> Vec<Leaf> {
        std::mem::take(&mut lock(&self.leaves))
    }

    /// Gives back the weights that are on loan. A tensor of them that is read again fetches them.
    ///
    /// # Safety
    ///
    /// The code that used the module must have returned.
    pub unsafe fn give_back(&self) -> Vec<Weak<Loan>> {
        let loans = std::mem::take(&mut *lock(&self.loans));
        // SAFETY: the caller's promise.
        loans.values().for_each(|loan| unsafe { loan.give_back() });
        loans.values().map(Arc::downgrade).collect()
    }

    pub fn params_read(&self) -> Vec<usize> {
        lock(&self.read).clone()
    }

    /// A weight without autodiff. After a failure it is zeros, and the pass returns the error.
    pub fn flat(&self, param: usize) -> Tensor<1> {
        if let Some(tensor) = lock(&self.shared.kept).get(&param) {
            return tensor.clone();
        }
        let (shared, mut gathered) = (&self.shared, lock(&self.gathered));
        if self.is_lending && shared.can_lend(param) {
            let (gather, mut loans) = (shared.layout.bucket_of(param).gather, lock(&self.loans));
            let loan = loans.entry(gather).or_insert_with(|| Loan::new(shared, gather));
            return shared.tensor(param, loan.bytes(param));
        }
        if !gathered.contains_key(&param)
            && let Err(error) = shared.gather(shared.layout.bucket_of(param).gather, &mut gathered)
        {
            shared.fail(error);
            let spec = &shared.layout.params[param];
            return Tensor::zeros([spec.numel()], (&shared.devices[param], burn_dtype(spec.dtype)));
        }
        gathered[&param].clone()
    }

    /// [`flat`](Self::flat) for a sharded weight in FP8.
    pub fn in_fp8(&self, param: usize) -> bytes::Bytes {
        let (layout, mut buckets) = (&self.shared.layout, lock(&self.in_fp8));
        let (place, spec) = (layout.places[param], layout.bucket_of(param));
        if let Some(gather) = spec.fp8_gather.filter(|_| !buckets.contains_key(&place.bucket)) {
            let gathered = self.shared.buckets(gather).map_err(|error| self.shared.fail(error));
            buckets.extend(gathered.unwrap_or_default());
        }
        let bucket =
            buckets.entry(place.bucket).or_insert_with(|| vec![0; spec.gathered_len].into());
        bucket.slice(place.offset..place.offset + layout.params[param].numel())
    }

    /// A leaf of one element, for an operation that registers the whole gradient of `param` on it.
    pub fn weightless_leaf(&self, param: usize, trained: bool) -> Tensor<2> {
        self.track(param, Tensor::zeros([1, 1], &self.shared.devices[param]), trained)
    }

    /// A leaf for `value`, which is these `rows` of a trained `param`.
    pub fn track_rows(&self, param: usize, value: Tensor<2>, rows: Tensor<1, Int>) -> Tensor<2> {
        let value = value.autodiff().require_grad();
        lock(&self.leaves).push(Leaf { param, tensor: Box::new(value.clone()), rows: Some(rows) });
        value
    }

    fn value<const D: usize>(&self, param: usize, device: &Device, trained: bool) -> Tensor<D> {
        let shape = &self.shared.layout.params[param].shape;
        let value =
            self.flat(param).reshape(std::array::from_fn::<usize, D, _>(|axis| shape[axis]));
        if device.is_autodiff() { self.track(param, value, trained) } else { value }
    }

    fn track<const D: usize>(&self, param: usize, value: Tensor<D>, trained: bool) -> Tensor<D> {
        lock(&self.read).push(param);
        let value = value.autodiff().set_require_grad(trained && self.tracked);
        if value.is_require_grad() {
            lock(&self.leaves).push(Leaf { param, tensor: Box::new(value.clone()), rows: None });
        }
        value
    }
}

struct Lazy<'a> {
    scope: &'a Arc<Scope>,
    /// Both places of a tied weight get clones of one parameter, and so one leaf.
    made: HashMap<usize, Box<dyn Any>>,
}

impl Each for Lazy<'_> {
    fn each<const D: usize>(&mut self, _: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Some(&index) = self.scope.shared.indices.get(&param.id) else { return param };
        if let Some(made) =
            self.made.get(&index).and_then(|made| made.downcast_ref::<Param<Tensor<D>>>())
        {
            return made.clone();
        }
        let (id, device, scope) = (param.id, param.lazy_device(), Arc::clone(self.scope));
        let shape = scope.shared.layout.params[index].shape.clone();
        let value = move |device: &Device, trained| scope.value(index, device, trained);
        let lazy = Param::uninitialized(
            id,
            value,
            device,
            stand_in(param).is_require_grad(),
            shape.into(),
        );
        self.made.insert(index, Box::new(lazy.clone()));
        lazy
    }
}
