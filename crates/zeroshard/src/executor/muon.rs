//! Muon's step. Momentum stays sharded; each matrix's direction goes to one rank, and its update back.

use zeroshard_comm::Result;
use zeroshard_kernels::{Rule, Step};

use super::{Batch, Executor, Request};
use crate::numerics::muon::{Matrix, Part, Route, deal, orthogonalize};
use crate::store::{GRAD, Store, chunks};

impl Executor {
    /// Updates the masters of `steps`, which are all Muon's. Every rank must call it.
    pub async fn muon(&mut self, steps: &[(usize, Step)]) -> Result<()> {
        let Some(&(_, Step { grad_scale, .. })) = steps.first() else { return Ok(()) };
        let (layout, rank) = (self.layout.clone(), self.rank);
        let batches = deal(&layout, steps.iter().map(|(param, step)| (*param, step.hyper)));
        let routes = batches.into_iter().map(|batch| Route::new(&layout, rank, batch));
        let Some(store) = &mut self.store else {
            self.send(Request::Muon { batches: Batch::all(steps), routes: routes.collect() });
            return Ok(());
        };
        store.advance_momentum(steps)?;
        for route in routes {
            self.run_batch(&route, grad_scale).await?;
        }
        Ok(())
    }

    async fn run_batch(&mut self, route: &Route, grad_scale: f32) -> Result<()> {
        let Route { matrices, give, collect, hand_back, take } = route;
        let is_own = |matrix: &Matrix| matrix.worker == self.rank;
        let mut wholes =
            Vec::from_iter(matrices.iter().map(|m| vec![0.0; usize::from(is_own(m)) * m.numel()]));
        let (store, mut sent) = (self.store.as_ref().expect("it has one"), vec![0.0; total(give)]);
        for (part, at) in laid_out(give) {
            direction(store, &matrices[part.matrix], part, grad_scale, &mut sent[at])?;
        }
        let arrived = self.all_to_all(sent, give, collect).await?;
        for (part, at) in laid_out(collect) {
            wholes[part.matrix][part.in_matrix.clone()].copy_from_slice(&arrived[at]);
        }
        drop(arrived);

        for (matrix, values) in matrices.iter().zip(&mut wholes).filter(|(_, v)| !v.is_empty()) {
            if self.orthogonalizes {
                orthogonalize(matrix, values);
            } else {
                let request = Request::Orthogonalize {
                    matrix: matrix.clone(),
                    values: std::mem::take(values),
                };
                *values = self.ask(request, matrix.numel()).await?;
            }
        }

        let mut sent = Vec::with_capacity(total(hand_back));
        for part in hand_back.iter().flatten() {
            sent.extend_from_slice(&wholes[part.matrix][part.in_matrix.clone()]);
        }
        drop(wholes);
        let updates = self.all_to_all(sent, hand_back, take).await?;
        let store = self.store.as_mut().expect("it has one");
        laid_out(take).try_for_each(|(part, at)| {
            let Matrix { param, shrink, rate, .. } = matrices[part.matrix];
            store.descend(param, &part.in_piece, [shrink as f32, rate as f32], &updates[at])
        })
    }

    /// Sends each rank its `parts`, which lie end to end in `values`, and returns those that are `due`.
    async fn all_to_all(
        &mut self,
        values: Vec<f32>,
        parts: &[Vec<Part>],
        due: &[Vec<Part>],
    ) -> Result<Vec<f32>> {
        let lens = |lists: &[Vec<Part>]| Vec::from_iter(lists.chunks(1).map(total));
        let (sent, received) = (lens(parts), lens(due));
        match &self.host {
            _ if sent.len() == 1 => Ok(values),
            Some(host) => host.all_to_all(&values, &sent, &received),
            None => self.ask(Request::AllToAll { values, sent, received }, total(due)).await,
        }
    }
}

fn total(parts: &[Vec<Part>]) -> usize {
    parts.iter().flatten().map(|part| part.in_piece.len()).sum()
}

/// Each part, with its place when all lie end to end.
fn laid_out(parts: &[Vec<Part>]) -> impl Iterator<Item = (&Part, std::ops::Range<usize>)> {
    parts.iter().flatten().scan(0, |end, part| {
        *end += part.in_piece.len();
        Some((part, *end - part.in_piece.len()..*end))
    })
}

/// What is to be orthogonalised, once the momentum has advanced.
fn direction(
    store: &Store,
    matrix: &Matrix,
    part: &Part,
    grad_scale: f32,
    out: &mut [f32],
) -> Result<()> {
    let (param, first) = (matrix.param, part.in_piece.start);
    store.read_into((param, matrix.rule.moments()[0]), first, out)?;
    let Rule::Muon { momentum, nesterov: true, .. } = matrix.rule else { return Ok(()) };
    let (take, mut grads) = ((1.0 - momentum) as f32, [0.0; 4096]);
    chunks(out.len(), grads.len()).try_for_each(|chunk| {
        store.read_into((param, GRAD), first + chunk.start, &mut grads[..chunk.len()])?;
        out[chunk]
            .iter_mut()
            .zip(grads)
            .for_each(|(m, grad)| *m -= (*m - grad * grad_scale) * take);
        Ok(())
    })
}
