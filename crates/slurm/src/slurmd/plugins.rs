//! Which GPU plugin slurmd uses, from its memory map or from Slurm's plugin folders.

use std::path::{Path, PathBuf};

/// Every build of Slurm has this one. slurmd loads it when the plugin or its library is missing.
const GENERIC: &str = "gpu_generic.so";
/// What Slurm's library says in place of loading gpu_nvml.so, if it was built without NVML.
const WITHOUT_NVML: &str = "autodetect nvml functionality, but we weren't able to find that lib";

fn mapped_files(maps: &str) -> impl Iterator<Item = &Path> {
    let paths = maps.lines().filter_map(|row| Some(&row[row.find('/')?..]));
    paths.map(|path| Path::new(path.trim_end_matches(" (deleted)")))
}

/// Whether the GPU plugin in /proc/PID/maps is this one. From 25.11 slurmd unloads it after use.
pub fn is_loaded(maps: &str, plugin: &str) -> Option<bool> {
    let names = mapped_files(maps).filter_map(|path| path.file_name()?.to_str());
    let mut plugins = names.filter_map(|name| name.strip_suffix(".so"));
    let loaded = plugins.find(|name| name.starts_with("gpu_"))?;
    Some(loaded == plugin)
}

/// The folders of the libraries in /proc/PID/maps, among which are those of slurmd's other plugins.
pub fn mapped_folders(maps: &str) -> Vec<PathBuf> {
    let folders = mapped_files(maps).filter_map(Path::parent);
    let mut folders: Vec<PathBuf> = folders.map(Path::to_owned).collect();
    folders.dedup();
    folders
}

/// The folders in a value of `PluginDir`.
pub fn listed_folders(plugin_dir: &str) -> Vec<PathBuf> {
    let folders = std::env::split_paths(plugin_dir);
    folders.filter(|folder| folder.is_absolute()).collect()
}

/// `None` unless Slurm's GPU plugins are known to be kept in these folders.
pub fn is_installed(folders: &[PathBuf], plugin: &str) -> Option<bool> {
    if !has_file(folders, GENERIC) {
        return None;
    }
    let is_there = has_file(folders, &format!("{plugin}.so"));
    // Debian builds gpu_nvml.so apart from the rest, so it can lie beside a Slurm that ignores it.
    if is_there && plugin == "gpu_nvml" {
        return Some(!folders.iter().any(|folder| is_built_without_nvml(folder)));
    }
    Some(is_there)
}

fn has_file(folders: &[PathBuf], name: &str) -> bool {
    folders.iter().any(|folder| folder.join(name).exists())
}

fn is_built_without_nvml(folder: &Path) -> bool {
    let library = std::fs::read(folder.join("libslurmfull.so")).unwrap_or_default();
    String::from_utf8_lossy(&library).contains(WITHOUT_NVML)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn maps(file: &str) -> String {
        format!("1-2 rw-p 0 00:00 0   [heap]\n3-4 r-xp 0 08:01 77   {file}\n")
    }

    #[test]
    fn a_loaded_plugin_settles_it() {
        for (file, expected) in [
            ("/lib/slurm/gpu_nvml.so (deleted)", Some(true)),
            ("/lib/slurm/gpu_generic.so", Some(false)),
            ("/lib/slurm/gpu_nvidia.so", Some(false)),
            ("/lib/slurm/gres_gpu.so", None),
        ] {
            assert_eq!(is_loaded(&maps(file), "gpu_nvml"), expected, "{file}");
        }
    }

    #[test]
    fn only_the_folder_of_gpu_plugins_is_trusted() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().display();
        let mapped = mapped_folders(&maps(&format!("{path}/gres_gpu.so")));
        let listed = listed_folders(&format!("/absent::{path}"));
        for (file, expected) in [
            ("gres_gpu.so", None),
            (GENERIC, Some(false)),
            ("gpu_nvml.so", Some(true)),
            ("libslurmfull.so", Some(false)),
        ] {
            std::fs::write(folder.path().join(file), WITHOUT_NVML).unwrap();
            assert_eq!(is_installed(&mapped, "gpu_nvml"), expected);
            assert_eq!(is_installed(&listed, "gpu_nvml"), expected);
        }
    }
}
