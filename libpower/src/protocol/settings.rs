//! What admins set for domains, nodes, jobs and pools.

mod budget;
mod recurrence;

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::pool::Edit;
use crate::profile::ProfileSet;
use crate::request::Request;
use crate::units::{Amount, Priority, Timestamp, Watts};

pub use budget::{BUDGET_DOMAIN, BudgetView};
pub use recurrence::{Recurrence, Weekdays};

/// A lower limit on one domain, for a time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Cut {
    pub domain: String,
    /// A share is of the topology's limit.
    pub limit: Amount,
    pub from_ms: Timestamp,
    pub until_ms: Option<Timestamp>,
    /// In place of `until_ms` for a cut that starts now: how long it lasts, whatever any clock says.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub length_ms: Option<u64>,
    /// Makes it come again until it is reset. No window then starts before `from_ms`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub every: Option<Recurrence>,
}

impl Cut {
    /// From now until it is reset.
    pub fn new(domain: &str, limit: Amount) -> Cut {
        Cut {
            domain: domain.to_owned(),
            limit,
            from_ms: Timestamp(0),
            until_ms: None,
            length_ms: None,
            every: None,
        }
    }

    pub fn watts(&self, rated: f64) -> f64 {
        match self.limit {
            Amount::Share(_) if rated.is_infinite() => rated,
            amount => amount.of(Watts(rated as u32)).as_f64(),
        }
    }
}

/// Names a cut for as long as it lasts, and is never used again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(inline))]
#[serde(transparent)]
pub struct CutId(pub u64);

impl fmt::Display for CutId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A cut, with the times at which it is in force now or will be next.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct CutView {
    pub id: CutId,
    #[serde(flatten)]
    pub cut: Cut,
    pub limit_w: f64,
    pub in_force: bool,
    /// It is in force, and nothing gives its domain a lower limit.
    pub is_lowest: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default)]
pub struct SettingsChange {
    pub profiles: Edit<ProfileSet>,
    pub cap: Edit<Amount>,
}

/// The options that a job, or the standing setting that some nodes, have now.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct PresentSetting {
    /// A hostlist, or the job.
    pub of: String,
    pub setting: Request,
    /// A job has these while `setting` names no profiles. They come from its site, pool or nodes.
    pub default_profiles: ProfileSet,
    /// It comes from `gpupower set`.
    pub can_be_dropped: bool,
}

impl SettingsChange {
    pub fn apply(self, old: Request) -> Request {
        let has_new_profiles = self.profiles != Edit::Keep;
        let mut new = Request {
            profiles: self.profiles.apply(Some(old.profiles)).unwrap_or_default(),
            cap: self.cap.apply(old.cap),
            ..old
        };
        // A bundle that the job has named would outrank the one that the new profiles stand for.
        if has_new_profiles && new.has_bundle_profile() {
            new.bundle = None;
        }
        new
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct PoolView {
    pub name: String,
    pub is_cluster_default: bool,
    pub budget_w: Option<Watts>,
    /// The sum of its jobs' GPU limits, as last read.
    pub limit_w: Watts,
    pub running_jobs: usize,
    /// A hostlist. Absent means all.
    pub nodes: Option<String>,
    pub priority: Option<Priority>,
    pub default_bundle: Option<String>,
    pub default_profiles: Vec<String>,
    /// Absent means all.
    pub allowed_profiles: Option<Vec<String>>,
    pub min_cap: Option<Amount>,
    pub max_cap: Option<Amount>,
    /// With none, the pool is open to all.
    pub accounts: Vec<String>,
    pub compute_default_of: Vec<String>,
    pub aux_default_of: Vec<String>,
}
