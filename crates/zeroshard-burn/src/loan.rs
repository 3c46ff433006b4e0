//! Gathered weights that can be given back while a graph still has tensors of them.
//!
//! Such a tensor's bytes are found each time they are read, and gathered again if need be.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use burn_std::{AccessError, AccessPolicy, AllocationController, AllocationProperty, Bytes};
use zeroshard::Error;
use zeroshard::frontend::lock;

use crate::weights::Shared;

/// The buckets of one gather.
pub(crate) struct Loan {
    shared: Arc<Shared>,
    gather: usize,
    /// The version of the weights that it stands for.
    version: u64,
    buckets: Mutex<HashMap<usize, bytes::Bytes>>,
}

impl Loan {
    pub fn new(shared: &Arc<Shared>, gather: usize) -> Arc<Self> {
        let (shared, version) = (Arc::clone(shared), shared.version());
        Arc::new(Self { shared, gather, version, buckets: Mutex::default() })
    }

    /// The bytes of `param`, which must be in this gather.
    pub fn bytes(self: &Arc<Self>, param: usize) -> Bytes {
        let (bucket, range) = self.shared.place_of(param);
        let len = range.len();
        let weight = Weight { loan: Arc::clone(self), bucket, range, copy: None };
        // SAFETY: the controller gives `len` initialised bytes.
        unsafe { Bytes::from_controller(Box::new(weight), len) }
    }

    /// Gathers the weights unless they are here.
    pub fn fetch(&self) {
        let mut buckets = lock(&self.buckets);
        if !buckets.is_empty() {
            return;
        }
        let fetched = match self.shared.version() == self.version {
            true => self.shared.buckets(self.gather),
            false => Err(Error::Usage(
                "a block's weight was read after a step or a load had changed it; call backward \
                 first, and keep no weight past its block"
                    .into(),
            )),
        };
        *buckets = fetched.map_err(|error| self.shared.fail(error)).unwrap_or_default();
    }

    /// # Safety
    ///
    /// No operation on these weights may be under way.
    pub unsafe fn give_back(&self) {
        lock(&self.buckets).clear();
    }
}

/// One parameter's part of a loan.
struct Weight {
    loan: Arc<Loan>,
    bucket: usize,
    range: Range<usize>,
    /// Made by the first write.
    copy: Option<Bytes>,
}

impl Weight {
    /// After a failure it is zeros, and the pass returns the error.
    fn read(&self) -> &[u8] {
        if let Some(copy) = &self.copy {
            return copy;
        }
        self.loan.fetch();
        let (spec, mut buckets) =
            (&self.loan.shared.layout.buckets[self.bucket], lock(&self.loan.buckets));
        let zeros = || vec![0; spec.gathered_len * spec.dtype.size()].into();
        let bytes = &buckets.entry(self.bucket).or_insert_with(zeros)[self.range.clone()];
        // SAFETY: the bucket's memory doesn't move, and lasts until `give_back` or the loan's end.
        unsafe { std::slice::from_raw_parts(bytes.as_ptr(), bytes.len()) }
    }
}

impl AllocationController for Weight {
    fn alloc_align(&self) -> usize {
        align_of::<u128>()
    }

    fn property(&self) -> AllocationProperty {
        AllocationProperty::Other
    }

    fn capacity(&self) -> usize {
        self.range.len()
    }

    fn memory(&self, _: AccessPolicy) -> Result<&[MaybeUninit<u8>], AccessError> {
        let bytes = self.read();
        // SAFETY: the two element types have one layout.
        Ok(unsafe { std::slice::from_raw_parts(bytes.as_ptr().cast(), bytes.len()) })
    }

    unsafe fn memory_mut(
        &mut self,
        _: AccessPolicy,
    ) -> Result<&mut [MaybeUninit<u8>], AccessError> {
        let copy = self.copy.take().unwrap_or_else(|| Bytes::from_bytes_vec(self.read().to_vec()));
        let bytes: &mut [u8] = self.copy.insert(copy);
        // SAFETY: as for `memory`, and the caller writes only initialised bytes.
        Ok(unsafe { std::slice::from_raw_parts_mut(bytes.as_mut_ptr().cast(), bytes.len()) })
    }
}
