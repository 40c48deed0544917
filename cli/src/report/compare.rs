//! `gpupower report --compare`.

use api::calls::CompareRuns;
use libpower::report::{Comparison, MeasuredRuns};
use libpower::text::figure;
use libpower::usage::{Interval, RunFilter};

use crate::display::{notes, seconds, watts};
use crate::outcome::{Failure, Outcome};
use crate::source::Source;
use crate::table::table;

pub fn run(source: &Source, filter: RunFilter, window: Interval) -> Result<Outcome, Failure> {
    let report = source.call(&CompareRuns { filter })?;
    let mut text = super::title(window);
    if !report.comparisons.is_empty() {
        text += &format!(
            "Measured, as medians of the runs\n{}\n",
            measured(&report.comparisons)
        );
    }
    if report.comparisons.iter().any(|it| it.estimated.is_some()) {
        text += "Estimated, if runs of one name do the same work\n";
        text += &estimated(&report.comparisons);
    } else {
        text += "There is nothing to compare. That takes jobs of the same --job-name on the same model and number of GPUs, \
                 which have ended well both with and without a profile or a cap, and which nothing else has slowed.\n";
    }
    text += &notes(&report.notices);
    Ok(Outcome::new(&report, text))
}

fn measured(comparisons: &[Comparison]) -> String {
    let mut rows = Vec::new();
    for alike in
        comparisons.chunk_by(|a, b| (&a.name, &a.model, a.gpus) == (&b.name, &b.model, b.gpus))
    {
        let work = &alike[0];
        let row = |setting: &str, runs: MeasuredRuns| {
            [
                work.name.clone(),
                work.model.clone(),
                work.gpus.to_string(),
                setting.to_owned(),
                runs.runs.to_string(),
                seconds(runs.length_s),
                figure(runs.energy_kwh),
                watts(Some(runs.mean_power_w)),
            ]
        };
        rows.extend(work.measured_without.map(|runs| row("(none)", runs)));
        rows.extend(alike.iter().map(|it| row(&it.setting, it.measured_with)));
    }
    table(
        [
            "NAME", "MODEL", "GPUS", "SETTING", "RUNS", "LENGTH", "KWH", "MEAN",
        ],
        rows,
    )
}

fn estimated(comparisons: &[Comparison]) -> String {
    let rows = comparisons.iter().filter_map(|it| {
        let effect = it.estimated?;
        Some([
            it.name.clone(),
            it.model.clone(),
            it.gpus.to_string(),
            it.setting.clone(),
            format!("{:.1}%", effect.energy_saved_pct),
            format!("{:.1}%", effect.slowdown_pct),
        ])
    });
    table(
        [
            "NAME",
            "MODEL",
            "GPUS",
            "SETTING",
            "GPU ENERGY SAVED",
            "SLOWDOWN",
        ],
        rows,
    )
}
