//! Carries out tasks: changes the record, and reports and applies until the server has seen the result.

use std::time::{Duration, Instant};

use api::calls::SyncNode;
use api::client::ClientError;
use api::hook_time::{Hook, HookTime};
use api::link::Link;
use host::node_files::{FileError, NodeFiles};
use host::system::node_time;
use libpower::allocation::{EndedBy, NodeAllocation};
use libpower::converge::{ConvergeStep, HookSyncState, ReadScope, SyncStage};
use libpower::node::Record;
use libpower::protocol::sync::{DesiredState, NodeReport};
use libpower::units::JobId;
use tracing::debug;

use crate::changes::{self, RecordChange};
use crate::node::NodeContext;
use crate::outcome::{HookError, log_error};
use crate::task::{HookTask, Work};

const SERVER_TIME_LIMIT: Duration = Duration::from_secs(2);

/// The server's last answer, and the report that it answered.
pub type AnsweredReport = (DesiredState, NodeReport);

/// How long a job's start may wait for a raise. The rest of the hook's deadline is for the last exchange.
pub fn raise_wait(node: &NodeContext) -> Duration {
    node.config.hook.deadline.0 * 7 / 10
}

/// A hook waits for a raise until `wait_until`. The agent does not, since it has other work meanwhile.
pub fn carry_out(
    node: &mut NodeContext,
    link: Result<Option<&Link>, ClientError>,
    tasks: &[HookTask],
    wait_until: Instant,
) -> Result<Option<AnsweredReport>, HookError> {
    let report = change_record(node, tasks)?;
    let pruned = node.files.prune(&report.allocations);
    pruned.unwrap_or_else(log_error);

    let answer = match link {
        Ok(None) => return Ok(None),
        Ok(Some(link)) => exchange(node, link, report, tasks, wait_until),
        Err(error) => Err(error.into()),
    };
    if let Err(HookError::Server(ClientError::OtherCluster(why))) = &answer {
        tell_starting_jobs(node, tasks, why)?;
    }
    if matches!(answer, Err(HookError::Server(_))) && tasks.iter().any(HookTask::starts_something) {
        node.converge(ConvergeStep::after(SyncStage::Down))?;
    }
    answer.map(Some)
}

/// The jobs run as in an outage, but this one does not pass by itself.
fn tell_starting_jobs(
    node: &NodeContext,
    tasks: &[HookTask],
    why: &str,
) -> Result<NodeReport, FileError> {
    let starting = tasks.iter().filter(|task| task.starts_something());
    let jobs = Vec::from_iter(starting.map(|task| task.job));
    node.converge(ConvergeStep {
        change: &|record| {
            for allocation in &mut record.allocations {
                if allocation.is_open() && jobs.contains(&allocation.job.id) {
                    allocation.has_asked = true;
                    allocation.add_notice(format!("the job gets no grant and no record: {why}"));
                }
            }
        },
        ..ConvergeStep::after(SyncStage::Down)
    })
}

/// Makes the tasks' changes in one step under the node's lock, before the server is asked.
fn change_record(node: &mut NodeContext, tasks: &[HookTask]) -> Result<NodeReport, FileError> {
    let record = node.record();
    let mut changed = record.clone();
    let mut changes = Vec::new();
    for task in tasks {
        for change in changes::of_task(node, &changed, task) {
            change.apply(&mut changed, node.has_server());
            changes.push(change);
        }
    }
    let scope = if !node.is_agent && tasks.iter().any(|task| task.hook().is_some()) {
        ReadScope::Governed
    } else {
        ReadScope::Nothing
    };
    let report = node.apply(&changes, first_stage(node, &record, tasks), scope);
    for change in &changes {
        match (change, &report) {
            (RecordChange::Open(new), Err(error)) => record_failure(node, &new.allocation, error),
            (RecordChange::Task(job, Work::Epilog(..)), _) => {
                end_unrecorded_allocations(&node.files, *job)
            }
            _ => {}
        }
    }
    report
}

/// The agent knows the server's last answer. A hook must ask before it applies anything new, for the node may be paused.
fn first_stage(node: &NodeContext, record: &Record, tasks: &[HookTask]) -> SyncStage {
    let only_repairs = tasks.iter().all(|task| match task.work {
        Work::Epilog(..) | Work::ReadTotals | Work::YieldClocks => true,
        Work::Check(_) => record.allocation_of(task.job).is_some(),
        _ => false,
    });
    if !node.has_server() {
        SyncStage::Down
    } else if node.is_agent || only_repairs {
        SyncStage::Pending
    } else {
        SyncStage::AboutToAsk
    }
}

fn exchange(
    node: &NodeContext,
    link: &Link,
    mut report: NodeReport,
    tasks: &[HookTask],
    wait_until: Instant,
) -> Result<AnsweredReport, HookError> {
    let starting = tasks.iter().find(|task| task.starts_something());
    let mut sync = HookSyncState::new(starting.map(|task| task.job));
    let mut times = hook_times(tasks, Hook::Epilog);
    let mut has_timed_prologs = false;
    loop {
        let wait_ms = wait_for_news(&report, sync.wait).as_millis() as u64;
        let call = SyncNode { report, wait_ms };
        let limit = sync.wait + SERVER_TIME_LIMIT;
        let desired = link.sync(&call, limit, &std::mem::take(&mut times))?;
        let sent = call.report;
        note_answer(&node.files, &sent, &desired);
        let time_left = wait_until.saturating_duration_since(Instant::now());
        if !sync.must_apply(&desired, &sent, time_left) {
            return Ok((desired, sent));
        }
        let stage = SyncStage::answered(desired.clone(), sent.clone());
        report = node.converge(ConvergeStep::after(stage))?;
        if sync.is_over() {
            return Ok((desired, sent));
        }
        if desired.has_inventory {
            report.inventory = None;
        }
        if sync.wait.is_zero() && !has_timed_prologs {
            has_timed_prologs = true;
            times = hook_times(tasks, Hook::Prolog);
        }
    }
}

/// The agent's report. The server may hold its answer for `wait` while it has no news.
pub fn poll(
    files: &NodeFiles,
    link: &Link,
    report: NodeReport,
    wait: Duration,
) -> Result<AnsweredReport, ClientError> {
    let wait = wait_for_news(&report, wait);
    let desired = link.poll(&report, wait)?;
    note_answer(files, &report, &desired);
    Ok((desired, report))
}

/// How long the server may hold its answer to this report.
fn wait_for_news(report: &NodeReport, wait: Duration) -> Duration {
    const TROUBLED_PAUSE: Duration = Duration::from_millis(250);
    // A node that cannot write its files may have the same news at every round, and must not spin.
    if report.problem.is_some() {
        std::thread::sleep(wait.min(TROUBLED_PAUSE));
    }
    // An answer that empties the outbox is news.
    if report.allocations.iter().all(NodeAllocation::is_open) {
        wait
    } else {
        Duration::ZERO
    }
}

/// The server has stored the report, so its ended allocations leave the outbox. Those that it has
/// missed go in again.
fn note_answer(files: &NodeFiles, sent: &NodeReport, desired: &DesiredState) {
    debug!(
        "reported generation {} with {} allocations; the server answered generation {} with {} grants",
        sent.generation.0,
        sent.allocations.len(),
        desired.generation.0,
        desired.grants.len()
    );
    for ended in sent.allocations.iter().filter(|it| !it.is_open()) {
        files
            .remove_from_outbox(&ended.id)
            .unwrap_or_else(log_error);
    }
    for (job, id) in &desired.missed {
        for allocation in files.job_allocations(*job).unwrap_or_default() {
            if allocation.id == *id && !allocation.is_open() {
                files.post(&allocation).unwrap_or_else(log_error);
            }
        }
    }
}

fn hook_times(tasks: &[HookTask], hook: Hook) -> Vec<HookTime> {
    let now_ns = host::system::uptime().uptime_ns;
    let of_hook = tasks.iter().filter(|task| task.hook() == Some(hook));
    let times = of_hook.map(|task| HookTime {
        hook,
        elapsed: Duration::from_nanos(now_ns.saturating_sub(task.began.uptime_ns)),
    });
    times.collect()
}

/// Tells the user and the server of a job that could not be written into the record.
fn record_failure(node: &NodeContext, allocation: &NodeAllocation, error: &FileError) {
    let mut allocation = NodeAllocation {
        gpus: Vec::new(),
        has_unknown_gpus: true,

        awaits_job_policy: false,

        ..allocation.clone()
    };
    allocation.add_notice(format!("the GPUs are left untouched: {error}"));
    let entry = allocation.clone().into();
    node.files.publish(&entry).unwrap_or_else(log_error);
    if node.has_server() {
        allocation.end(EndedBy::LostRecord, &node_time());
        node.files.post(&allocation).unwrap_or_else(log_error);
    }
}

/// A Prolog that could not reach the record has left its allocation in the job's file alone.
fn end_unrecorded_allocations(files: &NodeFiles, job: JobId) {
    for mut allocation in files.job_allocations(job).unwrap_or_default() {
        if allocation.is_open() && allocation.gpus.is_empty() {
            allocation.end(EndedBy::Epilog, &node_time());
            files.publish(&allocation.into()).unwrap_or_else(log_error);
        }
    }
}
