//! How much more memory this process may take, by the word of the system and of its cgroups.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

/// Memory that several ranks may draw on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Limit {
    /// Equal on the ranks that share it.
    pub id: String,
    /// Completes "only so many bytes are".
    pub name: String,
    pub free: usize,
}

/// Equal on the ranks of one machine, also in different containers.
pub(crate) fn machine() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

/// The limits on this process, with `root` for the root folder. Only Linux tells of any.
pub(crate) fn host_limits(root: &Path) -> Vec<Limit> {
    let read = |path: &Path| std::fs::read_to_string(path).unwrap_or_default();
    let mut limits = Vec::new();
    if let Some(free) = field(&read(&root.join("proc/meminfo")), "MemAvailable:") {
        limits.push(Limit { id: machine(), name: "free".into(), free: free * 1024 });
    }
    for line in read(&root.join("proc/self/cgroup")).lines() {
        let (mount, most, used, prefix, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("", "max", "current", "", group),
            [_, "memory", group] => ("memory", "limit_in_bytes", "usage_in_bytes", "total_", group),
            _ => continue,
        };
        // A parent's limit binds too, and a container may see its own group at the top.
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let folder = root.join("sys/fs/cgroup").join(mount).join(group);
            let file = |name: &str| read(&folder.join(format!("memory.{name}")));
            let number = |name| file(name).trim().parse::<usize>().ok();
            let (Some(most), Some(used), Ok(place)) =
                (number(most), number(used), folder.metadata())
            else {
                continue;
            };
            // The group is charged for cached files, but gives them up when it must.
            let stat = file("stat");
            let cached = ["active_file", "inactive_file"]
                .map(|name| field(&stat, &format!("{prefix}{name}")).unwrap_or(0));
            limits.push(Limit {
                id: format!("{} {}", machine(), place.ino()),
                name: format!("left of the cgroup's limit of {}", super::plan::show_bytes(most)),
                free: most.saturating_sub(used.saturating_sub(cached.iter().sum())),
            });
        }
    }
    limits
}

/// The number after `name`, in lines of names and numbers.
fn field(text: &str, name: &str) -> Option<usize> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| {
        words.next().filter(|word| *word == name).and(words.next())?.parse().ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn free(files: &[(&str, &str)]) -> Vec<usize> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        host_limits(root.path()).iter().map(|limit| limit.free).collect()
    }

    #[test]
    fn a_parent_cgroup_binds_and_cached_files_are_free() {
        let files = [
            ("proc/meminfo", "MemTotal: 9 kB\nMemAvailable:  2 kB\n"),
            ("proc/self/cgroup", "0::/job/task\n"),
            ("sys/fs/cgroup/job/task/memory.max", "max\n"),
            ("sys/fs/cgroup/job/task/memory.current", "1\n"),
            ("sys/fs/cgroup/job/memory.max", "1000\n"),
            ("sys/fs/cgroup/job/memory.current", "700\n"),
            ("sys/fs/cgroup/job/memory.stat", "anon 1\ninactive_file 30\nactive_file 5\n"),
        ];
        assert_eq!(free(&files), [2048, 335]);
    }

    #[test]
    fn a_container_finds_its_old_style_cgroup_at_the_top() {
        let files = [
            ("proc/self/cgroup", "5:cpu:/\n4:memory:/docker/abc\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "1000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "400\n"),
            ("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 50\n"),
        ];
        assert_eq!(free(&files), [650]);
        assert!(free(&[]).is_empty());
    }
}
