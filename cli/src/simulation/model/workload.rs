//! What a job would draw, and how much a limit slows it. docs/simulate.md names the sources.

use std::ops::Range;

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
/// Stretches of that distribution. Above half of the limit, a GPU counts as busy.
const IDLE: Range<f64> = 0.0..0.3;
const LIGHT: Range<f64> = IDLE.end..BUSY.start;
const PAUSED: Range<f64> = 0.0..BUSY.start;
const BUSY: Range<f64> = 0.66..1.0;

/// The draw of a GPU without a job, as a share of its maximum.
pub const IDLE_DRAW: f32 = ACME_W[0] / ACME_MAX_W;

/// One LLM job of Emerald AI's sweep (Apache-2.0).
#[derive(Debug)]
struct Curve {
    /// At each of `SWEPT_LIMITS`.
    speeds: [f32; 7],
    /// Its mean draw as a share of its peaks, when no limit cuts them.
    fill: f32,
}

/// As shares of the highest.
const SWEPT_LIMITS: [f32; 7] = [0.0, 0.25, 0.5, 0.625, 0.75, 0.875, 1.0];

/// Two fine-tunings and one inference of Llama 8B, and three pretrainings of MPT.
#[rustfmt::skip]
static CURVES: [Curve; 6] = [
    Curve { speeds: [0.0, 0.241, 0.807, 0.904, 0.951, 0.980, 1.0], fill: 0.864 },
    Curve { speeds: [0.0, 0.228, 0.784, 0.878, 0.937, 0.967, 1.0], fill: 0.858 },
    Curve { speeds: [0.0, 0.225, 0.781, 0.871, 0.931, 0.976, 1.0], fill: 0.921 },
    Curve { speeds: [0.0, 0.191, 0.624, 0.781, 0.860, 0.921, 1.0], fill: 0.954 },
    Curve { speeds: [0.0, 0.191, 0.638, 0.783, 0.866, 0.912, 1.0], fill: 0.942 },
    Curve { speeds: [0.0, 0.175, 0.626, 0.787, 0.874, 0.935, 1.0], fill: 0.970 },
];

/// The GPUs of one job differ in draw by up to this share, either way.
const GPU_SPREAD: f32 = 0.03;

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

    fn within(&mut self, range: &Range<f64>) -> f64 {
        range.start + (range.end - range.start) * f64::from(self.uniform())
    }

    pub fn around_one(&mut self, spread: f32) -> f32 {
        1.0 + spread * (2.0 * self.uniform() - 1.0)
    }
}

/// How one job alternates between work and pauses.
#[derive(Clone, Debug, PartialEq)]
struct JobKind {
    /// The stretch of the Acme distribution that its work draws from.
    draw: Range<f64>,
    mean_work_s: f64,
    pause_s: Range<f64>,
}

impl JobKind {
    const fn new(draw: Range<f64>, mean_work_s: f64, pause_s: Range<f64>) -> JobKind {
        JobKind {
            draw,
            mean_work_s,
            pause_s,
        }
    }

    fn working_share(&self) -> f64 {
        self.mean_work_s / (self.mean_work_s + self.pause_s.start.midpoint(self.pause_s.end))
    }
}

/// Steady training, training with checkpoints, training that waits for its data, light work, and none.
const KINDS: [JobKind; 5] = [
    JobKind::new(BUSY, 900.0, 2.0..28.0),
    JobKind::new(BUSY, 172.0, 6.0..30.0),
    JobKind::new(BUSY, 22.0, 32.0..60.0),
    JobKind::new(LIGHT, 300.0, 0.0..0.0),
    JobKind::new(IDLE, 3000.0, 0.0..0.0),
];

/// The jobs of a cluster.
#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    pub name: &'static str,
    /// Each kind with its share of the jobs.
    mix: Vec<(JobKind, f64)>,
}

impl Workload {
    /// It draws what the Acme clusters did.
    pub fn quiet() -> Workload {
        Workload::of_kinds("quiet", [0.17, 0.16, 0.08, 0.32, 0.27])
    }

    /// Nearly all of its jobs are tuned training runs.
    pub fn busy() -> Workload {
        Workload::of_kinds("busy", [0.60, 0.35, 0.03, 0.01, 0.01])
    }

    /// All jobs are busy for this share of their time, which lies above 0 and is at most 1.
    pub fn custom(busy_share: f64, mean_work_s: f64) -> Workload {
        let pause_s = mean_work_s * (1.0 - busy_share) / busy_share;
        Workload {
            name: "custom",
            mix: vec![(JobKind::new(BUSY, mean_work_s, 0.0..2.0 * pause_s), 1.0)],
        }
    }

    fn of_kinds(name: &'static str, shares: [f64; 5]) -> Workload {
        Workload {
            name,
            mix: KINDS.into_iter().zip(shares).collect(),
        }
    }

    pub fn busy_share(&self) -> f64 {
        let busy = self.mix.iter().filter(|(kind, _)| kind.draw == BUSY);
        busy.map(|(kind, share)| share * kind.working_share()).sum()
    }

    pub fn phases(&self, seed: u64) -> Phases {
        let mut rng = Rng(seed.wrapping_mul(0xd134_2543_de82_ef95));
        let mut place = f64::from(rng.uniform());
        let found = self.mix.iter().find(|(_, share)| {
            place -= share;
            place < 0.0
        });
        let kind = found.unwrap_or(&self.mix[0]).0.clone();
        let mut phases = Phases {
            curve: &CURVES[(rng.uniform() * CURVES.len() as f32) as usize],
            // The first phase is the opposite of this.
            is_working: f64::from(rng.uniform()) >= kind.working_share(),
            kind,
            rng,
            peak: 0.0,
            left_s: 0.0,
        };
        phases.advance(0.0);
        phases
    }
}

/// One job's phases. They move with the job's progress, so a slowed job's phases last longer.
#[derive(Clone, Debug)]
pub struct Phases {
    kind: JobKind,
    curve: &'static Curve,
    rng: Rng,
    is_working: bool,
    /// The lowest limit that does not slow the job, as a share of the GPU's maximum.
    pub peak: f32,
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
        self.is_working = !self.is_working;
        let quantile = if self.is_working {
            self.left_s -= self.kind.mean_work_s * f64::from(1.0 - self.rng.uniform()).ln();
            self.rng.within(&self.kind.draw)
        } else {
            self.left_s += self.rng.within(&self.kind.pause_s);
            self.rng.within(&PAUSED)
        };
        let place = quantile * (ACME_W.len() - 1) as f64;
        let (below, above) = (ACME_W[place as usize], ACME_W[place as usize + 1]);
        let mean = (below + (above - below) * place.fract() as f32) / ACME_MAX_W;
        self.peak = (mean / self.curve.fill).min(1.0);
    }

    /// What one of the job's GPUs needs, as a multiple of `peak`.
    pub(super) fn gpu_factor(&mut self) -> f32 {
        self.rng.around_one(GPU_SPREAD)
    }

    /// A GPU's mean draw. The fifth power fits the sweep: a limit fills up as it cuts more of the peaks.
    pub fn draw_w(&self, peak_w: f32, limit_w: f32) -> f32 {
        let supplied = (limit_w / peak_w).min(1.0);
        peak_w * (supplied - (1.0 - self.curve.fill) * supplied.powi(5))
    }

    /// The job's speed when its slowest GPU's limit is this share of its peaks.
    pub fn speed(&self, supplied: f32) -> f32 {
        let Some(above) = SWEPT_LIMITS.iter().position(|limit| supplied < *limit) else {
            return 1.0;
        };
        let (limits, speeds) = (&SWEPT_LIMITS[above - 1..], &self.curve.speeds[above - 1..]);
        speeds[0] + (speeds[1] - speeds[0]) * (supplied - limits[0]) / (limits[1] - limits[0])
    }
}
