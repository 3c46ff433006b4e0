//! The ranks of a job as one of them sees it, and the driver of that rank's schedule.
//!
//! May import: `executor`, `monitor`, `schedule`.

mod driver;
mod together;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use pollster::block_on;
use zeroshard_comm::{Job, Key, Shm, Transport, connect_from_env};

pub(crate) use self::driver::Driver;
pub use self::together::Together;
use crate::error::{Error, Result};
use crate::executor::{Mailbox, SharedTransport};
use crate::monitor::Clock;
use crate::sync::lock;

/// How long ranks wait for each other until an engine's config says otherwise.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// This rank's connection to the others. Clones share it, and it serves any number of engines.
#[derive(Clone)]
pub struct World {
    pub(crate) facts: Facts,
    /// This lock may be held while a call waits for the front end.
    driver: Arc<async_lock::Mutex<Driver>>,
    /// Engines that were dropped, but whose buffers could not be freed yet.
    dropped: Arc<Mutex<Vec<usize>>>,
}

/// What can be asked of a world while it is busy.
#[derive(Clone)]
pub(crate) struct Facts {
    rank: usize,
    size: usize,
    /// The transport's name in the config.
    pub transport: &'static str,
    pub shares_memory: bool,
    pub mailbox: Mailbox,
    pub clock: Clock,
}

impl World {
    /// Joins the ranks that `zeroshard launch` started, or with the `mpi` feature, `mpirun` or
    /// `srun`. Without a launcher, there is one rank.
    ///
    /// Every call in a process returns the same world, until that has failed. Ranks on one machine
    /// that all call it again then get a new one.
    pub fn from_env() -> Result<Self> {
        static WORLD: Mutex<Option<World>> = Mutex::new(None);
        let mut world = lock(&WORLD);
        match &*world {
            Some(world) if !(world.facts.shares_memory && world.has_failed()) => Ok(world.clone()),
            _ => Ok(world.insert(Self::over_transport(connect_from_env(DEFAULT_TIMEOUT)?)).clone()),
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
        let (rank, size) = (transport.rank(), transport.size());
        let name = if transport.shares_memory() { "shm" } else { "mpi" };
        Self::new((rank, size), name, Some(Arc::new(Mutex::new(transport))), DEFAULT_TIMEOUT)
    }

    /// A world whose bytes the front end moves, as its [mailbox](Self::mailbox) asks.
    #[doc(hidden)]
    pub fn over_torch(rank: usize, size: usize, timeout: Duration) -> Self {
        Self::new((rank, size), "torch", None, timeout)
    }

    fn new(
        (rank, size): (usize, usize),
        name: &'static str,
        transport: Option<SharedTransport>,
        timeout: Duration,
    ) -> Self {
        let (mailbox, clock) = Default::default();
        let facts =
            Facts { rank, size, transport: name, shares_memory: name == "shm", mailbox, clock };
        let driver = Arc::new(Driver::new(&facts, transport, timeout).into());
        Self { facts, driver, dropped: Arc::default() }
    }

    /// Whether the front end moves the bytes.
    #[doc(hidden)]
    pub fn is_over_torch(&self) -> bool {
        self.facts.transport == "torch"
    }

    /// Where this rank's time goes.
    #[doc(hidden)]
    pub fn clock(&self) -> &Clock {
        &self.facts.clock
    }

    /// What the engines ask of the front end.
    #[doc(hidden)]
    pub fn mailbox(&self) -> &Mailbox {
        &self.facts.mailbox
    }

    /// This rank, from 0.
    pub fn rank(&self) -> usize {
        self.facts.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.facts.size
    }

    /// Gives every rank's `values` to every rank, in rank order. Every rank must call it.
    pub fn all_gather(&self, values: &[f64]) -> Result<Vec<Vec<f64>>> {
        block_on(self.together("all_gather").share(&values.to_vec()))
    }

    /// The mean of every rank's `value`, such as its loss. Every rank must call it.
    pub fn mean(&self, value: f64) -> Result<f64> {
        let values = block_on(self.together("mean").share(&value))?;
        Ok(values.into_iter().sum::<f64>() / self.size() as f64)
    }

    /// The call named `call`, which every rank must make.
    #[doc(hidden)]
    pub fn together<'a>(&'a self, call: &'a str) -> Together<'a> {
        Together { world: self, engine: None, call }
    }

    /// Serves the other ranks until all have come to a collective of the user's own, in which this
    /// one would serve nobody. It leaves failures for that collective, or a later call, to report.
    #[doc(hidden)]
    pub async fn serve_before_collective(&self, timeout: Duration) {
        let mut driver = self.driver();
        // All ranks follow a script or none does, and a round would end it.
        if driver.schedule.following().is_some() {
            return;
        }
        let usual = driver.timeout;
        driver.set_timeout(timeout.max(usual));
        // Where the calls didn't match, the other ranks have an error, and may yet come here.
        while !driver.is_broken() && driver.meet(None, "a collective", &()).await.is_err() {}
        driver.set_timeout(usual);
    }

    /// Tells the other ranks that this one gives up, unless it is in the middle of a call.
    #[doc(hidden)]
    pub fn abort(&self, message: &str) {
        if let Some(mut driver) = self.driver.try_lock() {
            driver.abort(message);
        }
    }

    /// Whether the ranks can't go on together, as far as this one can tell without waiting.
    #[doc(hidden)]
    pub fn has_failed(&self) -> bool {
        self.driver.try_lock().is_some_and(|driver| driver.has_failed())
    }

    /// The front end could not carry out a request. Returns the error for its user.
    #[doc(hidden)]
    pub fn fail(&self, cause: zeroshard_comm::Error) -> Error {
        self.driver().guard::<()>(Err(cause)).expect_err("a failure stays one")
    }

    /// The engine whose script this rank must still run out, even if it has been dropped.
    #[doc(hidden)]
    pub fn following(&self) -> Option<usize> {
        self.driver.lock_blocking().schedule.following()
    }

    pub(crate) fn driver(&self) -> async_lock::MutexGuard<'_, Driver> {
        let mut driver = self.driver.lock_blocking();
        self.free_dropped(&mut driver);
        driver
    }

    pub(crate) fn try_driver(&self) -> Option<async_lock::MutexGuard<'_, Driver>> {
        self.driver.try_lock()
    }

    /// Frees an engine's buffers. It never waits: a garbage collector may call it at any time.
    pub(crate) fn forget(&self, engine: usize) {
        lock(&self.dropped).push(engine);
        if let Some(mut driver) = self.driver.try_lock() {
            self.free_dropped(&mut driver);
        }
    }

    fn free_dropped(&self, driver: &mut Driver) {
        let following = driver.schedule.following();
        for engine in lock(&self.dropped).extract_if(.., |engine| Some(*engine) != following) {
            driver.schedule.remove(engine);
            driver.executors.remove(&engine);
        }
    }
}

impl std::fmt::Debug for World {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "World(rank {} of {})", self.rank(), self.size())
    }
}
