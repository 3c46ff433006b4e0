//! Which gradients the ranks have summed in this window. It is the same on every rank.

use std::collections::BTreeMap;

use super::agreement::Offer;
use super::window::Pass;
use crate::layout::Layout;

/// The sums to make over one bucket.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Reduction {
    pub bucket: usize,
    pub summands: Vec<Summand>,
    /// Whether no other bucket of the unit follows at once.
    pub is_last: bool,
}

/// The gradients of one parameter in a [`Reduction`].
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Summand {
    pub param: usize,
    /// Whether they are the window's first, and so replace what the buffer holds.
    pub fresh: bool,
    /// The ranks that send one, in order. Under a script that is all of them.
    pub senders: Vec<Sender>,
    /// Whether this rank has one. A sender that hasn't sends zeros.
    pub own: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Sender {
    pub rank: usize,
    /// The factor of its gradient.
    pub factor: f32,
    /// Whether that is an fp32 sum which the rank held back.
    pub held: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Sums {
    Kept,
    /// This rank's script has cleared them, but another rank's may not have come so far.
    Cleared,
    Freed,
}

#[derive(Debug)]
pub(crate) struct Ledger {
    /// For each parameter, the pass and rank of the last gradient added.
    last: Vec<Option<(Pass, usize)>>,
    /// Which parameters some rank had a gradient for. Under a script the others sum to zero.
    present: Vec<bool>,
    /// Those of the window before.
    spent: Vec<usize>,
    /// What has become of their sums on this rank. It is the one thing that differs between ranks.
    pub spent_sums: Sums,
    /// The first parameter, and the rank, whose gradient came out of (pass, rank) order.
    pub disorder: Option<(usize, usize)>,
}

impl Ledger {
    pub(super) fn new(params: usize) -> Self {
        let (last, present) = (vec![None; params], vec![false; params]);
        Self { last, present, spent: Vec::new(), spent_sums: Sums::Kept, disorder: None }
    }

    /// Enters `offers`, which are in rank order, and returns the sums to make. This rank has
    /// gradients for the parameters in `own`.
    pub(super) fn enter(
        &mut self,
        layout: &Layout,
        offers: &[(usize, &Offer)],
        own: &[usize],
    ) -> Vec<Reduction> {
        let mut summands = BTreeMap::new();
        for &(rank, offer) in offers {
            for &param in &offer.params {
                let place = (offer.pass, rank);
                let last = self.last[param].replace(place);
                if last.is_some_and(|last| last >= place) {
                    self.disorder.get_or_insert((param, rank));
                }
                let new = || Summand {
                    param,
                    fresh: last.is_none(),
                    senders: Vec::new(),
                    own: own.binary_search(&param).is_ok(),
                };
                let summand =
                    summands.entry((layout.places[param].bucket, param)).or_insert_with(new);
                summand.senders.push(Sender { rank, factor: offer.factor, held: offer.held });
            }
        }
        let mut reductions: Vec<Reduction> = Vec::new();
        for ((bucket, _), summand) in summands {
            match reductions.last_mut() {
                Some(reduction) if reduction.bucket == bucket => reduction.summands.push(summand),
                _ => reductions.push(Reduction { bucket, summands: vec![summand], is_last: false }),
            }
        }
        reductions.last_mut().into_iter().for_each(|last| last.is_last = true);
        reductions
    }

    pub(super) fn mark_present(&mut self, params: impl IntoIterator<Item = usize>) {
        params.into_iter().for_each(|param| self.present[param] = true);
    }

    /// The sums of `params` have been loaded.
    pub fn restore(&mut self, params: &[usize]) {
        for &param in params {
            (self.last[param], self.present[param]) = (Some(Default::default()), true);
        }
    }

    /// Whether any rank has given `param` a gradient.
    pub fn has(&self, param: usize) -> bool {
        self.present[param]
    }

    /// The parameters that have a gradient.
    pub fn params(&self) -> Vec<usize> {
        (0..self.last.len()).filter(|&param| self.has(param)).collect()
    }

    /// Whether the window has no gradient yet, so that a script still sees those of the last.
    pub fn is_empty(&self) -> bool {
        !self.present.contains(&true)
    }

    /// Returns whether the last window's sums are to be freed now.
    pub(super) fn free_spent(&mut self) -> bool {
        let frees = self.spent_sums == Sums::Cleared && self.last.iter().all(Option::is_none);
        self.spent_sums = if frees { Sums::Freed } else { self.spent_sums };
        frees
    }

    /// The parameters whose gradient a script sees.
    pub fn visible(&self) -> Vec<usize> {
        if self.is_empty() { self.spent.clone() } else { self.params() }
    }

    /// Forgets the gradient of `param`. All ranks must have met.
    pub fn clear(&mut self, param: usize) {
        (self.last[param], self.present[param]) = (None, false);
    }

    /// Ends the window, but keeps its gradients for the next. Returns their parameters.
    pub fn carry(&mut self) -> Vec<usize> {
        let present = self.close();
        self.restore(&present);
        self.spent.clear();
        present
    }

    /// Ends the window, and returns the parameters that have a gradient.
    pub fn close(&mut self) -> Vec<usize> {
        let present = self.params();
        *self = Self { spent: present.clone(), ..Self::new(self.last.len()) };
        present
    }
}
