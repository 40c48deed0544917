//! What a job would draw, and how much a limit slows it. docs/simulate.md names the sources.

/// Every second percentile of per-GPU draw in Shanghai AI Lab's Kalos and Seren clusters
/// (AcmeTrace, CC BY 4.0), pooled, rounded and cut off at the A100's limit of 400 W. The lowest is
/// the first percentile.
const ACME_W: [f32; 51] = [
    60.0, 61.0, 62.0, 62.0, 63.0, 63.0, 63.0, 64.0, 64.0, 64.0, 65.0, 65.0, 66.0, 67.0, 68.0, 72.0,
    74.0, 77.0, 89.0, 91.0, 92.0, 94.0, 94.0, 96.0, 97.0, 99.0, 101.0, 105.0, 114.0, 120.0, 126.0,
    136.0, 160.0, 193.0, 234.0, 270.0, 300.0, 323.0, 342.0, 359.0, 373.0, 383.0, 389.0, 393.0,
    397.0, 400.0, 400.0, 400.0, 400.0, 400.0, 400.0,
];
const ACME_MAX_W: f32 = 400.0;
/// The share of that distribution above half of the limit, which counts as busy.
const ACME_BUSY: f64 = 0.34;

/// Points of (limit / unlimited draw, speed). Each curve starts at (0, 0) and ends at (1, 1).
type Curve = [(f32, f32)];

#[rustfmt::skip]
const CURVES: [&Curve; 5] = [
    // H100, Llama 3 8B pretraining and ViT-L/16 training: Mayr et al., arXiv 2603.16164.
    &[(0.286, 0.320), (0.429, 0.594), (0.571, 0.821), (0.714, 0.915), (0.857, 0.966)],
    &[(0.309, 0.380), (0.464, 0.702), (0.618, 0.846), (0.773, 0.915), (0.927, 0.973)],
    // V100, A40 and RTX 6000: medians over the workloads that Zeus measured (You et al., NSDI 2023).
    &[(0.4, 0.532), (0.5, 0.669), (0.6, 0.727), (0.7, 0.842), (0.8, 0.900), (0.9, 0.937)],
    &[(0.4, 0.283), (0.5, 0.399), (0.6, 0.575), (0.7, 0.835), (0.8, 0.936), (0.9, 0.973)],
    &[(0.4, 0.422), (0.5, 0.647), (0.6, 0.785), (0.7, 0.859), (0.8, 0.916), (0.9, 0.946)],
];

/// The GPUs of one job differ in draw by up to this share, either way.
const GPU_SPREAD: f32 = 0.03;
/// A reading of the draw is off by up to this share, either way.
const SENSOR_ERROR: f32 = 0.02;

/// SplitMix64, written out so that a replay gives the same figures in every release.
#[derive(Clone, Debug)]
pub(super) struct Rng(pub u64);

impl Rng {
    /// From 0 up to 1.
    fn uniform(&mut self) -> f32 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mut bits = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (bits >> 40) as i32 as f32 / (1 << 24) as f32
    }

    fn around_one(&mut self, spread: f32) -> f32 {
        1.0 + spread * (2.0 * self.uniform() - 1.0)
    }

    /// What telemetry shows of a draw.
    pub fn reading_of(&mut self, draw_w: f32) -> f32 {
        draw_w * self.around_one(SENSOR_ERROR)
    }
}

/// How jobs alternate between busy and quiet phases.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BusyPattern {
    /// The share of a job's time that is busy: above 0, and at most 1.
    pub busy_share: f64,
    /// The mean length of a busy phase.
    pub busy_phase_s: f64,
}

impl Default for BusyPattern {
    fn default() -> BusyPattern {
        BusyPattern {
            busy_share: ACME_BUSY,
            busy_phase_s: 300.0,
        }
    }
}

impl BusyPattern {
    /// The draw of a GPU without a job, as a share of its maximum.
    pub const IDLE: f32 = ACME_W[0] / ACME_MAX_W;

    pub fn phases(self, seed: u64) -> Phases {
        let mut rng = Rng(seed.wrapping_mul(0xd134_2543_de82_ef95));
        let mut phases = Phases {
            workload: self,
            curve: CURVES[(rng.uniform() * CURVES.len() as f32) as usize],
            // The first phase is the opposite of this.
            is_busy: f64::from(rng.uniform()) >= self.busy_share,
            rng,
            level: 0.0,
            left_s: 0.0,
        };
        phases.advance(0.0);
        phases
    }
}

/// One job's phases. They move with the job's progress, so a slowed job's phases last longer.
#[derive(Clone, Debug)]
pub struct Phases {
    workload: BusyPattern,
    curve: &'static Curve,
    rng: Rng,
    is_busy: bool,
    /// What the job would draw without a limit, as a share of the GPU's maximum.
    pub level: f32,
    /// The work left in this phase, in seconds at full speed.
    pub left_s: f64,
}

impl Phases {
    /// Returns whether a new phase has begun.
    pub fn advance(&mut self, work_s: f64) -> bool {
        self.left_s -= work_s;
        let is_over = self.left_s <= 0.0;
        while self.left_s <= 0.0 {
            self.begin_next();
        }
        is_over
    }

    fn begin_next(&mut self) {
        let BusyPattern {
            busy_share,
            busy_phase_s,
        } = self.workload;
        self.is_busy = !self.is_busy;
        let (mean_s, lowest, width) = if self.is_busy {
            (busy_phase_s, 1.0 - ACME_BUSY, ACME_BUSY)
        } else {
            let quiet_s = busy_phase_s * (1.0 - busy_share) / busy_share;
            (quiet_s, 0.0, 1.0 - ACME_BUSY)
        };
        self.left_s -= mean_s * f64::from(1.0 - self.rng.uniform()).ln();
        let quantile = lowest + width * f64::from(self.rng.uniform());
        let place = quantile * (ACME_W.len() - 1) as f64;
        let (below, above) = (ACME_W[place as usize], ACME_W[place as usize + 1]);
        self.level = (below + (above - below) * place.fract() as f32) / ACME_MAX_W;
    }

    /// What one of the job's GPUs draws, as a multiple of `level`.
    pub(super) fn gpu_factor(&mut self) -> f32 {
        self.rng.around_one(GPU_SPREAD)
    }

    /// The job's speed when its slowest GPU gets this share of what it would draw.
    pub fn speed(&self, supplied: f32) -> f32 {
        let mut below = (0.0, 0.0);
        if supplied < 1.0 {
            for &above in self.curve.iter().chain(&[(1.0, 1.0)]) {
                if supplied < above.0 {
                    return below.1
                        + (above.1 - below.1) * (supplied - below.0) / (above.0 - below.0);
                }
                below = above;
            }
        }
        1.0
    }
}
