//! Plays random programs of 1 to 8 ranks against the schedule.

mod programs;
mod ranks;

use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use self::programs::{Action, Batch, PARAMS_IN_UNIT, Program, Shape, actions, gradients, jobs};
use self::ranks::{Outcome, Sums, play};
use super::STEP;
use super::agreement::{Call, Want, agree};

fn all_actions(shape: Shape, programs: &[Program]) -> Vec<Vec<Action>> {
    programs.iter().map(|program| actions(shape, program)).collect()
}

fn run(shape: Shape, programs: &[Program]) -> Outcome {
    play(shape, all_actions(shape, programs)).unwrap()
}

/// The sums that one process would make of all the programs.
fn expected_sums(shape: Shape, programs: &[Program]) -> Sums {
    let mut sums = Sums::new();
    for (rank, program) in programs.iter().enumerate() {
        for (engine, step, param, pass) in gradients(shape, program) {
            sums.entry((engine, step, param)).or_default().push((pass, rank));
        }
    }
    sums.values_mut().for_each(|terms| terms.sort());
    sums
}

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn any_programs_finish_with_each_gradient_summed_once((shape, programs) in jobs(5, false)) {
        let mut outcome = run(shape, &programs);
        let unordered = outcome.sums.iter().filter(|(_, terms)| !terms.is_sorted_by(|a, b| a < b));
        let unordered: BTreeSet<_> = unordered.map(|(&(engine, step, _), _)| (engine, step)).collect();
        // Only shared memory promises an order, and only there does the ledger know the passes.
        if shape.shares_memory {
            prop_assert_eq!(outcome.disorders, unordered);
        }
        outcome.sums.values_mut().for_each(|terms| terms.sort());
        prop_assert_eq!(outcome.sums, expected_sums(shape, &programs));

        for ((engine, step), divisor) in outcome.divisors {
            let takes_part = |program: &&Program| {
                let window = program.chunks(shape.accumulation).nth(step).unwrap_or_default();
                let has_backward = window.iter().any(|batch| !batch[engine].backwards.is_empty());
                window.len() == shape.accumulation || has_backward
            };
            let ranks = programs.iter().filter(takes_part).count();
            prop_assert_eq!(divisor, (shape.accumulation * ranks) as f64);
        }
    }

    #[test]
    fn ranks_that_keep_the_units_order_sum_by_pass_and_rank((shape, programs) in jobs(5, true)) {
        let outcome = run(shape, &programs);
        prop_assert_eq!(outcome.sums, expected_sums(shape, &programs));
        prop_assert!(outcome.disorders.is_empty());
    }

    #[test]
    fn a_call_of_one_rank_fails_and_names_it(
        (shape, programs) in jobs(3, false),
        (rank, position) in any::<(Index, Index)>(),
        engine in prop::option::of(0..2usize),
    ) {
        if programs.len() > 1 {
            let (mut all, rank) = (all_actions(shape, &programs), rank.index(programs.len()));
            let position = position.index(all[rank].len());
            all[rank].insert(position, Action::Call(engine, "save"));
            let error = play(shape, all).err().unwrap().to_string();
            prop_assert!(error.contains(&format!("rank {rank} called save")), "{error}");
        }
    }

}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn live_memory_does_not_grow_with_depth((shape, programs) in jobs(32, false)) {
        let outcome = run(shape, &programs);
        prop_assert!(outcome.peak_gathered <= 2 + shape.prefetch);
        prop_assert!(outcome.peak_pending <= PARAMS_IN_UNIT);
    }
}

/// The rounds and the collectives of the last of 40 steps, in which `path(rank, step)` are the units
/// that a rank runs.
fn last_cost(depth: usize, ranks: usize, path: impl Fn(usize, usize) -> Vec<usize>) -> [usize; 2] {
    let (shares_memory, holds, both_trained) = Default::default();
    let shape = Shape { depth, accumulation: 1, prefetch: 1, shares_memory, holds, both_trained };
    let batches = |forward: Vec<usize>| {
        let params =
            forward.iter().flat_map(|unit| unit * PARAMS_IN_UNIT..(unit + 1) * PARAMS_IN_UNIT);
        let (backwards, idle) = (vec![params.rev().collect()], Batch::default());
        [Batch { forward, backwards, aside: None }, idle]
    };
    let program = |rank| (0..40).map(|step| batches(path(rank, step))).collect();
    let Outcome { costs, .. } = run(shape, &Vec::from_iter((0..ranks).map(program)));
    // The step has a round, and so has the empty forward of the second engine.
    [costs[39][0] - costs[38][0] - 2, costs[39][1] - costs[38][1]]
}

#[test]
fn a_learnt_micro_step_takes_four_rounds_and_no_spare_collective() {
    for (depth, ranks) in [(4, 1), (32, 2), (80, 8)] {
        // Backward starts with the two units that forward ended with.
        assert_eq!(last_cost(depth, ranks, |_, _| (0..depth).collect()), [4, 3 * depth - 2]);
    }
}

#[test]
fn ranks_that_skip_different_layers_learn_the_union() {
    let skips = |rank: usize, step: usize, unit: &usize| {
        (2..29).contains(unit) && (unit + rank + step).is_multiple_of(3)
    };
    let path = |rank, step| (0..32).filter(|unit| !skips(rank, step, unit)).collect();
    assert_eq!(last_cost(32, 4, path), [4, 3 * 32 - 2]);
}

#[test]
fn ranks_that_never_repeat_an_order_go_back_to_a_round_for_each_want() {
    let shuffled = |rank: usize, step: usize| {
        let mut units = Vec::from_iter(0..32);
        units[1..29]
            .sort_by_key(|&unit| xxhash_rust::xxh3::xxh3_64(&[rank as u8, step as u8, unit as u8]));
        units
    };
    // No more than the ranks' own needs, so none was issued for a script.
    let [rounds, collectives] = last_cost(32, 2, shuffled);
    assert!(rounds > 32 && collectives <= 2 * (3 * 32 - 2), "{rounds}, {collectives}");
}

fn step_of(engine: usize) -> Want {
    Want { engine: Some(engine), call: Call::Meet { name: STEP.into(), payload: Vec::new() } }
}

#[test]
fn steps_of_different_engines_do_not_meet() {
    let error = agree(&[0, 1].map(step_of), &BTreeMap::new());
    let calls = "rank 0 called step on engine 0, while rank 1 called step on engine 1";
    assert!(error.unwrap_err().contains(calls));
}

#[test]
fn a_rank_that_dropped_an_engine_in_use_is_named() {
    let error = agree(&[1, 0].map(step_of), &[(1, 1)].into());
    assert!(error.unwrap_err().contains("rank 1 has dropped engine 1"));
}
