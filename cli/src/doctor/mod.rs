//! `gpupower doctor`: checks an installation, and gives the fix for each finding. It only reads.

mod dps;
mod hooks;
mod nvml;
mod plugin;
mod pools;
mod services;
mod site;

use std::fmt::{Display, Write};
use std::path::{Path, PathBuf};

use gres_check::rules::{Finding, Severity};
use host::config::{Config, ConfigError};
use serde::Serialize;
use slurm::conf::syntax::Pair;

use crate::gres;
use crate::outcome::{Failure, Outcome};
use crate::source::Source;
use site::Site;

/// One part of the installation.
#[derive(Serialize)]
struct Check {
    name: &'static str,
    /// `ok`, `skipped`, or its gravest finding's severity.
    status: &'static str,
    /// What was seen, or why nothing was.
    detail: String,
    #[serde(skip)]
    findings: Vec<Finding>,
}

impl Check {
    /// `detail` is shown only where no error or warning contradicts it.
    fn new(
        name: &'static str,
        detail: impl Into<String>,
        findings: impl IntoIterator<Item = Finding>,
    ) -> Check {
        let findings: Vec<Finding> = findings.into_iter().collect();
        let gravest = findings.iter().map(|finding| finding.severity).min();
        let is_sound = gravest.is_none_or(|severity| severity == Severity::Advice);
        Check {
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

    fn failed(finding: Finding) -> Check {
        Check::new(finding.kind, "", [finding])
    }

    fn skipped(name: &'static str, why: impl Into<String>) -> Check {
        Check {
            status: "skipped",
            ..Check::new(name, why, [])
        }
    }
}

fn finding(
    severity: Severity,
    kind: &'static str,
    message: impl Display,
    fix: impl Into<String>,
) -> Finding {
    Finding::new(severity, kind, message, fix.into())
}

fn error(kind: &'static str, message: impl Display, fix: impl Into<String>) -> Finding {
    finding(Severity::Error, kind, message, fix)
}

/// Points a finding at its line of slurm.conf, if there is one.
fn at(finding: Finding, setting: Option<Pair>) -> Finding {
    match setting {
        Some(setting) => finding.at(setting),
        None => finding,
    }
}

/// Where this gpupower was installed, so that a fix names the files that exist.
fn prefix() -> PathBuf {
    let own = std::env::current_exe().ok();
    own.as_deref()
        .and_then(|own| own.ancestors().nth(2))
        .filter(|prefix| prefix.join("sbin").join(hooks::PROGRAM).exists())
        .unwrap_or(Path::new("/usr/local"))
        .to_owned()
}

pub fn run(config: Option<&Path>) -> Result<Outcome, Failure> {
    let checks = match Config::load(config) {
        Ok(config) => examine(config),
        Err(unreadable @ (ConfigError::Missing { .. } | ConfigError::Unreadable { .. })) => {
            return Err(Failure::bad_input(unreadable));
        }
        Err(invalid) => vec![Check::failed(error(
            "config",
            invalid,
            "Correct that line; nothing else can be checked until then.",
        ))],
    };
    let findings: Vec<&Finding> = checks.iter().flat_map(|check| &check.findings).collect();
    let mut text = String::new();
    for check in &checks {
        let _ = writeln!(
            text,
            "{:<8} {:<7} {}",
            check.status,
            check.name,
            crate::display::printable(&check.detail)
        );
    }
    for finding in &findings {
        let _ = write!(text, "\n{}", gres::text::finding(finding));
    }
    let has_errors = findings
        .iter()
        .any(|finding| finding.severity == Severity::Error);
    let answer = serde_json::json!({"checks": checks, "findings": findings});
    Ok(Outcome::new(&answer, text).with_faults(has_errors))
}

fn examine(config: Config) -> Vec<Check> {
    let found = if config.path.exists() {
        "is valid"
    } else {
        "does not exist, so the defaults apply"
    };
    let mut checks = vec![Check::new(
        "config",
        format!("{} {found}", config.path.display()),
        [],
    )];
    let site = match Site::open(config) {
        Ok(site) => site,
        Err(why) => {
            checks.push(Check::failed(error(
                "slurm",
                why,
                "Run this on a machine of the cluster that has slurm.conf.",
            )));
            return checks;
        }
    };
    checks.extend([
        site.controller_check(),
        plugin::check(&site),
        hooks::check(&site),
    ]);
    let source = Source::open(Some(site.config.path.as_path()).filter(|path| path.exists()));
    checks.extend(services::check(&site, source.as_ref()));
    checks.push(pools::check(&site, source.as_ref().ok()));
    checks.extend(site.config.dps.iter().map(|dps| dps::check(&site, dps)));
    checks.push(nvml::check(&site));
    let checked = gres::check_cluster(&site.config, site.files, site.running.is_ok());
    let mut detail = format!(
        "{} checked",
        libpower::text::count(checked.report.nodes_checked, "node")
    );
    detail.extend(checked.notes.iter().map(|note| format!(". {note}")));
    checks.push(Check::new("gres", detail, checked.report.findings));
    checks
}
