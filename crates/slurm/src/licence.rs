//! The licence for which jobs wait, and what Slurm must have for it.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use libpower::units::Watts;

/// What a site's job_submit.lua loads.
pub const LUA_MODULE: &str = include_str!("../lua/gpupower.lua");

/// gpupowerd takes every reservation whose name starts so for its own.
pub const RESERVATION_PREFIX: &str = "gpupower-watts-";
/// The reservation for the first job in line. It holds that job back too, until it is deleted.
pub const FIRST_IN_LINE: &str = "gpupower-watts-next";

/// Where gpupowerd writes the table that the module reads.
pub fn table_path(state_dir: &Path) -> PathBuf {
    state_dir.join("queue.lua")
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    let items = list.split([',', ';']);
    items.filter(|item| !["", "(null)"].contains(item))
}

fn count_of(item: &str, licence: &str) -> Option<Watts> {
    let (name, count) = item.split_once(':').unwrap_or((item, "1"));
    if name != licence {
        return None;
    }
    count.parse().ok().map(Watts)
}

/// How many of a licence a list such as `matlab,gpu_watts:600` has.
pub fn count_in(list: &str, licence: &str) -> Watts {
    items(list).filter_map(|it| count_of(it, licence)).sum()
}

/// The list with this many of a licence, and the others as they are.
pub fn with_count(list: &str, licence: &str, watts: Watts) -> String {
    let ours = format!("{licence}:{}", watts.0);
    let mut kept = Vec::from_iter(items(list).filter(|it| count_of(it, licence).is_none()));
    if watts > Watts(0) {
        kept.push(&ours);
    }
    kept.join(",")
}

/// A word that one of slurm.conf's lists needs.
pub struct NeededWord {
    pub key: &'static str,
    pub word: &'static str,
    /// What happens without it.
    pub loss: &'static str,
}

pub const LUA_PLUGIN: NeededWord = NeededWord {
    key: "JobSubmitPlugins",
    word: "lua",
    loss: "no job waits for power",
};
pub const BACKFILL: NeededWord = NeededWord {
    key: "SchedulerParameters",
    word: "bf_licenses",
    loss: "small jobs can keep a large one waiting for ever",
};

impl NeededWord {
    pub fn is_in(&self, list: &str) -> bool {
        let mut words = list.split(',').filter_map(|word| word.rsplit('/').next());
        words.any(|word| word.trim().eq_ignore_ascii_case(self.word))
    }
}

/// Without a text, there is no table. slurmctld may read it at any moment, and runs as another user.
pub fn put_table(path: &Path, text: Option<&str>) -> io::Result<()> {
    let Some(text) = text else {
        return if path.exists() {
            fs::remove_file(path)
        } else {
            Ok(())
        };
    };
    if fs::read(path).is_ok_and(|old| old == text.as_bytes()) {
        return Ok(());
    }
    let draft = path.with_extension("new");
    fs::write(&draft, text)?;
    fs::set_permissions(&draft, Permissions::from_mode(0o644))?;
    fs::rename(&draft, path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_licences_are_left_as_they_are() {
        let list = "matlab;watts:600,watts_b:2";
        assert_eq!(count_in(list, "watts"), Watts(600));
        assert_eq!(
            with_count(list, "watts", Watts(9)),
            "matlab,watts_b:2,watts:9"
        );
        assert_eq!(with_count("watts", "watts", Watts(0)), "");
        assert_eq!(with_count("(null)", "watts", Watts(9)), "watts:9");
    }
}
