//! Which gathers a rank keeps, for a front end that reports each use of a weight.
//!
//! Releasing one is always safe: a later use gathers it again. So the policy needs no word from the
//! model on when it is done with a unit, and ranks need not follow it alike.

use crate::layout::Layout;

/// The gathers used last that stay. Two, so that a block can alternate with a shared layer.
const RECENT: usize = 2;

#[derive(Debug, Default)]
pub(crate) struct Residency {
    /// The bytes of each of the layout's gathers.
    bytes: Vec<usize>,
    peak: usize,
    /// Whether the front end drops its gathers by itself, so that none counts as resident.
    pub(super) unmanaged: bool,
    resident: Vec<usize>,
    /// The reasons to stay resident. The newest use is last.
    recent: Vec<usize>,
    pub(super) prefetched: Vec<usize>,
    pinned: Vec<usize>,
}

impl Residency {
    pub(super) fn new(layout: &Layout) -> Self {
        Self {
            bytes: layout.gathers.iter().map(|gather| gather.bytes).collect(),
            ..Self::default()
        }
    }

    /// One operation is about to use `gathers`. Returns those that the model doesn't have yet,
    /// prefetched or not, so that a pass has the same needs with a script as without.
    pub(super) fn touch(&mut self, gathers: &[usize]) -> Vec<usize> {
        let mut needed = Vec::new();
        for &number in gathers {
            let stayed = self.recent.contains(&number) || self.pinned.contains(&number);
            needed.extend((!stayed || !self.resident.contains(&number)).then_some(number));
            self.recent.retain(|&other| other != number);
            self.recent.push(number);
        }
        self.recent.drain(..self.recent.len().saturating_sub(RECENT.max(gathers.len())));
        needed
    }

    /// Makes `number` resident, and returns whether it wasn't.
    pub(super) fn admit(&mut self, number: usize) -> bool {
        if self.unmanaged || self.resident.contains(&number) {
            return self.unmanaged;
        }
        self.resident.push(number);
        self.peak = self.peak.max(self.gathered_bytes()[0]);
        true
    }

    /// The bytes that are gathered now, and at their peak.
    pub fn gathered_bytes(&self) -> [usize; 2] {
        [self.resident.iter().map(|&number| self.bytes[number]).sum(), self.peak]
    }

    pub(super) fn pin(&mut self, gathers: &[usize]) {
        self.pinned.extend(gathers);
    }

    pub(super) fn has_pinned_all(&self) -> bool {
        let all = self.bytes.len();
        self.resident.len() == all && (0..all).all(|number| self.pinned.contains(&number))
    }

    pub(super) fn unpin(&mut self, gathers: &[usize]) {
        for number in gathers {
            if let Some(at) = self.pinned.iter().position(|pinned| pinned == number) {
                self.pinned.swap_remove(at);
            }
        }
    }

    pub(super) fn forget(&mut self, is_done: impl Fn(usize) -> bool) {
        self.recent.retain(|&number| !is_done(number));
    }

    pub(super) fn forget_recent(&mut self) {
        self.recent.clear();
    }

    /// Returns every gather for release, pinned or not.
    pub(super) fn clear(&mut self) -> Vec<usize> {
        self.recent.clear();
        self.prefetched.clear();
        std::mem::take(&mut self.resident)
    }

    /// Returns the gathers that have no reason to stay, for release.
    pub(super) fn sweep(&mut self) -> Vec<usize> {
        let reasons = [&self.recent, &self.prefetched, &self.pinned];
        self.resident.extract_if(.., |number| !reasons.iter().any(|r| r.contains(number))).collect()
    }
}
