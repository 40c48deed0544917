//! What takes watts from the budget or should guard it: nodes in maintenance, and meters.

use api::calls::ShowStatus;
use gres_check::rules::Finding;
use libpower::protocol::maintenance::{MaintenanceStage, MaintenanceView};
use libpower::protocol::meter::MeterView;
use libpower::text::count;

use super::CheckResult;
use crate::source::Source;
use crate::{maintenance, meters};

pub fn check(source: Option<&Source>) -> CheckResult {
    let Some(Ok(status)) = source.map(|source| source.call(&ShowStatus {})) else {
        return CheckResult::skipped("budget", "needs the server");
    };
    let findings = status.maintenance.iter().map(of_maintenance);
    let findings = findings.chain(status.meters.iter().filter_map(of_meter));
    let meters = count(status.meters.len(), "meter");
    let detail = format!("it has {meters}, and no node is in maintenance");
    CheckResult::new("budget", detail, findings)
}

fn of_maintenance(view: &MaintenanceView) -> Finding {
    let nodes = view.nodes.clone();
    let message = format!(
        "These nodes are in maintenance: {}.",
        maintenance::describe(view)
    );
    let finding = if view.stage == MaintenanceStage::Suspended {
        let fix =
            "It goes on once the budget has room again; `gpupower status` shows what takes it.";
        Finding::error("budget", message, fix)
    } else {
        let fix = format!("When the work is done, run `gpupower maintenance end -n {nodes}`.");
        Finding::warning("budget", message, fix)
    };
    Finding { nodes, ..finding }
}

fn of_meter(meter: &MeterView) -> Option<Finding> {
    let fix = if meter.fault.is_some() {
        "Mend the meter or its section in gpupower.toml, and run `gpupower config reload`."
    } else if meter.is_over_limit {
        "Find the load that gpupower does not know of, or raise the base load."
    } else {
        return None;
    };
    Some(Finding::error("budget", meters::line(meter), fix))
}
