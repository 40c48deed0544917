//! A Grace module: a CPU and its GPUs, under one limit and with one energy counter.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::gpu::{Gpu, Identity};
use crate::sensor::{Sensor, clock_us};

/// The CPU and its memory.
const CPU_MW: u32 = 130_000;

pub struct ModuleKind {
    pub gpus: usize,
    pub min_mw: u32,
    /// The default limit too.
    pub max_mw: u32,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Module {
    pub limit_mw: u32,
    pub sensor: Sensor,
}

impl Module {
    pub fn new(kind: &ModuleKind) -> Self {
        Self {
            limit_mw: kind.max_mw,
            sensor: Sensor::new(),
        }
    }

    /// Sets the draw of its GPUs and its own. They share evenly, and one may use what the others leave.
    pub fn settle(&mut self, gpus: &mut [Gpu]) {
        let now_us = clock_us();
        let room_mw = self.limit_mw.saturating_sub(CPU_MW);
        let even_mw = room_mw / gpus.len() as u32;
        let wanted_mw: u32 = gpus.iter().map(Gpu::wanted_mw).sum();
        let mut draw_mw = CPU_MW;
        for gpu in gpus {
            let left_mw = room_mw.saturating_sub(wanted_mw - gpu.wanted_mw());
            gpu.settle(left_mw.max(even_mw), now_us);
            draw_mw += gpu.sensor.draw_mw();
        }
        self.sensor.set_draw(draw_mw, now_us);
    }
}

/// The indices of the GPUs on this one's module. Neighbours of one model fill modules in order.
pub fn members(identities: &[Identity], index: usize) -> Option<Range<usize>> {
    let model = identities[index].model;
    let size = model.board().module.as_ref()?.gpus;
    let is_alike = |other: &&Identity| other.model == model;
    let before = identities[..index]
        .iter()
        .rev()
        .take_while(is_alike)
        .count();
    let first = index - before % size;
    let count = identities[first..]
        .iter()
        .take(size)
        .take_while(is_alike)
        .count();
    Some(first..first + count)
}
