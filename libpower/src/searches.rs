//! The searches for a clock ceiling of all jobs that have one, fed from their nodes' reports.

use std::collections::BTreeMap;

use crate::allocation::NodeAllocation;
use crate::protocol::sync::GpuState;
use crate::saving::{Sample, Search, Setting};
use crate::slowdown::Slowdown;
use crate::units::{Milliwatts, Watts};

/// A limit that holds a GPU back has changed its speed if it has moved by this share.
const MOVED_LIMIT: f64 = 0.02;

/// What a GPU's samples were taken under, besides the ceiling.
#[derive(Clone, Copy, Debug)]
struct Conditions {
    limit: Watts,
    is_held_back: bool,
    /// Which of the signals that a GPU may lack it gave.
    signals: [bool; 3],
    /// The limit that held it back when it last ran without a ceiling.
    binding_limit: Option<Watts>,
}

impl Conditions {
    fn of(state: &GpuState, last: Option<Conditions>) -> Conditions {
        let (signals, limit) = (state.signals, state.configured().unwrap_or_default());
        Conditions {
            limit,
            is_held_back: signals.is_held_back,
            signals: [
                signals.memory_pct.is_some(),
                signals.pipes.is_some(),
                signals.dram.is_some(),
            ],
            binding_limit: match signals.ceiling {
                Some(_) => last.and_then(|last| last.binding_limit),
                None => signals.is_held_back.then_some(limit),
            },
        }
    }

    /// A ceiling keeps the GPU from showing what the higher limit would let it do.
    fn hides_a_raise(self) -> bool {
        self.binding_limit
            .is_some_and(|low| self.limit > low && has_moved(low, self.limit))
    }

    fn is_unlike(self, last: Conditions) -> bool {
        self.signals != last.signals
            || (self.is_held_back || last.is_held_back) && has_moved(last.limit, self.limit)
    }
}

fn has_moved(from: Watts, to: Watts) -> bool {
    (to.as_f64() - from.as_f64()).abs() > MOVED_LIMIT * from.as_f64()
}

#[derive(Clone, Debug)]
struct JobSearch {
    bound: Slowdown,
    /// Their UUIDs, in order.
    gpus: Vec<String>,
    /// By GPU, at its last sample.
    conditions: Vec<Option<Conditions>>,
    search: Search,
}

/// `K` names a job.
#[derive(Clone, Debug)]
pub struct Searches<K>(BTreeMap<K, JobSearch>);

impl<K> Default for Searches<K> {
    fn default() -> Self {
        Searches(BTreeMap::new())
    }
}

impl<K: Ord + Clone> Searches<K> {
    pub fn jobs(&self) -> impl Iterator<Item = &K> {
        self.0.keys()
    }

    pub fn setting(&self, job: &K) -> Option<Setting> {
        Some(self.0.get(job)?.search.setting())
    }

    /// Starts, restarts or ends a job's search, so that it is over those GPUs of these allocations that ask for one.
    pub fn follow<'a>(
        &mut self,
        job: K,
        allocations: impl IntoIterator<Item = &'a NodeAllocation>,
    ) {
        let (mut gpus, mut bounds, mut base_load_w) = (Vec::new(), Vec::new(), 0.0);
        let mut is_held_up = false;
        for allocation in allocations {
            let share_w = allocation.base_load_share.map_or(0.0, watts);
            for gpu in &allocation.gpus {
                base_load_w += share_w;
                if let Some(saving) = &gpu.saving
                    && let Some(bound) = saving.bound
                {
                    is_held_up |= saving.obstacle.is_some();
                    gpus.push(gpu.uuid.clone());
                    bounds.push(bound);
                }
            }
        }
        gpus.sort();
        let Some(bound) = bounds.into_iter().min().filter(|_| !is_held_up) else {
            self.0.remove(&job);
            return;
        };
        if self
            .0
            .get(&job)
            .is_none_or(|old| (old.bound, &old.gpus) != (bound, &gpus))
        {
            let search = Search::new(gpus.len(), bound, base_load_w);
            let conditions = vec![None; gpus.len()];
            self.0.insert(
                job,
                JobSearch {
                    bound,
                    gpus,
                    conditions,
                    search,
                },
            );
        }
    }

    /// Takes a GPU's state from a report. It counts if the GPU is the job's, and was sampled under the present setting.
    pub fn observe(&mut self, job: &K, state: &GpuState) {
        let Some(JobSearch {
            gpus,
            conditions,
            search,
            ..
        }) = self.0.get_mut(job)
        else {
            return;
        };
        let signals = state.signals;
        let Ok(at) = gpus.binary_search(&state.uuid) else {
            return;
        };
        if state.has_old_draw || signals.is_unsettled || signals.ceiling != search.setting().ceiling
        {
            return;
        }
        if signals.has_other_clocks {
            return search.stand_back();
        }
        let last = conditions[at];
        let now = *conditions[at].insert(Conditions::of(state, last));
        if now.hides_a_raise() {
            search.forget();
        } else if last.is_some_and(|last| now.is_unlike(last)) {
            search.disturb();
        } else if let Some(sample) = sample_of(state) {
            search.observe(at, sample);
        }
    }
}

fn watts(milliwatts: Milliwatts) -> f64 {
    f64::from(milliwatts.0) / 1000.0
}

fn sample_of(state: &GpuState) -> Option<Sample> {
    let signals = state.signals;
    let percent = |thousandths: Option<u32>| f64::from(thousandths.unwrap_or(0)) / 10.0;
    Some(Sample {
        clock_mhz: signals.clock.filter(|clock| clock.0 > 0)?.0.into(),
        utilization: state.utilization_pct?.into(),
        memory: signals.memory_pct.unwrap_or(0).into(),
        pipes: percent(signals.pipes),
        dram: percent(signals.dram),
        draw_w: watts(state.mean_draw()?),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_that_lacks_a_signal_is_not_compared_with_those_that_have_it() {
        let mut state = GpuState::default();
        let without = Conditions::of(&state, None);
        state.signals.pipes = Some(200);
        let with = Conditions::of(&state, Some(without));
        assert!(with.is_unlike(without) && without.is_unlike(with));
        assert!(!with.is_unlike(with));
    }
}
