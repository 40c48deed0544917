//! The types that Slurm's AutoDetect makes of NVML's names.

use super::GpuModel;

/// The type that AutoDetect makes of a device's name.
pub fn detected_type(device_name: &str) -> String {
    device_name.to_ascii_lowercase().replace(' ', "_")
}

/// The type that AutoDetect makes of a MIG slice, from its parent's name and its own.
pub fn detected_slice_type(parent_name: &str, slice_name: &str) -> String {
    let parent = detected_type(parent_name);
    let slice = detected_type(slice_name);
    let parent = parent.split('-').next().unwrap_or_default();
    let profile = slice.split_once("mig_").map_or(&*slice, |(_, rest)| rest);
    format!("{parent}_{profile}")
}

/// AutoDetect's loose rule: the configured type is part of the detected one, in any case.
pub fn autodetect_accepts(configured: &str, detected: &str) -> bool {
    let configured = configured.to_ascii_lowercase();
    detected.to_ascii_lowercase().contains(&configured)
}

/// A short type that AutoDetect accepts for a device: `h100` or `1g.10gb`.
pub fn short_type(detected: &str) -> String {
    let model = GpuModel::from_spelling(detected);
    let short = model
        .mig_profile()
        .map_or_else(|| detected_type(&model.family().to_string()), str::to_owned);
    if !short.is_empty() && autodetect_accepts(&short, detected) {
        short
    } else {
        detected.to_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slice_type_cuts_its_parent_at_the_first_hyphen() {
        let parent = "NVIDIA A100-SXM4-80GB";
        let slice = format!("{parent} MIG 2g.20gb");
        assert_eq!(detected_slice_type(parent, &slice), "nvidia_a100_2g.20gb");
    }
}
