//! Matches a report's allocations to runs, whichever hooks were lost, repeated or reordered.

use libpower::allocation::{EndedBy, NodeAllocation};
use libpower::clock::Uptime;
use libpower::job::Job;
use libpower::protocol::sync::NodeReport;
use libpower::run::{GroupId, Run};
use libpower::units::Timestamp;

use crate::Ledger;
use crate::cluster::Cluster;
use crate::history::HistoryLookup;
use crate::jobs::end_without_counters;
use crate::node_index::NodeIndex;

/// A smaller difference between a node's clock and the server's is more likely the report's time on its way.
const LEAST_SKEW_MS: u64 = 1000;

/// Takes a node's newest report. An allocation that the ledger has open and the report lacks is lost.
/// `is_up_to_date` says that the node has had its latest desired state.
pub fn take_all<E>(
    ledger: &mut Ledger,
    node: NodeIndex,
    report: NodeReport,
    is_up_to_date: bool,
    now: Timestamp,
    look_up: impl FnMut(&NodeAllocation) -> Result<HistoryLookup, E>,
) -> Result<(), E> {
    let open = report.allocations.iter().filter(|it| it.is_open());
    let open = Vec::from_iter(open.map(|allocation| allocation.id.clone()));
    take_each(ledger, node, report, now, look_up)?;
    let jobs = &mut ledger.cluster.jobs;
    if is_up_to_date {
        jobs.forget_missed(node);
        jobs.note_totals_read(node);
    }
    jobs.end_unseen(node, EndedBy::LostRecord, now, |allocation| {
        !open.contains(&allocation.id)
    });
    jobs.confirm_releases(node, &open);
    Ok(())
}

/// Of a report that a newer one has overtaken, the final figures still count. So does an allocation that no
/// other report has shown, which the node could not save: it is recorded as lost, as if they had come in order.
pub fn take_overtaken<E>(
    ledger: &mut Ledger,
    node: NodeIndex,
    mut report: NodeReport,
    now: Timestamp,
    mut look_up: impl FnMut(&NodeAllocation) -> Result<HistoryLookup, E>,
) -> Result<(), E> {
    for allocation in &mut report.allocations {
        if allocation.is_open()
            && !ledger.cluster.jobs.on(node).has_open(&allocation.id)
            && matches!(look_up(allocation)?, HistoryLookup::New(_))
        {
            end_without_counters(allocation, EndedBy::LostRecord, now);
        }
    }
    report.allocations.retain(|it| !it.is_open());
    take_each(ledger, node, report, now, look_up)
}

fn take_each<E>(
    ledger: &mut Ledger,
    node: NodeIndex,
    mut report: NodeReport,
    now: Timestamp,
    mut look_up: impl FnMut(&NodeAllocation) -> Result<HistoryLookup, E>,
) -> Result<(), E> {
    // Open ones come first, so that a group that passes from one allocation to another is not ended in between.
    report
        .allocations
        .sort_by_key(|allocation| (!allocation.is_open(), allocation.started));
    for allocation in report.allocations {
        if ledger.cluster.jobs.on(node).has_open(&allocation.id) {
            ledger.cluster.jobs.update(node, allocation, now);
            continue;
        }
        ledger.cluster.jobs.mark_known(node, allocation.job.id);
        let history = look_up(&allocation)?;
        take_new(ledger, node, allocation, history, &report.uptime, now);
    }
    Ok(())
}

/// Takes an allocation that the ledger does not have open. `sent` is the uptime in its report.
fn take_new(
    ledger: &mut Ledger,
    node: NodeIndex,
    mut allocation: NodeAllocation,
    history: HistoryLookup,
    sent: &Uptime,
    now: Timestamp,
) {
    let jobs = &mut ledger.cluster.jobs;
    let group = match history {
        HistoryLookup::New(runs) => {
            allocation.move_to(start_by_own_clock(&allocation, sent, now));
            group_for(ledger, &allocation, runs, now)
        }
        HistoryLookup::Stored {
            mut run,
            started,
            ended_by,
        } => {
            allocation.move_to(started);
            if !allocation.is_open() {
                if allocation.replaces(ended_by) {
                    jobs.amend_history(*run, node, allocation);
                }
                return;
            }
            if !matches!(ended_by, None | Some(EndedBy::LostRecord))
                || jobs.on(node).released.contains(&allocation.id)
            {
                return jobs.release(node, allocation.id);
            }
            // The ledger had given the allocation up for lost, and here it is.
            ledger.cluster.follow_policy(&mut run);
            ledger.cluster.jobs.start(*run)
        }
    };
    ledger.cluster.jobs.add(group, node, allocation, now);
}

/// The group that a new allocation belongs to. It is made, or brought back, if it is missing.
fn group_for(
    ledger: &mut Ledger,
    allocation: &NodeAllocation,
    stored: Vec<Run>,
    now: Timestamp,
) -> GroupId {
    let job = &allocation.job;
    // If both controller hooks of a requeue were lost, the earlier run still has its GPUs reserved.
    if let Some(earlier) = job.restart_count.checked_sub(1) {
        ledger.cluster.end_job(job.id, earlier, now);
    }
    let jobs = &ledger.cluster.jobs;
    for live in jobs.runs_of(job.id) {
        let lacks_this_node = live.last_release.is_none() && !live.has_gpus()
            || stored.iter().any(|run| run.id == live.run.id);
        if lacks_this_node && could_include(&live.run, allocation, now) {
            return live.run.id;
        }
    }
    let ended = stored
        .into_iter()
        .find(|run| could_include(run, allocation, now) && jobs.get(run.id).is_none());
    let mut run = ended.unwrap_or_else(|| Run {
        id: ledger.new_group_id(),
        ended: None,
        ..Run::of_allocation(allocation, &ledger.cluster.policy)
    });
    if run.without_gpus || run.pool.is_none() && run.job_policy.refusal.is_none() {
        assign_pool_late(&ledger.cluster, &mut run, allocation);
    }
    ledger.cluster.follow_policy(&mut run);
    ledger.cluster.jobs.start(run)
}

/// A start in the future is by a clock that runs ahead, or that has since been set back.
fn could_include(run: &Run, allocation: &NodeAllocation, now: Timestamp) -> bool {
    let (mut run, mut allocation) = (run.clone(), allocation.clone());
    run.started = run.started.min(now);
    allocation.started = allocation.started.min(now);
    run.could_include(&allocation)
}

/// A job that has started without the server may go on, in the pool that it would have had by default.
fn assign_pool_late(cluster: &Cluster, run: &mut Run, allocation: &NodeAllocation) {
    cluster.assign_pool(run, std::slice::from_ref(&allocation.node), true);
    if run.job_policy.refusal.is_some() && !allocation.awaits_job_policy {
        let pools = cluster.site.pools();
        let job = Job {
            pool: None,
            ..run.job.clone()
        };
        let name = pools.name_for(&job, true);
        let rules = pools.get(name).map(|pool| pool.rules.clone());
        run.job_policy.rules = rules.unwrap_or_default();
        run.job_policy.refusal = None;
        run.pool = Some(name.to_owned());
    }
}

/// A node's clock may be off, which would make its jobs end before they start, or in the future.
fn start_by_own_clock(allocation: &NodeAllocation, sent: &Uptime, now: Timestamp) -> Timestamp {
    if let Some(start) = &allocation.start_uptime
        && start.boot_id == sent.boot_id
    {
        let age_ms = sent.uptime_ns.saturating_sub(start.uptime_ns) / 1_000_000;
        let started = Timestamp(now.0.saturating_sub(age_ms));
        if started.0.abs_diff(allocation.started.0) >= LEAST_SKEW_MS {
            return started;
        }
    }
    allocation.started
}
