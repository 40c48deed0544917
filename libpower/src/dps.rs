//! What a job is in NVIDIA's Dynamic Power Software: its group's name and settings, and what became of it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::profile::{DpsProfileId, ProfileSet};
use crate::request::Request;
use crate::text::join;
use crate::units::Priority;

/// DPS's priority is an int32.
const LEAST_IMPORTANT: Priority = Priority(i32::MAX.unsigned_abs());
const LONGEST_REASON: usize = 600;

pub const NO_CAPS: &str = "--gpu-power-cap is not passed on to DPS, whose bundle sets the limit";

/// What a group is created with.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(rename = "dps.Settings"))]
pub struct DpsSettings {
    pub bundle: String,
    pub priority: Priority,
    pub workload_profile_ids: Vec<DpsProfileId>,
}

impl DpsSettings {
    pub fn new(bundle: &str, priority: Priority, profiles: ProfileSet) -> DpsSettings {
        DpsSettings {
            bundle: bundle.to_owned(),
            priority: priority.min(LEAST_IMPORTANT),
            workload_profile_ids: profiles.iter().map(DpsProfileId::from).collect(),
        }
    }

    /// `4,10`
    pub fn profile_list(&self) -> String {
        join(&self.workload_profile_ids, ",")
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(rename = "Verdict"))]
#[serde(rename_all = "snake_case")]
pub enum DpsResult {
    /// On every node, with every profile.
    Activated,
    /// The group is active, without some of the job's nodes or profiles.
    Partial,
    /// Other groups hold the job's nodes, so it has none.
    Shared,
    /// DPS refused or did not answer, and the group was rolled back.
    Failed,
    /// PrologSlurmctld left no note.
    #[default]
    Unknown,
}

/// What became of one run's group.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(rename = "Outcome"))]
pub struct DpsOutcome {
    pub group: String,
    pub result: DpsResult,
    /// Why the result is not `activated`.
    pub reason: Option<String>,
    pub settings: Option<DpsSettings>,
}

impl DpsOutcome {
    pub fn new(group: String, settings: Option<DpsSettings>) -> DpsOutcome {
        DpsOutcome {
            group,
            result: DpsResult::Activated,
            reason: None,
            settings,
        }
    }

    /// The reason has DPS's words in it, so it is cut to one printable line.
    pub fn short_of(mut self, result: DpsResult, reason: impl fmt::Display) -> DpsOutcome {
        let reason = reason.to_string().replace(char::is_control, " ");
        let line = join(reason.split_whitespace(), " ");
        self.reason = Some(line.chars().take(LONGEST_REASON).collect());
        self.result = result;
        self
    }

    pub fn is_active(&self) -> bool {
        matches!(self.result, DpsResult::Activated | DpsResult::Partial)
    }

    /// What to tell the owner of a job that runs all the same.
    pub fn notice(&self) -> Option<String> {
        let group = &self.group;
        let reason = self.reason.as_ref()?;
        Some(match self.result {
            DpsResult::Activated | DpsResult::Partial => {
                format!("DPS group {group} is active, but {reason}")
            }
            DpsResult::Shared => format!(
                "the job has no DPS group of its own, and runs under the settings in force: \
                 {reason}"
            ),
            DpsResult::Failed => format!(
                "DPS group {group} failed, so the job runs under the settings in force: {reason}"
            ),
            DpsResult::Unknown => format!("it is not known whether DPS has the job: {reason}"),
        })
    }

    /// Why a job with this outcome may not start.
    pub fn refusal(&self, request: &Request) -> Option<String> {
        if !request.strict {
            return None;
        }
        let reason = self.reason.as_ref()?;
        let remedy = if can_be_met(request) {
            "Try again later"
        } else {
            "Drop the cap"
        };
        Some(format!(
            "the strict job cannot have its settings from DPS: {reason}. {remedy}, or drop \
             --gpu-power-strict"
        ))
    }
}

/// False for a job that insists on what DPS is never asked for.
pub fn can_be_met(request: &Request) -> bool {
    !request.strict || request.cap.is_none()
}

/// `group gpupower-lab-7, activated (bundle MaxQ, priority 0, profile ids 4,10)`
impl fmt::Display for DpsOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let result = match self.result {
            DpsResult::Activated => "activated",
            DpsResult::Partial => "activated in part",
            DpsResult::Shared => "not made, because the job shares its nodes",
            DpsResult::Failed => "failed",
            DpsResult::Unknown => "result unknown",
        };
        write!(f, "group {}, {result}", self.group)?;
        let Some(settings) = &self.settings else {
            return Ok(());
        };
        let (bundle, priority) = (&settings.bundle, settings.priority);
        write!(f, " (bundle {bundle}, priority {priority}")?;
        if !settings.workload_profile_ids.is_empty() {
            write!(f, ", profile ids {}", settings.profile_list())?;
        }
        f.write_str(")")
    }
}

/// How far PrologSlurmctld has come with DPS when it tells the server of a job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[cfg_attr(feature = "schema", schemars(rename = "Stage"))]
#[serde(rename_all = "snake_case")]
pub enum DpsStage {
    #[default]
    Unused,
    /// It needs the settings of the job's pool first.
    Planned,
    Tried(DpsOutcome),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_are_in_dps_s_ranges() {
        let profiles = "max-q-training".parse().unwrap();
        let settings = DpsSettings::new("MaxQ", Priority(u32::MAX), profiles);
        assert_eq!(settings.profile_list(), "4,10");
        assert_eq!(settings.priority, Priority(2_147_483_647));
    }

    #[test]
    fn a_reason_is_one_short_line() {
        let outcome =
            DpsOutcome::default().short_of(DpsResult::Failed, "a\n\x1b[2J b".repeat(1000));
        let reason = outcome.reason.unwrap();
        assert!(reason.starts_with("a [2J ba ") && reason.len() == LONGEST_REASON);
    }
}
