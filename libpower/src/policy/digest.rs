//! A few numbers that tell whether two machines have the same policy, and if not, where it differs.

use std::fmt::Debug;

use serde::{Deserialize, Serialize};

use super::Policy;

/// It is made of what the keys mean, so comments, order and spelling do not count.
/// Only digests of the same release can be compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct PolicyDigest {
    bundles: u32,
    default_bundle: u32,
    idle_limit: u32,
    priority: u32,
    #[serde(default)]
    defaults: u32,
    under_dps: bool,
}

/// FNV-1a, since the standard library's hash may differ between builds.
fn hash(value: &impl Debug) -> u32 {
    let mut hash = 0x811c_9dc5_u32;
    for byte in format!("{value:?}").bytes() {
        hash = (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    }
    hash
}

impl PolicyDigest {
    pub fn of(policy: &Policy) -> PolicyDigest {
        PolicyDigest {
            bundles: hash(&policy.bundles),
            default_bundle: hash(&policy.default_bundle().name),
            idle_limit: hash(&policy.idle_limit),
            priority: hash(&policy.priorities),
            defaults: hash(policy.defaults()),
            under_dps: policy.under_dps,
        }
    }

    /// The keys of gpupower.toml in which the two differ.
    pub fn keys_unlike(self, other: PolicyDigest) -> Vec<&'static str> {
        let keys = [
            ("bundles", self.bundles != other.bundles),
            (
                "policy.default_bundle",
                self.default_bundle != other.default_bundle,
            ),
            ("policy.idle_limit", self.idle_limit != other.idle_limit),
            ("priority", self.priority != other.priority),
            ("defaults", self.defaults != other.defaults),
            ("dps", self.under_dps != other.under_dps),
        ];
        let unlike = keys.into_iter().filter(|(_, differs)| *differs);
        unlike.map(|(key, _)| key).collect()
    }
}
