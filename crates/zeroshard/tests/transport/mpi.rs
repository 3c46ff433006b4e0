//! Ranks that Open MPI's `mpirun` starts, on one host and on two.

use std::process::Command;

use crate::hosts::{ADDRESSES, DEVICE, Hosts};
use crate::program::{FOLDER, Job, RUNS, SCRIPT, assert_says, command_line, wait_for};
use crate::training::over_shared_memory;

/// Starts `script` with `mpirun`, a command that has its hosts and transports.
fn start(script: &'static str, ranks: usize, mpirun: &mut Command) -> Job {
    mpirun.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]);
    mpirun.args(["--mca", "pml", "ob1", "-x", SCRIPT, "-x", FOLDER, "-n", &ranks.to_string()]);
    let mut job = Job::new(script);
    let session = job.folder().to_owned();
    job.start(mpirun.args(["--mca", "orte_tmpdir_base"]).arg(session).args(command_line()));
    job
}

fn on_one_host(script: &'static str, ranks: usize) -> Job {
    let local = ["--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"];
    start(script, ranks, Command::new("mpirun").args(local))
}

fn on_two_hosts(script: &'static str, hosts: &Hosts) -> Job {
    let mut mpirun = hosts.command(0, "mpirun");
    mpirun.args(["--host", &ADDRESSES.join(","), "--mca", "btl", "self,tcp"]);
    mpirun.args(["--mca", "btl_tcp_if_include", DEVICE, "--mca", "oob_tcp_if_include", DEVICE]);
    start(script, 2, mpirun.args(["--mca", "plm_rsh_agent"]).arg(hosts.remote_shell()))
}

/// `mpirun` succeeds only if every rank has finalised MPI.
fn assert_equals_shared_memory(mut job: Job, ranks: usize) {
    assert!(job.wait(0).success());
    let expected = RUNS.map(|run| over_shared_memory(ranks, run));
    for rank in 0..ranks {
        assert_eq!(job.said(rank), format!("{:?}", expected.each_ref().map(|run| &run[rank])));
    }
}

fn assert_all_end(job: &mut Job, ranks: usize) {
    for rank in 0..ranks {
        let status = format!("/proc/{}/status", job.running(rank));
        let runs = || std::fs::read_to_string(&status).is_ok_and(|text| !text.contains("zombie"));
        wait_for("a rank to exit", || !runs());
    }
    assert!(!job.wait(0).success());
}

#[test]
fn one_host_equals_shared_memory() {
    for ranks in [1, 3] {
        assert_equals_shared_memory(on_one_host("train", ranks), ranks);
    }
}

#[test]
fn a_rank_that_panics_or_exits_early_is_named() {
    for script in ["panic", "exit"] {
        let mut job = on_one_host(script, 3);
        assert_all_end(&mut job, 3);
        assert_says(&job.said(0), "rank 1 exited");
        assert_says(&job.said(2), "rank 1 exited");
    }
}

#[test]
fn a_panic_ends_ranks_that_are_busy_elsewhere() {
    let mut job = on_one_host("panic unnoticed", 2);
    assert_all_end(&mut job, 2);
    assert_eq!(job.log().matches("the script's own panic").count(), 1);
}

#[test]
fn a_rank_that_has_finished_waits_only_until_the_timeout() {
    let mut job = on_one_host("exit unnoticed", 2);
    assert_all_end(&mut job, 2);
    assert_says(&job.log(), "rank 0 did not arrive within 4 s while rank 1 was exiting");
}

#[test]
fn a_killed_rank_ends_the_job() {
    let mut job = on_one_host("until killed", 2);
    job.running(0);
    job.kill(1);
    assert_all_end(&mut job, 2);
    assert_says(&job.log(), "rank 1");
}

#[test]
fn a_late_rank_is_named_and_learns_why_the_others_gave_up() {
    let mut job = on_one_host("late", 3);
    assert_all_end(&mut job, 3);
    for rank in 0..3 {
        assert_says(&job.said(rank), "rank 1 did not arrive within 4 s");
    }
}

#[test]
fn two_hosts_equal_shared_memory() {
    let Some(hosts) = Hosts::or_skip() else { return };
    assert_equals_shared_memory(on_two_hosts("train", &hosts), 2);
}

#[test]
fn a_cut_link_is_an_error_on_both_hosts() {
    let Some(hosts) = Hosts::or_skip() else { return };
    let mut job = on_two_hosts("until cut off", &hosts);
    (0..2).for_each(|rank| drop(job.running(rank)));
    hosts.cut_link();
    assert_says(&job.said(0), "rank 1 did not arrive within 4 s");
    assert_says(&job.said(1), "rank 0 did not arrive within 4 s");
    assert_all_end(&mut job, 2);
}
