//! What to do when the floors themselves do not fit.

use super::{Demand, Fit};
use crate::topology::DomainId;
use crate::units::Watts;

/// Shares the floors out, upward from the hardware minimum, and holds each GPU that misses its floor at what
/// it got. `least` gives a GPU's minimum and its rank for this. Returns the domain that starved each GPU.
pub fn ration_floors(
    gpus: &mut [Demand],
    least: impl Fn(usize, &Demand) -> (Watts, u64),
    fit: impl Fn(&[Demand]) -> Fit,
) -> Vec<Option<DomainId>> {
    let toward_floors = gpus.iter().enumerate().map(|(at, gpu)| {
        let (minimum, rank) = least(at, gpu);
        Demand {
            rank,
            floor: minimum,
            target: gpu.floor,
            ..*gpu
        }
    });
    let floors = fit(&Vec::from_iter(toward_floors));
    for (at, gpu) in gpus.iter_mut().enumerate() {
        if floors.limited_by[at].is_some() {
            gpu.floor = floors.caps[at];
            gpu.target = floors.caps[at];
        }
    }
    floors.limited_by
}
