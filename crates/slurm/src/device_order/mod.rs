//! Which GPU each of Slurm's indices means on one node.

mod device_files;
pub mod merge;

use libpower::gpu::{DetectedGpu, SlurmDevice};
use libpower::gres::autodetect::detected_type;
use libpower::units::MinorNumber;

use crate::conf::document::Document;
use crate::conf::settings::{AutoDetect, GresLine, NodeLines, names_node, node_lines, setting};
use crate::detected::Device;
use crate::detected::{self, Detector};
use crate::gres::{is_shared, parse_gres, total, wanted};
use crate::version::SlurmVersion;
use device_files::DeviceFiles;
use merge::{
    link_position, merge_detected, merge_files, record_devices, repeated_file, without_detection,
};

/// Why Slurm's indices cannot be tied to GPUs for certain.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum OrderError {
    #[error(
        "Slurm expects {configured} GPUs on this node, but only {found} of those present fit its \
         configuration, so its indices may have shifted; run `gpupower gres check`"
    )]
    Shortfall { configured: u64, found: usize },
    #[error(
        "NVML does not show every GPU that slurmd may have found when it started, so Slurm's \
         indices may have shifted; check nvidia-smi, then restart slurmd"
    )]
    GpuGone,
    #[error(
        "NVML gives no minor number for GPU {0}, so it cannot be tied to a /dev/nvidiaN file; \
         check the driver with `nvidia-smi -q`"
    )]
    NoMinor(String),
    #[error(
        "slurm.conf has no line for this node, and the order of its GPUs depends on its Gres=; \
         give it one in slurm.conf or in slurmd's --conf"
    )]
    UnknownGres,
    #[error(
        "the order of MIG slices changed in Slurm 23.02.7, and slurmd's release is unknown; let \
         Slurm set CUDA_VISIBLE_DEVICES (no Flags=no_gpu_env), which names each slice"
    )]
    UnknownRelease,
    #[error(
        "the order of this node's GPUs depends on whether slurmd has {0}.so, and Slurm's plugin \
         folder was not found; set PluginDir in slurm.conf, or AutoDetect=off in gres.conf"
    )]
    UnknownPlugin(&'static str),
    #[error("gres.conf's {0} makes one device of several GPUs; give each GPU its own File=")]
    SeveralGpus(String),
    #[error(
        "two of the node's GPUs would have the file {0}, which slurmd refuses; run `gpupower gres \
         check`"
    )]
    RepeatedFile(String),
    #[error(
        "gres.conf lists NVIDIA GPUs beside those of AutoDetect={0}, whose number is unknown \
         here; set AutoDetect=off and list every File="
    )]
    MixedVendors(&'static str),
}

/// Facts about the running slurmd. They are asked for only when the order depends on them.
pub trait Slurmd {
    fn version(&self) -> Option<SlurmVersion>;
    /// Whether it has a plugin such as `gpu_nvml`.
    fn has_plugin(&self, name: &str) -> Option<bool>;
}

type DeviceOrder = Vec<Option<SlurmDevice>>;
type OrderResult = Result<DeviceOrder, OrderError>;

/// One node's GPU configuration.
#[derive(Clone, Debug)]
pub struct NodeGpuConfig {
    /// slurm.conf's devices merged with gres.conf's, or gres.conf's alone if `count` is unknown.
    devices: Vec<Device>,
    /// The GPUs in the node's `Gres=`. A dynamic node's may be unknown.
    count: Option<u64>,
    autodetect: AutoDetect,
    /// Whether the node has shards or MPS.
    pub shares_gpus: bool,
    pub has_several_types: bool,
    /// The devices of `fake_gpus.conf`, if there is one.
    fake_gpus: Option<Vec<Device>>,
    files: DeviceFiles,
}

impl NodeGpuConfig {
    /// `dynamic_gres` is asked for the `Gres=` of a node that slurm.conf does not define.
    pub fn new(
        slurm_conf: &Document,
        gres_conf: &Document,
        node: &str,
        dynamic_gres: impl FnOnce() -> Option<String>,
    ) -> NodeGpuConfig {
        let gres = match node_lines(slurm_conf).find(|line| names_node(line.names, node)) {
            Some(line) => Some(line.get("Gres").map_or("", |gres| gres.value).to_owned()),
            None => dynamic_gres(),
        };
        let items = gres.as_deref().map(parse_gres);
        let wanted = items.as_ref().map(|items| wanted(items, "gpu"));
        let lines = NodeLines::of(gres_conf, node);
        let records = lines.records("gpu");
        let shares_gpus = match &items {
            Some(items) => items.iter().any(|it| it.is_shared() && it.count != Some(0)),
            None => setting(slurm_conf, "GresTypes")
                .is_some_and(|types| types.value.split(',').any(is_shared)),
        };
        NodeGpuConfig {
            devices: match &wanted {
                Some(wanted) => merge_files(wanted, &records),
                None => all_devices(&records),
            },
            count: wanted.as_deref().map(total),
            autodetect: lines.autodetect_mode(),
            shares_gpus,
            has_several_types: wanted.is_some_and(|types| types.len() > 1),
            fake_gpus: None,
            files: DeviceFiles::default(),
        }
    }

    /// slurmd takes a `fake_gpus.conf` beside slurm.conf in place of any detection. Its lines are
    /// `type|cpu count|cores|links|file`.
    pub fn with_fake_gpus(mut self, text: &str) -> NodeGpuConfig {
        let lines = text.lines().filter(|line| !line.starts_with('#'));
        self.fake_gpus = Some(lines.filter_map(parse_fake_gpu).collect());
        self
    }

    /// `driver_name` gives the `nvidiaN` or `nvidia-capM` that a path leads to on this node. slurmd
    /// matches and sorts the paths as written, so this changes only what each place stands for.
    pub fn with_device_files(mut self, driver_name: impl Fn(&str) -> Option<String>) -> Self {
        let devices = self.devices.iter().chain(self.fake_gpus.iter().flatten());
        self.files = DeviceFiles::look_up(devices, driver_name);
        self
    }

    /// The least number of physical NVIDIA GPUs that the configuration asks for. A MIG slice that
    /// neither its files nor its type show to be one counts as a GPU.
    pub fn gpu_count(&self) -> Option<usize> {
        if self.count.is_none() && self.devices.is_empty() {
            return None;
        }
        let detects_others = matches!(self.autodetect, AutoDetect::OtherVendor(_));
        let devices = self.devices.iter();
        let ours = devices.filter(|device| device.file.is_some() || !detects_others);
        Some(self.files.least_gpus(ours))
    }

    /// Element i is what Slurm's index i means; `None` is a device that is none of these GPUs.
    pub fn device_order(&self, gpus: &[DetectedGpu], slurmd: &dyn Slurmd) -> OrderResult {
        if let Some(gpu) = gpus.iter().find(|gpu| gpu.minor.is_none()) {
            let order = self.order_without_minors(gpus);
            return order.ok_or_else(|| OrderError::NoMinor(gpu.uuid.clone()));
        }
        if let Some(system) = &self.fake_gpus {
            return self.order(Some(system), gpus);
        }
        let (plugin, meant) = match self.autodetect {
            AutoDetect::Off => return self.order(None, gpus),
            AutoDetect::OtherVendor(name) => return self.other_vendors_order(name),
            AutoDetect::Nvml | AutoDetect::Full => ("gpu_nvml", self.nvml_order(gpus, slurmd)),
            AutoDetect::Nvidia => ("gpu_nvidia", self.detected_order(Detector::Proc, gpus)),
        };
        let otherwise = match self.autodetect {
            AutoDetect::Full => self.detected_order(Detector::Proc, gpus).ok(),
            _ => self.files_alone(gpus),
        };
        // A slurmd that lacks the plugin goes on without it, and orders the GPUs differently.
        let Some(otherwise) = otherwise.filter(|order| meant.as_ref() != Ok(order)) else {
            return meant;
        };
        match slurmd.has_plugin(plugin) {
            Some(true) => meant,
            Some(false) => Ok(otherwise),
            None => Err(OrderError::UnknownPlugin(plugin)),
        }
    }

    fn nvml_order(&self, gpus: &[DetectedGpu], slurmd: &dyn Slurmd) -> OrderResult {
        let new = self.detected_order(Detector::Nvml, gpus);
        let old = self.detected_order(Detector::OldNvml, gpus);
        if new == old {
            return new;
        }
        let version = slurmd.version().ok_or(OrderError::UnknownRelease)?;
        let is_new = version >= SlurmVersion::new(23, 2, 7);
        if is_new { new } else { old }
    }

    /// A GPU that has fallen off the bus keeps its place in slurmd's list, but has no minor number.
    /// That is harmless where each place is fixed by a file's name, or by NVML's index.
    fn order_without_minors(&self, gpus: &[DetectedGpu]) -> Option<DeviceOrder> {
        let devices = &self.devices;
        let has_minors = gpus.iter().any(|gpu| gpu.minor.is_some());
        if self.count.is_none() || self.fake_gpus.is_some() || !has_minors {
            return None;
        }
        if self.autodetect == AutoDetect::Off {
            return self.order(None, gpus).ok();
        }
        let mut places = (0..).zip(gpus);
        let all_by_nvml = self.autodetect == AutoDetect::Nvml
            && devices.len() == gpus.len()
            && devices.iter().all(|device| device.file.is_none())
            && places.all(|(at, gpu)| gpu.index.0 == at && gpu.slices.is_empty())
            && merge_detected(devices, &Detector::Nvml.list(gpus))
                .missing
                .is_empty();
        if !all_by_nvml {
            return None;
        }
        let order = gpus.iter().map(|gpu| {
            gpu.minor.map(|_| SlurmDevice {
                gpu_uuid: gpu.uuid.clone(),
                slice_uuid: None,
            })
        });
        Some(order.collect())
    }

    /// The order without detection, if the node could run jobs that way.
    fn files_alone(&self, gpus: &[DetectedGpu]) -> Option<DeviceOrder> {
        if self.devices.is_empty() || self.devices.iter().any(|device| device.file.is_none()) {
            return None;
        }
        self.order(None, gpus).ok()
    }

    fn detected_order(&self, detector: Detector, gpus: &[DetectedGpu]) -> OrderResult {
        let order = self.order(Some(&detector.list(gpus)), gpus)?;
        let index_gap = gpus.iter().any(|gpu| gpu.index.0 as usize >= gpus.len());
        let mut listed = self.listed_minors();
        let lacks_listed = listed.any(|minor| gpus.iter().all(|gpu| gpu.minor != Some(minor)));
        if index_gap || lacks_listed {
            return Err(OrderError::GpuGone);
        }
        Ok(order)
    }

    fn other_vendors_order(&self, autodetect: &'static str) -> OrderResult {
        match self.listed_minors().next() {
            Some(_) => Err(OrderError::MixedVendors(autodetect)),
            None => Ok(vec![None; self.devices.len()]),
        }
    }

    fn order(&self, system: Option<&[Device]>, gpus: &[DetectedGpu]) -> OrderResult {
        let list = match (self.count, system) {
            (Some(_), None) => without_detection(&self.devices),
            (Some(configured), Some(system)) => {
                let list = merge_detected(&self.devices, system).devices;
                if let Some(file) = repeated_file(&list).and_then(|device| device.file.clone()) {
                    return Err(OrderError::RepeatedFile(file));
                }
                let found = list.len();
                if (found as u64) < configured {
                    return Err(OrderError::Shortfall { configured, found });
                }
                list
            }
            (None, system) => order_for_any_gres(&self.devices, system)?,
        };
        list.iter()
            .map(|device| identify(device, &self.files, gpus))
            .collect()
    }

    fn listed_minors(&self) -> impl Iterator<Item = MinorNumber> {
        let devices = self.devices.iter();
        devices.flat_map(|device| self.files.minors(device))
    }
}

fn parse_fake_gpu(line: &str) -> Option<Device> {
    let fields: Vec<&str> = line.split('|').collect();
    Some(Device {
        kind: Some(detected_type(fields.first()?)),
        link_position: link_position(fields.get(3)?),
        file: Some((*fields.get(4)?).to_owned()),
        ..Device::default()
    })
}

fn all_devices(records: &[&GresLine]) -> Vec<Device> {
    let each = records.iter().enumerate();
    each.flat_map(|(index, record)| record_devices(record, index))
        .collect()
}

/// The order that holds whatever the node's `Gres=` is: the GPUs have one type, and a smaller
/// count only shortens the list.
fn order_for_any_gres(
    listed: &[Device],
    system: Option<&[Device]>,
) -> Result<Vec<Device>, OrderError> {
    if !has_one_type(listed) || !system.is_none_or(has_one_type) {
        return Err(OrderError::UnknownGres);
    }
    let Some(system) = system else {
        return Ok(without_detection(listed));
    };
    let all = order_for_count(listed, system, system.len());
    if (1..system.len()).all(|count| all.starts_with(&order_for_count(listed, system, count))) {
        Ok(all)
    } else {
        Err(OrderError::UnknownGres)
    }
}

fn has_one_type(devices: &[Device]) -> bool {
    devices.windows(2).all(|two| two[0].kind == two[1].kind)
}

/// slurmd's list if the node had `Gres=gpu:COUNT`.
fn order_for_count(listed: &[Device], system: &[Device], count: usize) -> Vec<Device> {
    let mut devices = without_detection(listed);
    devices.iter_mut().for_each(|device| device.kind = None);
    devices.resize(count, Device::default());
    merge_detected(&devices, system).devices
}

/// The GPU or slice behind one device's files.
fn identify(
    device: &Device,
    files: &DeviceFiles,
    gpus: &[DetectedGpu],
) -> Result<Option<SlurmDevice>, OrderError> {
    let written = device.file.clone().unwrap_or_default();
    let caps = files.caps(device);
    let gpu = match files.minors(device)[..] {
        [] if caps.is_empty() => None,
        [] => gpus.iter().find(|gpu| slice_with(gpu, &caps).is_some()),
        [minor] => gpus.iter().find(|gpu| gpu.minor == Some(minor)),
        _ => return Err(OrderError::SeveralGpus(written)),
    };
    Ok(gpu.map(|gpu| SlurmDevice {
        gpu_uuid: gpu.uuid.clone(),
        slice_uuid: match caps[..] {
            [] => None,
            _ => Some(slice_with(gpu, &caps).unwrap_or(written)),
        },
    }))
}

/// The UUID of the slice that has all of these capabilities.
fn slice_with(gpu: &DetectedGpu, caps: &[u64]) -> Option<String> {
    let minor = gpu.minor?;
    let slice = gpu.slices.iter().find(|slice| {
        let own = detected::cap_numbers(slice, minor);
        caps.iter().all(|cap| own.contains(cap))
    })?;
    Some(slice.uuid.clone())
}
