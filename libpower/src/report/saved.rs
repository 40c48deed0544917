//! What `--gpu-power-slowdown` has brought a run.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::RunReport;
use crate::allocation::NodeAllocation;
use crate::saving::SearchStage;
use crate::units::{Megahertz, Timestamp};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Saved {
    /// How the last search ended, and the ceiling on the SM clock that it found.
    pub outcome: SearchStage,
    pub ceiling_mhz: Option<Megahertz>,
    /// Why no search could run.
    pub obstacle: Option<String>,
    /// These two are over the whole run, with the probes, and count GPUs only.
    pub estimated_saving_pct: f64,
    pub estimated_slowdown_pct: f64,
}

impl Saved {
    pub(super) fn of(allocations: &[NodeAllocation], now: Timestamp) -> Option<Saved> {
        let mut saved = None::<Saved>;
        let (mut used_mj, mut saved_mj, mut slowdown) = (0.0, 0.0, 0.0_f64);
        for allocation in allocations {
            for gpu in &allocation.gpus {
                used_mj += gpu.totals.counted_mj() as f64;
                let Some(saving) = &gpu.saving else { continue };
                let (of_gpu_mj, lost_ms) = saving.so_far();
                saved_mj += of_gpu_mj as f64;
                slowdown = slowdown.max(
                    lost_ms as f64 / allocation.age_ms(now).saturating_sub(lost_ms).max(1) as f64,
                );
                let outcome = saving.outcome.unwrap_or_default();
                let saved = saved.get_or_insert(Saved {
                    outcome: outcome.stage,
                    ceiling_mhz: outcome.ceiling,
                    obstacle: None,
                    estimated_saving_pct: 0.0,
                    estimated_slowdown_pct: 0.0,
                });
                if saving.outcome.is_none() && saved.obstacle.is_none() {
                    saved.obstacle.clone_from(&saving.obstacle);
                }
            }
        }
        Some(Saved {
            estimated_saving_pct: 100.0 * saved_mj / (used_mj + saved_mj).max(1.0),
            estimated_slowdown_pct: 100.0 * slowdown,
            ..saved?
        })
    }

    /// For the tasks of an array or the parts of a heterogeneous job, which each have a search of their own.
    pub(super) fn of_all<'a>(runs: impl Iterator<Item = &'a RunReport>) -> Option<Saved> {
        let (mut used_j, mut unsaved_j, mut savings) = (0.0, 0.0, Vec::new());
        for run in runs {
            let saved_pct = run
                .saving
                .as_ref()
                .map_or(0.0, |it| it.estimated_saving_pct);
            used_j += run.energy_at_least_j;
            unsaved_j += run.energy_at_least_j / (1.0 - saved_pct / 100.0);
            savings.extend(&run.saving);
        }
        let slowdowns = savings.iter().map(|it| it.estimated_slowdown_pct);
        Some(Saved {
            estimated_saving_pct: 100.0 * (unsaved_j - used_j) / unsaved_j.max(1e-3),
            estimated_slowdown_pct: slowdowns.fold(0.0, f64::max),
            ..savings.into_iter().max_by_key(|it| it.ceiling_mhz)?.clone()
        })
    }

    pub fn has_cost_time(&self) -> bool {
        self.ceiling_mhz.is_some() || self.estimated_slowdown_pct >= 0.05
    }
}

impl fmt::Display for Saved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(ceiling) = self.ceiling_mhz {
            write!(f, "its clocks were held at {ceiling} MHz at most")?;
        } else {
            let why = match (&self.obstacle, self.outcome) {
                (Some(obstacle), _) => obstacle,
                (_, SearchStage::NothingToSave) => "none would save energy within its slowdown",
                (_, SearchStage::Unclear) => "its load varied too much to judge its speed",
                (_, SearchStage::OtherClocks) => "something else had set them",
                _ => "the search needs a few minutes of steady work",
            };
            write!(f, "no lower clocks were kept, because {why}")?;
        }
        if self.has_cost_time() {
            let (saving, slowdown) = (self.estimated_saving_pct, self.estimated_slowdown_pct);
            write!(
                f,
                ", with an estimated saving of {saving:.1}% of GPU energy and slowdown of {slowdown:.1}%"
            )?;
        }
        Ok(())
    }
}
