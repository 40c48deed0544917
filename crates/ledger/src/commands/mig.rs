//! `gpupower mig set`: the steps of a change that depend on Slurm's answers.

use libpower::gpu::mig::ChangeId;
use libpower::hostlist::fold;
use libpower::job::SlurmJob;
use libpower::protocol::mig::{MigPhase, MigRequest};
use libpower::units::Timestamp;

use crate::partitioning::MigStage;
use crate::views::mig_plan::Occupants;
use crate::{Actor, Ledger, Refusal, Result, views};

pub fn start(
    ledger: &mut Ledger,
    request: &MigRequest,
    jobs: &[SlurmJob],
    actor: Actor,
) -> Result<ChangeId> {
    let plan = views::mig_plan(ledger, request, jobs, actor.now)?;
    if let Some(refusal) = plan.refusal {
        return Err(Refusal(refusal));
    }
    let names = fold(plan.nodes_to_change());
    let what = match request.count {
        0 => format!("began to turn MIG off on {names}"),
        count => format!("began to split each GPU of {names} into {count}"),
    };
    ledger.log_admin_change(actor, what);
    let nodes = plan
        .nodes
        .into_iter()
        .map(|node| (ledger.cluster.nodes.enrol(&node.node), node.obstacle));
    Ok(ledger.partitioning.start(request, nodes.collect(), actor))
}

/// Looks for jobs once more, now that none can start.
pub fn after_drain(ledger: &mut Ledger, jobs: Result<Vec<SlurmJob>, String>, now: Timestamp) {
    if !ledger.partitioning.is_in(MigPhase::Draining) {
        return;
    }
    let nodes = ledger.cluster.nodes.in_natural_order();
    let queued = Vec::from_iter(
        nodes.filter(|node| ledger.partitioning.stage_of(node) == Some(&MigStage::Queued)),
    );
    let refusal = match jobs {
        Ok(jobs) => Occupants::of(&ledger.cluster, &queued, &jobs).refusal(),
        Err(why) => Some(format!(
            "Slurm cannot be kept from starting jobs on the nodes, so nothing was changed: {why}"
        )),
    };
    let queued = Vec::from_iter(queued.iter().map(|node| node.index));
    if let Some(why) = &refusal {
        ledger.log(now, format!("did not partition: {why}"));
    }
    ledger.partitioning.call_nodes(&queued, refusal, now);
}

pub fn after_resume(ledger: &mut Ledger, result: Result<(), String>, now: Timestamp) {
    let Some(change) = ledger.partitioning.last_change() else {
        return;
    };
    if change.phase != MigPhase::Resuming {
        return;
    }
    if let Err(why) = result {
        if change.slurm_trouble.as_ref() != Some(&why) {
            let message = format!("cannot resume the partitioned nodes yet: {why}");
            ledger.log(now, message);
            ledger.partitioning.finish(Some(why));
        }
        return;
    }
    ledger.partitioning.finish(None);
    if let Ok(view) = views::mig_change(ledger, None) {
        let result = view.status.diag_msg;
        ledger.log(now, format!("finished partitioning: {result}"));
    }
}
