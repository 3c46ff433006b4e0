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
            ErrorKind::Unsupported => {
                "this file system can't hold checkpoints, as some mounted buckets can't; save to a \
                 disk, and copy from there"
            }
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

/// Deletes a file, and returns whether it was this call that did so.
pub fn take_file(path: &Path) -> bool {
    attempt("delete", path, || fs::remove_file(path)).is_ok()
}

/// Creates an empty file, unless there is one. Returns whether it did.
pub fn create_if_absent(path: &Path) -> Result<bool> {
    attempt("create", path, || match File::create_new(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
        result => result.map(|_| true),
    })
}

pub fn rename(from: &Path, to: &Path) -> Result<()> {
    attempt("replace", to, || fs::rename(from, to))
}

/// Removes a folder if nothing is in it.
pub fn remove_if_empty(path: &Path) {
    attempt("delete", path, || fs::remove_dir(path)).ok();
}

/// A file that gets its name only once all of it is on disk. If dropped before, it is deleted.
pub struct NewFile {
    file: BufWriter<File>,
    unnamed: Unnamed,
}

/// The same once it is closed. A mounted bucket uploads it only then.
pub struct Unnamed {
    partial: PathBuf,
    /// The name that it still has to get.
    path: Option<PathBuf>,
}

impl NewFile {
    pub fn create(path: PathBuf) -> Result<Self> {
        let mut partial = path.clone();
        partial.as_mut_os_string().push(PARTIAL);
        Self::create_as(partial, path)
    }

    pub fn create_as(partial: PathBuf, path: PathBuf) -> Result<Self> {
        remove_file(&partial)?;
        Ok(Self::of(attempt("create", &partial, || File::create_new(&partial))?, partial, path))
    }

    /// Fills the empty file `partial`, which must exist.
    pub fn open(partial: PathBuf, path: PathBuf) -> Result<Self> {
        let open = || File::options().write(true).truncate(true).open(&partial);
        Ok(Self::of(attempt("open", &partial, open)?, partial, path))
    }

    fn of(file: File, partial: PathBuf, path: PathBuf) -> Self {
        let unnamed = Unnamed { partial, path: Some(path) };
        Self { file: BufWriter::with_capacity(1 << 16, file), unnamed }
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        attempt("write", &self.unnamed.partial, || self.file.write_all(bytes))
    }

    /// Writes the `last` bytes, and syncs the file.
    pub fn close(mut self, last: &[u8]) -> Result<Unnamed> {
        let (file, partial) = (&mut self.file, &self.unnamed.partial);
        attempt("write", partial, || file.write_all(last).and_then(|()| file.flush()))?;
        attempt("sync", partial, || file.get_ref().sync_all())?;
        Ok(self.unnamed)
    }

    /// Syncs and renames the file.
    pub fn finish(self) -> Result<()> {
        self.close(&[])?.name()
    }
}

impl Unnamed {
    /// Renames the file. The name lasts once its folder is synced too.
    pub fn name(mut self) -> Result<()> {
        self.path.iter().try_for_each(|path| rename(&self.partial, path))?;
        self.path = None;
        Ok(())
    }
}

impl Drop for Unnamed {
    fn drop(&mut self) {
        if self.path.is_some() {
            remove_file(&self.partial).ok();
        }
    }
}

pub fn write_file(path: PathBuf, bytes: &[u8]) -> Result<()> {
    NewFile::create(path)?.close(bytes)?.name()
}
