//! The rule by which ranks that want different things pick what to do next.
//!
//! Each rank blocks on one [`Want`]. All ranks see all wants and apply [`agree`], so they start the
//! same collective even when they run different layers, or different engines.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use zeroshard_comm::name_ranks;

use super::queries::Query;
use super::window::Pass;

/// What one rank is waiting for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Want {
    /// The engine that is called, numbered in order of creation. `None` for the world itself.
    pub engine: Option<usize>,
    pub call: Call,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Call {
    Gather(usize),
    /// To return to the user's code, where this rank serves nobody.
    LeaveForward,
    /// To add to sums that the rank holds back, once no other rank is reading them.
    EnterBackward,
    Reduce(Offer),
    LeaveBackward(Pass),
    Query(Query),
    /// A call that needs every rank. Each gets the payloads of all.
    Meet {
        name: String,
        payload: Vec<u8>,
    },
}

/// One rank's gradients for some parameters of one unit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Offer {
    pub pass: Pass,
    pub unit: usize,
    /// In ascending order.
    pub params: Vec<usize>,
    pub factor: f32,
    /// Whether they are fp32 sums that the rank held back, and not one pass's gradients.
    pub held: bool,
    /// Whether it comes between passes, and so belongs to those before.
    pub flush: bool,
}

/// The name of the call by which a rank that is out of batches takes part in the others' steps.
pub(crate) const JOIN: &str = "join";
/// The name of the one call of all ranks that some may make by themselves. It then ends, with only
/// their payloads, once the other ranks wait in another.
pub(crate) const GATHERED: &str = "the end of GatheredParameters";
pub(crate) const QUERY: &str = "a read of gradients or of the optimizer's state";
pub(crate) const STEP: &str = "step";

impl Call {
    /// The user's word for the call.
    pub fn name(&self) -> &str {
        match self {
            Call::Gather(_) => "a gather of weights",
            Call::LeaveForward => "forward",
            Call::EnterBackward | Call::Reduce(_) | Call::LeaveBackward(_) => "backward",
            Call::Query(_) => QUERY,
            Call::Meet { name, .. } => name,
        }
    }
}

/// A query must see the gradients of the passes before it and no others, so only a flush of held
/// sums goes before it. Without one, it picks the first of: a gather; leaving forward or entering backward; a reduce
/// (earliest pass, then last unit); leaving backward; a call of all ranks. Taking the last unit
/// first makes ranks that skip layers wait for the others, which keeps every sum in (pass, rank)
/// order.
///
/// Returns the ranks to serve: at least one, with calls of one kind. The error says who called what,
/// when the wants can't be reconciled. `gone` has a rank for each engine that some have dropped.
pub(super) fn agree(wants: &[Want], gone: &BTreeMap<usize, usize>) -> Result<Vec<usize>, String> {
    if let Some((engine, rank)) = wants.iter().find_map(|want| gone.get_key_value(&want.engine?)) {
        return Err(format!(
            "{}, but rank {rank} has dropped engine {engine}; keep an engine on every rank until \
             all are done with it",
            who_called_what(wants)
        ));
    }
    let ranks = |pick: &dyn Fn(&Want) -> bool| -> Vec<usize> {
        (0..wants.len()).filter(|&rank| pick(&wants[rank])).collect()
    };
    let order = |want: &Want| match &want.call {
        Call::Reduce(offer) => Some((want.engine, offer.pass, Reverse(offer.unit))),
        _ => None,
    };
    let queries = ranks(&|want| matches!(want.call, Call::Query(_)));
    let flushes = |want: &Want| matches!(&want.call, Call::Reduce(offer) if offer.flush);
    // A query may follow a flush, and must not find the next pass in the sums.
    let may_enter = !wants.iter().any(flushes);
    if !queries.is_empty() {
        let first = wants.iter().filter(|want| flushes(want)).filter_map(order).min();
        return Ok(first.map_or(queries, |_| ranks(&|want| flushes(want) && order(want) == first)));
    }
    let first = wants.iter().filter_map(order).min();
    // A rank that is done with an earlier pass than every reduce goes on, or it would fall behind.
    let is_behind = |want: &Want, done: Pass| {
        wants.iter().filter_map(order).all(|(engine, pass, _)| engine == want.engine && pass > done)
    };
    let choices: [&dyn Fn(&Want) -> bool; 4] = [
        &|want| matches!(want.call, Call::Gather(_)),
        &|want| want.call == Call::LeaveForward || (want.call == Call::EnterBackward && may_enter),
        &|want| matches!(want.call, Call::LeaveBackward(done) if is_behind(want, done)),
        &|want| first.is_some() && order(want) == first,
    ];
    match choices.into_iter().map(ranks).find(|served| !served.is_empty()) {
        Some(served) => Ok(served),
        None if wants.iter().all(|want| meeting(want) == meeting(&wants[0])) => {
            Ok(ranks(&|_| true))
        }
        None => Some(ranks(&|want| want.call.name() == GATHERED))
            .filter(|served| !served.is_empty())
            .ok_or_else(|| mismatch(wants)),
    }
}

/// What must be equal for calls of all ranks to meet.
fn meeting(want: &Want) -> (Option<usize>, &str) {
    (want.engine, if want.call.name() == JOIN { STEP } else { want.call.name() })
}

fn mismatch(wants: &[Want]) -> String {
    format!(
        "the ranks' calls don't match: {}; every rank must make these calls, in the same order \
         (if ranks have different numbers of batches, train inside join)",
        who_called_what(wants)
    )
}

fn who_called_what(wants: &[Want]) -> String {
    let several = wants.iter().any(|want| want.engine.is_some() && want.engine != wants[0].engine);
    let mut calls: Vec<(String, Vec<usize>)> = Vec::new();
    for (rank, want) in wants.iter().enumerate() {
        let call = match want.engine {
            Some(engine) if several => format!("{} on engine {engine}", want.call.name()),
            _ => want.call.name().to_owned(),
        };
        match calls.iter_mut().find(|(known, _)| *known == call) {
            Some((_, ranks)) => ranks.push(rank),
            None => calls.push((call, vec![rank])),
        }
    }
    let parts = calls.iter().map(|(call, ranks)| format!("{} called {call}", name_ranks(ranks)));
    parts.collect::<Vec<_>>().join(", while ")
}
