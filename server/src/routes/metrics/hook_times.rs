//! A histogram of the time that each kind of hook takes.

use std::collections::BTreeMap;
use std::time::Duration;

use api::hook_time::Hook;

use super::text::{Labels, Page};

const NAME: &str = "gpupower_hook_duration_seconds";
const BOUNDS_S: [f64; 12] = [
    0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0,
];

#[derive(Default)]
struct Histogram {
    /// By bound: how many took at most that long.
    within: [u64; BOUNDS_S.len()],
    count: u64,
    sum_s: f64,
}

pub struct HookTimes(BTreeMap<&'static str, Histogram>);

/// Every series starts at zero, or `rate()` would miss each hook's first run.
impl Default for HookTimes {
    fn default() -> HookTimes {
        let hooks = Hook::ALL.map(Hook::name);
        HookTimes(hooks.map(|hook| (hook, Histogram::default())).into())
    }
}

impl HookTimes {
    pub fn observe(&mut self, hook: &'static str, took: Duration) {
        let histogram = self.0.entry(hook).or_default();
        let seconds = took.as_secs_f64();
        for (within, bound) in histogram.within.iter_mut().zip(BOUNDS_S) {
            *within += u64::from(seconds <= bound);
        }
        histogram.count += 1;
        histogram.sum_s += seconds;
    }

    pub fn write(&self, page: &mut Page) {
        let help = "Time from a Slurm hook's start to its last call to the server.";
        page.declare(NAME, "histogram", help);
        let bucket = format!("{NAME}_bucket");
        for (hook, histogram) in &self.0 {
            let hook = Labels::of("hook", hook);
            for (within, bound) in histogram.within.iter().zip(BOUNDS_S) {
                page.sample(&bucket, &hook.and("le", &bound.to_string()), within);
            }
            page.sample(&bucket, &hook.and("le", "+Inf"), histogram.count);
            page.sample(&format!("{NAME}_sum"), &hook, histogram.sum_s);
            page.sample(&format!("{NAME}_count"), &hook, histogram.count);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_add_up_and_include_their_bound() {
        let mut times = HookTimes::default();
        for milliseconds in [250, 500, 60_000] {
            times.observe("prolog", Duration::from_millis(milliseconds));
        }
        let mut page = Page::default();
        times.write(&mut page);
        for line in [
            r#"_bucket{hook="prolog",le="0.1"} 0"#,
            r#"_bucket{hook="prolog",le="0.25"} 1"#,
            r#"_bucket{hook="prolog",le="30"} 2"#,
            r#"_bucket{hook="prolog",le="+Inf"} 3"#,
            r#"_sum{hook="prolog"} 60.75"#,
            r#"_count{hook="epilog"} 0"#,
        ] {
            assert!(page.0.contains(&format!("{NAME}{line}\n")), "{line}");
        }
    }
}
