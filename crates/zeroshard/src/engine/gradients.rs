//! The window's gradient as a script sees it: averaged over the ranks, and free of the loss scale.
//!
//! It stays readable after its step, until the next window has a gradient.
//! Any rank may read it by itself, and the others answer from wherever they wait. Every rank must
//! change it alike, so a change touches the shards only when the ranks have met and compared it.

use std::collections::BTreeMap;

use xxhash_rust::xxh3::xxh3_64;
use zeroshard_kernels::{Cpu, Floats};

use super::Engine;
use crate::error::{Error, Result};
use crate::numerics;
use crate::schedule::{Edit, Edits, Event, Passes, Query, Standing, Sums};
use crate::store::GRAD;

const CALL: &str = "a write to gradients";

impl Engine {
    /// The parameters that have a gradient, as far as this rank knows.
    pub fn with_gradients(&self) -> Vec<usize> {
        self.passes(|passes| passes.with_gradients())
    }

    /// The norm of each gradient. `order` is positive, and may be infinite.
    pub async fn grad_norms(&self, order: f32) -> Result<BTreeMap<usize, f64>> {
        let (answers, factor) = self.query(Query::Norms(order)).await?;
        let (params, edits) = self.passes(|p| (p.ledger.visible(), p.window.edits.clone()));
        let norm = |(at, param): (usize, usize)| {
            let pieces = answers.iter().map(|norms| norms[at]);
            let whole = self.factor_of(param, factor)? * numerics::norm(pieces, order);
            Ok((param, edits.get(&param).map_or(whole, |edit| edit.apply(whole).abs())))
        };
        params.into_iter().enumerate().map(norm).collect()
    }

    /// The whole gradient of `param`.
    pub async fn read_grad(&self, param: usize) -> Result<Vec<f32>> {
        let (pieces, factor) = self.query(Query::Whole(param)).await?;
        let edit = self.passes(|passes| passes.window.edits.get(&param).copied());
        let (edit, factor) = (edit.unwrap_or(Edit::Scale(1.0)), self.factor_of(param, factor)?);
        // In every layout, a higher rank's piece comes later.
        Ok(pieces.iter().flatten().map(|&sum| edit.apply(factor * f64::from(sum)) as f32).collect())
    }

    /// Every rank's answer, and the factor that makes a gradient of a sum, unless those are spent.
    async fn query(&self, query: Query) -> Result<(Vec<Vec<f32>>, Option<f64>)> {
        self.handle(Event::EndWindow).await?;
        let answers = self.driver().query(self.id, query).await?;
        let (standings, answers): (Vec<_>, Vec<_>) = answers.into_iter().unzip();
        let answers = answers.iter().map(|bytes| bytemuck::pod_collect_to_vec(bytes)).collect();
        if !self.passes(|passes| passes.ledger.is_empty()) {
            return Ok((answers, Some(self.grad_factor(&standings)?)));
        }
        if standings.iter().any(|own| own.freed) { Err(gone()) } else { Ok((answers, None)) }
    }

    fn factor_of(&self, param: usize, unspent: Option<f64>) -> Result<f64> {
        unspent.or_else(|| *self.spent_factors.get(param)?).ok_or_else(gone)
    }

    /// This rank's script will no longer read the gradients that the last step has used.
    pub fn clear_spent(&self) {
        self.passes(|Passes { ledger, .. }| {
            if ledger.spent_sums == Sums::Kept {
                ledger.spent_sums = Sums::Cleared;
            }
        });
    }

    fn grad_factor(&self, standings: &[Standing]) -> Result<f64> {
        if let Some(other) = standings.iter().position(|standing| standing.partial) {
            return Err(Error::Usage(format!(
                "rank {} read a gradient inside an accumulation window, but rank {other} has gone \
                 on with its part of it; read it on every rank, or after the window's last backward",
                self.world.rank()
            )));
        }
        if let Some(step) = self.passes(|passes| passes.turns.open) {
            return Ok(step.divisor.recip());
        }
        let shares: Vec<_> = standings.iter().map(|standing| standing.share).collect();
        let weight = self.passes(|passes| passes.window.divisor(&shares))?;
        Ok((weight * self.loss_scale()).recip())
    }

    /// Changes the gradients of `params`. It doesn't communicate, but every rank must do the same.
    pub fn edit_grads(&self, params: &[usize], edit: Edit) {
        self.passes(|passes| params.iter().for_each(|&param| passes.window.edit(param, edit)));
    }

    /// Replaces the gradient of `param` by `whole`, which every rank must give alike.
    pub async fn write_grad(&self, param: usize, whole: Floats<'_>) -> Result<()> {
        self.exchange_edits().await?;
        let standing = self.passes(|passes| passes.standing(false));
        let all = self.together(CALL).share(&((param, xxh3_64(whole.bytes())), standing)).await?;
        let (writes, standings): (Vec<_>, Vec<_>) = all.into_iter().unzip();
        if let Some(other) = writes.iter().position(|write| *write != writes[0]) {
            return Err(self.unlike(writes[0].0, [0, other]));
        }
        let factor = self.grad_factor(&standings)?;
        let mut piece = self.take_grad_piece(param).await?;
        Cpu::best().cast(whole.slice(self.own_range(param)), piece.as_mut_slice().into());
        piece.iter_mut().for_each(|value| *value = (f64::from(*value) / factor) as f32);
        self.write_piece(param, GRAD, piece.as_slice().into()).await
    }

    /// Applies the pending edits, so that more can be added to the window. Every rank must call it.
    pub(super) async fn exchange_edits(&self) -> Result<()> {
        self.drive(&mut self.driver(), Event::EndWindow, &mut Vec::new()).await?;
        let own = self.passes(|passes| std::mem::take(&mut passes.window.edits));
        let all = self.together(CALL).share(&own).await?;
        self.driver().executor(self.id).sum_groups();
        self.apply_edits(&self.common_edits(all.into_iter().enumerate())?).await
    }

    /// The edits that all of the listed ranks have made.
    pub(super) fn common_edits(
        &self,
        mut ranks: impl Iterator<Item = (usize, Edits)>,
    ) -> Result<Edits> {
        let (first, edits) = ranks.next().unwrap_or_default();
        for (other, theirs) in ranks {
            let differs = |param: &&usize| edits.get(param) != theirs.get(param);
            if let Some(&param) = edits.keys().chain(theirs.keys()).find(differs) {
                return Err(self.unlike(param, [first, other]));
            }
        }
        Ok(edits)
    }

    /// Applies the edits before a step. One factor for all gradients that it `takes`, as clipping gives,
    /// is returned for the update to apply.
    pub(super) async fn fold_edits(
        &self,
        edits: &Edits,
        takes: impl Fn(usize) -> bool,
    ) -> Result<f64> {
        let mut params = self.passes(|passes| passes.ledger.params());
        params.retain(|&param| takes(param));
        if let Some(&edit @ Edit::Scale(factor)) = edits.values().next()
            && factor.is_finite()
            && params.iter().all(|param| edits.get(param) == Some(&edit))
        {
            return Ok(factor);
        }
        self.apply_edits(edits).await.map(|()| 1.0)
    }

    async fn apply_edits(&self, edits: &Edits) -> Result<()> {
        for (&param, &edit) in edits {
            if edit == Edit::Clear {
                self.passes(|passes| passes.ledger.clear(param));
            } else if edit != Edit::Scale(1.0) {
                let mut piece = self.take_grad_piece(param).await?;
                piece.iter_mut().for_each(|sum| *sum = edit.apply(f64::from(*sum)) as f32);
                self.write_piece(param, GRAD, piece.as_slice().into()).await?;
            }
        }
        Ok(())
    }

    /// This rank's piece, which is about to be overwritten. The script doesn't know of our loss scale,
    /// so an overflow must still lower it.
    async fn take_grad_piece(&self, param: usize) -> Result<Vec<f32>> {
        let piece = self.read_piece(param, GRAD).await?;
        let overflowed = self.loss_scale() != 1.0 && piece.iter().any(|sum| !sum.is_finite());
        self.passes(|passes| passes.overflowed |= overflowed);
        Ok(piece)
    }

    fn unlike(&self, param: usize, [first, other]: [usize; 2]) -> Error {
        Error::Usage(format!(
            "rank {first} and rank {other} changed the gradient of {} differently, but there is \
             one gradient for all ranks; make the same change on every rank",
            self.layout.params[param].name
        ))
    }
}

fn gone() -> Error {
    Error::Usage(
        "the last step's gradients are gone, because Lamb overwrote them or another rank has gone \
         on to a forward pass; read them before the step"
            .into(),
    )
}
