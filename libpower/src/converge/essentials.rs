//! The part of a node's record that is stored twice, and the record that is rebuilt from it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::hold::Hold;
use crate::inventory::Settings;
use crate::node::Record;
use crate::sync::{Desired, Mode};

/// What is needed to put the GPUs back safely.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Essentials {
    found: BTreeMap<String, Settings>,
    budgeted: bool,
    mode: Mode,
}

impl Essentials {
    /// What to store ahead of `record`, if anything, and whether it has to be flushed to the disk.
    /// A copy that lags behind a restore could bring back a limit that the site has since changed.
    pub fn to_store(before: &Record, record: &Record) -> Option<(Essentials, bool)> {
        let (old, new) = (&before.desired, &record.desired);
        let is_same =
            (&before.found, old.budgeted, old.mode) == (&record.found, new.budgeted, new.mode);
        (!is_same).then(|| {
            let essentials = Essentials {
                found: record.found.clone(),
                budgeted: new.budgeted,
                mode: new.mode,
            };
            // A power cut resets the GPUs, and so voids their settings as found. It does not void a budget or a mode.
            let outlasts_reboot = [old, new]
                .iter()
                .any(|desired| desired.budgeted || desired.mode != Mode::Enforce);
            (essentials, outlasts_reboot)
        })
    }

    /// Stands in for a record that is damaged or missing. `published` reads the holds in the jobs' files.
    pub fn rebuild<E>(
        self,
        was_damaged: bool,
        boot_id: impl FnOnce() -> String,
        published: impl FnOnce() -> Result<Vec<Hold>, E>,
    ) -> Result<Record, E> {
        let mut record = Record {
            found: self.found,
            desired: Desired {
                budgeted: self.budgeted,
                mode: self.mode,
                ..Desired::default()
            },
            ..Record::default()
        };
        if was_damaged || !record.found.is_empty() {
            record.boot_id = boot_id();
            record.holds = published()?;
            record.holds.retain(Hold::is_open);
        }
        Ok(record)
    }
}
