//! Starts `gpupower-hook`, the only program that calls NVML.

use std::path::{Path, PathBuf};
use std::process::Command;

use host::config::Config;

pub const PROGRAM: &str = "gpupower-hook";

/// The one beside this program, else the one on the `PATH`.
pub fn program() -> PathBuf {
    let beside = std::env::current_exe().map(|own| own.with_file_name(PROGRAM));
    match beside {
        Ok(beside) if beside.exists() => beside,
        _ => PROGRAM.into(),
    }
}

pub fn command(program: &Path, args: &[&str], config: &Config, node: &str) -> Command {
    let mut command = Command::new(program);
    command.args(args).env("SLURMD_NODENAME", node);
    if config.path.exists() {
        command.arg("--config").arg(&config.path);
    }
    command
}
