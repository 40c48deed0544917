//! Slurm's final list of devices against the cards behind its files.

use std::collections::{BTreeSet, HashSet};

use libpower::gpu::DetectedGpu;
use libpower::gres::GpuModel;
use libpower::gres::autodetect::{detected_type, short_type};
use libpower::hostlist;
use libpower::units::MinorNumber;
use slurm::conf::settings::paths;
use slurm::conf::syntax::Pair;
use slurm::detected::{Device, minor_of};

use super::cluster::NodeGroup;
use super::devices::is_slice_file;

use super::gpus;
use super::lint::Lint;
use super::messages::NO_SUCH_FILE;
use crate::evidence::Hardware;

/// One node's devices, and the cards that its driver shows.
pub struct Cards<'a, 'n> {
    pub group: &'n NodeGroup<'a>,
    /// What Slurm will hand out.
    pub devices: &'n [Device],
    /// What AutoDetect lists, if it runs.
    pub system: &'n [Device],
    pub hardware: &'n Hardware,
}

fn minor(device: &Device) -> Option<MinorNumber> {
    let files = paths(device.file.as_deref()?);
    files.iter().find_map(|path| minor_of(path))
}

fn is_slice(device: &Device) -> bool {
    device.file.as_deref().is_some_and(is_slice_file)
}

impl<'a> Cards<'a, '_> {
    /// `check_counts` is false once GPUs are known to be lost.
    pub fn check(&self, check_counts: bool) -> Vec<Lint<'a>> {
        let mut found = Vec::new();
        if check_counts {
            let files = BTreeSet::from_iter(self.devices.iter().filter_map(minor)).len();
            if let Some(lint) = self.missing_slices() {
                return vec![lint];
            }
            found.extend(self.unused_cards(files));
        }
        let mut compared = HashSet::new();
        for device in self.devices {
            if check_counts && self.hides_slices(device) {
                let cause = "A GPU is split into MIG slices, but Slurm hands it out as a whole \
                             GPU, of which a job can use one slice at most.";
                let fix = "Use AutoDetect=nvml and list the slices in Gres=, or turn MIG off.";
                found.push(Lint::warning("mig", cause).at(self.place(device)).fix(fix));
            }
            if let Some(kind) = &device.kind
                && let Some(real) = self.real_type(device)
                && compared.insert((kind, real.clone()))
            {
                found.extend(wrong_model(device, kind, &real).map(|it| it.at(self.group.gres)));
            }
        }
        found.extend(self.other_order());
        found
    }

    fn file_pair(&self, device: &Device) -> Option<Pair<'a>> {
        self.group.lines.records("gpu")[device.record?].any_file()
    }

    fn place(&self, device: &Device) -> Option<Pair<'a>> {
        self.file_pair(device).or(self.group.gres)
    }

    fn card(&self, device: &Device) -> Option<&DetectedGpu> {
        let minor = Some(minor(device)?);
        self.hardware.gpus.iter().find(|gpu| gpu.minor == minor)
    }

    fn has_one_model(&self) -> bool {
        let cards = &self.hardware.gpus;
        cards.iter().all(|card| card.name == cards[0].name)
    }

    /// The card behind a device, or any card if they are all alike.
    fn like_card(&self, device: &Device) -> Option<&DetectedGpu> {
        match self.card(device) {
            None if self.has_one_model() && minor(device).is_some() => self.hardware.gpus.first(),
            card => card,
        }
    }

    fn real_type(&self, device: &Device) -> Option<String> {
        let detected = device.detected.and_then(|at| self.system[at].kind.clone());
        detected.or_else(|| Some(detected_type(&self.like_card(device)?.name)))
    }

    fn missing_slices(&self) -> Option<Lint<'a>> {
        let slices: Vec<&Device> = self.devices.iter().filter(|it| is_slice(it)).collect();
        let listed = slices.len();
        let present = self.hardware.slice_count()?;
        if listed <= present {
            return None;
        }
        let cause = format!("gres.conf lists {listed} MIG slices, but the node has {present}.");
        let fix = "Create the slices again (they do not survive a reboot), or remove them from \
                   gres.conf and Gres=.";
        let lint = Lint::error("mig", cause).at(self.place(slices.last()?));
        Some(lint.slurm_says(NO_SUCH_FILE).fix(fix))
    }

    fn unused_cards(&self, files: usize) -> Option<Lint<'a>> {
        if !self.system.is_empty() || files == 0 || files >= self.hardware.gpus.len() {
            return None;
        }
        let cards = gpus(self.hardware.gpus.len());
        let cause = format!("The node has {cards}, but Slurm is given only {files} of them.");
        let lint = Lint::advice("unused-gpus", cause).at(self.group.gres);
        Some(lint.fix("Add the others to File= and Gres=, unless they are held back on purpose."))
    }

    /// Whether Slurm takes a partitioned card for a whole GPU.
    fn hides_slices(&self, device: &Device) -> bool {
        if device.file.is_none() || is_slice(device) || self.system.iter().any(is_slice) {
            return false;
        }
        if self.hardware.knows_minors() {
            let card = self.like_card(device);
            return card.is_some_and(|card| self.hardware.is_split(card));
        }
        let cards = &self.hardware.gpus;
        let whole = cards
            .iter()
            .filter(|card| !self.hardware.is_split(card))
            .count();
        whole < self.devices.len() && whole < cards.len()
    }

    fn other_order(&self) -> Option<Lint<'a>> {
        let Cards { group, devices, .. } = *self;
        // NVML's index for each of Slurm's.
        let mut indices = Vec::new();
        for device in devices {
            let card = self.card(device).filter(|card| card.slices.is_empty())?;
            indices.push(card.index.0);
        }
        let position = (0..indices.len()).find(|at| indices[*at] as usize != *at)?;
        let cause = format!(
            "Slurm's GPU order differs from NVML's: Slurm's index {position} is {}, which NVML and \
             nvidia-smi number {}. Tools that read one index as the other watch the wrong card.",
            devices[position].file.as_deref()?,
            indices[position],
        );
        let records = group.lines.records("gpu");
        let first_file = records.iter().find_map(|record| record.any_file());
        let place = first_file.or(group.autodetect_pair()).or(group.gres);
        if indices.is_sorted() {
            let fix = "A card is left out, which shifts the rest; have such tools use UUIDs.";
            return Some(Lint::advice("gpu-order", cause).at(place).fix(fix));
        }
        let mut in_pci_order: Vec<_> = indices.iter().zip(devices).collect();
        in_pci_order.sort_by_key(|(index, _)| **index);
        let files = hostlist::compress(in_pci_order.iter().flat_map(|(_, device)| &device.file));
        let lint = Lint::warning("gpu-order", cause).at(place);
        if let [record] = records[..]
            && let Some(file) = record.file
            && !group.detects()
            && paths(file.value).len() == devices.len()
        {
            let fix = format!("Use AutoDetect=nvml, or list the files in PCI order: File={files}.");
            return Some(lint.fix(fix).set(file, &files));
        }
        Some(lint.fix(format!(
            "Use AutoDetect=nvml with types that it detects, or AutoDetect=off with the files in \
             PCI order: {files}."
        )))
    }
}

/// A type that Slurm accepts for a GPU that is something else.
fn wrong_model<'a>(device: &Device, kind: &str, real: &str) -> Option<Lint<'a>> {
    let named = GpuModel::from_spelling(kind);
    let model = GpuModel::from_spelling(real);
    let slice_as_whole =
        named.is_known_model() && named.mig_profile().is_none() && model.mig_profile().is_some();
    if !named.contradicts(&model) && !slice_as_whole {
        return None;
    }
    let how = if device.detected.is_some() {
        "AutoDetect accepts any substring of the name"
    } else {
        "Slurm takes a type with File= on trust"
    };
    let cause = format!(
        "The type is {kind}, but the device is {real}. {how}, so jobs that ask for {kind} get \
         something else."
    );
    let meant = short_type(real);
    let fix = format!("Write the type as {meant} in slurm.conf and gres.conf.");
    Some(Lint::warning("wrong-model", cause).fix(fix))
}
