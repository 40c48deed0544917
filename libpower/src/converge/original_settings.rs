//! The part of a node's record that is stored twice, and the record that is rebuilt from it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::allocation::LocalAllocation;
use crate::gpu::GpuSettings;
use crate::node::{Record, SiteLimit};
use crate::protocol::sync::Mode;
use crate::units::Megahertz;

/// What is needed to put the GPUs back safely.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OriginalSettings {
    found: BTreeMap<String, GpuSettings>,
    #[serde(default)]
    site_limits: BTreeMap<String, SiteLimit>,
    /// The boot in which the GPUs of `found` were last read.
    boot_id: Option<String>,
    /// Those of them that have not been read in that boot after all.
    #[serde(default)]
    unread: BTreeSet<String>,
    /// The server has not answered in that boot.
    #[serde(default)]
    is_unanswered: bool,
    budgeted: bool,
    mode: Mode,
    #[serde(default)]
    in_maintenance: bool,
    #[serde(default)]
    handed_over: BTreeMap<String, GpuSettings>,
    /// The ceilings on clocks that have to be lifted.
    #[serde(default)]
    ceilings: BTreeMap<String, Megahertz>,
}

impl OriginalSettings {
    pub fn of(record: &Record) -> OriginalSettings {
        let mut unread = record.unread_since_boot();
        unread.retain(|uuid| record.found.contains_key(uuid));
        OriginalSettings {
            found: record.found.clone(),
            site_limits: record.site_limits(),
            boot_id: if record.found.is_empty() && record.ceilings().is_empty() {
                None
            } else {
                Some(record.boot_id.clone())
            },
            unread,
            is_unanswered: record.is_unanswered_since_boot && record.desired.budgeted,
            budgeted: record.desired.budgeted,
            mode: record.desired.mode,
            in_maintenance: record.desired.in_maintenance,
            handed_over: record.handed_over(),
            ceilings: record.ceilings(),
        }
    }

    /// What has to replace this copy so that it matches `record`, and whether that must be flushed to the disk.
    /// A copy that lags behind a restore could bring back a limit that the site has since changed.
    pub fn update(&self, record: &Record) -> Option<(OriginalSettings, bool)> {
        let new = OriginalSettings::of(record);
        if new == *self {
            return None;
        }
        let outlasts_reboot = self.outlasts_reboot() || new.outlasts_reboot();
        Some((new, outlasts_reboot))
    }

    /// A power cut resets the GPUs, and so voids their settings as found. It does not void a budget or a mode.
    fn outlasts_reboot(&self) -> bool {
        self.budgeted || self.mode != Mode::Enforce
    }

    /// Stands in for a record that is damaged or missing. `published` are the entries of the jobs' files.
    pub fn rebuild(self, boot_id: String, published: Vec<LocalAllocation>) -> Record {
        let has_rebooted = self.boot_id.as_ref().is_some_and(|then| *then != boot_id);
        let mut record = Record {
            is_unanswered_since_boot: self.is_unanswered || self.boot_id.as_ref() != Some(&boot_id),
            boot_id,
            is_new: self == OriginalSettings::default(),
            ..Record::default()
        };
        record.desired.budgeted = self.budgeted;
        record.desired.mode = self.mode;
        record.desired.in_maintenance = self.in_maintenance;
        for (uuid, settings) in self.handed_over {
            record.gpu_record_mut(&uuid).handed_over = Some(settings);
        }
        for (uuid, ceiling) in self.ceilings.into_iter().filter(|_| !has_rebooted) {
            record.gpu_record_mut(&uuid).ceiling = Some(ceiling);
        }
        for uuid in self.found.keys() {
            record.gpu_record_mut(uuid).is_unread_since_boot =
                has_rebooted || self.unread.contains(uuid);
        }
        record.found = self.found;
        for (uuid, site_limit) in self.site_limits {
            record.gpu_record_mut(&uuid).site_limit = Some(site_limit);
        }
        for LocalAllocation { allocation, local } in published {
            if allocation.is_open() {
                record.local_states.insert(allocation.id.clone(), local);
                record.allocations.push(allocation);
            }
        }
        record
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rebuilt_record_knows_whether_the_server_has_answered_in_this_boot() {
        for is_unanswered_since_boot in [true, false] {
            let mut record = Record {
                is_unanswered_since_boot,
                ..Record::default()
            };
            record.desired.budgeted = true;
            record.found.insert("GPU-0".into(), GpuSettings::default());
            let rebuilt = OriginalSettings::of(&record).rebuild(record.boot_id, Vec::new());
            assert_eq!(rebuilt.is_unanswered_since_boot, is_unanswered_since_boot);
        }
    }
}
