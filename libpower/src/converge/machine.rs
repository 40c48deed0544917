//! What converging needs of a machine.

use std::fmt::Display;

use crate::allocation::{LocalAllocation, NodeAllocation};
use crate::clock::NodeTime;
use crate::counters::Counters;
use crate::gpu::{Gpu, GpuSettings, Reading};
use crate::node::Record;
use crate::protocol::sync::Generation;
use crate::saving::GpuLoad;
use crate::units::{GpuIndex, Megahertz};

/// A node's files, while its lock is held.
pub trait NodeStorage {
    type Error: Display;

    /// The record as last saved, or as rebuilt if it was damaged.
    fn load(&self) -> Result<Record, Self::Error>;
    /// Saves `record`, which was `before` when it was last loaded or saved.
    fn save(&self, before: &Record, record: &Record) -> Result<(), Self::Error>;
    /// The newest generation that the node has accepted, which outlasts a damaged record and a full disk.
    fn newest_generation(&self) -> Generation;
    /// Returns whether it was written.
    fn note_generation(&self, generation: Generation) -> bool;
    /// Like the generation, this outlasts a killed process and a full disk.
    fn lag(&self) -> Lag;
    fn note_lag(&self, lag: Lag);
    /// Puts an ended allocation into the outbox.
    fn post(&self, allocation: &NodeAllocation) -> Result<(), Self::Error>;
    /// The oldest allocations in the outbox.
    fn outbox(&self, most: usize) -> Result<Vec<NodeAllocation>, Self::Error>;
    /// Writes an allocation into its job's file.
    fn publish(&self, entry: &LocalAllocation) -> Result<(), Self::Error>;
    /// Writes what any user may know of the GPUs.
    fn publish_gpus(&self, record: &Record) -> Result<(), Self::Error>;
    /// Tells other programs which jobs hold which GPUs. A failure is only logged.
    fn publish_holders(&self, record: &Record);
}

/// What a GPU shows after a write, and why that is not what was wanted.
pub type ReadBack = Result<(Reading, Option<String>), String>;

/// How much of a [`GpuLoad`] is read. Each part takes calls to the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LoadDetail {
    Utilization,
    /// For steering.
    Clock,
    /// For a search.
    All,
}

/// NVML. Its failures are text, because they are only shown.
pub trait GpuDriver {
    /// False for a GPU that a device cgroup hides from this process, or that it has let go of.
    fn can_see(&self, gpu: &Gpu) -> bool;
    fn read(&self, gpu: &Gpu) -> Result<Reading, String>;
    /// The same in fewer calls: if the limit, the profiles and, where that is asked for, persistence mode are
    /// those of `last`, so is the rest.
    fn read_again(&self, gpu: &Gpu, last: &Reading, persistence: bool) -> Result<Reading, String>;
    fn write(&self, gpu: &Gpu, from: &Reading, wanted: GpuSettings) -> ReadBack;
    fn counters(&self, gpu: &Gpu) -> Counters;
    fn load(&self, gpu: &Gpu, detail: LoadDetail) -> GpuLoad;
    /// Without a ceiling, it lifts the one that is there.
    fn set_clock_ceiling(&self, gpu: &Gpu, ceiling: Option<Megahertz>) -> Result<(), String>;
}

/// The clocks, the processes and the log.
pub trait System {
    fn now(&self) -> NodeTime;
    fn is_running(&self, pid: u32) -> bool;
    fn log(&self, problem: &dyn Display);
}

/// How the saved record lags behind the GPUs. The top bit says that it does. Each other bit stands for an NVML
/// index that gpupower may have written to, and on a node with more than 63 GPUs, some share a bit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lag(pub u64);

impl Lag {
    pub const NONE: Lag = Lag(0);
    const TOP_BIT: u32 = u64::BITS - 1;

    pub fn with_readings(self) -> Lag {
        Lag(self.0 | 1 << Lag::TOP_BIT)
    }

    pub fn with_write(self, index: GpuIndex) -> Lag {
        Lag(self.0 | 1 << (index.0 % Lag::TOP_BIT))
    }

    pub fn has_write(self, index: GpuIndex) -> bool {
        self.with_write(index) == self
    }
}
