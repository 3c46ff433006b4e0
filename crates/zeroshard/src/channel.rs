//! The one channel on which a rank agrees with the others, and serves them while it waits.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::agreement::{Call, Offer, Want, agree};
use crate::clock::{Activity, Clock};
use crate::error::{Error, Result};
use crate::executor::{Executor, Gradient, Link};
use crate::fp8::Scales;
use crate::host::Lease;
use crate::layout::Layout;
use crate::ledger::Ledger;
use crate::world::lock;

/// The part of an engine that works for other ranks too.
pub(crate) struct Member {
    pub layout: Arc<Layout>,
    pub executor: Box<dyn Executor>,
    pub ledger: Ledger,
    pub fp8: Arc<Mutex<Scales>>,
    /// The bytes of weights that this rank has gathered for itself.
    pub gathered: usize,
}

/// One call of this rank.
pub(crate) struct Request<'a> {
    pub engine: Option<usize>,
    pub gathers: &'a [usize],
    pub call: Call,
    /// The gradients of a reduce.
    pub own: &'a [Gradient<'a>],
}

/// The outcome of a [`Request`].
pub(crate) struct Reply {
    /// Every rank's want in the round that served it.
    pub wants: Vec<Want>,
    /// The gathered buckets, where the executor returns them.
    pub gathered: Vec<(usize, Lease)>,
}

pub(crate) struct Channel {
    rank: usize,
    pub link: Box<dyn Link>,
    members: BTreeMap<usize, Member>,
    /// The number of the next engine.
    pub created: usize,
    /// Set once a collective has failed. The ranks are then out of step for good.
    broken: Option<Error>,
    clock: Clock,
}

impl Channel {
    pub fn new(rank: usize, link: Box<dyn Link>, clock: Clock) -> Self {
        Self { rank, link, members: BTreeMap::new(), created: 0, broken: None, clock }
    }

    pub fn add(&mut self, member: Member) -> usize {
        self.members.insert(self.created, member);
        self.created += 1;
        self.created - 1
    }

    pub fn remove(&mut self, engine: usize) {
        self.members.remove(&engine);
    }

    pub fn member(&mut self, engine: usize) -> &mut Member {
        self.members.get_mut(&engine).expect("an engine is a member until it is dropped")
    }

    /// Runs something that the other ranks may be waiting on. If it fails, they are told why.
    pub fn guard<T>(
        &mut self,
        call: &str,
        action: impl FnOnce(&mut Self) -> zeroshard_comm::Result<T>,
    ) -> Result<T> {
        use zeroshard_comm::Error::{Aborted, Late};
        if let Some(error) = &self.broken {
            return Err(error.clone());
        }
        action(self).map_err(|cause| {
            let context = format!("{cause} while rank {} was in {call}", self.rank);
            let error = Error::Ranks(match cause {
                Aborted(message) => message,
                Late(..) => format!(
                    "{context}; look for a call that only some ranks make, or raise \
                     zeroshard.timeout_s if a rank is only slow"
                ),
                _ => context,
            });
            self.link.abort(&error.to_string());
            self.broken.insert(error).clone()
        })
    }

    /// [`guard`](Self::guard) for an action of one engine's executor.
    pub fn execute<T>(
        &mut self,
        engine: usize,
        call: &str,
        action: impl FnOnce(&mut dyn Executor) -> zeroshard_comm::Result<T>,
    ) -> Result<T> {
        self.guard(call, |channel| action(&mut *channel.member(engine).executor))
    }

    /// Trades values without agreeing first. Only for calls that all ranks are known to be in.
    pub fn exchange<T: Serialize + DeserializeOwned>(
        &mut self,
        call: &str,
        value: &T,
    ) -> Result<Vec<T>> {
        self.exchange_bytes(call, &encode(value))?.iter().map(|message| decode(message)).collect()
    }

    pub fn exchange_bytes(&mut self, call: &str, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.guard(call, |Self { clock, link, .. }| {
            clock.during(Activity::Wait, || link.exchange(message))
        })
    }

    /// Waits until every rank has made the call `name`, and returns their payloads.
    pub fn together<T: Serialize + DeserializeOwned>(
        &mut self,
        engine: Option<usize>,
        name: &str,
        payload: &T,
    ) -> Result<Vec<T>> {
        let call = Call::Together { name: name.to_owned(), payload: encode(payload) };
        let reply = self.request(Request { engine, gathers: &[], call, own: &[] })?;
        let payloads = reply.wants.iter().filter_map(|want| match &want.call {
            Call::Together { payload, .. } => Some(decode(payload)),
            _ => None,
        });
        payloads.collect()
    }

    /// Serves what the ranks agree on, round after round, until this rank's own call is served.
    pub fn request(
        &mut self,
        Request { engine, gathers, call, own }: Request<'_>,
    ) -> Result<Reply> {
        let name = call.name().to_owned();
        let alive = self.members.keys().copied().collect();
        let mut want = Want { engine, alive, gathers: gathers.to_vec(), call };
        let mut gathered = Vec::new();
        loop {
            let wants = self.exchange(&name, &want)?;
            let decision = agree(&wants).map_err(Error::Ranks)?;
            let served = decision.served.contains(&self.rank);
            let offers = decision.served.iter().filter_map(|&rank| match &wants[rank].call {
                Call::Reduce(offer) => Some((rank, offer)),
                _ => None,
            });
            let offers: Vec<_> = offers.collect();
            self.guard(&name, |channel| {
                for &(member, bucket) in &decision.gathers {
                    let mine = Some(member) == engine && want.gathers.contains(&bucket);
                    let lease = channel.gather(member, bucket, mine)?;
                    gathered.extend(lease.map(|lease| (bucket, lease)));
                }
                match wants[decision.served[0]].engine {
                    Some(member) => channel.clock.clone().during(Activity::Reduce, || {
                        channel.member(member).reduce(&offers, if served { own } else { &[] })
                    }),
                    None => Ok(()),
                }
            })?;
            if served {
                return Ok(Reply { wants, gathered });
            }
            want.gathers.clear();
        }
    }

    /// Gathers a bucket, by its own number or by its number [in FP8](Layout::as_fp8).
    pub fn gather(
        &mut self,
        engine: usize,
        number: usize,
        wants: bool,
    ) -> zeroshard_comm::Result<Option<Lease>> {
        self.clock.clone().during(Activity::Gather, || self.member(engine).gather(number, wants))
    }
}

impl Member {
    fn gather(&mut self, number: usize, wants: bool) -> zeroshard_comm::Result<Option<Lease>> {
        let in_fp8 = number.checked_sub(self.layout.as_fp8(0));
        let bucket = &self.layout.buckets[in_fp8.unwrap_or(number)];
        if wants && !bucket.kept {
            self.gathered += bucket.gathered_len * in_fp8.map_or(bucket.dtype.size(), |_| 1);
        }
        let Some(index) = in_fp8 else { return self.executor.gather(number, wants) };
        let scale = |&param: &usize| lock(&self.fp8).sharded_weight(param).0;
        self.executor.gather_fp8(index, &bucket.params.iter().map(scale).collect::<Vec<_>>(), wants)
    }

    fn reduce(
        &mut self,
        offers: &[(usize, &Offer)],
        own: &[Gradient<'_>],
    ) -> zeroshard_comm::Result<()> {
        let reductions = self.ledger.enter(&self.layout, offers);
        reductions.iter().try_for_each(|reduction| self.executor.reduce(reduction, own))
    }
}

fn encode<T: Serialize>(value: &T) -> Vec<u8> {
    postcard::to_stdvec(value).expect("messages are plain data")
}

fn decode<T: DeserializeOwned>(message: &[u8]) -> Result<T> {
    postcard::from_bytes(message).map_err(|_| {
        Error::Ranks("a rank sent a message that can't be read; install one version of zeroshard on all ranks".into())
    })
}
