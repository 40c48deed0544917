//! The part of a node's record that is stored twice, and the record that is rebuilt from it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::allocation::NodeAllocation;
use crate::gpu::GpuSettings;
use crate::node::{Record, SiteLimit};
use crate::protocol::sync::{DesiredState, Mode};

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
    budgeted: bool,
    mode: Mode,
}

impl OriginalSettings {
    pub fn of(record: &Record) -> OriginalSettings {
        let is_unread = |uuid: &&String| record.unread_since_boot.contains(*uuid);
        OriginalSettings {
            unread: record.found.keys().filter(is_unread).cloned().collect(),
            found: record.found.clone(),
            site_limits: record.site_limits.clone(),
            boot_id: (!record.found.is_empty()).then(|| record.boot_id.clone()),
            budgeted: record.desired.budgeted,
            mode: record.desired.mode,
        }
    }

    /// What has to replace this copy so that it matches `record`, and whether that must be flushed to the disk.
    /// A copy that lags behind a restore could bring back a limit that the site has since changed.
    pub fn update(&self, record: &Record) -> Option<(OriginalSettings, bool)> {
        let new = OriginalSettings::of(record);
        // A power cut resets the GPUs, and so voids their settings as found. It does not void a budget or a mode.
        let outlasts_reboot = [self, &new]
            .iter()
            .any(|it| it.budgeted || it.mode != Mode::Enforce);
        (new != *self).then_some((new, outlasts_reboot))
    }

    /// Stands in for a record that is damaged or missing. `published` are the allocations in the jobs' files.
    pub fn rebuild(self, boot_id: String, mut published: Vec<NodeAllocation>) -> Record {
        published.retain(NodeAllocation::is_open);
        let has_rebooted = self.boot_id.as_ref().is_some_and(|then| *then != boot_id);
        let unread = self
            .found
            .keys()
            .filter(|uuid| has_rebooted || self.unread.contains(*uuid));
        Record {
            boot_id,
            is_new: self == OriginalSettings::default(),
            unread_since_boot: unread.cloned().collect(),
            found: self.found,
            site_limits: self.site_limits,
            desired: DesiredState {
                budgeted: self.budgeted,
                mode: self.mode,
                ..DesiredState::default()
            },
            allocations: published,
            ..Record::default()
        }
    }
}
