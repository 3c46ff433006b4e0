//! Plays random programs of 1 to 8 ranks against the agreement rule, the ledger and the window.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::programs::{PARAMS_IN_UNIT, Program, Script, Shape, gradients, jobs, layout, together};
use super::*;
use crate::ledger::Ledger;
use crate::window::{Share, Window};

/// The terms of each (engine, step, parameter), as (pass, rank) in the order that they were added.
type Sums = BTreeMap<(usize, usize, usize), Vec<(Pass, usize)>>;

#[derive(Default)]
struct Outcome {
    sums: Sums,
    /// What each (engine, step) divided by.
    divisors: BTreeMap<(usize, usize), f64>,
    /// The (engine, step) pairs in which the ledger saw a gradient out of order.
    disorders: BTreeSet<(usize, usize)>,
}

fn scripts(shape: Shape, programs: &[Program]) -> Vec<Script> {
    let layout = layout(shape.depth, programs.len());
    programs.iter().map(|program| Script::new(shape, &layout, program)).collect()
}

/// Serves the scripts as the channel does. Every round must use up a want, so it can't go on forever.
fn play(shape: Shape, scripts: Vec<Script>) -> Result<Outcome, String> {
    let layout = layout(shape.depth, scripts.len());
    let mut queues: Vec<VecDeque<Want>> = scripts.into_iter().map(|s| s.wants.into()).collect();
    let mut ledgers = [0, 1].map(|_| Ledger::new(layout.params.len()));
    // They outlive a step, as gradient buffers do.
    let mut buffers = [0, 1].map(|_| vec![Vec::new(); layout.params.len()]);
    let (mut steps, mut outcome) = ([0, 0], Outcome::default());
    while queues.iter().any(|queue| !queue.is_empty()) {
        let pending =
            |queue: &VecDeque<Want>| queue.front().expect("a rank is left waiting").clone();
        let wants: Vec<Want> = queues.iter().map(pending).collect();
        let Decision { gathers, served } = agree(&wants)?;
        let asked = wants.iter().flat_map(|w| w.gathers.iter().map(|&b| (w.engine.unwrap(), b)));
        assert_eq!(gathers, Vec::from_iter(asked.collect::<BTreeSet<_>>()));
        queues.iter_mut().for_each(|queue| queue[0].gathers.clear());
        served.iter().for_each(|&rank| drop(queues[rank].pop_front()));

        let engine = wants[served[0]].engine.unwrap();
        let (mut offers, mut shares) = (Vec::new(), Vec::<Share>::new());
        for &rank in &served {
            match &wants[rank].call {
                Call::Reduce(offer) => offers.push((rank, offer)),
                Call::Together { payload, .. } => {
                    shares.push(postcard::from_bytes(payload).unwrap())
                }
                _ => continue,
            }
            assert_eq!(wants[rank].engine, Some(engine));
        }
        let pass = |rank| offers.iter().find(|offer| offer.0 == rank).unwrap().1.pass;
        for summand in ledgers[engine].enter(&layout, &offers).into_iter().flat_map(|r| r.summands)
        {
            let buffer = &mut buffers[engine][summand.param];
            buffer.retain(|_| !summand.fresh);
            buffer.extend(summand.senders.iter().map(|sender| (pass(sender.rank), sender.rank)));
        }
        if shares.iter().all(Share::is_idle) {
            continue;
        }

        assert_eq!(shares.len(), wants.len(), "a step without every rank");
        let step = steps[engine];
        steps[engine] += 1;
        outcome.disorders.extend(ledgers[engine].disorder.map(|_| (engine, step)));
        for param in ledgers[engine].close() {
            outcome.sums.insert((engine, step, param), buffers[engine][param].clone());
        }
        let divisor = Window::new(shape.accumulation).divisor(&shares).unwrap();
        outcome.divisors.insert((engine, step), divisor);
        let idle = Share { joined: true, ..Share::default() };
        for (queue, _) in queues.iter_mut().zip(&shares).filter(|(_, share)| share.joined) {
            queue.push_front(together(Some(engine), JOIN, idle));
        }
    }
    Ok(outcome)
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

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn any_programs_finish_with_each_gradient_summed_once((shape, programs) in jobs(5, false)) {
        let mut outcome = play(shape, scripts(shape, &programs)).unwrap();
        let unordered = outcome.sums.iter().filter(|(_, terms)| !terms.is_sorted_by(|a, b| a < b));
        let unordered: BTreeSet<_> = unordered.map(|(&(engine, step, _), _)| (engine, step)).collect();
        prop_assert_eq!(outcome.disorders, unordered);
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
        let outcome = play(shape, scripts(shape, &programs)).unwrap();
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
            let (mut scripts, rank) = (scripts(shape, &programs), rank.index(programs.len()));
            let wants = &mut scripts[rank].wants;
            wants.insert(position.index(wants.len()), together(engine, "save", Share::default()));
            let error = play(shape, scripts).err().unwrap();
            prop_assert!(error.contains(&format!("rank {rank} called save")), "{error}");
        }
    }

    #[test]
    fn live_memory_does_not_grow_with_depth((shape, programs) in jobs(32, false)) {
        for script in scripts(shape, &programs) {
            prop_assert!(script.peak_gathered <= 2 + shape.prefetch);
            prop_assert!(script.peak_pending <= PARAMS_IN_UNIT);
        }
    }
}

#[test]
fn steps_of_different_engines_do_not_meet() {
    let error = agree(&[0, 1].map(|engine| together(Some(engine), STEP, Share::default())));
    let calls = "rank 0 called step on engine 0, while rank 1 called step on engine 1";
    assert!(error.unwrap_err().contains(calls));
}

#[test]
fn a_rank_that_dropped_an_engine_in_use_is_named() {
    let mut wants = [1, 0].map(|engine| together(Some(engine), STEP, Share::default()));
    wants[1].alive = vec![0];
    assert!(agree(&wants).unwrap_err().contains("rank 1 has dropped engine 1"));
}
