//! Simulated ranks: a schedule each, with no tensor, thread or process.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::programs::{Action, NUMEL, PARAMS_IN_UNIT, Shape, layout};
use crate::error::Result;
use crate::schedule::window::{Pass, Window};
use crate::schedule::{Command, Event, JOIN, Message, Passes, Policy, STEP, Schedule, Share};

/// A gradient, by the pass and the rank that made it.
pub type Term = (Pass, usize);
/// The terms of each (engine, step, parameter), in the order that they were added.
pub type Sums = BTreeMap<(usize, usize, usize), Vec<Term>>;

#[derive(Default)]
pub struct Outcome {
    pub sums: Sums,
    /// What each (engine, step) divided by.
    pub divisors: BTreeMap<(usize, usize), f64>,
    /// The (engine, step) pairs in which the ledger saw a gradient out of order.
    pub disorders: BTreeSet<(usize, usize)>,
    /// The rounds, and the collectives, up to each step.
    pub costs: Vec<[usize; 2]>,
    /// The most units that were gathered, and gradients that were unreduced, in one engine at once.
    pub peak_gathered: usize,
    pub peak_pending: usize,
}

/// What must be the same on all ranks: the engine, and a gather or the fresh flags of a sum.
type Collective = (usize, Option<usize>, Vec<(usize, bool)>);

/// What an executor would hold.
#[derive(Default)]
struct Buffers {
    gathered: BTreeSet<usize>,
    exposed: BTreeSet<usize>,
    pending: Vec<(usize, Term)>,
    held: BTreeMap<usize, Vec<Term>>,
}

impl Buffers {
    fn take(&mut self, param: usize) -> Term {
        self.pending.remove(self.pending.iter().position(|(p, _)| *p == param).unwrap()).1
    }
}

struct Rank {
    schedule: Schedule,
    actions: VecDeque<Action>,
    /// The action under way, and what is left of its commands.
    current: Option<Action>,
    commands: VecDeque<Command>,
    engines: [Buffers; 2],
    /// The collectives since the last round, each with this rank's terms for each parameter.
    issued: Vec<(Collective, Vec<Vec<Term>>)>,
    peaks: [usize; 2],
}

impl Rank {
    /// Runs until it needs a round, or has nothing left to do.
    fn run(&mut self, shape: Shape) -> Option<Message> {
        loop {
            match self.commands.pop_front() {
                Some(Command::Exchange(message)) => return Some(message),
                Some(command) => self.carry_out(command, shape),
                None => {
                    self.check_finished();
                    self.start()?;
                }
            }
        }
    }

    fn check_finished(&mut self) {
        match self.current.take() {
            Some(Action::Event(engine, Event::Use(units))) => {
                assert!(self.engines[engine].exposed.contains(&units[0]), "used, but not gathered");
            }
            Some(Action::Event(engine, Event::EndBackward)) => {
                let Buffers { gathered, pending, .. } = &self.engines[engine];
                assert!(gathered.is_empty() && pending.is_empty(), "backward left something");
            }
            _ => {}
        }
    }

    fn start(&mut self) -> Option<()> {
        let (action, rank) = (self.actions.pop_front()?, self.schedule.rank);
        self.current = Some(action.clone());
        self.commands = match action {
            Action::Event(engine, event) => {
                if let Event::Gradient(param) = event {
                    let pass = self.schedule.engine(engine).window.pass;
                    self.engines[engine].pending.push((param, (pass, rank)));
                    self.peaks[1] = self.peaks[1].max(self.engines[engine].pending.len());
                }
                self.schedule.handle(engine, event).unwrap()
            }
            Action::Step { engine, joined } => {
                let window = &mut self.schedule.engine(engine).window;
                if !joined && !window.is_boundary() {
                    window.next_micro_step();
                    return Some(());
                }
                self.actions
                    .push_front(Action::Call(Some(engine), if joined { JOIN } else { STEP }));
                self.actions.push_front(Action::Event(engine, Event::EndWindow));
                self.schedule.handle(engine, Event::ReleaseAll).unwrap()
            }
            Action::Call(engine, name) => self.schedule.meet(engine, name, Vec::new()),
        }
        .into();
        Some(())
    }

    fn carry_out(&mut self, command: Command, shape: Shape) {
        match command {
            Command::Gather(engine, gather) => {
                let gathered = &mut self.engines[engine].gathered;
                assert!(!gather.keep || gathered.insert(gather.number), "gathered twice");
                self.peaks[0] = self.peaks[0].max(gathered.len());
                let collective = (engine, Some(gather.number), Vec::new());
                self.issued.extend((!shape.shares_memory).then_some((collective, Vec::new())));
            }
            Command::Expose(engine, number) => {
                assert!(
                    self.engines[engine].gathered.contains(&number),
                    "exposed, but not gathered"
                );
                self.engines[engine].exposed.insert(number);
            }
            Command::Release(engine, number) => {
                assert!(self.engines[engine].gathered.remove(&number), "released twice");
                self.engines[engine].exposed.remove(&number);
            }
            Command::Hold(engine, hold) => {
                let term = self.engines[engine].take(hold.param);
                let held = self.engines[engine].held.entry(hold.param).or_default();
                assert_eq!(hold.fresh, held.is_empty());
                held.push(term);
            }
            Command::Reduce(engine, reduction) => {
                let (buffers, rank) = (&mut self.engines[engine], self.schedule.rank);
                let terms = reduction.summands.iter().map(|summand| {
                    match summand.senders.iter().find(|sender| summand.own && sender.rank == rank) {
                        Some(sender) if sender.held => buffers.held.remove(&summand.param).unwrap(),
                        Some(_) => vec![buffers.take(summand.param)],
                        None => Vec::new(),
                    }
                });
                let sums = reduction.summands.iter().map(|summand| (summand.param, summand.fresh));
                self.issued.push(((engine, None, sums.collect()), terms.collect()));
            }
            Command::FreeGradients(_) => {}
            Command::Discard(..) => panic!("a gradient was dropped"),
            Command::Answer(..) | Command::Exchange(_) | Command::Met(_) => {}
        }
    }
}

/// Plays each rank's `actions` to the end.
pub fn play(shape: Shape, actions: Vec<Vec<Action>>) -> Result<Outcome> {
    let layout = layout(shape.depth, actions.len());
    let (accumulation, holds) = (shape.accumulation, shape.holds);
    let prefetch = shape.prefetch * PARAMS_IN_UNIT * NUMEL;
    let policy = Policy {
        frees_gradients: false,
        accumulation,
        prefetch,
        holds,
        serves_gathers: !shape.shares_memory,
    };
    // Every round serves a want, and an action has few of those.
    let most_rounds = 8 * actions.iter().map(|actions| actions.len() + 64).sum::<usize>();
    let rank = |(rank, actions): (usize, Vec<Action>)| {
        let mut schedule = Schedule::new(rank, shape.shares_memory);
        (0..2).for_each(|engine| schedule.add(Passes::new(engine, &layout, policy)));
        let (current, commands, engines, issued, peaks) = Default::default();
        Rank { schedule, actions: actions.into(), current, commands, engines, issued, peaks }
    };
    let mut ranks: Vec<Rank> = actions.into_iter().enumerate().map(rank).collect();
    // They outlive a step, as gradient buffers do.
    let mut sums = BTreeMap::<(usize, usize), Vec<Term>>::new();
    let (mut outcome, mut steps, mut cost) = (Outcome::default(), [0, 0], [0, 0]);
    loop {
        let messages: Vec<_> = ranks.iter_mut().map(|rank| rank.run(shape)).collect();
        let issued: Vec<_> =
            ranks.iter_mut().map(|rank| std::mem::take(&mut rank.issued)).collect();
        let collectives = |rank: usize| Vec::from_iter(issued[rank].iter().map(|(c, _)| c));
        assert!((1..ranks.len()).all(|rank| collectives(rank) == collectives(0)), "{issued:#?}");
        for (nth, (engine, _, params)) in collectives(0).into_iter().enumerate() {
            for (at, &(param, fresh)) in params.iter().enumerate() {
                let sum = sums.entry((*engine, param)).or_default();
                sum.retain(|_| !fresh);
                sum.extend(issued.iter().flat_map(|own| &own[nth].1[at]));
            }
        }
        if messages.iter().all(Option::is_none) {
            let peak = |kind: usize| ranks.iter().map(|rank| rank.peaks[kind]).max().unwrap();
            return Ok(Outcome { peak_gathered: peak(0), peak_pending: peak(1), ..outcome });
        }
        cost = [cost[0] + 1, cost[1] + issued[0].len()];
        assert!(cost[0] < most_rounds, "the ranks make no progress");
        let messages: Vec<_> =
            messages.into_iter().map(|m| m.expect("a rank is left waiting")).collect();
        for rank in &mut ranks {
            rank.commands = rank.schedule.round(messages.clone())?.into();
        }
        if let (Some(Command::Met(_)), Some(Action::Call(Some(engine), _))) =
            (ranks[0].commands.front(), ranks[0].current.clone())
        {
            let key = (engine, steps[engine]);
            let shares = ranks.iter_mut().map(|rank| {
                let joined = matches!(rank.current, Some(Action::Call(_, JOIN)));
                Share { joined, ..rank.schedule.engine(engine).window.reset().share }
            });
            let shares: Vec<_> = shares.collect();
            if shares.iter().all(Share::is_idle) {
                continue;
            }
            outcome.disorders.extend(ranks[0].schedule.engine(engine).ledger.disorder.map(|_| key));
            let present =
                Vec::from_iter(ranks.iter_mut().map(|r| r.schedule.engine(engine).ledger.close()));
            assert!(
                present.iter().all(|own| *own == present[0]),
                "ranks would update different parameters"
            );
            outcome.sums.extend(
                present[0].iter().map(|&p| ((engine, key.1, p), sums[&(engine, p)].clone())),
            );
            outcome.divisors.insert(key, Window::new(accumulation).divisor(&shares)?);
            outcome.costs.push(cost);
            steps[engine] += 1;
            for (rank, _) in ranks.iter_mut().zip(&shares).filter(|(_, share)| share.joined) {
                rank.actions.push_front(Action::Step { engine, joined: true });
            }
        }
    }
}
