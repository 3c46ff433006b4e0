//! Drives the schedule: feeds it events, and has the executors carry out its commands.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use zeroshard_comm::Exchange;

use crate::error::{Error, Result};
use crate::executor::{Executor, Gradient, Mailbox, Request, SharedTransport};
use crate::monitor::{Activity, Clock};
use crate::schedule::{Answering, Command, Passes, QUERY, Query, Schedule, Standing};
use crate::sync::lock;

/// The most bytes that a rank gives the front end for one all-gather.
const LARGEST_PART: usize = 16 << 20;

/// All that one rank keeps for a world. A rank that waits serves the others, for any of its engines.
pub(crate) struct Driver {
    size: usize,
    /// It is `None` if the front end moves the bytes.
    pub transport: Option<SharedTransport>,
    pub mailbox: Mailbox,
    pub schedule: Schedule,
    pub executors: BTreeMap<usize, Executor>,
    /// The number of the next engine.
    pub created: usize,
    pub timeout: Duration,
    /// The newest engine that has trained with each folder for a rescue.
    pub rescuers: BTreeMap<PathBuf, usize>,
    /// The user's word for the call under way.
    pub call: String,
    /// Set once a collective has failed. The ranks are then out of step for good.
    broken: Option<Error>,
    clock: Clock,
}

impl Driver {
    pub fn new(
        world: &super::Facts,
        transport: Option<SharedTransport>,
        timeout: Duration,
    ) -> Self {
        Self {
            size: world.size,
            transport,
            mailbox: world.mailbox.clone(),
            schedule: Schedule::new(world.rank, world.shares_memory),
            executors: BTreeMap::new(),
            created: 0,
            timeout,
            rescuers: BTreeMap::new(),
            call: String::new(),
            broken: None,
            clock: world.clock.clone(),
        }
    }

    pub fn add(&mut self, executor: Executor, passes: Passes) {
        self.executors.insert(self.created, executor);
        self.schedule.add(passes);
        self.created += 1;
    }

    pub fn executor(&mut self, engine: usize) -> &mut Executor {
        self.executors.get_mut(&engine).expect("an engine has its executor until it is dropped")
    }

    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
        self.transport.iter().for_each(|transport| lock(transport).set_timeout(timeout));
    }

    /// Waits until every rank has made the call `name`, and returns their values.
    pub async fn meet<T: Serialize + DeserializeOwned>(
        &mut self,
        engine: Option<usize>,
        name: &str,
        value: &T,
    ) -> Result<Vec<T>> {
        name.clone_into(&mut self.call);
        let commands = self.schedule.meet(engine, name, encode(value));
        self.run(commands, &mut Vec::new()).await?.iter().map(|value| decode(value)).collect()
    }

    /// Every rank's answer to a `query` about an engine.
    pub async fn query(&mut self, engine: usize, query: Query) -> Result<Vec<(Standing, Vec<u8>)>> {
        QUERY.clone_into(&mut self.call);
        let commands = self.schedule.query(engine, query);
        let split = |answer: Vec<u8>| {
            let (standing, bytes) = postcard::take_from_bytes(&answer).map_err(unreadable)?;
            Ok((standing, bytes.to_vec()))
        };
        self.run(commands, &mut Vec::new()).await?.into_iter().map(split).collect()
    }

    /// Carries out `commands`, and those that their rounds lead to. Returns the payloads of a meeting,
    /// or the answers to this rank's query. `gradients` loses those that are used up.
    pub async fn run(
        &mut self,
        commands: Vec<Command>,
        gradients: &mut Vec<Gradient<'_>>,
    ) -> Result<Vec<Vec<u8>>> {
        let (mut commands, clock) = (commands.into_iter(), self.clock.clone());
        let mut payloads = Vec::new();
        while let Some(command) = commands.next() {
            if matches!(command, Command::Gather(..) | Command::Reduce(..)) {
                self.check()?;
            }
            let outcome = match command {
                Command::Gather(engine, gather) => {
                    let _timer = clock.during(Activity::Gather);
                    self.executor(engine).gather(gather).await
                }
                Command::Reduce(engine, reduction) => {
                    let _timer = clock.during(Activity::Reduce);
                    self.executor(engine).reduce(reduction, gradients)
                }
                Command::Hold(engine, hold) => self.executor(engine).hold(hold, gradients),
                Command::Discard(engine, param) => {
                    self.executor(engine).discard(param, gradients);
                    continue;
                }
                Command::FreeGradients(engine) => {
                    self.mailbox.send(Some(engine), Request::FreeGradients);
                    continue;
                }
                Command::Expose(engine, gather) => {
                    self.mailbox.send(Some(engine), Request::Expose { gather });
                    continue;
                }
                Command::Release(engine, gather) => {
                    self.mailbox.send(Some(engine), Request::Release { gather });
                    continue;
                }
                Command::Exchange(message) => {
                    let messages = self.exchange(&encode(&message)).await?;
                    let messages = messages.iter().map(|message| decode(message));
                    commands = self.schedule.round(messages.collect::<Result<_>>()?)?.into_iter();
                    continue;
                }
                Command::Answer(engine, Answering { query, asked, standing }) => {
                    let params = self.schedule.engine(engine).ledger.visible();
                    let own = self.executor(engine).answer(query, &params).await;
                    let own = [encode(&standing), self.guard(own)?].concat();
                    let answers = self.exchange(&own).await?;
                    if asked {
                        payloads = answers;
                    }
                    continue;
                }
                Command::Met(payloads) => return Ok(payloads),
            };
            self.guard(outcome)?;
        }
        Ok(payloads)
    }

    /// Gives every rank's `message` to every rank, without agreeing first. The ranks must have met.
    pub async fn exchange(&mut self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.check()?;
        let _timer = self.clock.during(Activity::Wait);
        if let Some(transport) = &self.transport {
            let outcome = lock(transport).exchange(message);
            return self.guard(outcome);
        }
        if self.size == 1 {
            return Ok(vec![message.to_vec()]);
        }
        let mut exchange = Exchange::new(message, self.size, LARGEST_PART);
        while let Some(part) = exchange.next_part() {
            let (len, timeout) = (part.len(), self.timeout);
            let parts =
                self.mailbox.ask(None, Request::AllGather { part, timeout }, len * self.size).await;
            let parts = self.guard(parts)?;
            (*parts)
                .as_ref()
                .chunks(len)
                .enumerate()
                .for_each(|(rank, part)| exchange.receive(rank, part));
        }
        Ok(exchange.messages)
    }

    pub fn is_broken(&self) -> bool {
        self.broken.is_some()
    }

    /// Whether this rank has given up, or can see that another has.
    pub fn has_failed(&self) -> bool {
        self.is_broken() || self.transport.iter().any(|transport| lock(transport).has_failed())
    }

    /// The ranks that are known to have ended. It works in a broken world too.
    pub async fn gone(&mut self) -> Result<Vec<usize>> {
        if let Some(transport) = &self.transport {
            return Ok(lock(transport).gone());
        }
        let flags = self.mailbox.ask(None, Request::Gone, self.size).await?;
        Ok((0..self.size).filter(|&rank| (*flags).as_ref()[rank] != 0).collect())
    }

    fn check(&self) -> Result<()> {
        self.broken.clone().map_or(Ok(()), Err)
    }

    /// Takes the outcome of something that other ranks may be waiting on. If it failed, they are
    /// told why.
    pub fn guard<T>(&mut self, outcome: zeroshard_comm::Result<T>) -> Result<T> {
        use zeroshard_comm::Error::{Aborted, Late};
        outcome.map_err(|cause| {
            let context = format!("{cause} while rank {} was in {}", self.schedule.rank, self.call);
            let error = Error::Ranks(match cause {
                Aborted(message) => message,
                Late(..) => format!(
                    "{context}; look for a call that only some ranks make, or raise \
                     zeroshard.timeout_s if a rank is only slow"
                ),
                _ => context,
            });
            self.abort(&error.to_string());
            self.broken.get_or_insert(error).clone()
        })
    }

    /// Tells the other ranks, as far as possible, that this one gives up and why.
    pub fn abort(&mut self, message: &str) {
        match &self.transport {
            Some(transport) => lock(transport).abort(message),
            None => self.mailbox.send(None, Request::Abort { message: message.to_owned() }),
        }
    }
}

fn encode<T: Serialize>(value: &T) -> Vec<u8> {
    postcard::to_stdvec(value).expect("messages are plain data")
}

fn decode<T: DeserializeOwned>(message: &[u8]) -> Result<T> {
    postcard::from_bytes(message).map_err(unreadable)
}

fn unreadable(_: postcard::Error) -> Error {
    Error::Ranks(
        "a rank sent a message that can't be read; install one version of zeroshard on all ranks"
            .into(),
    )
}
