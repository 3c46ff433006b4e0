//! Passes the checked job and its words from the parent to the ranks.
//!
//! They go through a file with no name, which the ranks inherit and map. So the input is read once,
//! all ranks share one copy of the tokens, and nothing is left behind however the run ends.
//! The file holds the tokens, the job as JSON, and the tokens' length in bytes.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, RawFd};

use anyhow::{Context, Result};
use memmap2::Mmap;
use rustix::io::{FdFlags, fcntl_setfd};

use super::job::Job;

/// The parent's side. It must outlive the start of the ranks.
pub struct Sent(File);

impl Sent {
    pub fn new(job: &Job, tokens: &[u32]) -> Result<Self> {
        let write = || -> Result<File> {
            let mut file = tempfile::tempfile()?;
            file.write_all(bytemuck::cast_slice(tokens))?;
            file.write_all(&serde_json::to_vec(job)?)?;
            file.write_all(&size_of_val(tokens).to_ne_bytes())?;
            fcntl_setfd(&file, FdFlags::empty())?;
            Ok(file)
        };
        let folder = std::env::temp_dir();
        write().map(Self).with_context(|| {
            format!("can't write to {}; set TMPDIR to a folder with room", folder.display())
        })
    }

    pub fn descriptor(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// A rank's side.
pub struct Received {
    pub job: Job,
    file: Mmap,
    token_bytes: usize,
}

impl Received {
    pub fn open(descriptor: u32) -> Result<Self> {
        let open = || -> Option<Self> {
            // SAFETY: the file has no name, and the parent writes nothing to it once ranks have started.
            let file = unsafe { Mmap::map(RawFd::try_from(descriptor).ok()?) }.ok()?;
            let (body, length) = file.split_last_chunk()?;
            let token_bytes = usize::from_ne_bytes(*length);
            let job = serde_json::from_slice(body.get(token_bytes..)?).ok()?;
            Some(Self { job, file, token_bytes })
        };
        open().context("this rank got no job from its parent; run `zeroshard train`")
    }

    pub fn tokens(&self) -> &[u32] {
        bytemuck::cast_slice(&self.file[..self.token_bytes])
    }
}
