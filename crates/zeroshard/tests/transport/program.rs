//! Runs this test binary again as the ranks of a job, and reads what each has to say.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use tempfile::TempDir;
use zeroshard::frontend::FutureExt;
use zeroshard::{Result, World};

use crate::training::{Run, backward, forward};

pub const SCRIPT: &str = "ZEROSHARD_TEST_SCRIPT";
pub const FOLDER: &str = "ZEROSHARD_TEST_FOLDER";
const DEADLINE: Duration = Duration::from_secs(120);

/// The runs of the script `train`. Their largest bucket takes several rounds over MPI.
pub const RUNS: [Run; 4] = [
    Run { stage: 0, layout: "flat", large: 600_001, diverge: true },
    Run { stage: 1, layout: "whole", large: 1000, diverge: true },
    Run { stage: 2, layout: "tensor", large: 1000, diverge: false },
    Run { stage: 3, layout: "whole", large: 600_001, diverge: true },
];

#[test]
#[ignore = "the other tests start it as their ranks"]
fn rank() {
    let (Ok(script), Some(folder)) = (std::env::var(SCRIPT), std::env::var_os(FOLDER)) else {
        return;
    };
    let folder = PathBuf::from(folder);
    assert!(zeroshard::launch::is_rank());
    let world = World::from_env().unwrap();
    let result = play(&script, &world, &folder);
    let said = result.clone().unwrap_or_else(|error| error.to_string());
    write(&folder, &format!("said-{}", world.rank()), &said);
    std::process::exit(result.is_err().into());
}

fn play(script: &str, world: &World, folder: &Path) -> Result<String> {
    if script == "train" {
        let seen = RUNS.map(|run| run.train(world)).into_iter().collect::<Result<Vec<_>>>()?;
        return Ok(format!("{seen:?}"));
    }
    // Under the long timeout first, so that a busy machine can't fail the start.
    let mut engine = Run::SMALL.engine(world, true, 100)?;
    if matches!(script, "late" | "exit unnoticed" | "until cut off") {
        engine = Run::SMALL.engine(world, true, 4)?;
    }
    let start = Instant::now();
    for batch in 0.. {
        if batch == 2 {
            write(folder, &format!("pid-{}", world.rank()), &std::process::id().to_string());
            match (script, world.rank()) {
                ("panic" | "panic unnoticed", 1) => panic!("the script's own panic"),
                ("exit" | "exit unnoticed", 1) => return Ok("left early".into()),
                ("panic unnoticed" | "exit unnoticed", _) => std::thread::sleep(2 * DEADLINE),
                ("late", 1) => wait_for("rank 0 to give up", || folder.join("said-0").exists()),
                _ => {}
            }
        }
        forward(&engine, |_| true)?;
        backward(&mut engine, batch, |_| true)?;
        engine.step(false).block_on()?;
        assert!(start.elapsed() < DEADLINE, "nothing stopped the script");
    }
    unreachable!()
}

/// Writes a file that no reader sees half of.
fn write(folder: &Path, name: &str, text: &str) {
    let draft = folder.join(format!("{name}.draft"));
    std::fs::write(&draft, text).unwrap();
    std::fs::rename(draft, folder.join(name)).unwrap();
}

pub fn wait_for(what: &str, mut happened: impl FnMut() -> bool) {
    let start = Instant::now();
    while !happened() {
        assert!(start.elapsed() < DEADLINE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// The command line of one rank.
pub fn command_line() -> Vec<String> {
    let program = std::env::current_exe().unwrap().display().to_string();
    [&program, "--exact", "program::rank", "--ignored", "--nocapture"].map(String::from).into()
}

/// The processes of one job. What is still running when it is dropped is killed.
pub struct Job {
    script: &'static str,
    folder: TempDir,
    children: Vec<Child>,
}

impl Job {
    pub fn new(script: &'static str) -> Self {
        Self { script, folder: tempfile::tempdir().unwrap(), children: Vec::new() }
    }

    #[cfg(feature = "mpi")]
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn start(&mut self, command: &mut Command) {
        let log = self.folder.path().join("log");
        let log = std::fs::File::options().create(true).append(true).open(log).unwrap();
        command.env(SCRIPT, self.script).env(FOLDER, self.folder.path());
        command.env("RAYON_NUM_THREADS", "1").stdin(Stdio::null());
        let child = command.stdout(log.try_clone().unwrap()).stderr(log).spawn();
        self.children.push(child.unwrap_or_else(|error| panic!("{command:?}: {error}")));
    }

    /// Waits for the command that was started `index`-th.
    pub fn wait(&mut self, index: usize) -> ExitStatus {
        let child = &mut self.children[index];
        wait_for("a process to exit", || child.try_wait().unwrap().is_some());
        child.wait().unwrap()
    }

    /// Waits until `rank` is in mid-run, and returns its process.
    pub fn running(&self, rank: usize) -> String {
        self.read(&format!("pid-{rank}"))
    }

    /// Waits for `rank`'s result or error.
    pub fn said(&self, rank: usize) -> String {
        self.read(&format!("said-{rank}"))
    }

    /// All that the commands have printed.
    pub fn log(&self) -> String {
        self.read("log")
    }

    pub fn kill(&self, rank: usize) {
        let kill = format!("kill -s KILL {}", self.running(rank));
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    fn read(&self, name: &str) -> String {
        let path = self.folder.path().join(name);
        wait_for(name, || path.exists());
        std::fs::read_to_string(path).unwrap()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        for child in &mut self.children {
            let _ = child.kill();
            let _ = child.wait();
        }
        if std::thread::panicking() {
            eprintln!("{}", self.log());
        }
    }
}

#[track_caller]
pub fn assert_says(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}
