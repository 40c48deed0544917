//! `gpupower gpus`.

use clap::Args;
use libpower::protocol::gpu_filter::{GpuFilter, GpuStatus, Summary};
use libpower::protocol::gpus::GpuView;
use serde::Serialize;
use serde_json::json;

use crate::display::{list, or_dash};
use crate::outcome::{Failure, Outcome};
use crate::source::Source;
use crate::table::{Column, table, table_of};
use crate::values::{Hosts, hosts};

#[derive(Args)]
pub struct GpusArgs {
    /// Only these nodes, such as n[1-4]
    #[arg(short, long, visible_alias = "node", value_name = "HOSTLIST", value_parser = hosts)]
    nodes: Option<Hosts>,
    /// Only these models, such as h100 or a100,b200
    #[arg(short, long, value_name = "MODEL", value_delimiter = ',')]
    model: Vec<String>,
    /// Only GPUs that are assigned, unassigned, partitioned, down or faulty
    #[arg(short, long, value_name = "STATE", value_delimiter = ',')]
    state: Vec<GpuStatus>,
    /// Print the totals instead of the list
    #[arg(long)]
    summary: bool,
}

#[derive(Serialize)]
struct Totals {
    #[serde(flatten)]
    summary: Summary,
    notices: Vec<String>,
}

pub fn run(source: &Source, args: GpusArgs) -> Result<Outcome, Failure> {
    let is_filtered = !(args.model.is_empty() && args.state.is_empty());
    let filter = GpuFilter {
        nodes: args.nodes.map(|hosts| hosts.0),
        models: args.model,
        states: args.state,
        search: String::new(),
    };
    let page = source.find_gpus(filter, if args.summary { Some(0) } else { None })?;
    let (summary, notices) = (page.summary, page.notices);
    let mut text = if args.summary {
        totals(&summary)
    } else if summary.gpus.total > 0 {
        listing(&page.gpus)
    } else if is_filtered {
        "No GPU passes these filters.\n".to_owned()
    } else if notices.is_empty() {
        "No GPUs are known yet. A node reports them at its first GPU job, or as soon as \
         `gpupower-hook agent` runs there."
            .to_owned()
    } else {
        String::new()
    };
    for notice in &notices {
        let gap = if text.is_empty() { "" } else { "\n" };
        text += &format!("{gap}{notice}\n");
    }
    if args.summary {
        return Ok(Outcome::new(&Totals { summary, notices }, text));
    }
    let answer = json!({"gpus": page.gpus, "notices": notices});
    Ok(Outcome::new(&answer, text))
}

fn listing(gpus: &[GpuView]) -> String {
    let columns: [Column<GpuView>; 9] = [
        ("NODE", |gpu| gpu.node.clone()),
        ("GPU", |gpu| gpu.index.to_string()),
        ("MODEL", |gpu| gpu.model.clone()),
        ("PROFILES", |gpu| list(&gpu.enforced_profiles)),
        ("LIMIT", |gpu| or_dash(gpu.limit_w)),
        ("JOB", |gpu| list(&gpu.jobs)),
        ("GROUP", |gpu| or_dash(gpu.group.as_ref())),
        ("STATE", state),
        ("", remark),
    ];
    table_of(gpus, columns)
}

fn state(gpu: &GpuView) -> String {
    let usage = gpu.usage();
    let assigned = usage.partitions_assigned;
    match usage.partitions {
        0 => gpu.state.to_string(),
        all => format!("{} ({assigned}/{all} partitions)", gpu.state),
    }
}

fn remark(gpu: &GpuView) -> String {
    gpu.fault.clone().or(gpu.reason.clone()).unwrap_or_default()
}

fn totals(summary: &Summary) -> String {
    let rows = [
        ("GPUs", summary.gpus),
        ("MIG partitions", summary.partitions),
    ];
    let rows = rows.map(|(what, count)| {
        let [total, assigned, unassigned] =
            [count.total, count.assigned, count.unassigned].map(|it| it.to_string());
        [what.to_owned(), total, assigned, unassigned]
    });
    let mut text = table(["", "TOTAL", "ASSIGNED", "UNASSIGNED"], rows);
    let given = summary.assignments;
    text += &format!(
        "\nWhole-GPU assignments: {}\nPartition assignments: {}\n",
        given.whole_gpu, given.partition
    );
    let rarer = [
        ("GPUs shared by shards or MPS", given.shared_gpu),
        ("GPUs on nodes that are down", summary.down_gpus),
        ("Faulty GPUs", summary.faulty_gpus),
    ];
    for (what, count) in rarer {
        if count > 0 {
            text += &format!("{what}: {count}\n");
        }
    }
    if !summary.models.is_empty() {
        let models = summary.models.iter();
        let rows = models.map(|(model, count)| [model.clone(), count.to_string()]);
        text += &format!("\n{}", table(["MODEL", "GPUS"], rows));
    }
    text
}
