//! `gpupower setup`: what Slurm's files lack for gpupower, as a patch. It changes nothing.
//!
//! The patch is made of the edits that come with `doctor`'s findings, so the two cannot disagree.

use std::path::Path;

use clap::Args;
use gres_check::patch::by_file;
use gres_check::rules::Finding;
use host::config::Config;

use super::edits::absolute;
use super::site::Installation;
use super::{hooks, plugin, queue};
use crate::gres::diff;
use crate::outcome::{Failure, Outcome};

#[derive(Args)]
pub struct SetupArgs {
    /// Also make jobs wait for power in Slurm's queue
    #[arg(long)]
    queue: bool,
}

/// A node that lacks its Prolog is drained, so the order matters.
fn next_steps(site: &Installation, findings: &[Finding]) -> Vec<String> {
    let is_changed = |path: &Path| {
        by_file(findings)
            .iter()
            .any(|it| absolute(it.file.path.clone()) == path)
    };
    let mut steps = vec![
        "gpupower has to be installed on every machine before Slurm reads the patched files."
            .to_owned(),
    ];
    for hook in hooks::HOOKS {
        let script = hook.script_path(site);
        if is_changed(&script) {
            let place = if hook.is_on_controller() {
                "any backup controller"
            } else {
                "every compute node"
            };
            steps.push(format!(
                "After the patch, copy {} to {place}.",
                script.display()
            ));
        }
    }
    let plugstack = absolute(plugin::plugstack_path(site));
    let is_handed_out = plugstack == absolute(site.slurm_conf.with_file_name("plugstack.conf"));
    if !site.is_configless() {
        steps.push("Copy the changed .conf files to every machine that has its own.".to_owned());
    } else if is_changed(&plugstack) && !is_handed_out {
        steps.push(format!(
            "Copy {} to every machine, since slurmctld does not hand it out.",
            plugstack.display()
        ));
    }
    let reload = if findings.iter().any(|it| it.kind == queue::NAME) {
        ", `gpupower config reload`"
    } else {
        ""
    };
    steps.push(format!(
        "Then run `scontrol reconfigure`{reload} and `gpupower doctor`."
    ));
    steps
}

pub fn run(config: Option<&Path>, args: SetupArgs) -> Result<Outcome, Failure> {
    let config = Config::load(config).map_err(Failure::bad_input)?;
    if args.queue && (config.server.url.is_empty() || config.dps.is_some()) {
        return Err(Failure::Refused(format!(
            "jobs can wait only for a budget that gpupowerd keeps, so {} needs server.url, and no \
             [dps]",
            config.path.display()
        )));
    }
    let with_queue = args.queue || config.queue.licence.is_some();
    let site = Installation::open(config)?;
    let slurm_conf = &site.slurm_conf;
    let real = slurm_conf.canonicalize().unwrap_or_default();
    if real.parent().is_some_and(|folder| {
        folder.ends_with("conf-cache") || folder == Path::new("/run/slurm/conf")
    }) {
        return Err(Failure::Refused(format!(
            "{} is only a copy that slurmctld has handed out; run this on the controller",
            slurm_conf.display()
        )));
    }
    // With either of these, the patch would keep slurmctld from starting.
    if let Some(release) = site.oldest_release()
        && !release.at_least(22, 5)
    {
        return Err(Failure::Refused(format!(
            "this cluster runs Slurm {release}, and gpupower needs 22.05 or newer; upgrade Slurm first"
        )));
    }
    if with_queue && let Some(missing) = queue::of_plugin(&site) {
        return Err(Failure::Refused(format!(
            "{} {}",
            missing.message, missing.fix
        )));
    }
    let mut findings = plugin::check(&site).findings;
    findings.extend(hooks::check(&site).findings);
    if with_queue {
        findings.extend(queue::findings(&site));
    }
    let mut comments = Vec::new();
    for finding in &findings {
        comments.extend([finding.message.clone(), diff::fix_comment(finding)]);
    }
    if findings.is_empty() {
        comments.push("Slurm's files have all that gpupower needs.".to_owned());
    }
    if !with_queue {
        let hint = "To make jobs wait for power in Slurm's queue, run `gpupower setup --queue`.";
        comments.push(hint.to_owned());
    }
    if findings.iter().any(|finding| !finding.edits.is_empty()) {
        comments.extend(next_steps(&site, &findings));
    }
    let patch = diff::commented(comments, &findings, slurm_conf);
    let answer = serde_json::json!({
        "findings": findings,
        "apply_in": diff::folder(&findings, slurm_conf),
        "patch": patch,
    });
    Ok(Outcome::new(&answer, patch))
}
