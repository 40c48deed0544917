//! One GPU model from any of its spellings.

use std::collections::BTreeSet;
use std::fmt;

/// Words that name a maker or a product line, and tell no two models apart.
const NOISE: &[&str] = &[
    "nvidia",
    "tesla",
    "geforce",
    "quadro",
    "amd",
    "instinct",
    "radeon",
    "intel",
    "rtx",
    "gtx",
    "gpu",
    "mig",
    "generation",
    "edition",
    "tensor",
    "core",
    "hgx",
    "dgx",
];
/// Words that make another model, not a variant: an RTX 2080 Ti is no RTX 2080.
const MODEL_MARKS: &[&str] = &["pro", "ti", "super", "ada"];
const FORMS: &[&str] = &["sxm", "pcie", "nvl"];
/// Sizes that can be told from the model's own digits in a spelling such as `a10080gb`.
const GLUED_SIZES: &[&str] = &["141", "16", "32", "40", "80", "94", "96"];

/// A GPU model, as exact as its spelling was: `h100` or `NVIDIA H100 80GB HBM3`.
///
/// Spellings of the same facts are equal. Use [`GpuModel::matches`] to compare a vaguer name with
/// a device, and [`GpuModel::family`] for the model without its variant.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GpuModel {
    chip: String,
    marks: BTreeSet<String>,
    form: Option<String>,
    memory_gb: Option<u32>,
    details: BTreeSet<String>,
    mig_profile: Option<String>,
}

impl GpuModel {
    pub fn from_spelling(spelling: &str) -> GpuModel {
        let lower = spelling.to_lowercase().replace("pci-e", "pcie");
        let mut model = GpuModel::default();
        let mut words: Vec<&str> = Vec::new();
        for token in lower.split(|c: char| !c.is_alphanumeric() && c != '.' && c != '+') {
            if is_mig_profile(token) {
                model.mig_profile = Some(token.to_owned());
            } else {
                words.extend(token.split(['.', '+']).filter(|word| !word.is_empty()));
            }
        }
        let mut plain_words = Vec::new();
        for word in words.iter().map(|word| without_noise(word)) {
            if model.read_variant(word) {
                continue;
            }
            if model.chip.is_empty() && word.contains(|c: char| c.is_ascii_digit()) {
                model.read_chip(word);
            } else if word == "gb" || word == "blackwell" && !model.chip.is_empty() {
                continue;
            } else if let Ok(size @ 4..=999) = word.parse() {
                model.memory_gb = Some(size);
            } else {
                plain_words.push(word.to_owned());
            }
        }
        if !model.chip.is_empty() {
            model.details.extend(plain_words);
        } else if !plain_words.is_empty() {
            model.chip = plain_words.concat();
        } else if model == GpuModel::default() {
            model.chip = words.concat();
        }
        model
    }

    /// Reads `a100`, `l40s`, or a chip with its variant glued on: `h100nvl`, `2080ti`, `a10080gb`.
    fn read_chip(&mut self, word: &str) {
        let word = match word.strip_prefix("pro") {
            Some(rest) if self.read_variant("pro") => rest,
            _ => word,
        };
        let glued_size = GLUED_SIZES.iter().find_map(|size| {
            let chip = word.strip_suffix("gb")?.strip_suffix(size)?;
            chip.find(|c: char| c.is_ascii_digit())?;
            Some(chip.len())
        });
        let named = FORMS.iter().chain(MODEL_MARKS).chain(&["hbm"]);
        let end = named
            .filter_map(|variant| word.find(variant).filter(|start| *start > 1))
            .chain(glued_size)
            .min()
            .unwrap_or(word.len());
        let (chip, variant) = word.split_at(end);
        self.chip = chip.to_owned();
        if !self.read_variant(variant) {
            self.details.insert(variant.to_owned());
        }
    }

    /// Takes the word if it is empty or describes a variant.
    fn read_variant(&mut self, word: &str) -> bool {
        let size = word.strip_suffix("gb").or(word.strip_suffix('g'));
        if let Some(size) = size.and_then(|size| size.parse().ok()) {
            self.memory_gb = Some(size);
        } else if let Some(form) = FORMS.iter().find(|form| word.starts_with(**form)) {
            self.form = Some((*form).to_owned());
        } else if MODEL_MARKS.contains(&word) {
            self.marks.insert(word.to_owned());
        } else if word.starts_with("hbm") {
            self.details.insert(word.to_owned());
        } else {
            return word.is_empty();
        }
        true
    }

    /// Whether this name, in a config or a filter, selects that device.
    pub fn matches(&self, device: &GpuModel) -> bool {
        let (form, memory_gb) = device.form_and_memory();
        let same_family = self.chip == device.chip && self.marks == device.marks;
        (same_family || self.chip.is_empty() && self.mig_profile.is_some())
            && (self.form.is_none() || self.form.as_deref() == form)
            && (self.memory_gb.is_none() || self.memory_gb == memory_gb)
            && (self.mig_profile.is_none() || self.mig_profile == device.mig_profile)
            && self.details.is_subset(&device.details)
    }

    /// Fills in what NVML's names leave unsaid: `H100 80GB HBM3` is the SXM part.
    fn form_and_memory(&self) -> (Option<&str>, Option<u32>) {
        let form = self.form.as_deref().or(match self.chip.as_str() {
            "h100" if self.details.contains("hbm3") => Some("sxm"),
            "h200" | "b200" | "b300" => Some("sxm"),
            _ => None,
        });
        let memory_gb = self.memory_gb.or(match (self.chip.as_str(), form) {
            ("h100", Some("nvl")) => Some(94),
            ("h100", Some(_)) => Some(80),
            ("h200", _) => Some(141),
            ("b200", _) => Some(180),
            ("a40" | "l40" | "l40s" | "a6000", _) => Some(48),
            ("a10" | "a10g" | "a30" | "l4", _) => Some(24),
            ("t4", _) => Some(16),
            _ => None,
        });
        (form, memory_gb)
    }

    /// How many facts the name gives. Of several names that match a device, the highest fits best.
    pub fn specificity(&self) -> usize {
        let given = [
            !self.chip.is_empty(),
            self.form.is_some(),
            self.memory_gb.is_some(),
            self.mig_profile.is_some(),
        ];
        given.iter().filter(|given| **given).count() + self.details.len()
    }

    /// The model without form, memory or MIG profile: the same for every spelling of an H100.
    pub fn family(&self) -> GpuModel {
        GpuModel {
            chip: self.chip.clone(),
            marks: self.marks.clone(),
            ..GpuModel::default()
        }
    }

    /// A MIG profile such as `1g.20gb`, if the name has one.
    pub fn mig_profile(&self) -> Option<&str> {
        self.mig_profile.as_deref()
    }

    /// Whether the name is shaped like a model, unlike a site's own label such as `fast` or `sm80`.
    pub fn is_known_model(&self) -> bool {
        const SERIES: &[&str] = &[
            "a", "b", "gb", "gh", "h", "k", "l", "m", "mi", "p", "t", "v",
        ];
        let numbered = self.chip.trim_end_matches(['s', 'g', 'x']);
        let series = numbered.trim_end_matches(|c: char| c.is_ascii_digit());
        let digits = numbered.len() - series.len();
        SERIES.contains(&series) && digits > 0 || series.is_empty() && digits == 4
    }

    /// Whether this name is sure to mean something other than that device.
    pub fn contradicts(&self, device: &GpuModel) -> bool {
        let (form, memory_gb) = device.form_and_memory();
        fn differ<T: PartialEq>(named: Option<T>, real: Option<T>) -> bool {
            named.zip(real).is_some_and(|(named, real)| named != real)
        }
        self.is_known_model()
            && (self.family() != device.family()
                || differ(self.form.as_deref(), form)
                || self.mig_profile.is_none() && differ(self.memory_gb, memory_gb))
    }
}

fn without_noise(mut word: &str) -> &str {
    while let Some(rest) = NOISE.iter().find_map(|noise| word.strip_prefix(noise)) {
        word = rest;
    }
    word
}

fn is_count_of(part: &str, unit: &str) -> bool {
    part.strip_suffix(unit)
        .is_some_and(|number| number.parse::<u32>().is_ok())
}

/// `3g.40gb`, `1c.3g.40gb` or `1g.10gb+me`.
fn is_mig_profile(token: &str) -> bool {
    let mut parts = token
        .split(['.', '+'])
        .skip_while(|part| is_count_of(part, "c"));
    parts.next().is_some_and(|part| is_count_of(part, "g"))
        && parts.next().is_some_and(|part| is_count_of(part, "gb"))
}

impl fmt::Display for GpuModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = match self.chip.parse::<u32>() {
            Ok(2000..) => "RTX",
            Ok(_) => "GTX",
            Err(_) => "",
        };
        let (before, after): (Vec<_>, Vec<_>) = self.marks.iter().partition(|mark| *mark == "pro");
        let memory = self.memory_gb.map(|size| format!("{size}GB"));
        let mut words = vec![line.to_owned()];
        let rest = (before.into_iter().chain([&self.chip]).chain(after))
            .chain(self.form.iter().chain(&memory).chain(&self.details));
        words.extend(rest.map(|word| match word.as_str() {
            "pcie" => "PCIe".to_owned(),
            "ti" => "Ti".to_owned(),
            "ada" => "Ada".to_owned(),
            _ => word.to_uppercase(),
        }));
        words.extend(self.mig_profile.clone());
        words.retain(|word| !word.is_empty());
        f.write_str(&words.join(" "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DEVICES: &[&str] = &[
        "NVIDIA H100 80GB HBM3",
        "NVIDIA H100 PCIe",
        "NVIDIA H100 NVL",
        "NVIDIA A100-SXM4-40GB",
        "NVIDIA A100 80GB PCIe",
        "NVIDIA A10",
        "NVIDIA A10G",
        "NVIDIA L4",
        "NVIDIA L40",
        "NVIDIA L40S",
        "NVIDIA B200",
        "NVIDIA GB200",
        "NVIDIA H200",
        "NVIDIA GH200 480GB",
        "Tesla V100-SXM2-32GB",
        "Quadro RTX 6000",
        "NVIDIA RTX 6000 Ada Generation",
        "NVIDIA RTX PRO 6000 Blackwell Server Edition",
        "NVIDIA RTX A6000",
        "NVIDIA GeForce RTX 2080 Ti",
        "NVIDIA TITAN V",
        "NVIDIA VR900 288GB",
        "NVIDIA A30 MIG 1g.6gb",
    ];

    fn selected(name: &str) -> Vec<&'static str> {
        let name = GpuModel::from_spelling(name);
        let selects = |device: &&str| name.matches(&GpuModel::from_spelling(device));
        DEVICES.iter().copied().filter(selects).collect()
    }

    #[test]
    fn a_name_selects_its_own_devices_only() {
        assert_eq!(selected("h100"), DEVICES[..3]);
        assert_eq!(selected("h100-80gb"), DEVICES[..2]);
        for (name, device) in [
            ("H100 PCIe", "NVIDIA H100 PCIe"),
            ("h100-sxm5", "NVIDIA H100 80GB HBM3"),
            ("h100nvl", "NVIDIA H100 NVL"),
            ("a100-80gb", "NVIDIA A100 80GB PCIe"),
            ("a10080gb", "NVIDIA A100 80GB PCIe"),
            ("a100_40", "NVIDIA A100-SXM4-40GB"),
            ("a10", "NVIDIA A10"),
            ("l4", "NVIDIA L4"),
            ("L40", "NVIDIA L40"),
            ("b200", "NVIDIA B200"),
            ("h200", "NVIDIA H200"),
            ("gh200", "NVIDIA GH200 480GB"),
            ("rtx6000", "Quadro RTX 6000"),
            ("rtx6000ada", "NVIDIA RTX 6000 Ada Generation"),
            ("rtxpro6000", "NVIDIA RTX PRO 6000 Blackwell Server Edition"),
            ("a6000", "NVIDIA RTX A6000"),
            ("2080ti", "NVIDIA GeForce RTX 2080 Ti"),
            ("titanv", "NVIDIA TITAN V"),
            ("vr900", "NVIDIA VR900 288GB"),
            ("1g.6gb", "NVIDIA A30 MIG 1g.6gb"),
            ("nvidia_a30_1g.6gb", "NVIDIA A30 MIG 1g.6gb"),
        ] {
            assert_eq!(selected(name), [device], "{name}");
        }
        for name in ["", "nvidia", "rtx2080", "80gb", "2g.12gb", "é"] {
            assert!(selected(name).is_empty(), "{name}");
        }
    }

    #[test]
    fn slurms_spelling_and_the_printed_one_are_the_same_model() {
        for device in DEVICES {
            let model = GpuModel::from_spelling(device);
            let slurm = device.to_lowercase().replace(' ', "_");
            assert_eq!(GpuModel::from_spelling(&slurm), model);
            assert_eq!(GpuModel::from_spelling(&model.to_string()), model);
        }
        let full = GpuModel::from_spelling("nvidia_h100_80gb_hbm3");
        assert_eq!(full.to_string(), "H100 80GB HBM3");
        assert_eq!(full.family(), GpuModel::from_spelling("h100"));
        assert!(full.specificity() > full.family().specificity());
    }
}
