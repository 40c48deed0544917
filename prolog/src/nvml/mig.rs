//! Reads and changes one GPU's MIG mode and partitions. No hook calls any of this.

use libpower::gpu::Gpu;
use libpower::gpu::mig::{GpuMigInfo, MigMode, MigProfile, PartitionSize, profile_for};
use nvml_wrapper::Device;
use nvml_wrapper::error::{NvmlError, nvml_try};
use tracing::debug;

use super::instances::{Instance, profiles};
use super::listing::slices_of;
use super::{Driver, DriverError, ask, if_supported, to};
use crate::watchdog::{DriverCall, watch};

#[derive(Debug, thiserror::Error)]
pub enum MigError {
    #[error(transparent)]
    Driver(#[from] DriverError),
    #[error("{model} has no MIG profile that fits {count} times; choose a smaller count")]
    NoProfile { model: String, count: u32 },
    #[error("it has partitions that gpupower did not make, so it is left alone")]
    OtherLayout,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reached {
    Layout,
    /// The mode is set, and changes with the next reset.
    PendingMode,
}

/// What becomes of partitions that do not belong to the wanted layout.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Others {
    Destroy,
    Keep,
}

/// A GPU's mode and GPU instances, to go back to.
#[derive(PartialEq)]
pub struct MigSnapshot {
    mode: MigMode,
    instances: Vec<MigProfile>,
}

fn mode_of(device: &Device) -> Result<Option<MigMode>, DriverError> {
    let mode = if_supported(ask(|| device.mig_mode())).map_err(to("read the MIG mode"))?;
    Ok(mode.map(|mode| MigMode {
        is_on: mode.current != 0,
        will_be_on: mode.pending != 0,
    }))
}

fn sizes_of(device: &Device) -> Vec<(String, PartitionSize)> {
    (0..device.mig_device_count().unwrap_or(0))
        .filter_map(|index| {
            let slice = device.mig_device_by_index(index).ok()?;
            let attributes = slice.attributes().ok()?;
            let size = PartitionSize {
                memory_mib: attributes.memory_size_mb,
                encoders: attributes.shared_encoder_count,
                decoders: attributes.shared_decoder_count,
            };
            Some((slice.uuid().ok()?, size))
        })
        .collect()
}

fn instances_of<'a>(device: &Device<'a>) -> Result<Vec<Instance<'a>>, DriverError> {
    Instance::all(device).map_err(to("list the partitions"))
}

fn destroy(instances: Vec<Instance>) -> Result<(), DriverError> {
    debug!("destroying {} partitions", instances.len());
    let destroyed = instances.into_iter().try_for_each(Instance::destroy);
    destroyed.map_err(to("destroy a partition"))
}

fn fill(instances: &[Instance]) -> Result<(), DriverError> {
    let filled = instances.iter().try_for_each(Instance::fill);
    filled.map_err(to("create a partition"))
}

fn create(device: &Device, profile: &MigProfile) -> Result<(), DriverError> {
    debug!("creating a {} partition", profile.name);
    fill(&[Instance::create(device, profile).map_err(to("create a partition"))?])
}

impl Driver {
    /// `earlier` was read while this GPU had the same slices. It still holds if the mode is the same.
    pub fn mig_inventory(
        &self,
        gpu: &Gpu,
        earlier: Option<&GpuMigInfo>,
    ) -> Result<GpuMigInfo, DriverError> {
        let device = self.device(gpu)?;
        let mode = mode_of(&device)?;
        if let Some(earlier) = earlier.filter(|earlier| earlier.mode == mode) {
            return Ok(earlier.clone());
        }
        Ok(watch(DriverCall::Mig, || GpuMigInfo {
            uuid: gpu.uuid.clone(),
            memory_mib: device.memory_info().ok().map(|memory| memory.total >> 20),
            mode,
            profiles: mode
                .and_then(|_| profiles(&device).ok())
                .unwrap_or_default(),
            sizes: if gpu.slices.is_empty() {
                Vec::new()
            } else {
                sizes_of(&device)
            },
        }))
    }

    pub fn mig_mode(&self, gpu: &Gpu) -> Result<Option<MigMode>, DriverError> {
        mode_of(&self.device(gpu)?)
    }

    /// Zero where the driver does not tell. It then refuses by itself to destroy what is in use.
    pub fn processes(&self, gpu: &Gpu) -> u32 {
        let Ok(device) = self.device(gpu) else {
            return 0;
        };
        ask(|| device.running_compute_processes_count()).unwrap_or(0)
    }

    /// `None` for a GPU without MIG.
    pub fn mig_snapshot(&self, gpu: &Gpu) -> Result<Option<MigSnapshot>, DriverError> {
        let device = self.device(gpu)?;
        let Some(mode) = mode_of(&device)? else {
            return Ok(None);
        };
        let instances = if mode.is_on {
            instances_of(&device)?
        } else {
            Vec::new()
        };
        let instances = instances.into_iter().map(|it| it.profile).collect();
        Ok(Some(MigSnapshot { mode, instances }))
    }

    /// Turning MIG off destroys the partitions first. The switch may reset the GPU and void its handle.
    fn switch_mode(&self, gpu: &Gpu, on: bool) -> Result<Reached, DriverError> {
        let failed = to("set the MIG mode");
        let before = self
            .mig_mode(gpu)?
            .ok_or_else(|| failed(NvmlError::NotSupported))?;
        if (before.is_on, before.will_be_on) == (on, on) {
            return Ok(Reached::Layout);
        }
        if before.is_on && !on {
            destroy(instances_of(&self.device(gpu)?)?)?;
        }
        let activation = self.device(gpu)?.set_mig_mode(on).and_then(nvml_try);
        debug!("GPU {}: set MIG mode {on}: {activation:?}", gpu.index);
        self.drop_handle(gpu);
        let after = self
            .mig_mode(gpu)?
            .ok_or_else(|| failed(NvmlError::NotSupported))?;
        match activation {
            _ if (after.is_on, after.will_be_on) == (on, on) => Ok(Reached::Layout),
            // A reset would fail for the same reason.
            Err(NvmlError::InUse) => Err(DriverError::InUse),
            _ if after.will_be_on == on => Ok(Reached::PendingMode),
            Err(NvmlError::ResetRequired) => Ok(Reached::PendingMode),
            Err(error) => Err(failed(error)),
            Ok(()) => Err(DriverError::NotKept("MIG mode")),
        }
    }

    /// Gives a GPU `count` equal partitions, or turns MIG off. It keeps those that it has already.
    pub fn partition(&self, gpu: &Gpu, count: u32, others: Others) -> Result<Reached, MigError> {
        let reached = self.switch_mode(gpu, count > 0)?;
        if count == 0 || reached == Reached::PendingMode {
            return Ok(reached);
        }
        let device = self.device(gpu)?;
        let offered = profiles(&device).map_err(to("list the MIG profiles"))?;
        let profile = profile_for(&offered, count).ok_or_else(|| MigError::NoProfile {
            model: gpu.model.clone(),
            count,
        })?;
        let mut present = instances_of(&device)?;
        let unlisted = to("list the partitions");
        let mut belong = present.len() <= count as usize;
        for instance in &present {
            belong &=
                instance.profile == *profile && !instance.is_subdivided().map_err(&unlisted)?;
        }
        if !belong {
            if others == Others::Keep {
                return Err(MigError::OtherLayout);
            }
            destroy(std::mem::take(&mut present))?;
        }
        fill(&present)?;
        for _ in present.len()..count as usize {
            create(&device, profile)?;
        }
        let made = slices_of(&device, &[]).map_err(unlisted)?;
        if made.len() != count as usize {
            return Err(DriverError::NotKept("partitions").into());
        }
        Ok(Reached::Layout)
    }

    /// Gives a GPU its old mode and GPU instances, each with one compute instance.
    pub fn put_back(&self, gpu: &Gpu, old: &MigSnapshot) -> Result<(), DriverError> {
        if self.mig_snapshot(gpu)?.as_ref() == Some(old) {
            if old.mode.is_on {
                // A failure may have come between destroying a compute instance and its GPU instance.
                fill(&instances_of(&self.device(gpu)?)?)?;
            }
        } else if self.switch_mode(gpu, old.mode.is_on)? == Reached::PendingMode {
            return Err(to("set the MIG mode")(NvmlError::ResetRequired));
        } else if old.mode.is_on {
            let device = self.device(gpu)?;
            destroy(instances_of(&device)?)?;
            // Small ones that came first could take the only place of a large one.
            let mut wanted = Vec::from_iter(&old.instances);
            wanted.sort_by_key(|it| std::cmp::Reverse((it.memory_mib, it.compute_slices)));
            for profile in wanted {
                create(&device, profile)?;
            }
        }
        Ok(())
    }
}
