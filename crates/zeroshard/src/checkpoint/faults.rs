//! Lets tests fail chosen file operations.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crate::sync::lock;

/// Which operations fail, and those so far.
type Plan = (Range<usize>, Vec<String>);

/// By the folder or file that they watch.
pub(crate) static PLANS: Mutex<BTreeMap<PathBuf, Plan>> = Mutex::new(BTreeMap::new());

/// Ends the name of a folder in which no file can be renamed.
pub(crate) const NO_RENAMES: &str = "-no-renames";

pub(super) fn next(action: &str, path: &Path) -> io::Result<()> {
    if action == "replace" && path.to_string_lossy().contains(NO_RENAMES) {
        return Err(io::ErrorKind::Unsupported.into());
    }
    for (folder, (failing, log)) in lock(&PLANS).iter_mut() {
        let Ok(path) = path.strip_prefix(folder) else { continue };
        log.push(format!("{action} {}", path.display()));
        if failing.contains(&(log.len() - 1)) {
            return Err(io::ErrorKind::StorageFull.into());
        }
    }
    Ok(())
}
