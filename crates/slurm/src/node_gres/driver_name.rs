//! The driver's own name for a device file that gres.conf calls something else.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::PathBuf;

use nix::sys::stat;

use crate::detected::is_driver_file;

const NVIDIA_MAJOR: u64 = 195;
/// The minor numbers from here up are nvidia-modeset and nvidiactl.
const FIRST_CONTROL_MINOR: u64 = 254;
/// The kernel's own limit.
const MAX_LINKS: usize = 40;

/// The device's number decides, as it does in Slurm's cgroup. Otherwise the last of the driver's
/// names along the chain of links does.
pub fn driver_name(path: &str) -> Option<String> {
    if let Ok(file) = fs::metadata(path)
        && file.file_type().is_char_device()
        && let Some(name) = name_of_device(file.rdev())
    {
        return Some(name);
    }
    std::iter::successors(Some(PathBuf::from(path)), |link| {
        Some(link.parent()?.join(fs::read_link(link).ok()?))
    })
    .take(MAX_LINKS)
    .filter_map(|file| Some(file.file_name()?.to_str()?.to_owned()))
    .filter(|name| is_driver_file(name))
    .last()
}

fn name_of_device(device: u64) -> Option<String> {
    match (stat::major(device), stat::minor(device)) {
        (NVIDIA_MAJOR, FIRST_CONTROL_MINOR..) => Some("nvidiactl".to_owned()),
        (NVIDIA_MAJOR, minor) => Some(format!("nvidia{minor}")),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_of_the_drivers_names_counts() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name| format!("{}/{name}", folder.path().display());
        for (link, target, expected) in [
            ("nvidia2", "/dev/null", Some("nvidia2")),
            ("nvidia0", "nvidia2", Some("nvidia2")),
            ("card", "./nvidia0", Some("nvidia2")),
            ("slice", "/absent/nvidia-cap12", Some("nvidia-cap12")),
            ("other", "/dev/null", None),
            ("loop", "loop", None),
        ] {
            std::os::unix::fs::symlink(target, path(link)).unwrap();
            assert_eq!(driver_name(&path(link)).as_deref(), expected, "{link}");
        }
    }

    #[test]
    fn a_device_is_named_by_its_number() {
        let name = |major, minor| name_of_device(stat::makedev(major, minor));
        assert_eq!(name(195, 3).as_deref(), Some("nvidia3"));
        assert_eq!(name(195, 255).as_deref(), Some("nvidiactl"));
        assert_eq!(name(226, 3), None);
    }
}
