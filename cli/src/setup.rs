//! `gpupower setup`: what Slurm's files lack for gpupower, as a patch. It changes nothing.
//!
//! The patch is made of the edits that come with `doctor`'s findings, so the two cannot disagree.

use std::path::Path;

use clap::Args;
use host::config::Config;

use crate::doctor;
use crate::gres::diff;
use crate::outcome::{Failure, Outcome};

#[derive(Args)]
pub struct SetupArgs {
    /// Also make jobs wait for power in Slurm's queue
    #[arg(long)]
    queue: bool,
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
    let (slurm_conf, findings) = doctor::slurm_file_findings(config, with_queue)?;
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
        let next = "After the patch, copy slurm.conf to every machine that has it, and run \
                    `scontrol reconfigure`, `gpupower config reload` and `gpupower doctor`.";
        comments.push(next.to_owned());
    }
    let patch = diff::commented(comments, &findings, &slurm_conf);
    let answer = serde_json::json!({
        "findings": findings,
        "apply_in": diff::folder(&findings, &slurm_conf),
        "patch": patch,
    });
    Ok(Outcome::new(&answer, patch))
}
