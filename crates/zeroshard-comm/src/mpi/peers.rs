//! The stream of messages to and from each other rank: rounds of data, and last words.
//!
//! A collective can't say who is missing from it, so a round is one message for each pair of
//! ranks. Receives take any tag and MPI keeps one sender's messages in order, so a rank's last
//! words come after all of its data, in place of the first round that it misses.

use std::ffi::c_int;
use std::ops::Range;
use std::time::Duration;

use super::wire::{Transfer, Wire};
use crate::error::{Error, Result};
use crate::memory::{Alias, Memory};
use crate::patience::Patience;

const DATA: c_int = 0;
/// The sender gives up, for the reason in the message.
const ABORT: c_int = 1;
/// The sender's last message.
const EXIT: c_int = 2;

/// MPI moves bytes only while it is polled, so a waiting rank keeps its core for this long, and
/// then naps between polls.
const YIELD_FOR: Duration = Duration::from_millis(20);
const NAP: Duration = Duration::from_micros(200);

struct Peer {
    rank: usize,
    inbox: Alias,
    receive: Option<Transfer>,
    sends: Vec<Option<Transfer>>,
    exited: bool,
}

pub(super) struct Peers {
    wire: Wire,
    peers: Vec<Peer>,
    pub timeout: Duration,
    /// Why this rank can make no more rounds.
    failure: Option<String>,
}

impl Peers {
    /// `inboxes` has the rank of each peer, and the memory for its messages.
    pub fn new(wire: Wire, inboxes: Vec<(usize, Alias)>, timeout: Duration) -> Self {
        let peer =
            |(rank, inbox)| Peer { rank, inbox, receive: None, sends: Vec::new(), exited: false };
        Self { wire, peers: inboxes.into_iter().map(peer).collect(), timeout, failure: None }
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    /// Sends `part(rank)` of `outbox` to each rank, and receives as much into its one of `inboxes`.
    ///
    /// # Safety
    ///
    /// After an error MPI may still be using them, so the outbox must never be written again, nor
    /// the inboxes read. The same holds after [`leave`](Self::leave).
    pub unsafe fn round(
        &mut self,
        outbox: &Memory,
        inboxes: &[Memory],
        part: impl Fn(usize) -> Range<usize>,
    ) -> Result<()> {
        if let Some(failure) = &self.failure {
            return Err(Error::Aborted(failure.clone()));
        }
        let start = |peer: &mut Peer| {
            // SAFETY: the round waits for both transfers, and if it fails the caller keeps off.
            unsafe {
                peer.receive = Some(self.wire.receive(peer.rank, &peer.inbox)?);
                peer.sends.push(Some(self.wire.send(peer.rank, DATA, outbox, part(peer.rank))?));
            }
            Ok(())
        };
        let started = self.peers.iter_mut().try_for_each(start);
        let result = started.and_then(|()| self.finish_round(inboxes, part(0).len()));
        result.inspect_err(|error| self.failure = Some(error.to_string()))
    }

    fn finish_round(&mut self, inboxes: &[Memory], expected: usize) -> Result<()> {
        self.wait(self.timeout, |_, peer, tag, len| match tag {
            DATA if len == expected => Ok(()),
            DATA => Err(Error::Aborted(format!(
                "rank {} sent {len} bytes where {expected} were due; install one version of \
                 zeroshard on all ranks",
                peer.rank
            ))),
            ABORT => {
                let message = &inboxes[peer.rank].bytes()[..len];
                Err(Error::Aborted(String::from_utf8_lossy(message).into()))
            }
            _ => Err(Error::Exited(vec![peer.rank])),
        })
    }

    /// Makes every rank fail with `message` in the first round that this one misses.
    pub fn abort(&mut self, message: &[u8]) -> Result<()> {
        self.failure = Some(String::from_utf8_lossy(message).into());
        self.tell_all(ABORT, message)
    }

    /// Says that this rank exits, and waits up to `limit` for all others to say so. Then no message
    /// is left on its way, which finalising MPI requires.
    pub fn leave(&mut self, limit: Duration) -> Result<()> {
        self.failure = Some("the process is exiting".into());
        self.tell_all(EXIT, &[])?;
        let listen = |wire: &mut Wire, peer: &mut Peer| {
            if !peer.exited && peer.receive.is_none() {
                // SAFETY: the process is exiting, and `failure` refuses any further round.
                peer.receive = Some(unsafe { wire.receive(peer.rank, &peer.inbox) }?);
            }
            Ok(())
        };
        self.peers.iter_mut().try_for_each(|peer| listen(&mut self.wire, peer))?;
        self.wait(limit, |wire, peer, _, _| listen(wire, peer))
    }

    fn tell_all(&mut self, tag: c_int, message: &[u8]) -> Result<()> {
        let mut memory = Memory::zeroed(message.len().max(1))?;
        memory.bytes_mut()[..message.len()].copy_from_slice(message);
        for peer in &mut self.peers {
            // SAFETY: `memory` is not written again.
            let send = unsafe { self.wire.send(peer.rank, tag, &memory, 0..message.len()) };
            peer.sends.push(Some(send?));
        }
        Ok(())
    }

    /// Polls until no transfer is left, and gives each message's tag and length to `received`.
    fn wait(
        &mut self,
        limit: Duration,
        received: impl Fn(&mut Wire, &mut Peer, c_int, usize) -> Result<()>,
    ) -> Result<()> {
        let mut patience = Patience::default();
        loop {
            let waited = patience.waited()?;
            for peer in &mut self.peers {
                if let Some((tag, len)) = self.wire.poll(&mut peer.receive)? {
                    peer.exited |= tag == EXIT;
                    received(&mut self.wire, peer, tag, len)?;
                }
                peer.sends.iter_mut().try_for_each(|send| self.wire.poll(send).map(drop))?;
                peer.sends.retain(Option::is_some);
            }
            let busy = |peer: &&Peer| peer.receive.is_some() || !peer.sends.is_empty();
            let mut missing = self.peers.iter().filter(busy).map(|peer| peer.rank).peekable();
            match missing.peek() {
                None => return Ok(()),
                Some(_) if waited > limit => return Err(Error::Late(missing.collect(), limit)),
                Some(_) if waited < YIELD_FOR => std::thread::yield_now(),
                Some(_) => std::thread::sleep(NAP),
            }
        }
    }
}
