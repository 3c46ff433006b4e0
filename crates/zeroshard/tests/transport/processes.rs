//! Ranks as processes over shared memory. No launcher watches them, so they must notice alone.

use std::process::Command;

use zeroshard::frontend::comm::Key;

use crate::program::{Job, assert_says, command_line};

fn rank_command() -> Command {
    let line = command_line();
    let mut command = Command::new(&line[0]);
    command.args(&line[1..]);
    command
}

fn start(script: &'static str, ranks: usize) -> Job {
    let (mut job, key) = (Job::new(script), Key::random().unwrap().to_string());
    for rank in 0..ranks {
        let place = [("RANK", rank), ("WORLD_SIZE", ranks)].map(|(name, n)| (name, n.to_string()));
        job.start(rank_command().env("ZEROSHARD_JOB", &key).envs(place));
    }
    job
}

fn assert_others_fail(job: &mut Job, message: &str) {
    for rank in [0, 2] {
        assert_eq!(job.wait(rank).code(), Some(1));
        assert_says(&job.said(rank), message);
    }
}

#[test]
fn a_killed_rank_is_named() {
    let mut job = start("until killed", 3);
    job.kill(1);
    assert_others_fail(&mut job, "rank 1 exited");
}

#[test]
fn a_rank_that_panics_or_exits_early_is_named() {
    for script in ["panic", "exit"] {
        assert_others_fail(&mut start(script, 3), "rank 1 exited");
    }
}

#[cfg(not(feature = "mpi"))]
#[test]
fn without_the_feature_mpirun_is_told_how_to_get_it() {
    for variable in ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"] {
        let mut job = Job::new("train");
        job.start(rank_command().env(variable, "2"));
        assert!(!job.wait(0).success());
        assert_says(&job.log(), "build it with `--features mpi`");
    }
}
