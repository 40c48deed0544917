//! The meters' readings.

use libpower::protocol::meter::MeterView;
use libpower::protocol::settings::BUDGET_DOMAIN;
use libpower::units::Watts;

use crate::{Ledger, Result};

pub fn meter_views(ledger: &Ledger) -> Vec<MeterView> {
    ledger.meters.views().cloned().collect()
}

/// Each node's base load, as the meter of the domain `cluster` implies it. Absent until that has been read.
pub fn metered_base_load(ledger: &Ledger) -> Result<Option<Watts>> {
    let Some(meter) = ledger.meters.views().find(|it| it.domain == BUDGET_DOMAIN) else {
        return Ok(None);
    };
    if let Some(fault) = &meter.fault {
        refuse!(
            "the meter of {BUDGET_DOMAIN} cannot be used: {fault}. Mend it, or give --base-load"
        );
    }
    if meter.reading_w.is_some() && meter.implied_base_load_w.is_none() {
        refuse!(
            "the meter of {BUDGET_DOMAIN} gives no base load while the draw of some GPUs is not \
             known; start `gpupower-hook agent` on every GPU node, or give --base-load"
        );
    }
    Ok(meter.implied_base_load_w)
}
