//! `gpupower status`: one screen.

use api::calls::ShowStatus;
use libpower::protocol::status::{DomainView, GroupTrouble, NodeTrouble, QueueView, SteeringState};
use libpower::protocol::sync::Mode;
use libpower::text::count;

use crate::display::{printable, watts};
use crate::domain::cut_line;
use crate::outcome::{Failure, Outcome};
use crate::source::Source;
use crate::table::{Column, table_of};
use crate::{maintenance, meters};

/// The most lines of one kind. The JSON has them all.
const MOST_LINES: usize = 5;

fn section<T>(title: &str, items: &[T], line: impl Fn(&T) -> String) -> String {
    if items.is_empty() {
        return String::new();
    }
    let shown = items.iter().take(MOST_LINES);
    let lines = String::from_iter(shown.map(|item| format!("  {}\n", printable(&line(item)))));
    format!("\n{title}:\n{lines}{}", more(items.len()))
}

fn more(total: usize) -> String {
    if total > MOST_LINES {
        format!("  and {} more, which --json lists\n", total - MOST_LINES)
    } else {
        String::new()
    }
}

pub fn run(source: &Source) -> Result<Outcome, Failure> {
    let mut status = source.call(&ShowStatus {})?;
    if let Some(error) = &source.config.error {
        status.healthy = false;
        status.faults.push(NodeTrouble {
            nodes: "this machine".to_owned(),
            message: error.clone(),
        });
    }
    let mut text = format!(
        "{}: {}, {} ({} in use), {}; mode {}",
        if status.healthy {
            "Healthy"
        } else {
            "Needs attention"
        },
        count(status.nodes, "node"),
        count(status.gpus, "GPU"),
        status.gpus_in_use,
        count(status.groups, "group"),
        status.mode
    );
    for (mode, nodes) in &status.node_modes {
        text += &format!(", but {mode} on {nodes}");
    }
    text += "\n\n";
    if !status.domains.is_empty() {
        text += &domain_table(&status.domains);
        text += "ALLOTTED is what a domain would draw with every GPU at its limit.\n";
        if status.idle_spare_w.0 > 0 {
            let spare = status.idle_spare_w;
            text += &format!("Idle GPUs have {spare} of that, which they give up to any job.\n");
        }
    } else if status.budgeted_pools.is_empty() {
        text += "No domain has a limit, so there is no budget. `gpupower budget set` makes one.\n";
    } else {
        let pools = status.budgeted_pools.join(", ");
        text += &format!(
            "The cluster as a whole has no budget, and these pools have their own: {pools}.\n"
        );
    }
    if status.steering.gpus > 0 || status.steering.state == SteeringState::Off {
        text += &format!("\n{}\n", crate::steering::summary(&status.steering));
    }
    text += &queue_line(&status.queue);

    let over_limit = match status.mode {
        Mode::Enforce => "Over the limit, so no GPU there gets more power until that is over",
        _ => "Could go over the limit, because no budget is enforced in this mode",
    };
    text += &section(over_limit, &status.over_limit, excess_line);
    text += &section(
        "Starved, with less than the least power that a job should get",
        &status.starved,
        group_line,
    );
    if !status.starved.is_empty() && !status.queue.is_on && status.queue.offered_w.is_some() {
        text += "  To make jobs wait for power instead, see `gpupower setup --queue`.\n";
    }
    text += &section("Silent", &status.silent, nodes_line);
    text += &section("Faults", &status.faults, nodes_line);
    text += &section("Warnings", &status.warnings, nodes_line);
    status
        .meters
        .sort_by_key(|it| (!it.is_over_limit, it.fault.is_none()));
    text += &section("Meters", &status.meters, meters::line);
    text += &section("Maintenance", &status.maintenance, maintenance::status_line);
    text += &section(
        "Throttled, with less power than they ask for",
        &status.throttled,
        group_line,
    );
    text += &section("Cuts", &status.cuts, cut_line);
    Ok(Outcome::new(&status, text).with_faults(!status.healthy))
}

fn queue_line(queue: &QueueView) -> String {
    match queue.offered_w {
        Some(offered) if queue.is_on => format!(
            "\nJobs wait for power in Slurm's queue. Running jobs hold {} of {offered}.\n",
            queue.used_w
        ),
        _ => String::new(),
    }
}

fn domain_table(domains: &[DomainView]) -> String {
    let columns: [Column<DomainView>; 5] = [
        ("DOMAIN", |domain| domain.name.clone()),
        ("LIMIT", |domain| watts(domain.limit_w)),
        ("ALLOTTED", |domain| watts(Some(domain.charge_w))),
        ("DRAW", |domain| watts(domain.draw_w)),
        ("HEADROOM", |domain| watts(domain.headroom_w)),
    ];
    table_of(&domains[..domains.len().min(MOST_LINES)], columns) + &more(domains.len())
}

fn excess_line(domain: &DomainView) -> String {
    let excess = watts(domain.headroom_w.map(f64::abs));
    let limit = watts(domain.limit_w);
    format!("{}: {excess} over its {limit}", domain.name)
}

fn group_line(group: &GroupTrouble) -> String {
    let gpus = count(group.gpus, "GPU");
    format!(
        "{}: {} of {} on {gpus} ({})",
        group.description, group.granted_w, group.target_w, group.reason
    )
}

fn nodes_line(trouble: &NodeTrouble) -> String {
    format!("{}: {}", trouble.nodes, trouble.message)
}
