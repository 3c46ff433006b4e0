//! Where a rank's time goes. At any moment it is doing exactly one thing, so the parts add up.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::sync::lock;

/// What a rank is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// The model's own forward.
    Forward,
    /// The model's own backward.
    Backward,
    /// Assembling weights.
    Gather,
    /// Summing gradients.
    Reduce,
    /// The norm and the optimizer.
    Update,
    /// Waiting for other ranks, or for the network.
    Wait,
    /// The caller's own work, such as loading data.
    Other,
}

impl Activity {
    /// Every activity, in the order of their numbers.
    pub const ALL: [Self; 7] = {
        use Activity::*;
        [Forward, Backward, Gather, Reduce, Update, Wait, Other]
    };

    /// Its name in logs.
    pub fn name(self) -> &'static str {
        ["forward", "backward", "gather", "reduce", "update", "wait", "other"][self as usize]
    }
}

/// The time spent so far in each of [`Activity::ALL`].
pub(crate) type Totals = [Duration; Activity::ALL.len()];

/// One rank's clock. Clones share it.
#[derive(Clone)]
pub struct Clock(Arc<Mutex<State>>);

struct State {
    current: Activity,
    since: Instant,
    totals: Totals,
}

impl Default for Clock {
    fn default() -> Self {
        let (current, since) = (Activity::Other, Instant::now());
        Self(Arc::new(Mutex::new(State { current, since, totals: Totals::default() })))
    }
}

impl Clock {
    /// Starts `activity`, and returns the one that it ends.
    pub fn switch(&self, activity: Activity) -> Activity {
        let (state, now) = (&mut *lock(&self.0), Instant::now());
        state.totals[state.current as usize] += now - std::mem::replace(&mut state.since, now);
        std::mem::replace(&mut state.current, activity)
    }

    /// Interrupts the current activity until the result is dropped.
    pub(crate) fn during(&self, activity: Activity) -> Timer {
        Timer(self.clone(), self.switch(activity))
    }

    /// The totals up to the last switch.
    pub(crate) fn totals(&self) -> Totals {
        lock(&self.0).totals
    }
}

/// A clock, and the activity that it goes back to.
pub(crate) struct Timer(Clock, Activity);

impl Drop for Timer {
    fn drop(&mut self) {
        self.0.switch(self.1);
    }
}
