//! `gpupower doctor`: checks an installation, and gives the fix for each finding. It only reads.

mod budget;
mod config;
mod dps;
mod edits;
mod hook_lines;
mod hooks;
mod lua;
mod nvml;
mod plugin;
mod pools;
mod queue;
mod services;
pub mod setup;
mod site;
mod topology;

use std::fmt::Write;
use std::path::{Path, PathBuf};

use gres_check::rules::{Finding, Severity};
use host::config::{Config, ConfigError};
use libpower::text::count;
use serde::Serialize;

use crate::display::printable;
use crate::gres;
use crate::outcome::{Failure, Outcome};
use crate::source::Source;
use site::Installation;

/// One part of the installation.
#[derive(Serialize)]
struct CheckResult {
    name: &'static str,
    /// `ok`, `skipped`, or its gravest finding's severity.
    status: &'static str,
    /// What was seen, or why nothing was.
    detail: String,
    #[serde(skip)]
    findings: Vec<Finding>,
}

impl CheckResult {
    /// `detail` is shown only where no error or warning contradicts it.
    fn new(
        name: &'static str,
        detail: impl Into<String>,
        findings: impl IntoIterator<Item = Finding>,
    ) -> CheckResult {
        let findings: Vec<Finding> = findings.into_iter().collect();
        let gravest = findings.iter().map(|finding| finding.severity).min();
        let is_sound = gravest.is_none_or(|severity| severity == Severity::Advice);
        CheckResult {
            name,
            status: gravest.map_or("ok", Severity::name),
            detail: if is_sound {
                detail.into()
            } else {
                "see below".to_owned()
            },
            findings,
        }
    }

    fn passed(name: &'static str, detail: impl Into<String>) -> CheckResult {
        CheckResult::new(name, detail, [])
    }

    fn failed(finding: Finding) -> CheckResult {
        CheckResult::new(finding.kind, "", [finding])
    }

    fn skipped(name: &'static str, why: impl Into<String>) -> CheckResult {
        CheckResult {
            status: "skipped",
            ..CheckResult::new(name, why, [])
        }
    }
}

/// Where one of this gpupower's files is: beside this program as in a build, or else in a folder of its prefix.
fn installed(folder: &str, name: &str) -> PathBuf {
    let own = std::env::current_exe().unwrap_or_default();
    let prefix = own.ancestors().nth(2).unwrap_or(Path::new("/"));
    let places = [own.with_file_name(name), prefix.join(folder).join(name)];
    let found = places.into_iter().find(|path| path.exists());
    found.unwrap_or_else(|| Path::new("/usr/local").join(folder).join(name))
}

pub fn run(config: Option<&Path>) -> Result<Outcome, Failure> {
    let checks = match Config::load(config) {
        Ok(config) => examine(config),
        Err(unreadable @ (ConfigError::Missing { .. } | ConfigError::Unreadable { .. })) => {
            return Err(Failure::bad_input(unreadable));
        }
        Err(invalid) => {
            let fix = "Mend the file; nothing else can be checked until then.";
            vec![CheckResult::failed(Finding::error("config", invalid, fix))]
        }
    };
    let findings: Vec<&Finding> = checks.iter().flat_map(|check| &check.findings).collect();
    let mut text = String::new();
    for check in &checks {
        let detail = printable(&check.detail);
        let _ = writeln!(text, "{:<8} {:<8} {detail}", check.status, check.name);
    }
    for finding in &findings {
        let _ = write!(text, "\n{}", gres::text::finding(finding));
    }
    if findings
        .iter()
        .any(|it| ["hooks", "plugin"].contains(&it.kind) && !it.edits.is_empty())
    {
        text += "\n`gpupower setup` prints the patch that puts the hooks and the plugin into Slurm's files.\n";
    }
    let has_errors = findings.iter().any(|it| it.severity == Severity::Error);
    let answer = serde_json::json!({"checks": checks, "findings": findings});
    Ok(Outcome::new(&answer, text).with_faults(has_errors))
}

fn examine(config: Config) -> Vec<CheckResult> {
    let mut checks = vec![config::check(&config)];
    let site = match Installation::open(config) {
        Ok(site) => site,
        Err(why) => {
            let fix = "Run this on a machine of the cluster that has slurm.conf.";
            checks.push(CheckResult::failed(Finding::error("slurm", why, fix)));
            return checks;
        }
    };
    checks.push(site.controller_check());
    checks.push(plugin::check(&site));
    checks.push(hooks::check(&site));
    let source = Source::of(site.config.clone());
    checks.extend(services::check(&site, source.as_ref()));
    checks.push(topology::check(source.as_ref().ok()));
    checks.push(budget::check(source.as_ref().ok()));
    checks.push(queue::check(&site));
    checks.push(pools::check(&site, source.as_ref().ok()));
    checks.extend(site.config.dps.iter().map(|dps| dps::check(&site, dps)));
    checks.push(nvml::check(&site));
    let checked = gres::live(&site.config, site.files, site.running.is_ok()).check(None, None);
    let mut detail = format!("{} checked", count(checked.report.nodes_checked, "node"));
    detail.extend(checked.notes.iter().map(|note| format!(". {note}")));
    checks.push(CheckResult::new("gres", detail, checked.report.findings));
    checks
}
