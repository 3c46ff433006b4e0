//! Starts a program as the ranks of one job, and sees that they all end.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Write;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group, setsid};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::error::{Doing, Result};
use crate::job::{KEY_VARIABLE, Key, check_size, mpi_ranks};
use crate::patience::Patience;
use crate::presence::{self, Sign};

const POLL: Duration = Duration::from_millis(10);
/// After a rank fails, the others get this long to notice, and as long again after SIGTERM.
const GRACE: Duration = Duration::from_secs(3);
/// That time stands still for up to this long while a rank writes a rescue.
const LONGEST_RESCUE: Duration = Duration::from_secs(1800);
const RESTART_VARIABLE: &str = "TORCHELASTIC_RESTART_COUNT";
const THREAD_VARIABLES: [&str; 2] = ["OMP_NUM_THREADS", "RAYON_NUM_THREADS"];

/// Whether this process is a rank that [`launch`], `mpirun` or `srun` started.
pub fn is_rank() -> bool {
    std::env::var_os(KEY_VARIABLE).is_some() || mpi_ranks().is_some()
}

/// Runs `program` as `ranks` processes and returns the exit code of the first that fails, or 0.
///
/// The first signal is passed on, and ranks may take their time over it; a second kills them.
pub fn launch(ranks: usize, program: &OsStr, args: &[OsString]) -> Result<u8> {
    Launch { ranks, port: None, restarts: 0 }.run_program(program, args)
}

/// How often the launcher has started this job again.
pub fn restarts_so_far() -> u32 {
    std::env::var(RESTART_VARIABLE).ok().and_then(|count| count.parse().ok()).unwrap_or(0)
}

/// A job that [`launch`] can't describe.
pub struct Launch {
    /// How many processes to start.
    pub ranks: usize,
    /// Where they meet. The default is a free one.
    pub port: Option<u16>,
    /// How often all ranks start again after one has failed. A signal ends the job for good.
    pub restarts: u32,
}

impl Launch {
    /// As [`launch`].
    pub fn run_program(&self, program: &OsStr, args: &[OsString]) -> Result<u8> {
        self.run(|_| {
            let mut command = Command::new(program);
            command.args(args);
            command
        })
    }

    /// As [`launch`], with the command that `make` gives for each rank.
    pub fn run(&self, make: impl Fn(usize) -> Command) -> Result<u8> {
        check_size(self.ranks)?;
        let mut signals =
            Signals::new([SIGINT, SIGTERM, SIGHUP, SIGQUIT]).doing("handle signals")?;
        let mut attempt = 0;
        loop {
            let (code, interrupted) = self.start(attempt, &make)?.supervise(&mut signals)?;
            if code == 0 || interrupted || attempt == self.restarts || signals.pending().count() > 0
            {
                return Ok(code);
            }
            attempt += 1;
            let _ =
                writeln!(std::io::stderr(), "zeroshard: restart {attempt} of {}", self.restarts);
        }
    }

    fn start(&self, attempt: u32, make: impl Fn(usize) -> Command) -> Result<Ranks> {
        let (ranks, key, port) =
            (self.ranks, Key::random()?, self.port.map_or_else(free_port, Ok)?);
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let mut job = Ranks::new(key)?;
        for rank in 0..ranks {
            let mut command = make(rank);
            let starting = format!("start {}", command.get_program().display());
            command.env(KEY_VARIABLE, key.to_string());
            // The variables that torchrun sets, for torch.distributed.
            command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", port.to_string());
            command.envs(["RANK", "LOCAL_RANK"].map(|name| (name, rank.to_string())));
            command.envs(["WORLD_SIZE", "LOCAL_WORLD_SIZE"].map(|name| (name, ranks.to_string())));
            command.env(RESTART_VARIABLE, attempt.to_string());
            let unset =
                THREAD_VARIABLES.into_iter().filter(|name| std::env::var_os(name).is_none());
            command.envs(unset.map(|name| (name, (cores / ranks).max(1).to_string())));
            if rank > 0 {
                command.stdin(Stdio::null());
            }
            job.start(command).doing(&starting)?;
        }
        Ok(job)
    }
}

fn free_port() -> Result<u16> {
    let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|port| port.local_addr());
    Ok(address.doing("find a free port on loopback")?.port())
}

/// Starts `command` in a session of its own. It can then be signalled with all its descendants, and
/// the terminal's Ctrl-C reaches it only through the launcher, so exactly once.
fn spawn_session(command: &mut Command) -> std::io::Result<Child> {
    // SAFETY: `setsid` is one system call, which is safe between fork and exec.
    unsafe { command.pre_exec(|| Ok(setsid().map(drop)?)) }.spawn()
}

struct Ranks {
    key: Key,
    children: Vec<Child>,
    /// A shell that kills every rank's process group once its input closes. That happens however
    /// the launcher ends, even by SIGKILL.
    reaper: Child,
}

impl Ranks {
    fn new(key: Key) -> Result<Self> {
        let mut reaper = Command::new("/bin/sh");
        reaper.args(["-c", "read -r groups; kill -s KILL -- $groups"]);
        reaper.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Self {
            key,
            children: Vec::new(),
            reaper: spawn_session(&mut reaper).doing("start /bin/sh")?,
        })
    }

    /// The rank names its group to the reaper itself, before it execs. It holds the reaper's input
    /// open until then, so there is no moment at which killing the launcher would leave it behind.
    fn start(&mut self, mut command: Command) -> std::io::Result<()> {
        let reaper = self.reaper.stdin.as_ref().ok_or(std::io::ErrorKind::BrokenPipe)?;
        let mut reaper = File::from(reaper.as_fd().try_clone_to_owned()?);
        // SAFETY: formatting a number and writing it to a pipe neither allocate nor lock.
        unsafe { command.pre_exec(move || write!(reaper, "-{} ", std::process::id())) };
        self.children.push(spawn_session(&mut command)?);
        Ok(())
    }

    fn signal(&self, signal: Signal) {
        for child in &self.children {
            let _ = kill_process_group(Pid::from_child(child), signal);
        }
    }

    /// Returns the exit code, and whether a signal came.
    fn supervise(&mut self, signals: &mut Signals) -> Result<(u8, bool)> {
        let mut running: Vec<usize> = (0..self.children.len()).collect();
        let mut failure: Option<(ExitStatus, Patience)> = None;
        // Ranks that have yet to meet can tell by these that one will never come.
        let (mut signs, mut excused) = (Vec::new(), Duration::ZERO);
        let mut escalation =
            [(GRACE, Signal::TERM), (2 * GRACE, Signal::KILL)].into_iter().peekable();
        let mut interrupted = false;
        while !running.is_empty() {
            std::thread::sleep(POLL);
            for signal in signals.pending().filter_map(Signal::from_named_raw) {
                self.signal(if interrupted { Signal::KILL } else { signal });
                interrupted = true;
            }
            for rank in std::mem::take(&mut running) {
                let status = self.children[rank].try_wait().doing("wait for a rank")?;
                signs.extend(status.and_then(|_| Sign::show(&presence::ended(self.key, rank))));
                match status {
                    None => running.push(rank),
                    Some(status) if !status.success() && failure.is_none() => {
                        if !interrupted {
                            let _ = writeln!(
                                std::io::stderr(),
                                "zeroshard: rank {rank} failed ({status})"
                            );
                        }
                        failure = Some((status, Patience::default()));
                    }
                    Some(_) => {}
                }
            }
            let Some((_, patience)) = &mut failure else { continue };
            let waited = patience.waited()?;
            if running.iter().any(|&rank| Sign::is_shown(&presence::busy(self.key, rank))) {
                excused = waited.min(LONGEST_RESCUE);
            }
            if let Some((_, signal)) = escalation.next_if(|(after, _)| waited > excused + *after) {
                self.signal(signal);
            }
        }
        let code = |status: ExitStatus| status.code().or(status.signal().map(|n| 128 + n));
        Ok((failure.map_or(0, |(status, _)| code(status).unwrap_or(1) as u8), interrupted))
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        for child in self.children.iter_mut().chain([&mut self.reaper]) {
            let _ = child.wait();
        }
    }
}
