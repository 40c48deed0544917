//! One job's search. It measures without a ceiling, probes up to three lower ones, measures without one again to see
//! that the work is still the same, and holds the best until the work changes.

use super::curve::Curve;
use super::level::{Level, Sample};
use super::{ClockEffect, SearchStage, Setting};
use crate::slowdown::Slowdown;
use crate::units::Megahertz;

/// The samples of each GPU in one step. A step whose samples disagree takes up to twice as many.
const FIRST_SAMPLES: usize = 5;
const SAMPLES: usize = 4;
const MOST_PROBES: usize = 3;
/// Beneath two thirds of its clock a GPU's voltage hardly falls any more, so nothing is saved there.
const MOST_STRETCH: f64 = 0.5;
/// A held ceiling may lose this much more than the bound before it counts as wrong.
const TOLERANCE: f64 = 0.02;
/// This many samples in a row that are unlike the held level are a new phase.
const SAMPLES_OF_A_PHASE: u32 = 3;
/// A held ceiling is checked against the bound again after each this many samples.
const SAMPLES_OF_A_CHECK: usize = 12;
/// The samples after which a search starts again anyway, and the same after one that could judge nothing.
const LONGEST_HOLD: u32 = 720;
const LONGEST_DOUBT: u32 = 60;
const MOST_KNOWN_PHASES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    Measuring,
    Probing,
    Confirming,
    /// The first samples under the setting that was found.
    Checking,
    Holding,
}

#[derive(Clone, Debug, Default)]
struct Member {
    samples: Vec<Sample>,
    /// Those that it has given without a ceiling, in this search.
    free_samples: Vec<Sample>,
    unlike_in_a_row: u32,
    held_for: u32,
}

#[derive(Clone, Debug)]
pub struct Search {
    bound: f64,
    base_load_w: f64,
    step: Step,
    setting: Setting,
    members: Vec<Member>,
    /// The members that have yet to give this step's samples.
    awaited: usize,
    wanted_samples: usize,
    /// By member: its level without a ceiling, and under the one that is held.
    free: Vec<Level>,
    held: Vec<Level>,
    probes: Vec<(Megahertz, Vec<Level>)>,
    /// The loss, in intervals, that the bound has allowed in this search and its probes have not used.
    credit: f64,
    /// Work that comes back gets its setting without probes.
    known_phases: Vec<(Vec<Level>, Setting)>,
}

impl Search {
    /// `base_load_w` is the job's part of what its nodes draw besides, which goes on for as long as the job.
    pub fn new(gpus: usize, bound: Slowdown, base_load_w: f64) -> Search {
        Search {
            bound: bound.share(),
            base_load_w,
            step: Step::Measuring,
            setting: Setting::default(),
            members: vec![Member::default(); gpus],
            awaited: gpus,
            wanted_samples: FIRST_SAMPLES,
            free: Vec::new(),
            held: Vec::new(),
            probes: Vec::new(),
            credit: 0.0,
            known_phases: Vec::new(),
        }
    }

    pub fn setting(&self) -> Setting {
        self.setting
    }

    /// Takes a sample that one of the GPUs has given under the present setting.
    pub fn observe(&mut self, gpu: usize, sample: Sample) {
        if self.step == Step::Holding {
            return self.watch(gpu, sample);
        }
        let samples = &mut self.members[gpu].samples;
        // Another node may be slow to report.
        if samples.len() < 2 * FIRST_SAMPLES {
            samples.push(sample);
            self.awaited -= usize::from(samples.len() == self.wanted_samples);
        }
        if self.awaited == 0 {
            self.end_step();
        }
    }

    /// A GPU's clocks are someone else's, and a ceiling would replace them.
    pub fn stand_back(&mut self) {
        self.hold_none(SearchStage::OtherClocks);
    }

    /// Begins again, because something else than the ceiling has changed a GPU's speed or its signals.
    pub fn disturb(&mut self) {
        if !matches!(self.step, Step::Checking | Step::Holding) {
            self.restart();
        }
    }

    /// Begins again whatever it has found, because that was measured under a limit that has since risen.
    pub fn forget(&mut self) {
        self.known_phases.clear();
        self.restart();
    }

    fn begin(&mut self, step: Step, setting: Setting) {
        (self.step, self.setting) = (step, setting);
        for member in &mut self.members {
            member.samples.clear();
            (member.unlike_in_a_row, member.held_for) = (0, 0);
        }
        self.wanted_samples = if step == Step::Measuring {
            FIRST_SAMPLES
        } else {
            SAMPLES
        };
        self.awaited = self.members.len();
    }

    fn restart(&mut self) {
        self.probes.clear();
        self.begin(Step::Measuring, Setting::default());
    }

    fn hold_none(&mut self, stage: SearchStage) {
        self.held.clear();
        self.begin(
            Step::Holding,
            Setting {
                stage,
                ..Setting::default()
            },
        );
    }

    fn end_step(&mut self) {
        let levels: Option<Vec<Level>> = self
            .members
            .iter()
            .map(|it| Level::of(&it.samples))
            .collect();
        let Some(levels) = levels else {
            return self.take_more_samples();
        };
        let is_same_work = levels
            .iter()
            .zip(&self.free)
            .all(|(now, free)| now.may_be_same_work(free));
        match (self.step, self.setting.ceiling) {
            (Step::Measuring, _) => self.after_measuring(levels),
            (Step::Confirming, _) if are_alike(&levels, &self.free) => self.conclude(),
            (Step::Probing, Some(ceiling)) if is_same_work => {
                self.probes.push((ceiling, levels));
                self.probe_or_confirm();
            }
            (Step::Checking, _)
                if is_same_work
                    && (0..levels.len()).all(|gpu| self.keeps_bound(gpu, &levels[gpu])) =>
            {
                self.held = levels;
                self.begin(Step::Holding, self.setting);
            }
            (Step::Checking, _) => self.discard_setting(),
            _ => self.restart(),
        }
    }

    fn take_more_samples(&mut self) {
        // A probe may cost more than the bound, so it gets less time.
        let most = if self.step == Step::Probing {
            SAMPLES + 2
        } else {
            2 * SAMPLES
        };
        if self.wanted_samples >= most {
            return self.hold_none(SearchStage::Unclear);
        }
        self.wanted_samples += 1;
        let lacking = self
            .members
            .iter()
            .filter(|it| it.samples.len() < self.wanted_samples);
        self.awaited = lacking.count();
    }

    fn after_measuring(&mut self, levels: Vec<Level>) {
        for member in &mut self.members {
            member.free_samples.clone_from(&member.samples);
        }
        self.free = levels;
        self.credit = self.bound * self.wanted_samples as f64;
        match self
            .known_phases
            .iter()
            .find(|(free, _)| are_alike(free, &self.free))
        {
            Some((_, setting)) => self.begin(Step::Checking, *setting),
            None => self.probe_or_confirm(),
        }
    }

    fn probe_or_confirm(&mut self) {
        let Some(curve) = Curve::new(&self.free, &self.probes) else {
            return self.restart();
        };
        let last = curve.furthest();
        let mut setting = Setting::default();
        if !self.probes.is_empty() {
            self.credit += (self.bound - last.loss) * self.wanted_samples as f64;
            setting.effect_of_last = Some(curve.effect(last));
        }
        // Even work that slows down as much as its clock must stay within the bound, from the search's start on.
        let most_loss = self.bound + self.credit / SAMPLES as f64;
        let stretch = (1.0 + last.stretch) * (1.0 + most_loss) / (1.0 + last.loss) - 1.0;
        let ceiling = curve.ceiling_within(stretch.min(MOST_STRETCH));
        let is_new = self.probes.iter().all(|(tried, _)| ceiling < Some(*tried));
        match ceiling {
            Some(ceiling)
                if is_new && last.loss < self.bound && self.probes.len() < MOST_PROBES =>
            {
                setting.ceiling = Some(ceiling);
                setting.effect = curve.effect(curve.at(ceiling));
                self.begin(Step::Probing, setting);
            }
            _ => self.begin(Step::Confirming, setting),
        }
    }

    fn conclude(&mut self) {
        for (member, free) in self.members.iter().zip(&mut self.free) {
            *free =
                Level::of(&[&member.free_samples[..], &member.samples].concat()).unwrap_or(*free);
        }
        let Some(curve) = Curve::new(&self.free, &self.probes) else {
            return self.restart();
        };
        let ceiling = curve.best(self.bound, self.base_load_w);
        let setting = Setting {
            stage: if ceiling.is_some() {
                SearchStage::Settled
            } else {
                SearchStage::NothingToSave
            },
            ceiling,
            effect: ceiling.map_or(ClockEffect::default(), |it| curve.effect(curve.at(it))),
            effect_of_last: None,
        };
        self.known_phases.insert(0, (self.free.clone(), setting));
        self.known_phases.truncate(MOST_KNOWN_PHASES);
        self.begin(Step::Checking, setting);
    }

    fn discard_setting(&mut self) {
        self.known_phases
            .retain(|(free, _)| !are_alike(free, &self.free));
        self.restart();
    }

    fn keeps_bound(&self, gpu: usize, level: &Level) -> bool {
        let free = &self.free[gpu];
        let speed = level.speed_against(free);
        free.is_idle || speed.at_most.max(speed.at_least) * (1.0 + self.bound + TOLERANCE) >= 1.0
    }

    /// Work can change by too little for a new phase, and still by enough to break the bound.
    fn has_left_bound(&mut self, gpu: usize, sample: Sample) -> bool {
        let samples = &mut self.members[gpu].samples;
        samples.push(sample);
        if samples.len() < SAMPLES_OF_A_CHECK {
            return false;
        }
        let level = Level::of(&std::mem::take(samples));
        level.is_some_and(|level| !level.is_idle && !self.keeps_bound(gpu, &level))
    }

    fn watch(&mut self, gpu: usize, sample: Sample) {
        let member = &mut self.members[gpu];
        member.held_for += 1;
        let mut longest = LONGEST_DOUBT;
        if let Some(held) = self.held.get(gpu) {
            longest = LONGEST_HOLD;
            // A pause is no new phase.
            if held.is_idle || !sample.is_idle() {
                member.unlike_in_a_row = if held.is_unlike(&sample) {
                    member.unlike_in_a_row + 1
                } else {
                    0
                };
            }
        }
        if member.held_for >= longest {
            self.forget();
        } else if member.unlike_in_a_row >= SAMPLES_OF_A_PHASE {
            self.restart();
        } else if self.setting.ceiling.is_some() && self.has_left_bound(gpu, sample) {
            self.discard_setting();
        }
    }
}

fn are_alike(a: &[Level], b: &[Level]) -> bool {
    a.iter().zip(b).all(|(a, b)| a.is_like(b))
}
