//! The report of GPU-hours, energy and cost, as a table or as CSV.

use api::calls::ShowUsage;
use host::node_files::NodeFiles;
use host::system::now;
use libpower::text::figure;
use libpower::usage::{Grouping, Interval, Row, Usage, UsageQuery, UsageReport};

use crate::csv_output::{csv, number, spreadsheet_text};
use crate::display::{notes, or_dash};
use crate::history;
use crate::outcome::{Failure, Outcome};
use crate::source::Source;
use crate::table::table_of_lists;

const NO_NAME: &str = "(none)";
const IDLE: &str = "(idle)";

/// Whether the report has it, its heading, and a row's cell.
type OptionalColumn<'a> = (bool, &'a str, fn(&Row) -> String);

pub fn run(
    source: &Source,
    query: UsageQuery,
    headings: &[&str],
    as_csv: bool,
) -> Result<Outcome, Failure> {
    let mut report = if source.has_server() {
        source.call(&ShowUsage { query })?
    } else {
        of_this_machine(source, query)?
    };
    report.notices.extend(remarks(&report));
    let text = if as_csv {
        csv_of(&report, headings)?
    } else {
        text_of(&report, headings)
    };
    Ok(Outcome::new(&report, text))
}

fn of_this_machine(source: &Source, query: UsageQuery) -> Result<UsageReport, Failure> {
    let (runs, tariffs) = history::of_this_machine(source, NodeFiles::all_allocations)?;
    let needs_accounts = query.account.is_some() || query.groups_by(Grouping::Account);
    let mut usage = Usage::new(
        query,
        None,
        history::accounts_from_slurm(source, needs_accounts),
        &tariffs,
    );
    let now = now();
    for (run, allocations) in runs {
        usage.add_run(&run, &allocations, now);
    }
    let mut report = usage.finish();
    report.idle = None;
    report.notices.push(
        "there is no server, so this has only the records that you can read on this machine, and \
         idle energy was not measured"
            .to_owned(),
    );
    Ok(report)
}

fn remarks(report: &UsageReport) -> Vec<String> {
    let mut remarks = Vec::new();
    if !report.total.energy_complete {
        let gap = "some jobs' energy was not measured, or not yet, and is left out; `gpupower job \
                   ID` says why";
        remarks.push(gap.to_owned());
    }
    if let Some(idle) = &report.idle
        && !idle.energy_complete
    {
        let mut gap = "idle energy was not measured".to_owned();
        if idle.energy_kwh.is_some() {
            let percent = 100.0 * idle.unmeasured_gpu_hours / idle.gpu_hours;
            gap += &format!(" for {percent:.1}% of the idle time");
        }
        remarks.push(gap + "; that takes gpupowerd, and `gpupower-hook agent` on each node");
    }
    if let Some(includes) = &report.terms.bill_includes {
        remarks.push(format!("the cost and the CO2 count {includes}"));
    }
    if matches!(report.by, Grouping::Profile | Grouping::Cap) {
        remarks.push(
            "these rows hold different jobs on different GPUs; `gpupower report --compare` \
             shows what a profile or a cap saves"
                .to_owned(),
        );
    }
    remarks
}

fn measured(value: Option<f64>, is_complete: bool) -> String {
    match value {
        Some(value) if is_complete => figure(value),
        Some(value) => format!(">={}", figure(value)),
        None => "missing".to_owned(),
    }
}

fn names_of(row: &Row, keys: usize) -> Vec<String> {
    let names = [&row.name, &row.second_name].into_iter().take(keys);
    Vec::from_iter(names.map(|name| name.as_deref().unwrap_or(NO_NAME).to_owned()))
}

/// A row that is no job's has its label under the first key.
fn label(text: &str, keys: usize) -> Vec<String> {
    Vec::from_iter([text, ""].into_iter().take(keys).map(str::to_owned))
}

/// The accounts beneath `parent`. One that has sub-accounts comes first with all their figures, and they are indented.
fn add_family<'a>(
    report: &'a UsageReport,
    parent: Option<&str>,
    depth: usize,
    lines: &mut Vec<(Vec<String>, &'a Row)>,
) {
    let indent = "  ".repeat(depth);
    let has_family = |row: &Row| report.parents.iter().any(|it| it.name == row.name);
    for family in report
        .parents
        .iter()
        .filter(|it| it.parent.as_deref() == parent)
    {
        let name = family.name.as_deref().unwrap_or_default();
        lines.push((vec![format!("{indent}{name}")], family));
        let own = report.rows.iter().find(|row| row.name == family.name);
        lines.extend(own.map(|row| (vec![format!("{indent}  (its own jobs)")], row)));
        // A circle in a damaged tree is never reached, since it has no top.
        add_family(report, Some(name), depth + 1, lines);
    }
    for row in report
        .rows
        .iter()
        .filter(|row| row.parent.as_deref() == parent && !has_family(row))
    {
        lines.push((
            vec![format!(
                "{indent}{}",
                row.name.as_deref().unwrap_or(NO_NAME)
            )],
            row,
        ));
    }
}

fn text_of(report: &UsageReport, headings: &[&str]) -> String {
    let (keys, total) = (headings.len(), &report.total);
    let mut lines = Vec::new();
    if report.parents.is_empty() {
        lines.extend(report.rows.iter().map(|row| (names_of(row, keys), row)));
    } else {
        add_family(report, None, 0, &mut lines);
    }
    lines.push((label("(all jobs)", keys), total));
    lines.extend(report.idle.iter().map(|idle| (label(IDLE, keys), idle)));

    let cost = match &report.terms.currency {
        Some(currency) => format!("COST-{currency}"),
        None => "COST".to_owned(),
    };
    // Idle GPUs have no jobs, and are not throttled.
    let columns: [OptionalColumn; 9] = [
        (true, "JOBS", |row| {
            or_dash(Some(row.jobs).filter(|_| row.jobs > 0 || row.throttled_complete))
        }),
        (true, "GPU-HOURS", |row| figure(row.gpu_hours)),
        (true, "KWH", |row| {
            measured(row.energy_kwh, row.energy_complete)
        }),
        (total.cost.is_some(), &cost, |row| {
            measured(row.cost, row.bill_complete)
        }),
        (total.co2_kg.is_some(), "CO2-KG", |row| {
            measured(row.co2_kg, row.bill_complete)
        }),
        (true, "MEAN-W", |row| {
            or_dash(row.mean_power_w.map(|watts| format!("{watts:.0}")))
        }),
        (true, "THROTTLED-HOURS", |row| match row.throttled_hours {
            None if row.jobs == 0 => "-".to_owned(),
            hours => measured(hours, row.throttled_complete),
        }),
        (true, "UNMEASURED-HOURS", |row| {
            figure(row.unmeasured_gpu_hours)
        }),
        (total.wasted_gpu_hours.is_some(), "WASTED-HOURS", |row| {
            or_dash(row.wasted_gpu_hours.map(figure))
        }),
    ];
    let columns = Vec::from_iter(columns.into_iter().filter(|(is_shown, ..)| *is_shown));
    let headings = Vec::from_iter(headings.iter().map(|heading| heading.to_uppercase()));
    let mut header = Vec::from_iter(headings.iter().map(String::as_str));
    header.extend(columns.iter().map(|(_, heading, _)| heading));
    let rows = lines.into_iter().map(|(mut cells, row)| {
        cells.extend(columns.iter().map(|(.., cell)| cell(row)));
        cells
    });
    let title = super::title(Interval {
        from: report.since_ms,
        until: report.until_ms,
    });
    title + &table_of_lists(&header, rows) + &notes(&report.notices)
}

/// There are no rows of totals or of parent accounts, so that a column adds up.
fn csv_of(report: &UsageReport, headings: &[&str]) -> Result<String, Failure> {
    let has_bill = report.terms.bill_includes.is_some();
    let columns: [OptionalColumn; 13] = [
        (true, "jobs", |row| row.jobs.to_string()),
        (true, "gpu_hours", |row| number(Some(row.gpu_hours))),
        (true, "energy_kwh", |row| number(row.energy_kwh)),
        (true, "energy_complete", |row| {
            row.energy_complete.to_string()
        }),
        (true, "unmeasured_gpu_hours", |row| {
            number(Some(row.unmeasured_gpu_hours))
        }),
        (true, "mean_power_w", |row| number(row.mean_power_w)),
        (true, "throttled_hours", |row| number(row.throttled_hours)),
        (true, "throttled_complete", |row| {
            row.throttled_complete.to_string()
        }),
        (has_bill, "cost", |row| number(row.cost)),
        (has_bill, "co2_kg", |row| number(row.co2_kg)),
        (has_bill, "bill_complete", |row| {
            row.bill_complete.to_string()
        }),
        (has_bill, "base_load_kwh", |row| {
            number(Some(row.base_load_kwh))
        }),
        (
            report.total.wasted_gpu_hours.is_some(),
            "wasted_gpu_hours",
            |row| number(row.wasted_gpu_hours),
        ),
    ];
    let columns = Vec::from_iter(columns.into_iter().filter(|(is_shown, ..)| *is_shown));
    let mut header = headings.to_vec();
    header.extend(columns.iter().map(|(_, heading, _)| heading));
    let named = report
        .rows
        .iter()
        .map(|row| (names_of(row, headings.len()), row));
    let idle = report
        .idle
        .iter()
        .map(|idle| (label(IDLE, headings.len()), idle));
    let rows = named.chain(idle).map(|(names, row)| {
        let names = names.iter().map(|name| spreadsheet_text(name));
        Vec::from_iter(names.chain(columns.iter().map(|(.., cell)| cell(row))))
    });
    csv(&header, rows, &report.notices)
}
