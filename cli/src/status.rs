//! `gpupower status`: one screen.

use api::calls::ShowStatus;
use libpower::protocol::settings::Cut;
use libpower::protocol::status::{DomainView, GroupTrouble, NodeTrouble, SteeringState};
use libpower::text::count;

use crate::display::{local_time, printable, watts};
use crate::outcome::{Failure, Outcome};
use crate::source::Source;
use crate::table::table;

/// The most lines of one kind. The JSON has them all.
const MOST_LINES: usize = 5;

fn section<T>(title: &str, items: &[T], line: impl Fn(&T) -> String) -> String {
    if items.is_empty() {
        return String::new();
    }
    let lines: String = items
        .iter()
        .take(MOST_LINES)
        .map(|item| format!("  {}\n", printable(&line(item))))
        .collect();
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
    text.extend(
        status
            .node_modes
            .iter()
            .map(|(mode, nodes)| format!(", but {mode} on {nodes}")),
    );
    text += "\n\n";
    if status.domains.is_empty() {
        text += "No domain has a limit, so there is no budget.\n";
    } else {
        let row = |domain: &DomainView| {
            [
                domain.name.clone(),
                watts(domain.limit_w),
                watts(Some(domain.charge_w)),
                watts(domain.draw_w),
                watts(domain.headroom_w),
            ]
        };
        text += &table(
            ["DOMAIN", "LIMIT", "CHARGE", "DRAW", "HEADROOM"],
            status.domains.iter().take(MOST_LINES).map(row),
        );
        text += &more(status.domains.len());
    }
    if status.steering.gpus > 0 || status.steering.state == SteeringState::Off {
        text += &format!("\n{}\n", crate::steering::summary(&status.steering));
    }

    let group = |group: &GroupTrouble| {
        format!(
            "{}: {} of {} on {} ({})",
            group.group,
            group.granted_w,
            group.target_w,
            count(group.gpus, "GPU"),
            group.reason
        )
    };
    let nodes = |trouble: &NodeTrouble| format!("{}: {}", trouble.nodes, trouble.message);
    text += &section(
        "Over the limit, so nothing beneath rises",
        &status.over_limit,
        |domain| {
            format!(
                "{}: {} over its {}",
                domain.name,
                watts(domain.headroom_w.map(f64::abs)),
                watts(domain.limit_w)
            )
        },
    );
    text += &section("Starved", &status.starved, group);
    text += &section("Silent", &status.silent, nodes);
    text += &section("Faults", &status.faults, nodes);
    text += &section("Throttled", &status.throttled, group);
    text += &section("Cuts", &status.cuts, |cut: &Cut| {
        format!(
            "{} to {} from {} until {}",
            cut.domain,
            cut.limit,
            local_time(cut.from_ms),
            cut.until_ms.map_or("reset".to_owned(), local_time)
        )
    });
    Ok(Outcome::new(&status, text).with_faults(!status.healthy))
}
