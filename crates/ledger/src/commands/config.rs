//! Takes the policy and the timings of a config that has been read again.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use libpower::policy::Policy;
use libpower::units::{JobId, Timestamp};

use crate::cluster::{Cluster, Timing};
use crate::operations::{Awaited, PendingOperation};
use crate::{Ledger, Result};

pub fn reload(
    ledger: &mut Ledger,
    policy: Policy,
    timing: Timing,
    qos: &BTreeMap<JobId, String>,
    message: String,
    now: Timestamp,
) -> Result<PendingOperation> {
    let cluster = &mut ledger.cluster;
    refuse_lost_bundles(cluster, &policy)?;
    let mut pending = PendingOperation::new("config-reload", message);
    cluster.site.set_cut_lead(timing.cut_lead());
    let old_timing = std::mem::replace(&mut cluster.timing, timing);
    if policy == cluster.policy && timing.steering_step == old_timing.steering_step {
        return Ok(pending);
    }
    cluster.policy = policy;
    cluster.rank_jobs_again(qos);
    cluster.site.note_new_policy();
    if cluster.steering_step().is_none() {
        ledger.plan.stop_steering();
    }
    for node in cluster.nodes.present() {
        if cluster.agent_is_alive(node, now) {
            pending.awaited.push(Awaited::node(node.index));
        }
    }
    Ok(pending)
}

/// Whatever uses a bundle that is gone would get the default one, whose limits may be higher.
fn refuse_lost_bundles(cluster: &Cluster, policy: &Policy) -> Result<()> {
    let mut users = Vec::new();
    for (name, pool) in cluster.site.pools().iter() {
        users.push((pool.rules.default_bundle.clone(), format!("pool {name}")));
    }
    for group in cluster.groups.iter() {
        users.push((
            group.spec.bundle.clone(),
            format!("resource group {}", group.name),
        ));
    }
    for job in cluster.jobs.iter().filter(|job| job.has_gpus()) {
        let named = job.run.request.bundle.map(String::from);
        for bundle in [job.run.job_policy.rules.default_bundle.clone(), named] {
            users.push((bundle, format!("running job {}", job.run.job.id)));
        }
    }
    for (bundle, user) in users {
        if let Some(bundle) = &bundle
            && cluster.policy.bundle(bundle).is_ok()
            && policy.bundle(bundle).is_err()
        {
            refuse!(
                "gpupower.toml no longer has the bundle {bundle}, which {user} uses; keep it in the \
                 file until nothing uses it"
            );
        }
    }
    Ok(())
}
