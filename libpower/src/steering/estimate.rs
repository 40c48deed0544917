//! What one job wants, judged from its GPUs' mean draw, utilization and clocks.

use crate::units::Watts;

/// A GPU that draws this share of its limit may be hiding its real demand, even if its clock does not say so.
const PRESSED: f32 = 0.95;
/// What a GPU draws between two bursts, as a share of its target. A low guess makes the bursts seem higher, which is safe.
const BETWEEN_BURSTS: f32 = 0.1;
/// Utilization is too noisy to scale the draw by more. The clock guards rarer bursts.
const LEAST_BUSY: f32 = 0.5;
/// Means that differ by less than this factor are of the same work.
const SAME_WORK: f32 = 1.25;
/// A job is given this multiple of its draw.
const HEADROOM: f32 = 1.12;
/// While the multiple stays within these, nothing moves: noise must not rewrite limits.
const LEAST_HEADROOM: f32 = 1.07;
const MOST_HEADROOM: f32 = 1.25;
/// The calm steps that a job sits out before it gives anything up.
const LEAST_PATIENCE: u16 = 2;
const MOST_PATIENCE: u16 = 16;
/// A job that needs its watts back within this many steps was lowered too soon.
const TOO_SOON: u16 = 3;
/// Patience halves after this many steps in which that did not happen.
const PATIENCE_HALF_LIFE: u16 = 120;

/// The telemetry of a job's GPUs over one step. The busiest one counts, since a job waits for its slowest.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DrawSample {
    /// The highest draw while busy, as a share of the target.
    fullest: f32,
    pressed: bool,
}

/// One GPU over one step.
#[derive(Clone, Copy, Debug)]
pub struct GpuDraw {
    pub mean_w: f32,
    /// The share of the time in which a kernel ran, or 1 where that is not known.
    pub busy: f32,
    /// Its limit holds its clock down.
    pub is_held_back: bool,
    pub limit: Watts,
}

impl DrawSample {
    pub fn add(&mut self, gpu: GpuDraw, target: Watts) {
        let mean = gpu.mean_w / target.0 as f32;
        // A limit acts on the bursts, however short, and not on their mean.
        let in_bursts = BETWEEN_BURSTS + (mean - BETWEEN_BURSTS) / gpu.busy.max(LEAST_BUSY);
        self.fullest = self.fullest.max(mean).max(in_bursts);
        self.pressed |= gpu.is_held_back || gpu.mean_w >= PRESSED * gpu.limit.0 as f32;
    }

    /// The sample of both sets of GPUs together.
    pub fn with(self, other: DrawSample) -> DrawSample {
        DrawSample {
            fullest: self.fullest.max(other.fullest),
            pressed: self.pressed || other.pressed,
        }
    }

    pub fn is_pressed(&self) -> bool {
        self.pressed
    }
}

/// The default wants the whole target, as a new job does, and one whose telemetry is stale.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DemandEstimate {
    /// The share of its target that each GPU wants.
    level: f32,
    /// The steps in a row with too much headroom, and the highest draw of the latest of them.
    calm_steps: u16,
    calm_peak: f32,
    patience: u16,
    since_lowered: u16,
    /// The steps since the job was last lowered too soon, or since its patience last halved.
    since_too_soon: u16,
    /// The draw at which it last gave watts up, until it is known why it then needed them back.
    lent_at: Option<f32>,
    was_pressed: bool,
    /// The draw of work whose bursts a lower limit has cut off, although the means showed room.
    bursty_at: Option<f32>,
}

impl Default for DemandEstimate {
    fn default() -> DemandEstimate {
        DemandEstimate {
            level: 1.0,
            calm_steps: 0,
            calm_peak: 0.0,
            patience: LEAST_PATIENCE,
            since_lowered: u16::MAX,
            since_too_soon: 0,
            lent_at: None,
            was_pressed: false,
            bursty_at: None,
        }
    }
}

impl DemandEstimate {
    pub fn want(&self, minimum: Watts, target: Watts) -> Watts {
        let watts = Watts((self.level * target.0 as f32 + 0.5) as u32);
        watts.max(minimum).min(target)
    }

    pub fn wants_all(&self) -> bool {
        self.level >= 1.0
    }

    /// Takes one step's telemetry. Returns whether the want has moved.
    pub fn step(&mut self, sample: DrawSample) -> bool {
        let before = self.level;
        self.since_lowered = self.since_lowered.saturating_add(1);
        self.since_too_soon += 1;
        if self.since_too_soon == PATIENCE_HALF_LIFE {
            self.patience = (self.patience / 2).max(LEAST_PATIENCE);
            self.since_too_soon = 0;
        }
        let is_bursty = self.judge_bursts(sample);
        if sample.pressed || is_bursty {
            // The demand behind a limit is unknown, and one step too high costs less than several too low.
            self.rise_to(1.0);
        } else if sample.fullest * LEAST_HEADROOM > self.level {
            self.rise_to(sample.fullest * HEADROOM);
        } else if sample.fullest * MOST_HEADROOM < self.level {
            self.ease_off(sample.fullest);
        } else {
            self.end_calm();
        }
        self.level != before
    }

    /// A job that was held back, and with its watts back draws what it did before, has not woken: it has bursts that
    /// no mean shows. It lends nothing until its draw changes.
    fn judge_bursts(&mut self, sample: DrawSample) -> bool {
        let is_same_work =
            |then: &f32| (1.0 / SAME_WORK..SAME_WORK).contains(&(sample.fullest / then));
        let was_pressed = std::mem::replace(&mut self.was_pressed, sample.pressed);
        if was_pressed && !sample.pressed {
            self.bursty_at = self.lent_at.take().filter(is_same_work).or(self.bursty_at);
        } else if was_pressed {
            // A job that stays at its limit and draws much more has woken, whatever it draws later.
            self.lent_at
                .take_if(|then| sample.fullest >= *then * SAME_WORK);
        }
        self.bursty_at.as_ref().is_some_and(is_same_work)
    }

    fn rise_to(&mut self, level: f32) {
        if self.since_lowered <= TOO_SOON {
            self.patience = (self.patience * 2).min(MOST_PATIENCE);
            self.since_lowered = u16::MAX;
            self.since_too_soon = 0;
        }
        self.level = level.min(1.0);
        self.end_calm();
    }

    fn end_calm(&mut self) {
        self.calm_steps = 0;
        self.calm_peak = 0.0;
    }

    /// Gives up three quarters of what is unused.
    fn ease_off(&mut self, fullest: f32) {
        self.calm_steps = self.calm_steps.saturating_add(1);
        // The least share keeps a draw of zero from being approached for ever.
        self.calm_peak = self.calm_peak.max(fullest).max(0.01);
        if self.calm_steps <= self.patience {
            return;
        }
        let enough = self.calm_peak * HEADROOM;
        let nearer = enough + (self.level - enough) / 4.0;
        let is_close = nearer < self.calm_peak * MOST_HEADROOM;
        let level = if is_close { enough } else { nearer };
        if level < self.level {
            self.level = level;
            self.since_lowered = 0;
            self.lent_at = Some(self.calm_peak);
        }
        self.calm_peak = fullest;
    }
}
