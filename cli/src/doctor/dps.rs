//! Whether the controller hooks can reach DPS and log in.

use std::os::unix::fs::MetadataExt;

use dps::{CredentialsError, Dps, DpsError};
use gres_check::rules::Finding;
use host::config::DpsConfig;
use host::secret::SecretError;
use host::system::{effective_uid, user_name};
use libpower::text::count;

use super::CheckResult;
use super::site::Installation;

const NAME: &str = "dps";
const ELSEWHERE: &str = "only the controller talks to DPS; run this there as root or SlurmUser";

pub fn check(site: &Installation, config: &DpsConfig) -> CheckResult {
    let is_elsewhere = !site.is_controller();
    let mut dps = match Dps::open(&site.config, config) {
        Ok(dps) => dps,
        Err(DpsError::Credentials(CredentialsError::File(SecretError::Unreadable {
            source,
            ..
        }))) if is_elsewhere || is_denied_to_a_user(site, &source) => {
            return CheckResult::skipped(NAME, ELSEWHERE);
        }
        Err(why) => return failure(&why),
    };
    let is_other_user = ![0, dps.controller.uid].contains(&effective_uid());
    if config.dpsctl.is_some() && (is_elsewhere || is_other_user) {
        return CheckResult::skipped(NAME, ELSEWHERE);
    }
    let groups = match dps.groups() {
        Ok(groups) => groups,
        Err(why) => return failure(&why),
    };
    let names = &dps.controller.names;
    let own = groups.iter().filter_map(|group| names.job_of(group));
    let way = match (&config.url, &config.dpsctl) {
        (Some(url), _) => format!("at {url}"),
        (_, program) => format!("through {}", program.clone().unwrap_or_default().display()),
    };
    let (all, own) = (count(groups.len(), "group"), own.count());
    let detail = format!("DPS answers {way}, and has {all}, {own} of them this cluster's");
    let mut findings = Vec::from_iter(wrong_owner(config, dps.controller.uid));
    findings.extend(in_the_clear(config));
    if site.running.is_ok()
        && let Ok(orphans) = dps.orphans(&groups)
        && let Some(job) = orphans.first()
    {
        let (all, first) = (count(orphans.len(), "group"), names.of(*job));
        let message = format!("DPS has {all} whose job is gone, such as {first}.");
        let fix = "Run `gpupower-hook dps-cleanup` on the controller, and check that \
                   EpilogSlurmctld runs.";
        findings.push(Finding::warning(NAME, message, fix));
    }
    CheckResult::new(NAME, detail, findings)
}

/// Users are not meant to read the credentials.
fn is_denied_to_a_user(site: &Installation, error: &std::io::Error) -> bool {
    let slurm_user = site.setting("SlurmUser");
    let slurm_uid = slurm_user.and_then(|user| host::system::uid_of(user.value));
    error.kind() == std::io::ErrorKind::PermissionDenied && slurm_uid != Some(effective_uid())
}

fn failure(why: &DpsError) -> CheckResult {
    let fix = "Mend [dps] in gpupower.toml, or DPS itself. Until then, jobs get no groups and \
               strict jobs are refused.";
    CheckResult::failed(Finding::error(NAME, why, fix))
}

/// Root can read a file that the hooks cannot.
fn wrong_owner(config: &DpsConfig, slurm_uid: u32) -> Option<Finding> {
    let path = config.credentials.as_ref()?;
    if [0, path.metadata().ok()?.uid()].contains(&slurm_uid) {
        return None;
    }
    let user = user_name(slurm_uid);
    let path = path.display();
    let message = format!("The controller hooks run as {user}, who cannot read {path}.");
    let fix = format!("Run `chown {user} {path}`.");
    Some(Finding::error(NAME, message, fix))
}

fn in_the_clear(config: &DpsConfig) -> Option<Finding> {
    if !config.url.as_ref()?.starts_with("http:") || config.credentials.is_none() {
        return None;
    }
    let message = "dps.url is plain HTTP, so the password crosses the network unencrypted.";
    let fix = "Use the gateway's https address, with dps.ca for a site's own CA.";
    Some(Finding::warning(NAME, message, fix))
}
