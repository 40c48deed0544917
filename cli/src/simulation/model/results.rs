//! What a replay measures.

/// One policy's results.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Replayed {
    pub gpus: usize,
    /// The work that was done, in GPU-hours at full power.
    pub work_gpu_h: f64,
    pub energy_kwh: f64,
    pub peak_w: f64,
    /// The highest load if every GPU had drawn its limit.
    pub peak_charge_w: f64,
    pub length_s: f64,
    pub jobs_finished: usize,
    pub draw: DrawSeries,
    /// For jobs as submitted, in the trace's order: the time from submission to the end.
    /// In a saturated queue, for each run: the time that it took over the time that its work needs.
    pub(super) delays: Vec<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Slowdowns {
    pub mean: f64,
    pub p99: f64,
}

impl Replayed {
    /// Each job's time against its time without a budget. Absent if no job ran.
    pub fn slowdowns(&self, uncapped: &Replayed, arrivals: super::Arrivals) -> Option<Slowdowns> {
        let mut all = self.delays.clone();
        if arrivals == super::Arrivals::AsSubmitted {
            (all.iter_mut().zip(&uncapped.delays)).for_each(|(time, least)| *time /= least);
        }
        all.retain(|slowdown| slowdown.is_finite());
        all.sort_by(f64::total_cmp);
        Some(Slowdowns {
            p99: *all.get((all.len() * 99).div_ceil(100).checked_sub(1)?)?,
            mean: all.iter().sum::<f64>() / all.len() as f64,
        })
    }
}

/// The highest draw in each of a few hundred equal stretches of time.
#[derive(Clone, Debug, PartialEq)]
pub struct DrawSeries {
    pub stretch_s: f64,
    pub peaks_w: Vec<f64>,
}

impl Default for DrawSeries {
    fn default() -> DrawSeries {
        DrawSeries {
            stretch_s: super::STEP_S,
            peaks_w: Vec::new(),
        }
    }
}

impl DrawSeries {
    const LONGEST: f64 = 500.0;

    pub(super) fn add(&mut self, from_s: f64, until_s: f64, watts: f64) {
        while until_s > self.stretch_s * Self::LONGEST {
            let pairs = self.peaks_w.chunks(2);
            self.peaks_w = pairs
                .map(|pair| pair.iter().copied().fold(0.0, f64::max))
                .collect();
            self.stretch_s *= 2.0;
        }
        let end = (until_s / self.stretch_s).ceil() as usize;
        self.peaks_w.resize(end, 0.0);
        for peak in &mut self.peaks_w[(from_s / self.stretch_s) as usize..] {
            *peak = peak.max(watts);
        }
    }
}
