//! `gpupower doctor`: checks an installation, and gives the fix for each finding. It only reads.

mod budget;
mod config;
mod dps;
mod hooks;
mod nvml;
mod plugin;
mod pools;
mod queue;
mod services;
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

/// Where this gpupower was installed, so that a fix names the files that exist.
fn prefix() -> PathBuf {
    let own = std::env::current_exe().ok();
    own.as_deref()
        .and_then(|own| own.ancestors().nth(2))
        .filter(|prefix| prefix.join("sbin").join(crate::hook::PROGRAM).exists())
        .unwrap_or(Path::new("/usr/local"))
        .to_owned()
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
    let has_errors = findings.iter().any(|it| it.severity == Severity::Error);
    let answer = serde_json::json!({"checks": checks, "findings": findings});
    Ok(Outcome::new(&answer, text).with_faults(has_errors))
}

/// Where slurm.conf is, and what the files around it lack.
pub fn slurm_file_findings(
    config: Config,
    with_queue: bool,
) -> Result<(PathBuf, Vec<Finding>), Failure> {
    let site = Installation::open(config)?;
    let mut findings = plugin::check(&site).findings;
    findings.extend(hooks::check(&site).findings);
    if with_queue {
        findings.extend(queue::findings(&site));
    }
    Ok((site.slurm_conf, findings))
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
