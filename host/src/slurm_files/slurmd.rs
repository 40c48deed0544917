//! Facts about the slurmd that started this process, which no configuration file holds.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use libpower::gres::{SlurmVersion, Slurmd};

/// A site may wrap its Prolog in scripts.
const MAX_ANCESTORS: usize = 8;

pub struct ParentSlurmd;

/// The /proc folder of the nearest ancestor with one of these names.
fn ancestor(names: &[&str]) -> Option<PathBuf> {
    let parent = |process: &PathBuf| {
        let status = fs::read_to_string(process.join("status")).ok()?;
        let id = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
        Some(Path::new("/proc").join(id.trim()))
    };
    std::iter::successors(Some(PathBuf::from("/proc/self")), parent)
        .take(MAX_ANCESTORS)
        .find(|process| {
            fs::read_to_string(process.join("comm")).is_ok_and(|name| names.contains(&name.trim()))
        })
}

impl ParentSlurmd {
    /// The `Gres=` in a dynamic node's `slurmd --conf`.
    pub fn dynamic_gres(&self) -> Option<String> {
        let arguments = fs::read_to_string(ancestor(&["slurmd"])?.join("cmdline")).ok()?;
        gres_argument(&arguments)
    }
}

pub fn gres_argument(arguments: &str) -> Option<String> {
    arguments.split(['\0', ' ']).rev().find_map(|word| {
        let (key, value) = word.trim_start_matches("--conf=").split_once('=')?;
        key.eq_ignore_ascii_case("Gres")
            .then(|| value.trim_matches('"').to_owned())
    })
}

impl Slurmd for ParentSlurmd {
    fn version(&self) -> Option<SlurmVersion> {
        let program = fs::read_link(ancestor(&["slurmd", "slurmstepd"])?.join("exe")).ok()?;
        // After an upgrade the file on disk is not the program that is running.
        if !program.exists() {
            return None;
        }
        let output = Command::new(program.with_file_name("slurmd"))
            .arg("-V")
            .output()
            .ok()?;
        String::from_utf8_lossy(&output.stdout).parse().ok()
    }

    fn has_plugin(&self, name: &str) -> Option<bool> {
        let maps = fs::read_to_string(ancestor(&["slurmd"])?.join("maps")).ok()?;
        if maps.contains(&format!("/{name}.so")) {
            return Some(true);
        }
        // gpu_generic is what slurmd loads when the plugin or its library is missing.
        maps.contains("/gpu_generic.so").then_some(false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dynamic_nodes_gres_is_found_in_either_form_of_the_option() {
        for arguments in [
            "slurmd\0-Z\0--conf\0CPUs=8 gres=gpu:t4:2 Feature=x\0",
            "slurmd\0-Z\0--conf=Gres=gpu:t4:2\0",
        ] {
            assert_eq!(gres_argument(arguments).as_deref(), Some("gpu:t4:2"));
        }
        assert_eq!(gres_argument("slurmd\0-Z\0"), None);
    }
}
