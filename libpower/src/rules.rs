//! What the server allows a job.

use serde::{Deserialize, Serialize};

use crate::profile::{ProfileId, ProfileSet};
use crate::request::Request;
use crate::units::Amount;

/// The bundles that the profiles of the same names stand for.
pub(crate) const MAX_P: &str = "MaxP";
pub(crate) const MAX_Q: &str = "MaxQ";

/// What a pool's jobs get by default and may ask for. A job keeps the rules that it started under.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Rules {
    pub default_bundle: Option<String>,
    pub default_profiles: ProfileSet,
    /// Absent means all.
    pub allowed_profiles: Option<ProfileSet>,
    pub min_cap: Option<Amount>,
    pub max_cap: Option<Amount>,
}

impl Rules {
    pub const NONE: &Rules = &Rules {
        default_bundle: None,
        default_profiles: Request::NONE.profiles,
        allowed_profiles: None,
        min_cap: None,
        max_cap: None,
    };

    /// A pool that limits its jobs' profiles allows only its own bundle, and those that the profiles stand for.
    pub fn allows_bundle(&self, name: &str) -> bool {
        let Some(allowed) = self.allowed_profiles else {
            return true;
        };
        name.eq_ignore_ascii_case(self.default_bundle.as_deref().unwrap_or_default())
            || name.eq_ignore_ascii_case(MAX_Q) && allowed.contains(ProfileId::MAX_Q)
            || name.eq_ignore_ascii_case(MAX_P) && allowed.contains(ProfileId::MAX_P)
    }

    /// Why these profiles may not be asked for, if they may not.
    pub fn forbids(&self, profiles: ProfileSet) -> Option<String> {
        let allowed = self.allowed_profiles?;
        let forbidden = profiles.without(allowed);
        if forbidden.is_empty() {
            return None;
        }
        let choices = if allowed.is_empty() {
            "none".to_owned()
        } else {
            format!("only {allowed}")
        };
        Some(format!(
            "does not allow the profile {forbidden}; it allows {choices}"
        ))
    }
}

/// What the server has decided about one run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(rename = "Ruling"))]
pub struct JobPolicy {
    pub rules: Rules,
    /// From `gpupower set --job`. It stands in for the job's own options.
    pub replacement: Option<Request>,
    /// Why the job may not run, where PrologSlurmctld did not stop it.
    pub refusal: Option<String>,
}
