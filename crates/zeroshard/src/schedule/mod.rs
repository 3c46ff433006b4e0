//! The schedule: which collectives a rank issues, and when.
//!
//! It is a state machine with no I/O. An [`Event`] goes in, and [`Command`]s come out. If the last
//! of them is an exchange, its outcome goes to [`Schedule::round`], which gives more commands.
//!
//! May import: `layout`.

mod agreement;
mod arrivals;
mod ledger;
mod passes;
mod queries;
mod residency;
mod script;
mod scripts;
#[cfg(test)]
mod tests;
mod turns;
mod window;

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use self::agreement::{Call, Offer, Want, agree};
pub(crate) use self::agreement::{GATHERED, JOIN, QUERY, STEP};
pub(crate) use self::ledger::{Reduction, Sender, Summand, Sums};
pub(crate) use self::passes::{Passes, Phase, Policy};
pub use self::queries::Edit;
pub(crate) use self::queries::{Answering, Edits, Query, Standing};
use self::script::Need;
use self::scripts::{Note, PassId, Scripts};
pub(crate) use self::turns::OpenStep;
pub(crate) use self::window::Share;
pub use self::window::Weight;
use crate::error::{Error, Result};

/// Something that the model did. Gathers go by their number in the layout.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// A forward pass begins.
    BeginForward,
    /// It ends.
    EndForward {
        /// Whether a backward may follow, which would start with the weights that were used last.
        keep: bool,
    },
    /// A backward pass is about to begin, and other ranks may still be reading the last one's sums.
    BeforeBackward,
    /// It begins.
    BeginBackward {
        /// What it weighs in its step.
        weight: Weight,
        /// The factor that takes its gradients to the engine's loss scale.
        rescale: f32,
        /// Whether the front end only came upon it. It then counts from its first gradient on.
        noticed: bool,
    },
    /// It ends.
    EndBackward,
    /// An exception has cut short the backward pass, if there is one.
    Abandon,
    /// One operation is about to use these gathers. The schedule says when to release them.
    Use(Vec<usize>),
    /// The front end needs this gather, and will drop it by itself.
    Fetch(usize),
    /// These gathers are to stay, once they are used, until they are unpinned.
    Pin(Vec<usize>),
    /// Undoes one `Pin`.
    Unpin(Vec<usize>),
    /// Weights are about to change, so no gathered copy may stay.
    ReleaseAll,
    /// This parameter's gradient arrived, and others of its unit may follow.
    Gradient(usize),
    /// These parameters' gradients are complete.
    Gradients(Vec<usize>),
    /// The accumulation window ends, or is read, so all that the rank has held back is due.
    EndWindow,
}

/// Something for a rank to do. All but `Exchange` and `Met` concern the engine named first.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Command {
    /// Take part in a gather. A rank that doesn't `keep` the result only sends its shard.
    Gather(usize, Gather),
    /// Wait for a gather that was kept, and give its weights to the model, unless it has them.
    Expose(usize, usize),
    /// Drop a gather that was kept.
    Release(usize, usize),
    /// Add a gradient to this rank's own whole sum, to be reduced later.
    Hold(usize, Hold),
    /// Take part in a sum of gradients.
    Reduce(usize, Reduction),
    /// Free the sums that the last step has used.
    FreeGradients(usize),
    /// Drop this parameter's gradient.
    Discard(usize, usize),
    /// Give every rank this one's answer to a query, and take theirs.
    Answer(usize, Answering),
    /// Give this message to every rank, and theirs to [`Schedule::round`].
    Exchange(Message),
    /// Every rank has made the call, with these payloads.
    Met(Vec<Vec<u8>>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Gather {
    pub number: usize,
    pub keep: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Hold {
    pub param: usize,
    pub factor: f32,
    /// Whether the sum starts with this gradient.
    pub fresh: bool,
}

/// What a rank says in a round of agreement.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Message {
    want: Want,
    /// The engines that it has dropped since the last round.
    dropped: Vec<usize>,
    /// Those for which it holds back sums that it could offer now.
    holding: Vec<usize>,
    note: Note,
}

/// One part of what an event comes to.
enum Todo {
    Local(Command),
    /// Release what has no reason to stay. That is known only now, as an earlier want may prefetch.
    Sweep(usize),
    /// What needs the other ranks, with the pass that it is a collective of.
    Want(Want, Option<PassId>),
}

/// One rank's schedule, for all the engines of a world.
pub(crate) struct Schedule {
    pub rank: usize,
    /// Whether a rank reads the others' weights without their help. Only sums then need agreement,
    /// and that is cheap enough to do without scripts.
    shares_memory: bool,
    engines: BTreeMap<usize, Passes>,
    scripts: Scripts,
    /// What is left of the last event, and the want from it that this rank waits for.
    todo: VecDeque<Todo>,
    waiting: Option<Want>,
    /// The engines that this rank has dropped and not yet told the others of.
    dropped: Vec<usize>,
    /// Each engine that is known to be dropped, with the first rank that did so.
    gone: BTreeMap<usize, usize>,
    commands: Vec<Command>,
}

impl Schedule {
    pub fn new(rank: usize, shares_memory: bool) -> Self {
        let (engines, scripts, todo, dropped, gone, commands) = Default::default();
        Self { rank, shares_memory, engines, scripts, todo, waiting: None, dropped, gone, commands }
    }

    pub fn add(&mut self, passes: Passes) {
        self.scripts.add(passes.engine, &passes.layout);
        self.engines.insert(passes.engine, passes);
    }

    pub fn remove(&mut self, engine: usize) {
        self.engines.remove(&engine);
        self.scripts.forget(engine);
        self.dropped.push(engine);
    }

    pub fn engine(&mut self, engine: usize) -> &mut Passes {
        self.engines.get_mut(&engine).expect("an engine is known until it is dropped")
    }

    /// The engine whose script is under way. The other ranks count on its collectives.
    pub fn following(&self) -> Option<usize> {
        self.scripts.following.as_ref().map(|cursor| cursor.engine)
    }

    pub fn handle(&mut self, engine: usize, event: Event) -> Result<Vec<Command>> {
        self.todo = self.engine(engine).handle(event)?;
        Ok(self.start())
    }

    /// This rank has made the call `name`, which needs every rank. It ends in [`Command::Met`].
    pub fn meet(&mut self, engine: Option<usize>, name: &str, payload: Vec<u8>) -> Vec<Command> {
        let call = Call::Meet { name: name.to_owned(), payload };
        self.todo = [Todo::Want(Want { engine, call }, None)].into();
        self.start()
    }

    /// This rank asks about an engine's state. It ends in a [`Command::Answer`] that it has asked.
    pub fn query(&mut self, engine: usize, query: Query) -> Vec<Command> {
        let want = Want { engine: Some(engine), call: Call::Query(query) };
        self.todo = [Todo::Want(want, None)].into();
        self.start()
    }

    fn start(&mut self) -> Vec<Command> {
        self.waiting = None;
        self.advance()
    }

    /// Works through the event until it is done, or needs a round.
    fn advance(&mut self) -> Vec<Command> {
        while let Some(want) = self.next_want() {
            match (want.engine, &want.call) {
                (Some(engine), &Call::Gather(number)) if self.shares_memory => {
                    self.gather(engine, number, true);
                }
                _ => match self.scripts.find(&want) {
                    Some(entry) => self.follow(Some((entry, &want.call))),
                    None => {
                        self.follow(None);
                        let (dropped, note) =
                            (std::mem::take(&mut self.dropped), self.scripts.note());
                        self.waiting = Some(want.clone());
                        let holding = self.engines.values().filter(|passes| passes.can_flush());
                        let holding = holding.map(|passes| passes.engine).collect();
                        let message = Message { want, dropped, holding, note };
                        self.commands.push(Command::Exchange(message));
                        break;
                    }
                },
            }
        }
        std::mem::take(&mut self.commands)
    }

    fn next_want(&mut self) -> Option<Want> {
        while self.waiting.is_none() {
            match self.todo.pop_front()? {
                Todo::Local(command) => self.commands.push(command),
                Todo::Sweep(engine) => self.sweep(engine),
                Todo::Want(want, pass) => {
                    self.scripts.record(&want, pass.filter(|_| !self.shares_memory));
                    self.waiting = Some(want);
                }
            }
        }
        self.waiting.take()
    }

    /// Takes every rank's message. All ranks see the same ones, and so come to the same decision.
    pub fn round(&mut self, messages: Vec<Message>) -> Result<Vec<Command>> {
        let (mut wants, mut notes, mut held) = (Vec::new(), Vec::new(), Vec::new());
        for (rank, Message { want, dropped, holding, note }) in messages.into_iter().enumerate() {
            dropped.into_iter().for_each(|engine| _ = self.gone.entry(engine).or_insert(rank));
            wants.push(want);
            held.extend(holding);
            notes.push(note);
        }
        if let Some((engine, params)) = self.scripts.close(&notes) {
            self.engine(engine).ledger.mark_present(params);
        }
        let served = agree(&wants, &self.gone).map_err(Error::Ranks)?;
        let asks = |&rank: &usize| match &wants[rank] {
            Want { engine, call: Call::Query(Query::Norms(_) | Query::Whole(_)) } => *engine,
            _ => None,
        };
        if let Some(engine) = served.iter().filter_map(asks).find(|engine| held.contains(engine)) {
            self.flush_first(engine)?;
        } else if !self.scripts.open(self.rank, &wants, &notes, &served) {
            self.serve(wants, &served);
        }
        Ok(self.advance())
    }

    /// Another rank is asking about gradients, so those that this one holds back go before its want.
    fn flush_first(&mut self, engine: usize) -> Result<()> {
        if self.engine(engine).can_flush() {
            let mut todo = self.engine(engine).handle(Event::EndWindow)?;
            todo.extend(self.waiting.take().map(|want| Todo::Want(want, None)));
            todo.append(&mut self.todo);
            self.todo = todo;
        }
        Ok(())
    }

    /// Does what the `served` ranks want, which is all of one kind.
    fn serve(&mut self, wants: Vec<Want>, served: &[usize]) {
        self.waiting.take_if(|_| served.contains(&self.rank));
        let (mut gathers, mut offers, mut payloads) = (BTreeMap::new(), Vec::new(), Vec::new());
        for &rank in served {
            match (wants[rank].engine, &wants[rank].call) {
                (Some(engine), &Call::Gather(number)) => {
                    *gathers.entry((engine, number)).or_default() |= rank == self.rank;
                }
                (Some(engine), Call::Query(query)) if !wants[..rank].contains(&wants[rank]) => {
                    let own = &wants[self.rank];
                    let joined = own.engine == Some(engine) && own.call.name() == JOIN;
                    let (asked, standing) =
                        (*own == wants[rank], self.engine(engine).standing(joined));
                    let answering = Answering { query: query.clone(), asked, standing };
                    self.commands.push(Command::Answer(engine, answering));
                }
                (_, Call::Reduce(offer)) => offers.push((rank, offer)),
                (_, Call::Meet { payload, .. }) => payloads.push(payload.clone()),
                _ => {}
            }
        }
        gathers.into_iter().for_each(|((engine, number), own)| self.gather(engine, number, own));
        if let (Some(engine), false) = (wants[served[0]].engine, offers.is_empty()) {
            let own = offers.iter().find(|(rank, _)| *rank == self.rank);
            self.reduce(engine, &offers, own.map_or(&[], |(_, offer)| &offer.params));
            let params = offers.iter().flat_map(|(_, offer)| offer.params.iter().copied());
            self.engine(engine).ledger.mark_present(params);
        }
        let has_met = !payloads.is_empty() && served.contains(&self.rank);
        self.commands.extend(has_met.then_some(Command::Met(payloads)));
    }

    /// Issues the script's collectives up to the entry that serves a call, or else runs it out. In
    /// those that it skips, the rank sends its shard and keeps nothing, or adds zeros.
    fn follow(&mut self, target: Option<(usize, &Call)>) {
        let Some(mut cursor) = self.scripts.following.take() else { return };
        let (engine, at) = (cursor.engine, target.map_or(usize::MAX, |(at, _)| at));
        let passes = self.engine(engine);
        let issued = cursor.advance(at, &passes.layout, passes.policy.prefetch);
        passes.residency.prefetched = cursor.prefetched();
        self.sweep(engine);
        for index in issued {
            match (cursor.entries[index].need, target) {
                (Need::Gather(number), _) => self.gather(engine, number, index >= at),
                (Need::Reduce { unit, held }, target) => {
                    let own = match target {
                        Some((_, Call::Reduce(offer))) if index == at => &offer.params[..],
                        _ => &[],
                    };
                    own.iter().for_each(|param| _ = cursor.unsent.remove(param));
                    let offers = cursor.factors.iter().map(|&factor| Offer {
                        pass: Default::default(),
                        unit,
                        params: cursor.entries[index].params.clone(),
                        factor: if held { 1.0 } else { factor },
                        held,
                        flush: false,
                    });
                    let offers: Vec<_> = offers.collect();
                    self.reduce(engine, &Vec::from_iter(offers.iter().enumerate()), own);
                }
            }
        }
        self.scripts.following = Some(cursor);
    }

    fn sweep(&mut self, engine: usize) {
        let released = self.engine(engine).residency.sweep();
        self.commands.extend(released.into_iter().map(|number| Command::Release(engine, number)));
    }

    fn gather(&mut self, engine: usize, number: usize, wanted: bool) {
        let passes = self.engine(engine);
        let keep = wanted && passes.residency.admit(number);
        // Not before a gather, which every rank has come to: another might yet read them.
        if keep && passes.policy.frees_gradients && passes.ledger.free_spent() {
            self.commands.push(Command::FreeGradients(engine));
        }
        self.commands.push(Command::Gather(engine, Gather { number, keep }));
    }

    fn reduce(&mut self, engine: usize, offers: &[(usize, &Offer)], own: &[usize]) {
        let Passes { ledger, layout, .. } = self.engine(engine);
        let reductions = ledger.enter(layout, offers, own).into_iter();
        self.commands.extend(reductions.map(|reduction| Command::Reduce(engine, reduction)));
    }
}
