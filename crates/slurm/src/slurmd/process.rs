//! Finds slurmd among this machine's processes, by those files of /proc that need no privilege.

use std::fs;
use std::path::{Path, PathBuf};

use super::arguments::SlurmdArguments;

/// Debian's slurmd takes its file's real name when a reconfigure starts it again.
const NAMES: [&str; 2] = ["slurmd", "slurmd-wlm"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SlurmdProcess {
    /// Its folder in /proc.
    pub folder: PathBuf,
    /// Clock ticks from boot to its start. A later process with the same id has more.
    started: u64,
    pub arguments: SlurmdArguments,
}

impl SlurmdProcess {
    /// The slurmd of each node on this machine.
    pub fn all() -> Vec<SlurmdProcess> {
        SlurmdProcess::all_in(Path::new("/proc"))
    }

    /// The slurmd that was given this node's name, or else the one that was given none.
    pub fn of_node(node: &str) -> Option<SlurmdProcess> {
        choose(SlurmdProcess::all(), node)
    }

    pub fn is_running(&self) -> bool {
        SlurmdProcess::read(&self.folder).as_ref() == Some(self)
    }

    fn all_in(proc: &Path) -> Vec<SlurmdProcess> {
        let entries = fs::read_dir(proc).into_iter().flatten().flatten();
        let mut all = Vec::from_iter(entries.filter_map(|it| SlurmdProcess::read(&it.path())));
        // slurmd's forks look like it until they exec, but they are younger.
        all.sort_by_key(|process| (process.arguments.node.clone(), process.started));
        all.dedup_by(|younger, older| younger.arguments.node == older.arguments.node);
        all
    }

    fn read(folder: &Path) -> Option<SlurmdProcess> {
        // Any user can give a program this name.
        if !NAMES.contains(&read_text(folder, "comm")?.trim_end())
            || !is_roots(&read_text(folder, "status")?)
        {
            return None;
        }
        let cmdline = read_text(folder, "cmdline")?;
        let arguments = SlurmdArguments::parse(&cmdline);
        // A process that has died and is not yet reaped has no command line.
        if cmdline.is_empty() || arguments.only_prints {
            return None;
        }
        Some(SlurmdProcess {
            folder: folder.to_owned(),
            started: start_time(&read_text(folder, "stat")?)?,
            arguments,
        })
    }
}

/// A process's name and arguments may hold any bytes.
fn read_text(folder: &Path, name: &str) -> Option<String> {
    let bytes = fs::read(folder.join(name)).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

fn choose(all: Vec<SlurmdProcess>, node: &str) -> Option<SlurmdProcess> {
    let mut names = [Some(node), None].into_iter();
    let found = names.find_map(|name| all.iter().find(|it| it.arguments.node.as_deref() == name));
    found.cloned()
}

/// By the real user id, which a set-user-id program keeps from its caller.
fn is_roots(status: &str) -> bool {
    let mut lines = status.lines().map(str::split_whitespace);
    lines.any(|words| words.take(2).eq(["Uid:", "0"]))
}

/// The 22nd field of /proc/PID/stat. The second is the name, in parentheses.
fn start_time(stat: &str) -> Option<u64> {
    let (_, fields) = stat.rsplit_once(')')?;
    fields.split_whitespace().nth(19)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The process starts at the time of its id.
    fn start(proc: &Path, id: u32, uid: u32, line: &str) {
        let folder = proc.join(id.to_string());
        let name = line.split(' ').next().unwrap();
        fs::create_dir_all(&folder).unwrap();
        for (file, text) in [
            ("comm", format!("{name}\n")),
            ("status", format!("Name:\t{name}\nUid:\t{uid}\t0\t0\t0\n")),
            ("cmdline", line.replace(' ', "\0")),
            ("stat", format!("{id} ({name}) S {}{id} 0", "0 ".repeat(18))),
        ] {
            fs::write(folder.join(file), text).unwrap();
        }
    }

    #[test]
    fn each_node_has_its_own_slurmd_and_never_a_lookalike() {
        let proc = tempfile::tempdir().unwrap();
        let started = |node| choose(SlurmdProcess::all_in(proc.path()), node).map(|it| it.started);
        start(proc.path(), 1, 2001, "slurmd -N n1");
        start(proc.path(), 2, 0, "slurmd -G -N n1");
        start(proc.path(), 3, 0, "slurmdbd -N n1");
        start(proc.path(), 4, 0, "slurmd -N n2");
        assert_eq!(started("n1"), None);
        start(proc.path(), 5, 0, "slurmd -D");
        assert_eq!(started("n1"), Some(5));
        start(proc.path(), 6, 0, "slurmd-wlm -DN n1");
        start(proc.path(), 10, 0, "slurmd-wlm -DN n1");
        assert_eq!([started("n1"), started("n2")], [Some(6), Some(4)]);
    }

    #[test]
    fn a_new_process_with_the_same_id_is_another_slurmd() {
        let proc = tempfile::tempdir().unwrap();
        start(proc.path(), 7, 0, "slurmd");
        let found = SlurmdProcess::all_in(proc.path()).remove(0);
        assert!(found.is_running());
        fs::write(
            found.folder.join("stat"),
            format!("7 (slurmd) S {}", "9 ".repeat(20)),
        )
        .unwrap();
        assert!(!found.is_running());
    }
}
