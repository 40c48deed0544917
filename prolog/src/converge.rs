//! Gives libpower's converge function this machine's files, GPUs and clocks.

use std::fmt::Display;
use std::path::Path;

use host::node_files::{FileError, NodeLock};
use libpower::allocation::{LocalAllocation, NodeAllocation, StepMark};
use libpower::clock::NodeTime;
use libpower::converge::{
    ConvergeStep, GpuDriver, Lag, LoadDetail, NodeStorage, ReadScope, SyncStage, System, Writer,
};
use libpower::counters::Counters;
use libpower::gpu::{Gpu, GpuSettings, Reading};
use libpower::node::Record;
use libpower::policy::PolicyDigest;
use libpower::protocol::sync::{Generation, NodeConfig, NodeReport};
use libpower::saving::GpuLoad;
use libpower::units::Megahertz;
use tracing::warn;

use crate::changes::RecordChange;
use crate::node::NodeContext;
use crate::nvml::{Driver, DriverError};
use crate::outcome::log_error;

impl NodeContext {
    /// Takes the node's lock for one step.
    pub fn converge(&self, step: ConvergeStep) -> Result<NodeReport, FileError> {
        let lock = self.lock()?;
        let locked = LockedMachine { node: self, lock };
        let writer = Writer {
            node: &self.files.node,
            policy: &self.config.policy,
            has_server: self.has_server(),
            expects_budget: self.expects_budget(),
            is_agent: self.is_agent,
            disk: &locked,
            unsaved: &self.unsaved,
            gpus: match &self.inventory {
                Ok(inventory) => Ok((&locked, inventory)),
                Err(why) => Err(why),
            },
            system: &locked,
        };
        Ok(NodeReport {
            config_error: self.config.error.clone(),
            config: Some(NodeConfig {
                digest: PolicyDigest::of(&self.config.policy),
                need_restart: self.need_restart.iter().map(ToString::to_string).collect(),
            }),
            ..writer.converge(step)?
        })
    }

    pub fn apply(
        &self,
        changes: &[RecordChange],
        stage: SyncStage,
        scope: ReadScope,
    ) -> Result<NodeReport, FileError> {
        let marks = self.marks_for(changes);
        let report = self.converge(ConvergeStep {
            stage,
            scope,
            change: &|record| {
                marks.iter().for_each(|mark| record.note_step(mark));
                for change in changes {
                    change.apply(record, self.has_server());
                }
            },
        })?;
        for mark in &marks {
            self.files.remove_mark(mark).unwrap_or_else(log_error);
        }
        Ok(report)
    }

    /// A hook may not see other jobs' GPUs, so it leaves their steps' marks until they have ended.
    fn marks_for(&self, changes: &[RecordChange]) -> Vec<StepMark> {
        let mut marks = self.files.marks().map_err(log_error).unwrap_or_default();
        if !self.is_agent && !marks.is_empty() {
            let record = self.record();
            marks.retain(|mark| {
                let is_own = |change: &RecordChange| matches!(change, RecordChange::Task(job, _) if *job == mark.job);
                record.allocation_of(mark.job).is_none() || changes.iter().any(is_own)
            });
        }
        marks
    }
}

struct LockedMachine<'a> {
    node: &'a NodeContext,
    lock: NodeLock,
}

impl NodeStorage for LockedMachine<'_> {
    type Error = FileError;

    fn load(&self) -> Result<Record, FileError> {
        let (record, damage) = self.node.files.load(&self.lock)?;
        if let Some(damage) = damage {
            warn!("{damage}; it was set aside and rebuilt");
        }
        Ok(record)
    }

    fn save(&self, before: &Record, record: &Record) -> Result<(), FileError> {
        self.node.files.save(&self.lock, before, record)
    }

    fn newest_generation(&self) -> Generation {
        self.lock.newest_generation()
    }

    fn note_generation(&self, generation: Generation) -> bool {
        self.lock.note_generation(generation).is_ok()
    }

    fn lag(&self) -> Lag {
        self.lock.lag()
    }

    fn note_lag(&self, lag: Lag) {
        self.lock.note_lag(lag).unwrap_or_else(log_error);
    }

    fn post(&self, allocation: &NodeAllocation) -> Result<(), FileError> {
        self.node.files.post(allocation)
    }

    fn outbox(&self, most: usize) -> Result<Vec<NodeAllocation>, FileError> {
        self.node.files.outbox(most)
    }

    fn publish(&self, entry: &LocalAllocation) -> Result<(), FileError> {
        self.node.files.publish(entry)
    }

    fn publish_gpus(&self, record: &Record) -> Result<(), FileError> {
        self.node.files.publish_gpus(record)
    }

    fn publish_holders(&self, record: &Record) {
        if let Some(folder) = &self.node.config.dcgm.job_mapping_dir
            && let Err(error) = host::dcgm::publish(folder, record)
        {
            warn!("{}: {error}", folder.display());
        }
    }
}

impl LockedMachine<'_> {
    fn ask<T>(&self, work: impl FnOnce(&Driver) -> Result<T, DriverError>) -> Result<T, String> {
        self.lock.show_progress();
        let driver = self.node.driver.as_ref().ok_or("NVML is not started")?;
        work(driver).map_err(|error| error.to_string())
    }
}

impl GpuDriver for LockedMachine<'_> {
    fn can_see(&self, gpu: &Gpu) -> bool {
        matches!(&self.node.driver, Some(driver) if driver.has_listed(gpu))
    }

    fn read(&self, gpu: &Gpu) -> Result<Reading, String> {
        self.ask(|driver| driver.read(gpu))
    }

    fn read_again(
        &self,
        gpu: &Gpu,
        last: &Reading,
        with_persistence: bool,
    ) -> Result<Reading, String> {
        self.ask(|driver| driver.read_again(gpu, last, with_persistence))
    }

    fn write(
        &self,
        gpu: &Gpu,
        from: &Reading,
        wanted: GpuSettings,
    ) -> Result<(Reading, Option<String>), String> {
        let (reading, fault) = self.ask(|driver| driver.write(gpu, from, wanted))?;
        Ok((reading, fault.map(|fault| fault.to_string())))
    }

    fn counters(&self, gpu: &Gpu) -> Counters {
        self.ask(|driver| Ok(driver.counters(gpu)))
            .unwrap_or_default()
    }

    fn load(&self, gpu: &Gpu, detail: LoadDetail) -> GpuLoad {
        self.ask(|driver| Ok(driver.load(gpu, detail)))
            .unwrap_or_default()
    }

    fn set_clock_ceiling(&self, gpu: &Gpu, ceiling: Option<Megahertz>) -> Result<(), String> {
        self.ask(|driver| driver.set_clock_ceiling(gpu, ceiling))
    }
}

impl System for LockedMachine<'_> {
    fn now(&self) -> NodeTime {
        host::system::node_time()
    }

    fn is_running(&self, pid: u32) -> bool {
        Path::new(&format!("/proc/{pid}")).exists()
    }

    fn log(&self, problem: &dyn Display) {
        warn!("{problem}");
    }
}
