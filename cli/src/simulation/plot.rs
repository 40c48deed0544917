//! Draws the load over time, and work against budget, as SVG.

use super::model::{Scenario, SimCluster, Strategy};
use super::runner::Results;
use crate::display::seconds;

const WIDTH: f64 = 900.0;
const LEFT: f64 = 70.0;
const RIGHT: f64 = 870.0;
const CHART_HEIGHT: f64 = 250.0;
/// With its title, legend and axis.
const WHOLE_CHART_HEIGHT: f64 = 380.0;

/// The work of every policy at several budgets.
pub struct BudgetSweep {
    pub workload: &'static str,
    pub window_s: f64,
    /// Rising budgets in watts, each with the policies' shares of the uncapped work.
    pub points: Vec<(f64, [f64; 6])>,
}

/// Okabe and Ito's colours, which the colour-blind can tell apart.
fn stroke(strategy: Strategy) -> &'static str {
    match strategy {
        Strategy::Uncapped => r##"stroke="#999999""##,
        Strategy::FewerGpus => r##"stroke="#cc79a7""##,
        Strategy::EqualCap => r##"stroke="#e69f00""##,
        Strategy::Fitted => r##"stroke="#009e73" stroke-dasharray="5 4""##,
        Strategy::Steered => r##"stroke="#0072b2""##,
        Strategy::Foresight => r##"stroke="#000000" stroke-dasharray="2 4""##,
    }
}

const BUDGET_STROKE: &str = r##"stroke="#d55e00" stroke-dasharray="9 4""##;

struct Axis {
    title: &'static str,
    from: f64,
    to: f64,
}

impl Axis {
    fn new(title: &'static str, from: f64, to: f64) -> Axis {
        Axis { title, from, to }
    }

    fn share(&self, value: f64) -> f64 {
        (value - self.from) / (self.to - self.from)
    }

    /// Round values, each with its label.
    fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let rough = (self.to - self.from) / 7.0;
        let exponent = rough.log10().floor();
        let steps = [1.0, 2.0, 5.0].map(|n| n * 10f64.powf(exponent));
        let step = steps.into_iter().find(|step| *step >= rough);
        let step = step.unwrap_or(10f64.powf(exponent + 1.0));
        let digits = (-step.log10().floor()).max(0.0) as usize;
        let numbers = (self.from / step).ceil() as i64..=(self.to / step) as i64;
        numbers.map(move |n| (n as f64 * step, format!("{:.digits$}", n as f64 * step)))
    }
}

struct Chart {
    top: f64,
    x: Axis,
    y: Axis,
    svg: String,
    legend_entries: f64,
}

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!("<text x=\"{x:.1}\" y=\"{y:.1}\" text-anchor=\"{anchor}\">{words}</text>\n")
}

fn polyline(points: impl IntoIterator<Item = (f64, f64)>, stroke: &str) -> String {
    let points = Vec::from_iter(points.into_iter().map(|(x, y)| format!("{x:.1},{y:.1}")));
    let points = points.join(" ");
    format!("<polyline fill=\"none\" {stroke} points=\"{points}\"/>\n")
}

impl Chart {
    fn new(row: usize, title: &str, x: Axis, y: Axis) -> Chart {
        let top = 70.0 + row as f64 * WHOLE_CHART_HEIGHT;
        let mut chart = Chart {
            top,
            x,
            y,
            svg: String::new(),
            legend_entries: 0.0,
        };
        let bottom = top + CHART_HEIGHT;
        let grid = r##"stroke="#e4e4e4" stroke-width="1""##;
        let title = text(LEFT, top - 38.0, "start", title);
        let mut svg = format!("<g font-size=\"15\" font-weight=\"bold\">{title}</g>\n");
        for (value, label) in chart.x.ticks() {
            let (x, _) = chart.place((value, 0.0));
            svg += &polyline([(x, top), (x, bottom)], grid);
            svg += &text(x, bottom + 18.0, "middle", &label);
        }
        for (value, label) in chart.y.ticks() {
            let (_, y) = chart.place((0.0, value));
            svg += &polyline([(LEFT, y), (RIGHT, y)], grid);
            svg += &text(LEFT - 8.0, y + 4.0, "end", &label);
        }
        svg += &text((LEFT + RIGHT) / 2.0, bottom + 38.0, "middle", chart.x.title);
        let y_title = text(-top - CHART_HEIGHT / 2.0, 20.0, "middle", chart.y.title);
        chart.svg = svg + &format!("<g transform=\"rotate(-90)\">{y_title}</g>\n");
        chart
    }

    fn place(&self, (x, y): (f64, f64)) -> (f64, f64) {
        (
            LEFT + self.x.share(x) * (RIGHT - LEFT),
            self.top + (1.0 - self.y.share(y)) * CHART_HEIGHT,
        )
    }

    fn line(&mut self, name: &str, stroke: &str, points: impl IntoIterator<Item = (f64, f64)>) {
        let (x, y) = (LEFT + self.legend_entries * 114.0, self.top - 16.0);
        self.legend_entries += 1.0;
        self.svg += &polyline(points.into_iter().map(|point| self.place(point)), stroke);
        self.svg += &polyline([(x, y), (x + 22.0, y)], stroke);
        self.svg += &text(x + 28.0, y + 4.0, "start", name);
    }
}

fn draw_over_time(scenario: Scenario, results: &Results) -> Chart {
    let cluster = scenario.cluster;
    let shown = [Strategy::Uncapped, Strategy::EqualCap, Strategy::Steered];
    let all = shown.map(|strategy| results.of(strategy));
    let length_s = all.iter().map(|it| it.length_s).fold(0.0, f64::max);
    let peaks_w = all.iter().map(|result| result.peak_w);
    let highest_w = peaks_w.fold(cluster.budget_w, f64::max);
    let (title, unit_s) = match length_s {
        ..7200.0 => ("minutes", 60.0),
        ..259_200.0 => ("hours", 3600.0),
        _ => ("days", 86_400.0),
    };
    let x = Axis::new(title, 0.0, length_s / unit_s);
    let y = Axis::new("highest draw (kW)", 0.0, highest_w * 1.08 / 1e3);
    let title = format!(
        "Draw against the limit (a model of a {} cluster)",
        scenario.workload.name
    );
    let mut chart = Chart::new(0, &title, x, y);
    for (strategy, result) in shown.iter().zip(all) {
        let points = result.draw.peaks_w.iter().enumerate().map(|(at, watts)| {
            let middle_s = (at as f64 + 0.5) * result.draw.stretch_s;
            (middle_s.min(length_s) / unit_s, watts / 1e3)
        });
        chart.line(&strategy.to_string(), stroke(*strategy), points);
    }
    let ends = [0.0, chart.x.to].map(|time| (time, cluster.budget_w / 1e3));
    chart.line("budget", BUDGET_STROKE, ends);
    chart
}

fn work_against_budget(row: usize, cluster: &SimCluster, sweep: &BudgetSweep) -> Chart {
    let budgets_kw = sweep.points.iter().map(|(watts, _)| watts / 1e3);
    let lowest_kw = budgets_kw.clone().fold(f64::INFINITY, f64::min);
    let highest_kw = budgets_kw.clone().fold(0.0, f64::max);
    let x = Axis::new("budget (kW)", lowest_kw * 0.97, highest_kw * 1.01);
    let y = Axis::new("work (% of uncapped)", 0.0, 105.0);
    let window = seconds(sweep.window_s);
    let title = format!(
        "Work against budget (a model of a {} cluster, with the queue kept full for {window})",
        sweep.workload
    );
    let mut chart = Chart::new(row, &title, x, y);
    for strategy in Strategy::ALL {
        let shares = sweep.points.iter().map(|(_, all)| all[strategy as usize]);
        let points = budgets_kw.clone().zip(shares.map(|share| share * 100.0));
        chart.line(&strategy.to_string(), stroke(strategy), points);
    }
    let ends = [0.0, chart.y.to].map(|work| (cluster.budget_w / 1e3, work));
    chart.line("budget", BUDGET_STROKE, ends);
    chart
}

pub fn svg(scenario: Scenario, results: &Results, sweeps: &[BudgetSweep]) -> String {
    let mut charts = draw_over_time(scenario, results).svg;
    for (sweep, row) in sweeps.iter().zip(1..) {
        charts += &work_against_budget(row, scenario.cluster, sweep).svg;
    }
    let height = (1 + sweeps.len()) as f64 * WHOLE_CHART_HEIGHT;
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" role="img" font-family="sans-serif" font-size="13" stroke-width="1.6" stroke-linejoin="round">
<title>gpupower simulate: draw against the limit, and work against budget</title>
<rect width="{WIDTH}" height="{height}" fill="white"/>
{charts}</svg>
"#
    )
}
