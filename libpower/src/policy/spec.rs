//! The part of the policy that the server sends to nodes and commands, in the config's own terms.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{BundleSpec, Policy, Priorities, SiteDefaults, UnknownBundle};
use crate::units::Amount;

/// What decides a GPU's watts. Priorities are left out, since only the server ranks jobs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default)]
pub struct PolicySpec {
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) bundles: BTreeMap<String, BundleSpec>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) default_bundle: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) idle_limit: Option<Amount>,
    #[serde(skip_serializing_if = "SiteDefaults::is_empty")]
    pub(super) defaults: SiteDefaults,
}

impl From<Policy> for PolicySpec {
    fn from(policy: Policy) -> PolicySpec {
        policy.spec
    }
}

impl TryFrom<PolicySpec> for Policy {
    type Error = UnknownBundle;

    fn try_from(spec: PolicySpec) -> Result<Policy, UnknownBundle> {
        let default_bundle = spec.default_bundle.as_deref();
        Policy::new(
            spec.bundles,
            default_bundle,
            spec.idle_limit,
            Priorities::default(),
        )?
        .with_defaults(spec.defaults)
    }
}

impl Policy {
    /// This policy as it arrives at the other end of a call.
    pub fn as_sent(&self) -> Policy {
        Policy {
            spec: self.spec.clone(),
            bundles: self.bundles.clone(),
            priorities: Priorities::default(),
            under_dps: false,
            jobs_wait_for_power: false,
            base_load: None,
            ..*self
        }
    }
}
