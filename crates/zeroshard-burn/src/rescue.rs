//! When a Burn engine rescues: on an error that ends the job, a panic, or SIGTERM.

use std::io::Write;
use std::sync::{Arc, Mutex, Weak};

use signal_hook::consts::SIGTERM;
use signal_hook::iterator::Signals;
use zeroshard::checkpoint::Extras;
use zeroshard::frontend::{FutureExt, lock};
use zeroshard::{Error, Result};

use crate::weights::Shared;

/// The engines that have a rescue, once the thread for SIGTERM runs.
static WATCHED: Mutex<Option<Vec<Weak<Shared>>>> = Mutex::new(None);

impl Shared {
    /// Rescues if `outcome` ends the job, and adds to the error what came of that.
    pub fn or_rescue<T>(&self, mut outcome: Result<T>) -> Result<T> {
        let has_failed = || lock(&self.core).world().has_failed();
        let is_final =
            matches!(outcome, Err(Error::NonFinite(_))) || outcome.is_err() && has_failed();
        if let (true, Err(Error::Ranks(text) | Error::NonFinite(text))) = (is_final, &mut outcome) {
            text.extend(self.rescue(None).map(|rescued| format!("; {rescued}")));
        }
        outcome
    }

    /// If this rank is the `cause`, it first tells the others.
    fn rescue(&self, cause: Option<&str>) -> Option<String> {
        let mut core = lock(&self.core);
        if let Some(cause) = cause.filter(|_| core.has_rescue()) {
            core.world().abort(&format!("rank {} {cause}", core.world().rank()));
        }
        core.rescue(Extras::default()).block_on()
    }

    /// No error is left to carry the outcome.
    fn rescue_and_print(&self, cause: Option<&str>) {
        if let Some(rescued) = self.rescue(cause) {
            let _ = std::io::stderr().write_all(format!("zeroshard: {rescued}\n").as_bytes());
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let has_failed = lock(&self.core).world().has_failed();
        if std::thread::panicking() || has_failed {
            self.rescue_and_print((!has_failed).then_some("panicked"));
        }
    }
}

/// Makes SIGTERM rescue the engine, if it has a rescue, before it ends the process.
pub(crate) fn on_sigterm(shared: &Arc<Shared>) -> Result<()> {
    if !lock(&shared.core).has_rescue() {
        return Ok(());
    }
    let mut watched = lock(&WATCHED);
    if watched.is_none() {
        let start = |mut signals: Signals| {
            let thread = std::thread::Builder::new().name("zeroshard-rescue".into());
            thread.spawn(move || signals.forever().for_each(terminate))
        };
        Signals::new([SIGTERM]).and_then(start).map_err(|error| {
            Error::System(format!(
                "could not watch for SIGTERM: {error}; turn zeroshard.rescue off"
            ))
        })?;
    }
    let watched = watched.get_or_insert_default();
    watched.retain(|engine| engine.strong_count() > 0);
    watched.push(Arc::downgrade(shared));
    Ok(())
}

fn terminate(signal: i32) {
    let engines: Vec<_> = lock(&WATCHED).iter().flatten().filter_map(Weak::upgrade).collect();
    let _no_more_steps: Vec<_> = engines.iter().map(|engine| lock(&engine.stepping)).collect();
    engines.iter().for_each(|engine| engine.rescue_and_print(Some("got SIGTERM")));
    let _ = signal_hook::low_level::emulate_default_handler(signal);
}
