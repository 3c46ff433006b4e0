//! Two hosts as network namespaces, with one link between them and no route to anywhere else.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

pub const ADDRESSES: [&str; 2] = ["10.77.0.1", "10.77.0.2"];
pub const DEVICE: &str = "link0";
/// `mpirun` outlives its ranks until TCP gives up on a lost host, by default after 15 minutes.
/// The setting holds for one network namespace.
const HASTY_TCP: &str = "echo 5 > /proc/sys/net/ipv4/tcp_retries2";

/// Each host lives as long as a process that waits for its input to close, so it has no name to
/// leave behind.
pub struct Hosts {
    holders: Vec<Child>,
    folder: TempDir,
}

impl Hosts {
    /// The hosts, or `None` with a printed reason where they can't be made.
    pub fn or_skip() -> Option<Self> {
        // Not `eprintln`, which the test harness hides.
        let skip = |reason: &String| {
            let _ = writeln!(std::io::stderr(), "skipped, no network namespaces: {reason}");
        };
        Self::new().inspect_err(skip).ok()
    }

    fn new() -> Result<Self, String> {
        let mut hosts = Self { holders: Vec::new(), folder: tempfile::tempdir().unwrap() };
        for host in 0..2 {
            let hold = format!("hostname host{host} && {HASTY_TCP} && echo ready && exec cat");
            let mut unshare = Command::new("unshare");
            unshare.args(["--net", "--uts", "sh", "-c", &hold]);
            let holder = unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
            let mut holder = holder.map_err(|error| format!("can't run unshare: {error}"))?;
            let ready = BufReader::new(holder.stdout.take().unwrap()).lines().next();
            hosts.holders.push(holder);
            ready.ok_or("unshare or its setup was refused; these tests need root")?.unwrap();
        }
        let other = hosts.holders[1].id();
        hosts.ip(0, &format!("link add {DEVICE} type veth peer name {DEVICE} netns {other}"))?;
        for (host, address) in ADDRESSES.iter().enumerate() {
            hosts.ip(host, &format!("address add {address}/24 dev {DEVICE}"))?;
            hosts.ip(host, &format!("link set {DEVICE} up"))?;
            hosts.ip(host, "link set lo up")?;
        }
        Ok(hosts)
    }

    /// A command that runs `program` on `host`.
    pub fn command(&self, host: usize, program: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--net", "--uts", "--target", &self.holders[host].id().to_string(), program]);
        command
    }

    /// A program that stands in for `ssh` from host 0 to host 1.
    pub fn remote_shell(&self) -> PathBuf {
        let (path, target) = (self.folder.path().join("remote"), self.holders[1].id());
        let script =
            format!("#!/bin/sh\nshift\nexec nsenter --net --uts --target {target} sh -c \"$*\"\n");
        std::fs::write(&path, script).unwrap();
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o755)).unwrap();
        path
    }

    /// Drops all packets from now on, without telling either side.
    pub fn cut_link(&self) {
        self.ip(1, &format!("link set {DEVICE} down")).unwrap();
    }

    fn ip(&self, host: usize, args: &str) -> Result<(), String> {
        let output = self.command(host, "ip").args(args.split(' ')).output();
        match output.map_err(|error| format!("can't run nsenter: {error}"))? {
            output if output.status.success() => Ok(()),
            output => Err(format!("ip {args}: {}", String::from_utf8_lossy(&output.stderr))),
        }
    }
}

impl Drop for Hosts {
    /// Ends the processes on these hosts, such as MPI's daemon behind a cut link.
    fn drop(&mut self) {
        let network = |process: &str| std::fs::read_link(format!("/proc/{process}/ns/net")).ok();
        let ours = self.holders.iter().filter_map(|holder| network(&holder.id().to_string()));
        let ours: Vec<_> = ours.filter(|made| Some(made) != network("self").as_ref()).collect();
        for entry in std::fs::read_dir("/proc").into_iter().flatten().flatten() {
            let process = entry.file_name().to_string_lossy().into_owned();
            if network(&process).is_some_and(|network| ours.contains(&network)) {
                let kill = format!("kill -s KILL {process}");
                let _ = Command::new("sh").args(["-c", &kill]).stderr(Stdio::null()).status();
            }
        }
        self.holders.iter_mut().for_each(|holder| drop(holder.wait()));
    }
}
