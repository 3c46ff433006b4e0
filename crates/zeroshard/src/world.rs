//! The ranks of a job, as one of them sees it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use zeroshard_comm::{Job, Key, Shm, Transport, connect_from_env};

use crate::channel::Channel;
use crate::clock::Clock;
use crate::error::Result;
use crate::executor::Link;
use crate::host::HostLink;

/// How long ranks wait for each other until an engine's config says otherwise.
pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// This rank's connection to the others. Clones share it, and it serves any number of engines.
#[derive(Clone)]
pub struct World {
    rank: usize,
    size: usize,
    channel: Arc<Mutex<Channel>>,
    /// Engines that were dropped while the channel was busy.
    dropped: Arc<Mutex<Vec<usize>>>,
    clock: Clock,
}

impl World {
    /// Joins the ranks that `zeroshard launch` started, or with the `mpi` feature, `mpirun` or
    /// `srun`. Without a launcher, there is one rank.
    ///
    /// Every call in a process returns the same world.
    pub fn from_env() -> Result<Self> {
        static WORLD: Mutex<Option<World>> = Mutex::new(None);
        let mut world = lock(&WORLD);
        match &*world {
            Some(world) => Ok(world.clone()),
            None => {
                Ok(world.insert(Self::over_transport(connect_from_env(DEFAULT_TIMEOUT)?)).clone())
            }
        }
    }

    /// Runs `body` as `ranks` threads of this process, and returns their results by rank.
    ///
    /// Meant for tests. A panic on one rank is passed on once the others have ended.
    pub fn run_threads<T: Send>(ranks: usize, body: impl Fn(World) -> T + Sync) -> Result<Vec<T>> {
        let (key, body) = (Key::random()?, &body);
        let run =
            move |rank| Self::connect(Job { key, rank, size: ranks }, DEFAULT_TIMEOUT).map(body);
        std::thread::scope(|scope| {
            // With no ranks, one thread still starts, so that `connect` refuses the size.
            let threads: Vec<_> =
                (0..ranks.max(1)).map(|rank| scope.spawn(move || run(rank))).collect();
            let results = threads.into_iter().map(|thread| thread.join());
            results
                .map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect()
        })
    }

    #[doc(hidden)]
    pub fn connect(job: Job, timeout: Duration) -> Result<Self> {
        Ok(Self::over_transport(Box::new(Shm::connect(job, timeout)?)))
    }

    #[doc(hidden)]
    pub fn over_transport(transport: Box<dyn Transport>) -> Self {
        Self::over(transport.rank(), transport.size(), Box::new(HostLink::new(transport)))
    }

    #[doc(hidden)]
    pub fn over(rank: usize, size: usize, link: Box<dyn Link>) -> Self {
        let clock = Clock::default();
        let channel = Arc::new(Mutex::new(Channel::new(rank, link, clock.clone())));
        Self { rank, size, channel, dropped: Arc::default(), clock }
    }

    /// Where this rank's time goes.
    #[doc(hidden)]
    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    /// This rank, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Gives every rank's `values` to every rank, in rank order. Every rank must call it.
    pub fn all_gather(&self, values: &[f64]) -> Result<Vec<Vec<f64>>> {
        self.channel().together(None, "all_gather", &values.to_vec())
    }

    /// The mean of every rank's `value`, such as its loss. Every rank must call it.
    pub fn mean(&self, value: f64) -> Result<f64> {
        let values = self.channel().together(None, "mean", &value)?;
        Ok(values.into_iter().sum::<f64>() / self.size as f64)
    }

    /// Gives every rank's `text` to every rank, once all have made the call `name`.
    #[doc(hidden)]
    pub fn share_text(&self, name: &str, text: String) -> Result<Vec<String>> {
        self.channel().together(None, name, &text)
    }

    /// Tells the other ranks that this one gives up, unless it is in the middle of a call.
    #[doc(hidden)]
    pub fn abort(&self, message: &str) {
        if let Ok(mut channel) = self.channel.try_lock() {
            channel.link.abort(message);
        }
    }

    pub(crate) fn channel(&self) -> MutexGuard<'_, Channel> {
        let mut channel = lock(&self.channel);
        lock(&self.dropped).drain(..).for_each(|engine| channel.remove(engine));
        channel
    }

    /// Frees an engine's buffers. It never waits: a garbage collector may call it at any time.
    pub(crate) fn forget(&self, engine: usize) {
        match self.channel.try_lock() {
            Ok(mut channel) => channel.remove(engine),
            Err(_) => lock(&self.dropped).push(engine),
        }
    }
}

impl std::fmt::Debug for World {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "World(rank {} of {})", self.rank, self.size)
    }
}

/// Locks `mutex`, also after a panic on another thread, so that cleaning up never panics again.
#[doc(hidden)]
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
