//! The file operations of a save. Each one that changes the disk goes through `attempt`.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};

/// Ends the name of a file until all of it is on disk.
pub const PARTIAL: &str = ".partial";

fn attempt<T>(action: &str, path: &Path, run: impl FnOnce() -> io::Result<T>) -> Result<T> {
    #[cfg(test)]
    let run = || super::faults::next(action, path).and_then(|()| run());
    run().map_err(|error| {
        let remedy = match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => "free some space",
            ErrorKind::NotFound => "give every rank the same folder, on a shared file system",
            _ => "check the disk and the permissions, or choose another folder",
        };
        Error::Checkpoint(format!("could not {action} {}: {error}; {remedy}", path.display()))
    })
}

pub fn unreadable(path: &Path, error: io::Error) -> Error {
    match error.kind() {
        ErrorKind::NotFound => damaged(path, "is missing"),
        ErrorKind::UnexpectedEof => damaged(path, "is truncated"),
        _ => Error::Checkpoint(format!(
            "could not read {}: {error}; check the path and its permissions",
            path.display()
        )),
    }
}

pub fn damaged(path: &Path, how: impl std::fmt::Display) -> Error {
    Error::Checkpoint(format!(
        "{} {how}; restore it from a copy, or use another checkpoint",
        path.display()
    ))
}

/// Refuses a URL, which would become a local folder such as `s3:`. Python's paths drop one slash.
pub fn check_local(folder: &Path) -> Result<()> {
    let text = folder.to_string_lossy();
    let scheme = text.split_once(":/").map_or("", |(scheme, _)| scheme);
    if scheme.len() < 2 || !scheme.chars().all(|c| c.is_ascii_alphanumeric()) {
        return Ok(());
    }
    Err(Error::Usage(format!(
        "{text} is a URL, but checkpoints need a folder; mount it, or use a folder and copy that"
    )))
}

/// The length of a file. Anything else is refused, because reading a pipe or a device may not end.
pub fn file_len(path: &Path) -> Result<u64> {
    let metadata = fs::metadata(path).map_err(|error| unreadable(path, error))?;
    if metadata.is_file() { Ok(metadata.len()) } else { Err(damaged(path, "is not a file")) }
}

/// The names in a folder. Those that aren't Unicode can't be ours.
pub fn names(folder: &Path) -> io::Result<Vec<String>> {
    let names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().into_string().ok()));
    names.filter_map(io::Result::transpose).collect()
}

/// Whether `name`, joined to a folder, is directly in that folder.
pub fn is_plain_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..")
        && !name.contains(|c: char| c == '/' || c == '\\' || c.is_control())
}

/// Creates a folder and those above it, so that they survive a power cut.
pub fn create_folder(path: &Path) -> Result<()> {
    let parent = path.parent().filter(|parent| *parent != "").unwrap_or(Path::new("."));
    if !parent.is_dir() && parent != path {
        create_folder(parent)?;
    }
    attempt("create the folder", path, || fs::create_dir_all(path))?;
    sync_folder(parent)
}

pub fn sync_folder(path: &Path) -> Result<()> {
    use ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
    attempt("sync", path, || match File::open(path).and_then(|folder| folder.sync_all()) {
        // Some network file systems can't sync a folder, and one above ours may be unreadable.
        Err(error) if matches!(error.kind(), InvalidInput | Unsupported | PermissionDenied) => {
            Ok(())
        }
        result => result,
    })
}

pub fn remove_file(path: &Path) -> Result<()> {
    attempt("delete", path, || match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result,
    })
}

/// Removes a folder if nothing is in it.
pub fn remove_if_empty(path: &Path) {
    attempt("delete", path, || fs::remove_dir(path)).ok();
}

/// A file that gets its name only once all of it is on disk. If dropped before, it is deleted.
pub struct NewFile {
    file: BufWriter<File>,
    partial: PathBuf,
    /// The name that it still has to get.
    path: Option<PathBuf>,
}

impl NewFile {
    pub fn create(path: PathBuf) -> Result<Self> {
        let mut partial = path.clone();
        partial.as_mut_os_string().push(PARTIAL);
        remove_file(&partial)?;
        let file = attempt("create", &partial, || File::create_new(&partial))?;
        Ok(Self { file: BufWriter::with_capacity(1 << 16, file), partial, path: Some(path) })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        attempt("write", &self.partial, || self.file.write_all(bytes))
    }

    /// Syncs and renames the file. The name lasts once its folder is synced too.
    pub fn finish(mut self) -> Result<()> {
        attempt("write", &self.partial, || self.file.flush())?;
        attempt("sync", &self.partial, || self.file.get_ref().sync_all())?;
        if let Some(path) = &self.path {
            attempt("replace", path, || fs::rename(&self.partial, path))?;
        }
        self.path = None;
        Ok(())
    }
}

impl Drop for NewFile {
    fn drop(&mut self) {
        if self.path.is_some() {
            remove_file(&self.partial).ok();
        }
    }
}

pub fn write_file(path: PathBuf, bytes: &[u8]) -> Result<()> {
    let mut file = NewFile::create(path)?;
    file.write(bytes)?;
    file.finish()
}
