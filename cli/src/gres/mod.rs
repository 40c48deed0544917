//! `gpupower gres check`: explains what is wrong with Slurm's GPU configuration.

pub mod diff;
mod offline;
pub mod text;

use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use gres_check::live::{Checked, Subject, slurm_conf};
use gres_check::rules::{Finding, Severity};
use host::config::Config;
use libpower::hostlist;
use serde::Serialize;
use slurm::files::SlurmFiles;
use slurm::version::SlurmVersion;

use crate::outcome::{Failure, Outcome};
use crate::source::Source;

#[derive(Subcommand)]
pub enum GresCommand {
    /// Find faults in slurm.conf and gres.conf, and say how to fix each
    ///
    /// With no file it checks the live cluster: its config files, `scontrol show node`, its jobs
    /// and the GPUs that nodes reported. With files it needs no Slurm, server or GPU.
    /// The exit status is 1 only for errors.
    Check(CheckArgs),
}

#[derive(Args)]
pub struct CheckArgs {
    /// Report on these nodes only
    #[arg(short, long, value_name = "HOSTLIST")]
    nodes: Option<String>,
    /// Print the fixes as a patch
    #[arg(long)]
    diff: bool,
    /// Apply this release's rules [default: the one that the evidence shows, else the newest]
    #[arg(long, value_name = "V")]
    slurm_version: Option<SlurmVersion>,
    #[command(flatten)]
    files: offline::OfflineFiles,
}

/// The running cluster. `ask_slurm` is false where the controller is known to be down.
pub fn live(config: &Config, files: SlurmFiles, ask_slurm: bool) -> Subject {
    let nodes = Source::of(config.clone()).and_then(|source| source.nodes());
    let nodes = nodes.map_err(|failure| failure.to_string());
    Subject::live(config, files, ask_slurm, nodes)
}

/// Where the running cluster's slurm.conf is, and its files.
pub fn slurm_files(config: &Config) -> Result<(PathBuf, SlurmFiles), Failure> {
    let path = slurm_conf(config);
    let files = SlurmFiles::load(&path, None).map_err(|error| {
        Failure::BadInput(format!(
            "{error}; set slurm.conf in gpupower.toml or SLURM_CONF, or check files with \
             `gpupower gres check --slurm-conf`. A configless cluster has them on the controller \
             and wherever slurmd or sackd runs"
        ))
    })?;
    Ok((path, files))
}

#[derive(Serialize)]
struct CheckOutput<'a> {
    findings: &'a [Finding],
    nodes_checked: usize,
    slurm_version: String,
    slurm_version_assumed: bool,
    notes: &'a [String],
    #[serde(skip_serializing_if = "Option::is_none")]
    patch: Option<String>,
}

pub fn run(command: GresCommand, config: Option<&Path>) -> Result<Outcome, Failure> {
    let GresCommand::Check(args) = command;
    let nodes = args.nodes.as_deref().map(hostlist::expand).transpose();
    let nodes = nodes.map_err(|error| Failure::BadInput(format!("--nodes: {error}")))?;
    if nodes.as_ref().is_some_and(Vec::is_empty) {
        return Err(Failure::bad_input(
            "--nodes names no node; write a hostlist such as gpu[01-08]",
        ));
    }
    let subject = if args.files.are_given() {
        args.files.read()?
    } else {
        let config = Config::load(config).map_err(Failure::bad_input)?;
        live(&config, slurm_files(&config)?.1, true)
    };
    let checked = subject.check(args.slurm_version, nodes.as_deref());
    let report = &checked.report;
    let has_errors = report.count(Severity::Error) > 0;
    // A fault in the files, such as a broken hostlist, can be why a node is unknown.
    if !report.unknown_nodes.is_empty() && (report.nodes_checked > 0 || !has_errors) {
        let names = hostlist::fold(&report.unknown_nodes);
        return Err(Failure::BadInput(format!(
            "--nodes: slurm.conf does not define {names}; zero padding and letter case count"
        )));
    }
    let text = if args.diff {
        diff::patch(&checked)
    } else {
        text::report(&checked)
    };
    let answer = CheckOutput {
        findings: &report.findings,
        nodes_checked: report.nodes_checked,
        slurm_version: report.version.to_string(),
        slurm_version_assumed: report.version_assumed,
        notes: &checked.notes,
        patch: if args.diff { Some(text.clone()) } else { None },
    };
    Ok(Outcome::new(&answer, text).with_faults(has_errors))
}
