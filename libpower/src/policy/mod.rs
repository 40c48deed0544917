//! The site's policy: bundles, and who is important.

mod bundle;
mod defaults;
mod digest;
mod priorities;
mod spec;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::effective::EffectiveRequest;
use crate::gpu::{Bounds, Gpu};
use crate::profile::{ProfileId, ProfileSet};
use crate::request::Request;
use crate::rules::{MAX_P, MAX_Q};
use crate::slowdown::Slowdown;
use crate::text::{join, quote};
use crate::units::{Amount, Watts};

pub use bundle::{Bundle, BundleSpec, Levels, PowerRange};
pub use defaults::SiteDefaults;
pub use digest::PolicyDigest;
pub use priorities::Priorities;
use spec::PolicySpec;

const MAX_LPS: &str = "MaxLPS";

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "there is no bundle {}; choose from {known}, or define it under [bundles] in \
     gpupower.toml", quote(.name)
)]
pub struct UnknownBundle {
    pub name: String,
    known: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(try_from = "PolicySpec", into = "PolicySpec")]
pub struct Policy {
    spec: PolicySpec,
    bundles: Vec<Bundle>,
    default_bundle: usize,
    idle_limit: Option<Amount>,
    pub priorities: Priorities,
    /// DPS owns the limits and profiles, so nodes only read them.
    pub under_dps: bool,
    /// Slurm holds a job back until its floors fit, or a strict one until its targets do.
    pub jobs_wait_for_power: bool,
    /// The load of a node without its GPUs, where no topology gives it.
    pub base_load: Option<Watts>,
}

impl Default for Policy {
    fn default() -> Policy {
        let bundles = vec![
            Bundle::built_in(MAX_P, 100),
            Bundle::built_in(MAX_Q, 85),
            Bundle::built_in(MAX_LPS, 100),
        ];
        Policy {
            spec: PolicySpec::default(),
            bundles,
            default_bundle: 0,
            idle_limit: None,
            priorities: Priorities::default(),
            under_dps: false,
            jobs_wait_for_power: false,
            base_load: None,
        }
    }
}

impl Policy {
    pub fn new(
        specs: BTreeMap<String, BundleSpec>,
        default_bundle: Option<&str>,
        idle_limit: Option<Amount>,
        priorities: Priorities,
    ) -> Result<Policy, UnknownBundle> {
        let mut policy = Policy {
            spec: PolicySpec {
                bundles: specs.clone(),
                default_bundle: default_bundle.map(str::to_owned),
                idle_limit,
                defaults: SiteDefaults::default(),
            },
            idle_limit,
            priorities,
            ..Policy::default()
        };
        for (name, spec) in specs {
            let index = policy.index_of(&name).unwrap_or_else(|_| {
                policy.bundles.push(Bundle::built_in(&name, 100));
                policy.bundles.len() - 1
            });
            policy.bundles[index].amend(spec);
        }
        policy.default_bundle = policy.index_of(default_bundle.unwrap_or(MAX_P))?;
        Ok(policy)
    }

    pub fn with_defaults(mut self, defaults: SiteDefaults) -> Result<Policy, UnknownBundle> {
        for (_, entry) in defaults.entries() {
            if let Some(name) = &entry.bundle {
                self.index_of(name)?;
            }
        }
        self.spec.defaults = defaults;
        Ok(self)
    }

    pub fn defaults(&self) -> &SiteDefaults {
        &self.spec.defaults
    }

    /// Whether a job's settings depend on its QOS, which a hook may have to look up.
    pub fn depends_on_qos(&self) -> bool {
        !self.priorities.qos.is_empty() || !self.defaults().qos.is_empty()
    }

    pub fn bundles(&self) -> &[Bundle] {
        &self.bundles
    }

    fn index_of(&self, name: &str) -> Result<usize, UnknownBundle> {
        let names = self.bundles.iter().map(|bundle| &bundle.name);
        let index = names.clone().position(|it| it.eq_ignore_ascii_case(name));
        index.ok_or_else(|| UnknownBundle {
            name: name.to_owned(),
            known: join(names, ", "),
        })
    }

    pub fn bundle(&self, name: &str) -> Result<&Bundle, UnknownBundle> {
        Ok(&self.bundles[self.index_of(name)?])
    }

    pub fn default_bundle(&self) -> &Bundle {
        &self.bundles[self.default_bundle]
    }

    /// The bundle that the job's profiles choose, if they do. Given both, max-q wins: it is the safer limit.
    pub fn chosen_bundle(&self, request: &Request) -> Option<&Bundle> {
        let choices = [(ProfileId::MAX_Q, MAX_Q), (ProfileId::MAX_P, MAX_P)];
        let (_, name) = choices
            .into_iter()
            .find(|(profile, _)| request.profiles.contains(*profile))?;
        self.bundle(name).ok()
    }

    /// The bundle that a job names, or why it cannot have it.
    pub fn named_bundle(&self, effective: EffectiveRequest) -> Result<Option<&Bundle>, String> {
        let Some(name) = effective.request.bundle else {
            return Ok(None);
        };
        let Ok(bundle) = self.bundle(name.as_str()) else {
            let known = join(self.bundles.iter().map(|bundle| &bundle.name), ", ");
            let name = quote(name.as_str());
            return Err(format!("there is no bundle {name}; choose from {known}"));
        };
        if !effective.rules.allows_bundle(&bundle.name) {
            return Err(format!(
                "the job's pool does not allow the bundle {}; leave out --gpu-power-bundle",
                bundle.name
            ));
        }
        Ok(Some(bundle))
    }

    pub fn bundle_for(&self, effective: EffectiveRequest) -> &Bundle {
        match self.named_bundle(effective) {
            Ok(Some(bundle)) => bundle,
            _ => self.unnamed_bundle_for(effective),
        }
    }

    /// The loss of speed for which a job's clocks may be lowered, if they may.
    pub fn slowdown_for(&self, effective: EffectiveRequest) -> Option<Slowdown> {
        let bound = effective
            .request
            .slowdown
            .or(self.bundle_for(effective).slowdown)?;
        (bound.share() > 0.0).then_some(bound)
    }

    fn unnamed_bundle_for(&self, effective: EffectiveRequest) -> &Bundle {
        self.chosen_bundle(&effective.request)
            .or_else(|| self.bundle(effective.rules.default_bundle.as_ref()?).ok())
            .unwrap_or_else(|| self.default_bundle())
    }

    pub fn power_range(
        &self,
        effective: EffectiveRequest,
        model: &str,
        bounds: Bounds,
    ) -> PowerRange {
        let bundle = self.bundle_for(effective);
        let mut of_bundle = bundle.power_range(model, bounds, effective.request.cap);
        // Floors come before other jobs' priorities, so nobody may raise their own.
        if effective.request.bundle.is_some() {
            let unnamed = self.unnamed_bundle_for(effective);
            let floor = unnamed
                .power_range(model, bounds, effective.request.cap)
                .floor;
            of_bundle.floor = of_bundle.floor.min(floor);
        }
        let mut allowed = of_bundle.asked;
        if let Some(least) = effective.rules.min_cap {
            allowed = allowed.max(least.of(bounds.full));
        }
        if let Some(most) = effective.rules.max_cap {
            allowed = allowed.min(most.of(bounds.full));
        }
        let target = bounds.range.clamp(allowed);
        PowerRange {
            allowed,
            target,
            floor: of_bundle.floor.min(target),
            ..of_bundle
        }
    }

    /// A GPU's bounds under an admin's standing setting. Only its cap can lift the site limit.
    pub fn bounds(&self, gpu: &Gpu, site_limit: Option<Watts>, preset: Request) -> Option<Bounds> {
        let of_site = gpu.bounds(site_limit)?;
        if preset.cap.is_none() && self.chosen_bundle(&preset).is_none() {
            return Some(of_site);
        }
        let effective = EffectiveRequest::plain(preset);
        let ceiling = self.power_range(effective, &gpu.model, of_site).target;
        if preset.cap.is_none() && ceiling > of_site.ceiling {
            return Some(of_site);
        }
        Some(Bounds {
            full: of_site.full.max(ceiling),
            ceiling,
            by_preset: true,
            ..of_site
        })
    }

    /// The most that a GPU gets while it is inside a budget and nobody holds it.
    pub fn idle_limit(&self, bounds: Bounds) -> Watts {
        let Some(amount) = self.idle_limit else {
            return bounds.range.clamp(bounds.ceiling);
        };
        let wanted = amount.of(bounds.full);
        bounds.range.clamp(wanted.min(bounds.ceiling))
    }
}

/// The profiles that a GPU must enforce for a request to be met. Without firmware profiles,
/// `max-q` and `max-p` mean their bundle alone.
pub fn profiles_to_enforce(gpu: &Gpu, requested: ProfileSet) -> ProfileSet {
    if gpu.profiles.is_empty() && !gpu.is_incomplete {
        requested.without_bundle_profiles()
    } else {
        requested
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::LimitRange;
    use crate::request::JobOption;

    const H100: &str = "NVIDIA H100 80GB HBM3";
    const RANGE: LimitRange = LimitRange {
        min: Watts(200),
        max: Watts(700),
    };

    fn watts(policy: &Policy, options: &[(JobOption, &str)], model: &str) -> (u32, u32) {
        let mut request = Request::NONE;
        for (option, text) in options {
            request.set(*option, text).unwrap();
        }
        let power_range = policy.power_range(EffectiveRequest::plain(request), model, RANGE.into());
        (power_range.floor.0, power_range.target.0)
    }

    #[test]
    fn a_cap_replaces_the_target_and_pulls_the_floor_down() {
        let policy = Policy::default();
        assert_eq!(watts(&policy, &[], H100), (350, 700));
        assert_eq!(
            watts(&policy, &[(JobOption::Profile, "max-q")], H100),
            (350, 595)
        );
        assert_eq!(
            watts(
                &policy,
                &[(JobOption::Profile, "max-q"), (JobOption::Cap, "650")],
                H100
            ),
            (350, 650)
        );
        assert_eq!(watts(&policy, &[(JobOption::Cap, "40%")], H100), (280, 280));
        assert_eq!(watts(&policy, &[(JobOption::Cap, "50")], H100), (200, 200));
        assert_eq!(watts(&policy, &[(JobOption::Cap, "5kW")], H100), (350, 700));
    }

    #[test]
    fn a_site_amends_a_bundle_per_model() {
        let levels = Levels {
            target: Some(Amount::Watts(Watts(450))),
            floor: None,
        };
        let spec = BundleSpec {
            floor: Some(Amount::percent(60)),
            models: [("h100".into(), levels)].into(),
            ..BundleSpec::default()
        };
        let policy = Policy::new(
            [("maxq".into(), spec)].into(),
            Some("MaxQ"),
            None,
            Priorities::default(),
        )
        .unwrap();
        assert_eq!(watts(&policy, &[], H100), (420, 450));
        assert_eq!(watts(&policy, &[], "NVIDIA H200"), (420, 595));
    }
}
