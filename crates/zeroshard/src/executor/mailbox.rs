//! How the engine gets work done by a front end that it never calls.
//!
//! The engine's calls are `async fn`s with no runtime. One that needs the front end leaves a request
//! here and returns `Pending`. The front end does the work on the same thread, leaves its answer, and
//! polls again. Over the host executor no call waits for an answer, so `block_on` drives them.

use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::Poll;

use zeroshard_comm::{Error, Result};

use super::Request;
use crate::sync::lock;

/// The bytes of a tensor.
pub type Answer = Box<dyn AsRef<[u8]> + Send>;

/// The requests of one world. Clones share them.
#[derive(Clone, Default)]
pub struct Mailbox(Arc<Mutex<Contents>>);

#[derive(Default)]
struct Contents {
    requests: Vec<(Option<usize>, Request)>,
    answer: Option<Answer>,
}

impl Mailbox {
    /// The requests so far, each with its engine. The front end must carry them out in order.
    pub fn take(&self) -> Vec<(Option<usize>, Request)> {
        std::mem::take(&mut lock(&self.0).requests)
    }

    /// Leaves the answer to the last request, if it asked for one.
    pub fn answer(&self, answer: Option<Answer>) {
        lock(&self.0).answer = answer;
    }

    pub(crate) fn send(&self, engine: Option<usize>, request: Request) {
        lock(&self.0).requests.push((engine, request));
    }

    /// Lets the front end carry out the requests so far.
    pub(crate) async fn deliver(&self) {
        let mut pauses = !lock(&self.0).requests.is_empty();
        let pause = poll_fn(|context| match std::mem::take(&mut pauses) {
            true => {
                context.waker().wake_by_ref();
                Poll::Pending
            }
            false => Poll::Ready(()),
        });
        pause.await
    }

    /// Sends a request whose answer may have any length.
    pub(crate) async fn ask_any(&self, engine: Option<usize>, request: Request) -> Answer {
        self.send(engine, request);
        self.deliver().await;
        lock(&self.0).answer.take().unwrap_or_else(|| Box::new([]))
    }

    /// Sends a request whose answer has `len` bytes.
    pub(crate) async fn ask(
        &self,
        engine: Option<usize>,
        request: Request,
        len: usize,
    ) -> Result<Answer> {
        let answer = self.ask_any(engine, request).await;
        match (*answer).as_ref().len() {
            got if got == len => Ok(answer),
            got => Err(Error::Setup(format!("the executor gave {got} bytes where {len} were due"))),
        }
    }
}
