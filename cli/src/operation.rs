//! Waits for a change to be read back, and shows how it went.

use std::collections::BTreeMap;

use api::calls::{Call, ShowOperation};
use libpower::hostlist::fold;
use libpower::privacy::JOB_GROUP_PREFIX;
use libpower::protocol::operation::{GpuPolicyResult, Loss, Operation};

use crate::outcome::{Failure, Outcome};
use crate::source::Source;
use crate::table::{Column, table_of};

const POLL_MS: u64 = 10_000;

/// Makes a change, and returns once its nodes have read it back or the server has given up.
pub fn perform(source: &Source, call: &impl Call<Reply = Operation>) -> Result<Outcome, Failure> {
    Ok(outcome(&wait_for(source, source.call(call)?)?))
}

pub fn wait_for(source: &Source, mut operation: Operation) -> Result<Operation, Failure> {
    while !operation.completed {
        let id = operation.operation_id.0.clone();
        let shown = source.call_across_restart(&ShowOperation {
            id: operation.operation_id,
            wait_ms: POLL_MS,
        });
        operation = shown.map_err(|why| {
            Failure::Refused(format!(
                "the change is stored, but its result is not known: {why}. `gpupower rg status \
                 --operation-id {id}` shows it later"
            ))
        })?;
    }
    Ok(operation)
}

pub fn outcome(operation: &Operation) -> Outcome {
    Outcome::new(operation, describe(operation)).with_faults(!operation.status.ok)
}

pub fn describe(operation: &Operation) -> String {
    let prefix = if operation.dry_run {
        "Dry run, nothing changed. Without --dry-run it would have"
    } else if !operation.completed {
        &format!("In progress as operation {}", operation.operation_id.0)
    } else if operation.status.ok {
        "Done"
    } else {
        "Failed"
    };
    let mut text = format!("{prefix}: {}\n", operation.status.diag_msg);
    let mut nodes: BTreeMap<(bool, &str), Vec<&str>> = BTreeMap::new();
    for (node, status) in &operation.node_statuses {
        let result = (status.ok, status.diag_msg.as_str());
        nodes.entry(result).or_default().push(node);
    }
    for ((ok, message), nodes) in nodes {
        let verdict = if ok { "" } else { "FAILED: " };
        text += &format!("  {}: {verdict}{message}\n", fold(nodes));
    }
    if !operation.results.is_empty() {
        let columns: [Column<GpuPolicyResult>; 4] = [
            ("NODE", |gpu| gpu.resource_name.clone()),
            ("GPU", |gpu| gpu.gpu_id.to_string()),
            ("LIMIT", |gpu| gpu.set_limit.to_string()),
            ("", |gpu| gpu.diag_msg.clone()),
        ];
        text += &format!("\n{}", table_of(&operation.results, columns));
    }
    if !operation.losses.is_empty() {
        let loses = if operation.from_ms.is_some() {
            "WOULD LOSE IF STILL RUNNING"
        } else if operation.dry_run {
            "WOULD LOSE"
        } else {
            "LOSES"
        };
        let columns: [Column<Loss>; 3] = [
            ("WHO", |loss| {
                match loss.group.strip_prefix(JOB_GROUP_PREFIX) {
                    Some(job) => format!("job {job}"),
                    None => loss.group.clone(),
                }
            }),
            ("GPUS", |loss| loss.gpus.to_string()),
            (loses, |loss| loss.lost_w.to_string()),
        ];
        text += &format!("\n{}", table_of(&operation.losses, columns));
    } else if operation.dry_run {
        text += "No job or group would lose power.\n";
    }
    text
}
