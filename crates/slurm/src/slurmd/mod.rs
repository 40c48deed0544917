//! Facts about a node's running slurmd, which no configuration file holds.
//!
//! Its memory map and its program are the best sources. The agent lacks CAP_SYS_PTRACE and may be able to
//! read neither, so each fact has a second source.

mod arguments;
mod cache;
mod plugins;
mod process;

use std::fs;
use std::process::Command;
use std::time::Duration;

use crate::commands::{Slurm, output_within, shown_settings};
use crate::device_order::Slurmd;
use crate::shown_node::ShownNode;
use crate::version::SlurmVersion;
use cache::CachedFacts;

pub use arguments::SlurmdArguments;
pub use process::SlurmdProcess;

/// A job's start waits for these answers.
pub const TIME_LIMIT: Duration = Duration::from_secs(3);

/// The `Gres=` in a dynamic node's `slurmd --conf`.
pub fn dynamic_gres(node: &str) -> Option<String> {
    CachedFacts::get(node).process?.arguments.gres
}

#[derive(Clone, Debug)]
pub struct NodeSlurmd {
    pub node: String,
    /// slurm.conf's `PluginDir`.
    pub plugin_dir: Option<String>,
    pub slurm: Slurm,
}

impl NodeSlurmd {
    /// The release that slurmd gave the controller when it registered.
    fn registered_version(&self) -> Option<SlurmVersion> {
        let question = ["--all", "show", "node", &self.node];
        let shown = self.slurm.run("scontrol", &question).ok()?;
        ShownNode::parse_all(&shown).ok()?.first()?.version
    }

    fn find_plugin(&self, process: Option<&SlurmdProcess>, name: &str) -> Option<bool> {
        let maps = process.and_then(|process| fs::read(process.folder.join("maps")).ok());
        let maps = String::from_utf8_lossy(maps.as_deref().unwrap_or_default());
        if let Some(is_loaded) = plugins::is_loaded(&maps, name) {
            return Some(is_loaded);
        }
        let configured = plugins::listed_folders(self.plugin_dir.as_deref().unwrap_or_default());
        for folders in [configured, plugins::mapped_folders(&maps)] {
            if let Some(is_installed) = plugins::is_installed(&folders, name) {
                return Some(is_installed);
            }
        }
        let shown = self.slurm.run("scontrol", &["show", "config"]).ok()?;
        let controllers = shown_settings(&shown, "PluginDir").next()?;
        plugins::is_installed(&plugins::listed_folders(controllers), name)
    }
}

fn program_version(process: &SlurmdProcess) -> Option<SlurmVersion> {
    let program = fs::read_link(process.folder.join("exe")).ok()?;
    // After an upgrade the link ends in "(deleted)": the file on disk is not what is running.
    if !program.ends_with("slurmd") && !program.ends_with("slurmd-wlm") {
        return None;
    }
    let mut command = Command::new(program);
    command.arg("-V");
    let output = output_within(command, TIME_LIMIT).ok()??;
    String::from_utf8_lossy(&output.stdout).parse().ok()
}

// A failure is not remembered, so the next job asks again.
impl Slurmd for NodeSlurmd {
    fn version(&self) -> Option<SlurmVersion> {
        let mut facts = CachedFacts::get(&self.node);
        if facts.version.is_some() {
            return facts.version;
        }
        let of_program = facts.process.as_ref().and_then(program_version);
        let version = of_program.or_else(|| self.registered_version())?;
        facts.version = Some(version);
        facts.store(&self.node);
        Some(version)
    }

    fn has_plugin(&self, name: &str) -> Option<bool> {
        let mut facts = CachedFacts::get(&self.node);
        if let Some(known) = facts.has_plugin.get(name) {
            return Some(*known);
        }
        let has_plugin = self.find_plugin(facts.process.as_ref(), name)?;
        facts.has_plugin.insert(name.to_owned(), has_plugin);
        facts.store(&self.node);
        Some(has_plugin)
    }
}
