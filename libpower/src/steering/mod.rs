//! Moves watts from the GPUs that leave them unused to the GPUs that are held at their limits.
//!
//! A [`DemandEstimate`] turns one job's telemetry into what its GPUs want, and [`steer`] fits those wants.
//! The server and the simulator both run exactly this.

mod estimate;
mod rising;

pub use estimate::{DemandEstimate, DrawSample, GpuDraw};

use crate::fit::{Demand, Fit};
use crate::topology::DomainId;
use crate::units::Watts;
use rising::Rising;

/// Watts that nobody wants go back in pieces of this size, so that a ripple elsewhere rewrites no limit.
const SPARE_PIECE: u32 = 10;

/// Neighbouring GPUs that steering cannot tell apart, and that therefore move as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Batch {
    /// Of each GPU.
    pub demand: Demand,
    pub gpus: u32,
    /// The cap without steering.
    pub fitted: Watts,
    /// Between the hardware minimum and the target.
    pub want: Watts,
    /// The answer of [`steer`].
    pub cap: Watts,
    /// The full domain that keeps the cap beneath the want, if steering has raised it.
    pub limited_by: Option<DomainId>,
}

impl Batch {
    /// Keeps a batch's watts far from overflow.
    const LARGEST: u32 = 1024;

    /// Adds one GPU, to the last batch if it may and is like those. A new batch wants its target.
    pub fn add(batches: &mut Vec<Batch>, demand: Demand, fitted: Watts, may_join: bool) {
        if may_join
            && let Some(last) = batches.last_mut()
            && (last.demand, last.fitted) == (demand, fitted)
            && last.gpus < Batch::LARGEST
        {
            last.gpus += 1;
            return;
        }
        batches.push(Batch {
            demand,
            gpus: 1,
            fitted,
            want: demand.target,
            cap: fitted,
            limited_by: None,
        });
    }
}

/// Sets every batch's cap.
///
/// No GPU gets less than both its want and its fitted cap, so one that wakes has its whole share back at once.
/// All that lies above that comes out of `fit`, so the caps keep every limit that the fitted ones keep.
pub fn steer(batches: &mut [Batch], fit: impl Fn(&[Demand]) -> Fit) {
    let is_needed = batches.iter().any(|batch| batch.want > batch.fitted)
        && batches.iter().any(|batch| batch.want < batch.fitted);
    for batch in &mut *batches {
        let kept = if is_needed { batch.want } else { batch.fitted };
        batch.cap = batch.fitted.min(kept);
        batch.limited_by = None;
    }
    if !is_needed {
        return;
    }
    let mut rising = Rising::new(batches, fit);
    // Floors that did not fit have the first claim to what is left unused.
    rising.toward(
        |batch| batch.want.min(batch.demand.floor),
        |batch, cap, _| batch.cap = cap,
    );
    rising.toward(
        |batch| batch.want,
        |batch, cap, limited_by| (batch.cap, batch.limited_by) = (cap, limited_by),
    );
    // Nobody is lowered further than someone else needs.
    rising.toward(
        |batch| batch.fitted,
        |batch, cap, _| {
            let odd = if cap < batch.fitted {
                cap.0 % SPARE_PIECE
            } else {
                0
            };
            batch.cap = batch.cap.max(Watts(cap.0 - odd));
        },
    );
}
