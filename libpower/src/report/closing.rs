//! A run in words: the line that ends its output, and the sentences that its report shares with that.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{GpuReport, RunReport, RunState, Saved};
use crate::allocation::NodeAllocation;
use crate::hostlist::fold;
use crate::job::JobName;
use crate::span::Span;
use crate::tariff::with_currency;
use crate::text::{count, figure};
use crate::units::{JobId, Joules, Timestamp};

/// The counters move in steps of 100 ms, so less may be an error of the measurement.
const LEAST_THROTTLED_S: f64 = 0.5;
/// A running job's figures are partial if they were read longer ago than this. Clocks may be a second apart.
const FRESH: Duration = Duration::from_secs(2);

/// A job that is about to print its last line.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Closing {
    pub job_id: JobId,
    /// The line is due even if no GPU was held beneath its target.
    pub is_wanted: bool,
    /// Slurm has ended the job, so its Epilogs are on their way.
    pub has_ended: bool,
}

impl Closing {
    /// Whether a job's run is the one that is closing, or another part of the same heterogeneous job.
    pub fn is_about(&self, id: JobId, alias: Option<JobName>) -> bool {
        id == self.job_id
            || matches!(alias, Some(JobName::HetPart(leader, _)) if leader == self.job_id)
    }

    /// Whether the line may be due for a job with these allocations. Whoever asks knows only the
    /// options of the job's first part, and not those of its steps.
    pub fn consider<'a>(
        &mut self,
        allocations: impl IntoIterator<Item = &'a NodeAllocation>,
    ) -> bool {
        let mut was_held_back = false;
        for allocation in allocations {
            self.is_wanted |= allocation.gave_options();
            was_held_back |= allocation.was_held_back();
        }
        self.is_wanted || was_held_back
    }

    pub fn is_due(&self, report: &RunReport) -> bool {
        report.state != RunState::Refused
            && !report.gpus.is_empty()
            && (self.is_wanted
                || report.slowed.is_some()
                || report.saving.as_ref().is_some_and(Saved::has_cost_time))
    }
}

impl RunReport {
    /// Whether the job was slowed, for how long and why.
    pub fn speed_in_words(&self) -> String {
        let throttled = |gpu: &GpuReport| gpu.throttled_s.unwrap_or(0.0);
        if let Some(slowed) = &self.slowed {
            let mut text = format!(
                "slowed for {}, with limits as low as {} instead of {} ({})",
                Span::of_seconds(slowed.for_s),
                slowed.lowest_w,
                slowed.target_w,
                slowed.reason
            );
            let mut held = self.gpus.iter().filter(|gpu| gpu.slowed.is_some());
            if held.all(|gpu| gpu.throttled_s == Some(0.0)) {
                text += ", though it was not seen to draw that much";
            }
            return text;
        }
        let most = self
            .gpus
            .iter()
            .max_by(|a, b| throttled(a).total_cmp(&throttled(b)));
        match most {
            Some(
                gpu @ GpuReport {
                    limit_w: Some(limit),
                    ..
                },
            ) if throttled(gpu) >= LEAST_THROTTLED_S => {
                let time = Span::of_seconds(throttled(gpu));
                match &gpu.reason {
                    Some(reason) if gpu.target_w != gpu.limit_w => {
                        format!("held at a limit of {limit} for {time} ({reason})")
                    }
                    _ => format!(
                        "not slowed beyond its own limit of {limit}, which it reached for {time}"
                    ),
                }
            }
            _ if self.saving.as_ref().is_some_and(Saved::has_cost_time) => {
                "slowed only to save energy".to_owned()
            }
            _ => "not slowed".to_owned(),
        }
    }

    pub fn energy_in_words(&self) -> Option<String> {
        match self.energy_j {
            Some(joules) => Some(Joules(joules).to_string()),
            None if self.energy_at_least_j > 0.0 => {
                Some(format!("at least {}", Joules(self.energy_at_least_j)))
            }
            None => None,
        }
    }

    pub fn bill_in_words(&self) -> Option<String> {
        let mut parts = Vec::new();
        if let Some(cost) = self.cost {
            parts.push(match &self.terms.currency {
                Some(currency) => with_currency(figure(cost), Some(currency)),
                None => format!("a cost of {}", figure(cost)),
            });
        }
        parts.extend(self.co2_kg.map(|kg| format!("{} kg of CO2", figure(kg))));
        (!parts.is_empty()).then(|| parts.join(" and "))
    }

    pub fn waste_in_words(&self) -> Option<String> {
        if self.idle_gpus == 0 {
            return None;
        }
        Some(format!(
            "it hardly used {} of its {}, which left {} GPU-hours idle",
            self.idle_gpus,
            count(self.gpus.len(), "GPU"),
            figure(self.wasted_gpu_hours)
        ))
    }

    /// `missing_nodes` is how many of the job's nodes the report does not have.
    pub fn closing_line(&self, missing_nodes: usize, now: Timestamp) -> String {
        let (job, length) = (self.shown_id(), Span::of_seconds(self.length_s));
        let mut line = match self.energy_in_words() {
            Some(energy) => format!("job {job} used {energy} of GPU energy in {length}"),
            None => format!("job {job} used GPU energy that was not measured, in {length}"),
        };
        if let Some(mean_w) = self.mean_power_w {
            line += &format!(", at a mean of {mean_w:.0} W per GPU");
        }
        if let Some(bill) = self.bill_in_words() {
            line += &format!(" ({bill})");
        }
        line += &format!("; it was {}", self.speed_in_words());
        if let Some(saving) = &self.saving {
            line += &format!("; {saving}");
        }
        if let Some(waste) = self.waste_in_words() {
            line += &format!("; {waste}");
        }
        if self.gpus.iter().any(|gpu| gpu.shared) {
            line += "; these figures are of whole GPUs, which other jobs may have shared";
        }
        if let Some(why) = self.why_partial(missing_nodes, now) {
            line += &format!("; this is partial, because {why}: see `gpupower job {job}` later");
        }
        line
    }

    fn why_partial(&self, missing_nodes: usize, now: Timestamp) -> Option<String> {
        let unread = fold(
            self.gpus
                .iter()
                .filter(|gpu| gpu.energy_j.is_none())
                .map(|gpu| &gpu.node),
        );
        let age = now.since(self.read_ms.unwrap_or(now));
        if missing_nodes > 0 {
            Some(format!(
                "it has only {}, and lacks {}",
                self.nodes,
                count(missing_nodes, "other node")
            ))
        } else if !unread.is_empty() {
            Some(format!("it lacks the energy of {unread}"))
        } else if self.energy_j.is_none() || self.partial {
            Some("part of the job was not recorded".to_owned())
        } else if age > FRESH {
            Some(format!("some GPUs were last read {} ago", Span(age)))
        } else {
            None
        }
    }
}
