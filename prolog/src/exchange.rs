//! Carries out tasks: changes the record, and reports and applies until the server has seen the result.

use std::time::{Duration, Instant};

use api::calls::{SyncAgent, SyncNode};
use api::client::{Client, ClientError};
use api::hook_time::{Hook, HookTime};
use host::node_files::{FileError, NodeFiles};
use host::system::node_time;
use libpower::allocation::{EndedBy, Ending, NodeAllocation};
use libpower::converge::{Exchange, Link, Look, Step};
use libpower::node::Record;
use libpower::pace::PATIENCE;
use libpower::protocol::sync::{DesiredState, NodeReport};
use libpower::units::JobId;

use crate::changes::{self, Change};
use crate::node::Node;
use crate::task::{Task, Work};
use crate::{HookError, log};

const SERVER_TIME_LIMIT: Duration = Duration::from_secs(2);

/// The server's last answer, and the report that it answered.
pub type Answer = (DesiredState, NodeReport);

/// How long a job's start may wait for a raise. The rest of the hook's deadline is for the last exchange.
pub fn raise_wait(node: &Node) -> Duration {
    node.config.hook.deadline.0 * 7 / 10
}

/// A hook waits for a raise until `wait_until`. The agent does not, since it has other work meanwhile.
pub fn carry_out(
    node: &mut Node,
    client: Result<Option<&Client>, ClientError>,
    tasks: &[Task],
    wait_until: Instant,
) -> Result<Option<Answer>, HookError> {
    let record = node.files.read_record().unwrap_or_default();
    let (mut changes, mut changed) = (Vec::new(), record.clone());
    for task in tasks {
        for change in changes::of_task(node, &changed, task) {
            change.apply(&mut changed);
            changes.push(change);
        }
    }
    let is_job_hook = |task: &Task| matches!(task.work, Work::Prolog(_) | Work::Epilog(..));
    let look = if !node.is_agent && tasks.iter().any(is_job_hook) {
        Look::Governed
    } else {
        Look::Nothing
    };
    let report = node.apply(&changes, first_link(node, &record, tasks), look);
    for change in &changes {
        match (change, &report) {
            (Change::Open(allocation), Err(error)) => record_failure(node, allocation, error),
            (Change::End(job), _) => end_unrecorded_allocations(&node.files, job.id),
            _ => {}
        }
    }
    let report = report?;
    let running: Vec<_> = report
        .allocations
        .iter()
        .map(|allocation| allocation.job.id)
        .collect();
    node.files.prune(&running).unwrap_or_else(log::problem);

    let answer = match client {
        Ok(None) => return Ok(None),
        Ok(Some(client)) => exchange(node, client, report, tasks, wait_until),
        Err(error) => Err(error.into()),
    };
    if matches!(answer, Err(HookError::Server(_))) && tasks.iter().any(Task::starts_something) {
        node.converge(Step::after(Link::Down))?;
    }
    answer.map(Some)
}

/// The agent knows the server's last word. A hook must ask before it applies anything new, for the node may be paused.
fn first_link(node: &Node, record: &Record, tasks: &[Task]) -> Link {
    let only_repairs = |task: &Task| match task.work {
        Work::Epilog(..) => true,
        Work::Check(_) => record.allocation_of(task.job).is_some(),
        _ => false,
    };
    if !node.has_server() {
        Link::Down
    } else if node.is_agent || tasks.iter().all(only_repairs) {
        Link::Pending
    } else {
        Link::AboutToAsk
    }
}

fn exchange(
    node: &Node,
    client: &Client,
    mut report: NodeReport,
    tasks: &[Task],
    wait_until: Instant,
) -> Result<Answer, HookError> {
    let starting = tasks.iter().find(|task| task.starts_something());
    let mut exchange = Exchange::new(starting.map(|task| task.job));
    let mut times = hook_times(tasks, Hook::Epilog);
    let mut has_timed_prologs = false;
    loop {
        let call = SyncNode {
            wait_ms: wait_for_news(&report, exchange.wait).as_millis() as u64,
            report,
        };
        let limit = exchange.wait + SERVER_TIME_LIMIT;
        let desired = client.call_timed(&call, limit, &std::mem::take(&mut times))?;
        let sent = call.report;
        empty_outbox(&node.files, &sent);
        let time_left = wait_until.saturating_duration_since(Instant::now());
        if !exchange.must_apply(&desired, &sent, time_left) {
            return Ok((desired, sent));
        }
        let link = Link::answered(desired.clone(), sent.clone());
        report = node.converge(Step::after(link))?;
        if exchange.is_over() {
            return Ok((desired, sent));
        }
        if desired.has_inventory {
            report.inventory = None;
        }
        if exchange.wait.is_zero() && !std::mem::replace(&mut has_timed_prologs, true) {
            times = hook_times(tasks, Hook::Prolog);
        }
    }
}

/// The agent's report. The server may hold its answer for `wait` while it has no news.
pub fn poll(
    files: &NodeFiles,
    client: &Client,
    report: NodeReport,
    wait: Duration,
) -> Result<Answer, ClientError> {
    let wait = wait_for_news(&report, wait);
    let call = SyncAgent {
        sync: SyncNode {
            report,
            wait_ms: wait.as_millis() as u64,
        },
    };
    let desired = client.call(&call, wait + PATIENCE)?;
    empty_outbox(files, &call.sync.report);
    Ok((desired, call.sync.report))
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

fn empty_outbox(files: &NodeFiles, stored: &NodeReport) {
    for allocation in stored
        .allocations
        .iter()
        .filter(|allocation| !allocation.is_open())
    {
        files
            .remove_from_outbox(&allocation.id)
            .unwrap_or_else(log::problem);
    }
}

fn hook_times(tasks: &[Task], hook: Hook) -> Vec<HookTime> {
    let now_ns = host::system::uptime().uptime_ns;
    let of_hook = tasks.iter().filter(|task| {
        matches!(
            (&task.work, hook),
            (Work::Prolog(_), Hook::Prolog) | (Work::Epilog(..), Hook::Epilog)
        )
    });
    of_hook
        .map(|task| HookTime {
            hook,
            elapsed: Duration::from_nanos(now_ns.saturating_sub(task.began.uptime_ns)),
        })
        .collect()
}

/// Leaves word for the user and the server when the record is out of reach.
fn record_failure(node: &Node, allocation: &NodeAllocation, error: &FileError) {
    let mut allocation = NodeAllocation {
        gpus: Vec::new(),
        has_unknown_gpus: true,
        unidentified: None,
        awaits_job_policy: false,
        needs_check: false,
        ..allocation.clone()
    };
    allocation.add_notice(format!("the GPUs are left untouched: {error}"));
    node.files.publish(&allocation).unwrap_or_else(log::problem);
    if node.has_server() {
        end(&mut allocation, EndedBy::LostRecord);
        node.files.post(&allocation).unwrap_or_else(log::problem);
    }
}

/// A Prolog that could not reach the record has left its allocation in the job's file alone.
fn end_unrecorded_allocations(files: &NodeFiles, job: JobId) {
    for mut allocation in files.job_allocations(job).unwrap_or_default() {
        if allocation.is_open() && allocation.gpus.is_empty() {
            end(&mut allocation, EndedBy::Epilog);
            files.publish(&allocation).unwrap_or_else(log::problem);
        }
    }
}

fn end(allocation: &mut NodeAllocation, by: EndedBy) {
    let at = allocation.time_at(&node_time());
    allocation.ending = Some(Ending { at, by });
}
