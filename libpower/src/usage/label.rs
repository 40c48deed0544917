//! What reports tell runs apart by, and what they are asked for.

use serde::{Deserialize, Serialize};

use super::Interval;
use crate::allocation::NodeAllocation;
use crate::effective::EffectiveRequest;
use crate::profile::ProfileSet;
use crate::run::Run;
use crate::slowdown::Slowdown;
use crate::units::{Amount, Milliwatts};

/// What a report has a row for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Grouping {
    #[default]
    Account,
    User,
    Pool,
    Profile,
    Node,
    Qos,
    Partition,
    Model,
    Cap,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct UsageQuery {
    pub by: Grouping,
    /// A second key, which splits each row.
    pub then_by: Option<Grouping>,
    pub window: Interval,
    /// Only this account's jobs, and those of the accounts beneath it.
    pub account: Option<String>,
    pub user: Option<String>,
    /// Sub-accounts count under the account above them that lies directly beneath `account`, or beneath the root.
    #[serde(default)]
    pub roll_up: bool,
    /// Adds the GPU-hours of GPUs that jobs held and hardly used.
    #[serde(default)]
    pub with_waste: bool,
}

impl UsageQuery {
    pub fn groups_by(&self, grouping: Grouping) -> bool {
        self.by == grouping || self.then_by == Some(grouping)
    }
}

/// All that reports and searches tell runs apart by. Many runs have the same.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Label {
    pub uid: u32,
    pub user: String,
    pub account: Option<String>,
    pub pool: Option<String>,
    pub profiles: ProfileSet,
    pub qos: Option<String>,
    pub partition: Option<String>,
    pub cap: Option<Amount>,
    pub slowdown: Option<Slowdown>,
    #[serde(default)]
    pub bundle: String,
    /// These two are an allocation's, and a run's own label lacks them.
    pub model: Option<String>,
    pub base_load_share: Option<Milliwatts>,
}

impl Label {
    pub fn of(run: &Run) -> Label {
        let request = EffectiveRequest::of_job(run.request, &run.job_policy).request;
        Label {
            uid: run.job.uid,
            user: run.job.user.clone(),
            account: run.job.account.clone(),
            pool: run.pool.clone(),
            profiles: request.profiles,
            qos: run.job.qos.clone(),
            partition: run.job.partition.clone(),
            cap: request.cap,
            slowdown: request.slowdown,
            bundle: run.bundle.clone(),
            model: None,
            base_load_share: None,
        }
    }

    /// The label of one of this run's allocations.
    pub fn on(&self, allocation: &NodeAllocation) -> Label {
        let mut models = Vec::from_iter(allocation.gpus.iter().map(|gpu| gpu.model.as_str()));
        models.sort_unstable();
        models.dedup();
        let mut label = self.clone();
        label.model = (!models.is_empty()).then(|| models.join(" + "));
        label.base_load_share = allocation.base_load_share;
        if label.profiles.is_empty() {
            label.profiles = allocation.node_profiles;
        }
        label
    }

    /// Its name under a grouping. A node is no part of a label.
    pub(super) fn name(&self, by: Grouping) -> Option<String> {
        let name = match by {
            Grouping::Account => self.account.clone(),
            Grouping::User => Some(self.user.clone()),
            Grouping::Pool => self.pool.clone(),
            Grouping::Profile => Some(self.profiles.to_string()),
            Grouping::Node => None,
            Grouping::Qos => self.qos.clone(),
            Grouping::Partition => self.partition.clone(),
            Grouping::Model => self.model.clone(),
            Grouping::Cap => self.cap.map(|cap| cap.to_string()),
        };
        name.filter(|name| !name.is_empty())
    }
}
