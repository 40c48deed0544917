//! `gpupower gpus`.

use clap::Args;
use libpower::protocol::gpu_filter::{GpuFilter, GpuStatus, Summary, Tally};
use libpower::protocol::gpus::{GpuPage, GpuView};
use serde::Serialize;
use serde_json::json;

use crate::display::{list, or_dash};
use crate::outcome::{Failure, Outcome};
use crate::source::Source;
use crate::table::table;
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
struct Totals<'a> {
    #[serde(flatten)]
    summary: &'a Summary,
    notices: &'a [String],
}

pub fn run(source: &Source, args: GpusArgs) -> Result<Outcome, Failure> {
    let is_filtered = !(args.model.is_empty() && args.state.is_empty());
    let filter = GpuFilter {
        nodes: args.nodes.map(|hosts| hosts.0),
        models: args.model,
        states: args.state,
        search: String::new(),
    };
    let GpuPage {
        summary,
        gpus,
        notices,
        ..
    } = source.find_gpus(filter, args.summary.then_some(0))?;
    let mut text = match summary.gpus.total {
        _ if args.summary => totals(&summary),
        0 if is_filtered => "No GPU passes these filters.\n".to_owned(),
        0 if !notices.is_empty() => String::new(),
        0 => "No GPUs are known yet. A node reports them at its first GPU job, or as soon as \
              `gpupower-hook agent` runs there."
            .to_owned(),
        _ => table(
            [
                "NODE", "GPU", "MODEL", "PROFILES", "LIMIT", "JOB", "GROUP", "STATE", "",
            ],
            gpus.iter().map(row),
        ),
    };
    for notice in &notices {
        let gap = if text.is_empty() { "" } else { "\n" };
        text += &format!("{gap}{notice}\n");
    }
    Ok(if args.summary {
        Outcome::new(
            &Totals {
                summary: &summary,
                notices: &notices,
            },
            text,
        )
    } else {
        Outcome::new(&json!({"gpus": gpus, "notices": notices}), text)
    })
}

fn row(gpu: &GpuView) -> [String; 9] {
    let usage = gpu.usage();
    let state = match usage.partitions {
        0 => gpu.state.to_string(),
        all => format!(
            "{} ({}/{all} partitions)",
            gpu.state, usage.partitions_assigned
        ),
    };
    [
        gpu.node.clone(),
        gpu.index.to_string(),
        gpu.model.clone(),
        list(&gpu.enforced_profiles),
        or_dash(gpu.limit_w),
        list(&gpu.jobs),
        or_dash(gpu.group.as_ref()),
        state,
        gpu.fault.clone().or(gpu.reason.clone()).unwrap_or_default(),
    ]
}

fn totals(summary: &Summary) -> String {
    let row = |(what, tally): (&str, Tally)| {
        let [total, assigned, unassigned] =
            [tally.total, tally.assigned, tally.unassigned].map(|it| it.to_string());
        [what.to_owned(), total, assigned, unassigned]
    };
    let rows = [
        ("GPUs", summary.gpus),
        ("MIG partitions", summary.partitions),
    ]
    .map(row);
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
    text.extend(
        rarer
            .iter()
            .filter(|(_, count)| *count > 0)
            .map(|(what, count)| format!("{what}: {count}\n")),
    );
    if !summary.models.is_empty() {
        let rows = summary
            .models
            .iter()
            .map(|(model, count)| [model.clone(), count.to_string()]);
        text += &format!("\n{}", table(["MODEL", "GPUS"], rows));
    }
    text
}
