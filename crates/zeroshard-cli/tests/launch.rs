//! `zeroshard launch`, run as a user runs it, with shell scripts as ranks.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, ChildStdout, Command, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process};

fn zeroshard(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_zeroshard"));
    command.args(args).env_remove("OMP_NUM_THREADS").env_remove("RAYON_NUM_THREADS");
    command
}

fn launch(ranks: usize, script: &str) -> Command {
    zeroshard(&["launch", "--ranks", &ranks.to_string(), "--", "sh", "-c", script])
}

fn sorted_lines(bytes: &[u8]) -> Vec<&str> {
    let mut lines: Vec<_> = std::str::from_utf8(bytes).unwrap().lines().collect();
    lines.sort_unstable();
    lines
}

/// Starts two ranks and waits for a line from each. Every process of the job inherits the returned
/// pipe, so it ends only once they all have.
fn start(script: &str) -> (Child, BufReader<ChildStdout>) {
    let mut launcher =
        launch(2, script).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut output = BufReader::new(launcher.stdout.take().unwrap());
    assert_eq!(output.by_ref().lines().take(2).count(), 2);
    (launcher, output)
}

fn rest(mut output: impl Read) -> String {
    let mut text = String::new();
    output.read_to_string(&mut text).unwrap();
    text
}

#[test]
fn ranks_get_their_numbers_and_a_share_of_the_cores() {
    let cores = std::thread::available_parallelism().unwrap().get();
    for ranks in [1, 2, 3] {
        let script = "echo $RANK $LOCAL_RANK $WORLD_SIZE $OMP_NUM_THREADS $RAYON_NUM_THREADS";
        let output = launch(ranks, script).output().unwrap();
        let threads = (cores / ranks).max(1);
        let expected: Vec<_> =
            (0..ranks).map(|rank| format!("{rank} {rank} {ranks} {threads} {threads}")).collect();
        assert_eq!(sorted_lines(&output.stdout), expected);
        assert!(output.status.success() && output.stderr.is_empty());
    }
}

#[test]
fn a_thread_count_that_the_user_set_is_kept() {
    let output = launch(2, "echo $OMP_NUM_THREADS").env("OMP_NUM_THREADS", "77").output().unwrap();
    assert_eq!(sorted_lines(&output.stdout), ["77", "77"]);
}

#[test]
fn the_programs_own_flags_are_passed_on() {
    let output = zeroshard(&["launch", "--ranks", "1", "echo", "--ranks", "a  b", "--help"])
        .output()
        .unwrap();
    assert_eq!(sorted_lines(&output.stdout), ["--ranks a  b --help"]);
}

#[test]
fn a_failing_rank_stops_the_others_and_gives_the_exit_code() {
    let output = launch(3, "[ $RANK = 1 ] && exit 7; sleep 100; echo survived").output().unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(7), &b""[..]));
    assert!(matches!(sorted_lines(&output.stderr)[..], [line] if line.contains("rank 1")));
}

#[test]
fn a_killed_rank_gives_128_plus_the_signal() {
    assert_eq!(launch(1, "kill -s KILL $$").output().unwrap().status.code(), Some(137));
}

#[test]
fn an_interrupt_reaches_every_rank() {
    let (mut launcher, output) =
        start("trap 'echo interrupted; exit 130' INT; echo up; sleep 100 & wait");
    kill_process(Pid::from_child(&launcher), Signal::INT).unwrap();
    assert_eq!(rest(output), "interrupted\ninterrupted\n");
    assert_eq!(launcher.wait().unwrap().code(), Some(130));
}

#[test]
fn killing_the_launcher_leaves_no_rank_and_no_child_of_one() {
    let (mut launcher, output) =
        start("(sleep 100; echo child survived) & echo up; wait; echo rank survived");
    launcher.kill().unwrap();
    launcher.wait().unwrap();
    assert_eq!(rest(output), "");
}

#[test]
fn mistakes_get_one_line() {
    for (args, cause) in [
        (&["launch", "--ranks", "0", "--", "true"][..], "ranks must be from 1"),
        (&["launch", "--ranks", "100000", "--", "true"], "ranks must be from 1"),
        (&["launch", "--ranks", "-1", "--", "true"], "--ranks"),
        (&["launch", "--ranks", "2", "--", "./no-such-program"], "no-such-program"),
        (&["launch", "--ranks", "2"], "PROGRAM"),
        (&["launch", "--", "true"], "--ranks"),
        (&["lanch"], "launch"),
    ] {
        let Output { status, stderr, .. } = zeroshard(args).output().unwrap();
        let lines = sorted_lines(&stderr);
        assert!(
            !status.success() && matches!(lines[..], [line] if line.contains(cause)),
            "{args:?}: {lines:?}"
        );
    }
}
