//! What the jobs of a QOS or a partition get where they ask for nothing else.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::priorities::in_any_case;
use crate::job::Job;
use crate::profile::{ProfileError, ProfileSet};
use crate::rules::Rules;

/// Profiles by name, as one text or as a list.
#[derive(Deserialize)]
#[serde(untagged, expecting = "profiles such as \"max-q,llm-training\"")]
enum ProfileNames {
    Text(String),
    List(Vec<String>),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "ProfileNames", into = "String")]
struct NamedProfiles(ProfileSet);

impl TryFrom<ProfileNames> for NamedProfiles {
    type Error = ProfileError;

    fn try_from(names: ProfileNames) -> Result<NamedProfiles, ProfileError> {
        let text = match names {
            ProfileNames::Text(text) => text,
            ProfileNames::List(names) => names.join(","),
        };
        text.parse().map(NamedProfiles)
    }
}

impl From<NamedProfiles> for String {
    fn from(profiles: NamedProfiles) -> String {
        profiles.0.to_string()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, default)]
pub struct JobDefaults {
    pub bundle: Option<String>,
    #[serde(alias = "profile")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<String>"))]
    profiles: Option<NamedProfiles>,
    pub pool: Option<String>,
}

impl JobDefaults {
    /// Takes the place of what `rules` has, as far as they allow it.
    fn apply(&self, rules: &mut Rules) {
        if let Some(bundle) = &self.bundle
            && rules.allows_bundle(bundle)
        {
            rules.default_bundle = Some(bundle.clone());
            rules.default_profiles = rules.default_profiles.without_bundle_profiles();
        }
        if let Some(NamedProfiles(profiles)) = self.profiles
            && rules.forbids(profiles).is_none()
        {
            rules.default_profiles = profiles;
        }
    }
}

/// The config's `[defaults]`. A job's QOS comes before its partition.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, default)]
pub struct SiteDefaults {
    pub qos: BTreeMap<String, JobDefaults>,
    pub partition: BTreeMap<String, JobDefaults>,
}

impl SiteDefaults {
    pub fn is_empty(&self) -> bool {
        self.qos.is_empty() && self.partition.is_empty()
    }

    /// Each entry, with its table's name in the config.
    pub fn entries(&self) -> impl Iterator<Item = (String, &JobDefaults)> {
        let tables = [("qos", &self.qos), ("partition", &self.partition)];
        tables.into_iter().flat_map(|(kind, table)| {
            let entries = table.iter();
            entries.map(move |(name, entry)| (format!("defaults.{kind}.{name}"), entry))
        })
    }

    fn of(&self, job: &Job) -> impl DoubleEndedIterator<Item = &JobDefaults> {
        let of_qos = in_any_case(&self.qos, job.qos.as_deref());
        let of_partition = job.partition.as_ref().and_then(|it| self.partition.get(it));
        of_qos.into_iter().chain(of_partition)
    }

    pub fn pool_of(&self, job: &Job) -> Option<&str> {
        self.of(job).find_map(|entry| entry.pool.as_deref())
    }

    /// Puts the job's defaults in the place of its pool's, as far as the pool allows them.
    pub fn apply(&self, job: &Job, rules: &mut Rules) {
        for entry in self.of(job).rev() {
            entry.apply(rules);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_qos_replaces_only_what_it_names_of_a_partition_s_defaults() {
        let defaults: SiteDefaults = serde_json::from_str(
            r#"{"qos": {"llm": {"profiles": "llm-training"}, "high": {"bundle": "MaxP"}},
                "partition": {"night": {"bundle": "Night", "profiles": "max-q,hpc"}}}"#,
        )
        .unwrap();
        for (qos, bundle, profiles) in [("llm", "Night", "LLM_TRAINING"), ("high", "MaxP", "HPC")] {
            let job = Job {
                qos: Some(qos.into()),
                partition: Some("night".into()),
                ..Job::default()
            };
            let mut rules = Rules::default();
            defaults.apply(&job, &mut rules);
            assert_eq!(rules.default_bundle.as_deref(), Some(bundle));
            assert_eq!(rules.default_profiles.to_string(), profiles);
        }
    }
}
