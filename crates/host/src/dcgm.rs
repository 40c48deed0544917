//! dcgm-exporter's job mapping folder: a file for each GPU or MIG instance, with a job id on each line.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use libpower::allocation::AllocatedGpu;
use libpower::gpu::Inventory;
use libpower::node::Record;
use libpower::units::JobId;

use crate::node_files::document::{in_new_folder_if_needed, unless_missing};

/// Makes the folder show the record's running jobs. Call it under the node's lock.
pub fn publish(folder: &Path, record: &Record) -> io::Result<()> {
    crate::links::refuse_foreign(folder)?;
    let mut jobs = BTreeMap::<String, BTreeSet<JobId>>::new();
    // A file that is no longer needed is emptied. If it vanished, the exporter could fail a whole scrape.
    for entry in fs::read_dir(folder).into_iter().flatten() {
        if let Ok(name) = entry?.file_name().into_string()
            && is_mapping(&name)
        {
            jobs.insert(name, BTreeSet::new());
        }
    }
    for allocation in record.open_allocations() {
        for name in (allocation.gpus.iter()).flat_map(|gpu| file_names(gpu, &record.inventory)) {
            jobs.entry(name).or_default().insert(allocation.job.id);
        }
    }
    for (name, ids) in jobs {
        let text: String = ids.iter().map(|id| format!("{id}\n")).collect();
        if !already_holds(&folder.join(&name), &text) {
            replace(folder, &name, &text)?;
        }
    }
    Ok(())
}

fn is_mapping(name: &str) -> bool {
    name.splitn(2, '.').all(|part| part.parse::<u32>().is_ok())
}

/// `2` for a GPU without MIG, and `2.1` for its GPU instance 1.
fn file_names(used: &AllocatedGpu, inventory: &Inventory) -> Vec<String> {
    let gpu = inventory.gpus.iter().find(|gpu| gpu.uuid == used.uuid);
    let Some(gpu) = gpu.filter(|gpu| !gpu.slices.is_empty()) else {
        return vec![used.index.to_string()];
    };
    let devices = (used.slurm_indices.iter())
        .filter_map(|index| inventory.slurm_order.get(index.0 as usize)?.as_ref());
    let own: Vec<&String> = devices.filter_map(|it| it.slice_uuid.as_ref()).collect();
    (gpu.slices.iter())
        .filter(|slice| !used.shared || own.contains(&&slice.uuid))
        .map(|slice| format!("{}.{}", gpu.index, slice.gpu_instance))
        .collect()
}

fn already_holds(path: &Path, text: &str) -> bool {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let file = File::options().read(true).custom_flags(flags).open(path);
    file.and_then(|file| io::read_to_string(io::Read::take(file, text.len() as u64 + 1)))
        .is_ok_and(|found| found == text)
}

/// The exporter skips the draft for its name, and never sees half a file.
fn replace(folder: &Path, name: &str, text: &str) -> io::Result<()> {
    let draft = folder.join(format!(".{name}.new"));
    unless_missing(fs::remove_file(&draft))?;
    let mut file = in_new_folder_if_needed(&draft, || File::create_new(&draft))?;
    file.write_all(text.as_bytes())?;
    file.set_permissions(Permissions::from_mode(0o644))?;
    fs::rename(&draft, folder.join(name))
}
