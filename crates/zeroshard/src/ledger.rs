//! Which gradients the ranks have summed in this window. It is the same on every rank.

use std::collections::BTreeMap;

use crate::agreement::Offer;
use crate::executor::{Reduction, Sender, Summand};
use crate::layout::Layout;
use crate::window::Pass;

#[derive(Debug)]
pub(crate) struct Ledger {
    /// For each parameter, the pass and rank of the last gradient added.
    last: Vec<Option<(Pass, usize)>>,
    /// The first parameter, and the rank, whose gradient came out of (pass, rank) order.
    pub disorder: Option<(usize, usize)>,
}

impl Ledger {
    pub fn new(params: usize) -> Self {
        Self { last: vec![None; params], disorder: None }
    }

    /// Enters the offers that one round serves, in rank order, and returns the sums to make.
    pub fn enter(&mut self, layout: &Layout, offers: &[(usize, &Offer)]) -> Vec<Reduction> {
        let mut summands = BTreeMap::new();
        for &(rank, offer) in offers {
            for &param in &offer.params {
                let turn = (offer.pass, rank);
                let last = self.last[param].replace(turn);
                if last.is_some_and(|last| last >= turn) {
                    self.disorder.get_or_insert((param, rank));
                }
                let new = || Summand { param, fresh: last.is_none(), senders: Vec::new() };
                let summand =
                    summands.entry((layout.places[param].bucket, param)).or_insert_with(new);
                summand.senders.push(Sender { rank, factor: offer.factor, held: offer.held });
            }
        }
        let mut reductions: Vec<Reduction> = Vec::new();
        for ((bucket, _), summand) in summands {
            match reductions.last_mut() {
                Some(reduction) if reduction.bucket == bucket => reduction.summands.push(summand),
                _ => reductions.push(Reduction { bucket, summands: vec![summand] }),
            }
        }
        reductions
    }

    /// Whether any rank has given `param` a gradient.
    pub fn has(&self, param: usize) -> bool {
        self.last[param].is_some()
    }

    /// Ends the window, and returns the parameters that have a gradient.
    pub fn close(&mut self) -> Vec<usize> {
        let present = (0..self.last.len()).filter(|&param| self.has(param)).collect();
        *self = Self::new(self.last.len());
        present
    }
}
