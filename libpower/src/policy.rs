//! The site's policy: bundles, and who is important.

mod defaults;
mod digest;
mod spec;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::effective::EffectiveRequest;
use crate::gpu::{Bounds, Gpu};
use crate::gres::GpuModel;
use crate::job::Job;
use crate::profile::{ProfileId, ProfileSet};
use crate::request::Request;
use crate::rules::{MAX_P, MAX_Q};
use crate::slowdown::Slowdown;
use crate::text::{join, quote};
use crate::units::{Amount, Priority, Watts};

pub use defaults::SiteDefaults;
pub use digest::PolicyDigest;
use spec::PolicySpec;

const MAX_LPS: &str = "MaxLPS";

/// A target and a floor, either of which may be left to a more general entry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Levels {
    pub target: Option<Amount>,
    pub floor: Option<Amount>,
}

/// A bundle as the config gives it. What it omits comes from the built-in bundle of that name, else from MaxP.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, default)]
pub struct BundleSpec {
    pub target: Option<Amount>,
    pub floor: Option<Amount>,
    pub steered: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<String>"))]
    pub slowdown: Option<Slowdown>,
    pub models: BTreeMap<String, Levels>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Bundle {
    pub name: String,
    /// Whether its limits follow what the GPUs draw.
    pub steered: bool,
    slowdown: Option<Slowdown>,
    target: Amount,
    floor: Amount,
    /// The most specific model comes first.
    models: Vec<(GpuModel, Levels)>,
}

/// The watts that one GPU should get.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PowerRange {
    /// The target before it was clamped to the pool's range and the GPU's.
    pub asked: Watts,
    /// The target within the pool's range alone.
    pub allowed: Watts,
    pub target: Watts,
    pub floor: Watts,
}

impl Bundle {
    fn built_in(name: &str, target_percent: u32) -> Bundle {
        Bundle {
            name: name.to_owned(),
            steered: name == MAX_LPS,
            slowdown: None,
            target: Amount::percent(target_percent),
            floor: Amount::percent(50),
            models: Vec::new(),
        }
    }

    fn amend(&mut self, spec: BundleSpec) {
        self.target = spec.target.unwrap_or(self.target);
        self.floor = spec.floor.unwrap_or(self.floor);
        self.steered = spec.steered.unwrap_or(self.steered);
        self.slowdown = spec.slowdown;
        let models = spec.models.into_iter();
        self.models = Vec::from_iter(models.map(|(name, it)| (GpuModel::from_spelling(&name), it)));
        self.models
            .sort_by_key(|(model, _)| std::cmp::Reverse(model.specificity()));
    }

    /// Each level comes from the most specific entry for the model that gives it.
    fn levels_of(&self, model: &str) -> Levels {
        let mut found = Levels::default();
        // Most bundles have no entries, and reading a model's name is slow.
        if self.models.is_empty() {
            return found;
        }
        let device = GpuModel::from_spelling(model);
        for (_, levels) in self.models.iter().filter(|(name, _)| name.matches(&device)) {
            found.target = found.target.or(levels.target);
            found.floor = found.floor.or(levels.floor);
        }
        found
    }

    /// This bundle's watts on one GPU, whatever its ceiling. A cap replaces the target.
    pub fn power_range(&self, model: &str, bounds: Bounds, cap: Option<Amount>) -> PowerRange {
        let Bounds { range, full, .. } = bounds;
        let levels = self.levels_of(model);
        let asked = cap.or(levels.target).unwrap_or(self.target).of(full);
        let floor = levels.floor.unwrap_or(self.floor).of(full);
        let target = range.clamp(asked);
        PowerRange {
            asked,
            allowed: asked,
            target,
            floor: range.clamp(floor).min(target),
        }
    }
}

/// Priorities by a job's QOS, else its account, else its partition.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Priorities {
    pub default: Priority,
    pub qos: BTreeMap<String, Priority>,
    pub account: BTreeMap<String, Priority>,
    pub partition: BTreeMap<String, Priority>,
}

/// Slurm lower-cases accounts and QOS names, but tells partitions apart by case.
fn in_any_case<'a, T>(table: &'a BTreeMap<String, T>, name: Option<&str>) -> Option<&'a T> {
    let name = name?;
    let key = table.keys().find(|key| key.eq_ignore_ascii_case(name))?;
    table.get(key)
}

impl Priorities {
    pub fn of(&self, job: &Job) -> Priority {
        in_any_case(&self.qos, job.qos.as_deref())
            .or_else(|| in_any_case(&self.account, job.account.as_deref()))
            .or_else(|| self.partition.get(job.partition.as_ref()?))
            .map_or(self.default, |priority| *priority)
    }
}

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
        requested.without(ProfileSet::from_iter([ProfileId::MAX_P, ProfileId::MAX_Q]))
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

    #[test]
    fn qos_outranks_account_and_partition() {
        let table = |name: &str, priority| BTreeMap::from([(name.to_owned(), Priority(priority))]);
        let priorities = Priorities {
            default: Priority(9),
            qos: table("Urgent", 1),
            account: table("bio", 2),
            partition: table("gpu", 3),
        };
        let mut job = Job {
            qos: Some("urgent".into()),
            account: Some("bio".into()),
            partition: Some("gpu".into()),
            ..Job::default()
        };
        assert_eq!(priorities.of(&job), Priority(1));
        job.qos = None;
        assert_eq!(priorities.of(&job), Priority(2));
        job.account = None;
        assert_eq!(priorities.of(&job), Priority(3));
        job.partition = None;
        assert_eq!(priorities.of(&job), Priority(9));
    }
}
