//! A job's loss of speed and its draw against the ceiling, as far as probes have shown them.

use super::ClockEffect;
use super::level::{Level, joint_error};
use crate::units::Megahertz;

/// NVIDIA's GPUs set their clocks in steps of this, or of half of it.
const CLOCK_STEP_MHZ: f64 = 15.0;
/// A smaller saving is not worth a slower job.
const LEAST_SAVING: f64 = 0.01;

#[derive(Clone, Copy, Debug)]
pub(super) struct Point {
    /// How much longer a cycle of the clock takes.
    pub stretch: f64,
    /// How much longer the job takes at most, judged by its slowest GPU.
    pub loss: f64,
    /// Of all its GPUs.
    draw_w: f64,
    draw_error_w: f64,
}

pub(super) struct Curve {
    top_mhz: f64,
    /// By stretch, starting with no ceiling.
    points: Vec<Point>,
}

impl Curve {
    /// Absent if every GPU is idle. Each list has one level for each GPU.
    pub fn new(free: &[Level], probes: &[(Megahertz, Vec<Level>)]) -> Option<Curve> {
        let busy = free.iter().filter(|level| !level.is_idle);
        let top_mhz = busy.map(|level| level.clock_mhz).reduce(f64::max)?;
        let point = |stretch, levels: &[Level]| {
            let busy = levels.iter().zip(free).filter(|(_, free)| !free.is_idle);
            let speed = busy
                .map(|(level, free)| level.speed_against(free).at_least)
                .fold(1.0, f64::min);
            Point {
                stretch,
                loss: 1.0 / speed - 1.0,
                draw_w: levels.iter().map(|level| level.draw.value).sum(),
                draw_error_w: levels
                    .iter()
                    .fold(0.0, |error, level| joint_error(level.draw.error, error)),
            }
        };
        let mut points = vec![point(0.0, free)];
        points.extend(
            probes
                .iter()
                .map(|(ceiling, levels)| point(top_mhz / f64::from(ceiling.0) - 1.0, levels)),
        );
        points.sort_by(|a, b| a.stretch.total_cmp(&b.stretch));
        Some(Curve { top_mhz, points })
    }

    pub fn furthest(&self) -> Point {
        self.points[self.points.len() - 1]
    }

    /// The lowest ceiling that stretches a cycle by no more than this, if the clock has one.
    pub fn ceiling_within(&self, stretch: f64) -> Option<Megahertz> {
        let mhz = (self.top_mhz / (1.0 + stretch) / CLOCK_STEP_MHZ).ceil() * CLOCK_STEP_MHZ;
        (mhz < self.top_mhz).then_some(Megahertz(mhz as u32))
    }

    /// Between two probes, straight lines err on the safe side, because both curves bend upward.
    /// Beyond the last, the worst is assumed.
    pub fn at(&self, ceiling: Megahertz) -> Point {
        let stretch = self.top_mhz / f64::from(ceiling.0) - 1.0;
        let next = self
            .points
            .partition_point(|point| point.stretch < stretch)
            .max(1);
        let near = self.points[next - 1];
        let worst_loss = (1.0 + near.loss) * (1.0 + stretch) / (1.0 + near.stretch) - 1.0;
        let Some(far) = self.points.get(next) else {
            let draw_w = near.draw_w * (1.0 + near.loss) / (1.0 + worst_loss);
            return Point {
                stretch,
                loss: worst_loss,
                draw_w,
                ..near
            };
        };
        let part = (stretch - near.stretch) / (far.stretch - near.stretch);
        Point {
            stretch,
            loss: worst_loss.min(near.loss + part * (far.loss - near.loss)),
            draw_w: near.draw_w + part * (far.draw_w - near.draw_w),
            draw_error_w: part * joint_error(far.draw_error_w, self.points[0].draw_error_w),
        }
    }

    pub fn effect(&self, point: Point) -> ClockEffect {
        ClockEffect::new(point.loss, point.draw_w / self.points[0].draw_w)
    }

    /// The ceiling that uses the least energy within the bound, if that is clearly less than with none.
    pub fn best(&self, bound: f64, base_load_w: f64) -> Option<Megahertz> {
        let lowest = self.ceiling_within(self.furthest().stretch + 1e-9)?;
        let ceilings = (lowest.0..self.top_mhz as u32)
            .step_by(CLOCK_STEP_MHZ as usize)
            .map(Megahertz);
        let free_w = self.points[0].draw_w + base_load_w;
        let (mut best, mut least_energy) = (None, 1.0 - LEAST_SAVING);
        for ceiling in ceilings {
            let point = self.at(ceiling);
            let energy =
                (point.draw_w + point.draw_error_w + base_load_w) / free_w * (1.0 + point.loss);
            if point.loss <= bound && energy < least_energy {
                (best, least_energy) = (Some(ceiling), energy);
            }
        }
        best
    }
}
