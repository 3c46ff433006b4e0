//! A bar on a terminal for a long read or write of a checkpoint.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use zeroshard::checkpoint::Progress;

/// A task that ends sooner shows nothing.
const DELAY: Duration = Duration::from_millis(300);

/// Runs `task` with a bar that is gone afterwards.
pub fn with_bar<T>(label: &'static str, task: impl FnOnce(Progress) -> T) -> T {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {percent:>3}%  {eta:>3} left");
    let bar = ProgressBar::hidden().with_style(style.expect("the template is valid"));
    let (shown, once) = (bar.clone().with_message(label), std::sync::Once::new());
    let result = task(Progress::new(move |done, total| {
        if shown.elapsed() >= DELAY {
            once.call_once(|| {
                shown.set_length(total);
                shown.set_draw_target(ProgressDrawTarget::stderr());
            });
        }
        shown.set_position(done);
    }));
    bar.finish_and_clear();
    result
}
