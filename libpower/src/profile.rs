//! NVML's workload power profiles: their names, and sets of them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::text::{edit_distance, nearest, quote};

/// The names that users type, by NVML id.
const NAMES: [&str; 25] = [
    "max-p",
    "max-q",
    "compute",
    "memory-bound",
    "network",
    "balanced",
    "llm-inference",
    "llm-training",
    "rbm",
    "dcpcie",
    "hmma-sparse",
    "hmma-dense",
    "sync-balanced",
    "hpc",
    "mig",
    "max-q-1",
    "network-bound",
    "high-throughput-inference",
    "medium-throughput-inference",
    "low-latency-inference",
    "training",
    "inference",
    "max-q-2",
    "max-q-3",
    "low-priority-background",
];

/// Mission Control's four choices, each of which is two profiles.
pub const PAIRS: [(&str, [ProfileId; 2]); 4] = [
    ("max-q-training", [MAX_Q, ProfileId::LLM_TRAINING]),
    ("max-q-inference", [MAX_Q, ProfileId::LLM_INFERENCE]),
    ("max-p-training", [MAX_P, ProfileId::LLM_TRAINING]),
    ("max-p-inference", [MAX_P, ProfileId::LLM_INFERENCE]),
];
const MAX_P: ProfileId = ProfileId::MAX_P;
const MAX_Q: ProfileId = ProfileId::MAX_Q;

/// A profile in NVML's numbering.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(inline))]
#[serde(transparent)]
pub struct ProfileId(pub u8);

impl ProfileId {
    pub const MAX_P: ProfileId = ProfileId(0);
    pub const MAX_Q: ProfileId = ProfileId(1);
    pub const LLM_INFERENCE: ProfileId = ProfileId(6);
    pub const LLM_TRAINING: ProfileId = ProfileId(7);

    /// Every profile that has a name, with the name as users type it.
    pub fn named() -> impl Iterator<Item = (ProfileId, &'static str)> {
        (0..).map(ProfileId).zip(NAMES)
    }
}

/// NVML's name: `MAX_Q`.
impl fmt::Display for ProfileId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match NAMES.get(usize::from(self.0)) {
            Some(name) => f.write_str(&name.to_ascii_uppercase().replace('-', "_")),
            None => write!(f, "PROFILE_{}", self.0),
        }
    }
}

/// A profile in DPS's numbering, which is NVML's plus 3.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(inline))]
#[serde(transparent)]
pub struct DpsProfileId(u16);

const DPS_OFFSET: u16 = 3;

impl From<ProfileId> for DpsProfileId {
    fn from(id: ProfileId) -> DpsProfileId {
        DpsProfileId(u16::from(id.0) + DPS_OFFSET)
    }
}

impl fmt::Display for DpsProfileId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Reads a profile id in DPS's numbering.
pub fn parse_dps_id(text: &str) -> Result<ProfileId, ProfileError> {
    match text.trim().parse() {
        Ok(id @ DPS_OFFSET..=257) => Ok(ProfileId((id - DPS_OFFSET) as u8)),
        _ => Err(ProfileError::NotDpsId(quote(text))),
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProfileError {
    #[error(
        "unknown profile {quoted}{}. Use max-q to save energy, or max-p for full \
         speed; `gpupower profiles` lists the others that this cluster's GPUs offer",
        nearest.map(|name| format!(" (nearest: {name})")).unwrap_or_default()
    )]
    Unknown {
        quoted: String,
        /// Absent where no name is near.
        nearest: Option<&'static str>,
    },
    #[error(
        "{0} is not a DPS profile id; these run from 3 to 257 and are NVML's ids plus 3, so MAX_P \
         is 3 and MAX_Q is 4"
    )]
    NotDpsId(String),
}

fn choices() -> impl Iterator<Item = &'static str> {
    NAMES.into_iter().chain(PAIRS.map(|(name, _)| name))
}

/// A set of profiles, laid out as NVML's mask.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(inline))]
#[serde(from = "Vec<ProfileId>", into = "Vec<ProfileId>")]
pub struct ProfileSet(pub [u32; 8]);

impl ProfileSet {
    pub fn contains(self, id: ProfileId) -> bool {
        self.0[usize::from(id.0 / 32)] >> (id.0 % 32) & 1 == 1
    }

    pub fn is_empty(&self) -> bool {
        self.0 == [0; 8]
    }

    pub fn iter(self) -> impl Iterator<Item = ProfileId> {
        let words = (0u8..).zip(self.0).filter(|(_, word)| *word != 0);
        words.flat_map(|(at, word)| {
            (0..32u8)
                .filter(move |bit| word >> bit & 1 == 1)
                .map(move |bit| ProfileId(at * 32 + bit))
        })
    }

    pub fn shared_with(self, other: ProfileSet) -> ProfileSet {
        ProfileSet(std::array::from_fn(|word| self.0[word] & other.0[word]))
    }

    pub fn without(self, other: ProfileSet) -> ProfileSet {
        ProfileSet(std::array::from_fn(|word| self.0[word] & !other.0[word]))
    }

    /// Without MAX_P and MAX_Q, which also choose a bundle.
    pub fn without_bundle_profiles(self) -> ProfileSet {
        self.without(ProfileSet::from_iter([ProfileId::MAX_P, ProfileId::MAX_Q]))
    }

    pub fn names(self) -> Vec<String> {
        self.iter().map(|id| id.to_string()).collect()
    }
}

impl ProfileSet {
    /// Whether a search for a lower-case word finds it. `named` is what the word parses as, such as `max-q-training`.
    pub fn answers_to(self, word: &str, named: Option<ProfileSet>) -> bool {
        named.is_some_and(|named| named.without(self).is_empty())
            || self
                .to_string()
                .to_lowercase()
                .contains(&word.replace('-', "_"))
    }
}

impl FromIterator<ProfileId> for ProfileSet {
    fn from_iter<I: IntoIterator<Item = ProfileId>>(ids: I) -> ProfileSet {
        let mut mask = [0; 8];
        for id in ids {
            mask[usize::from(id.0 / 32)] |= 1 << (id.0 % 32);
        }
        ProfileSet(mask)
    }
}

impl From<Vec<ProfileId>> for ProfileSet {
    fn from(ids: Vec<ProfileId>) -> ProfileSet {
        ids.into_iter().collect()
    }
}

impl From<ProfileSet> for Vec<ProfileId> {
    fn from(set: ProfileSet) -> Vec<ProfileId> {
        set.iter().collect()
    }
}

impl fmt::Display for ProfileSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.names().join(","))
    }
}

fn parse_one(typed: &str) -> Result<Vec<ProfileId>, ProfileError> {
    let lower = typed.trim().to_ascii_lowercase().replace('_', "-");
    let name = lower.strip_prefix("nvml-power-profile-").unwrap_or(&lower);
    let mut named = ProfileId::named();
    if let Some((id, _)) = named.find(|(id, known)| *known == name || id.0.to_string() == name) {
        return Ok(vec![id]);
    }
    let pair = PAIRS.iter().find(|(known, _)| *known == name);
    pair.map(|(_, ids)| ids.to_vec())
        .ok_or_else(|| ProfileError::Unknown {
            quoted: quote(typed),
            nearest: nearest(name, choices())
                .filter(|near| 2 * edit_distance(name, near) <= near.len()),
        })
}

/// Reads comma-separated names, pairs and ids, in any letter case, with `-` or `_`.
impl FromStr for ProfileSet {
    type Err = ProfileError;

    fn from_str(text: &str) -> Result<ProfileSet, ProfileError> {
        let lists: Vec<_> = Result::from_iter(text.split(',').map(parse_one))?;
        Ok(lists.into_iter().flatten().collect())
    }
}

/// What one GPU says of a profile that it offers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct OfferedProfile {
    pub id: ProfileId,
    /// Of two conflicting profiles, the smaller number wins.
    pub priority: u32,
    pub conflicts: ProfileSet,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_gives_the_same_set() {
        for text in [
            "max-q,llm-training",
            "MAX_Q, LLM_Training",
            "1,7",
            "Max-Q-Training",
            "7,max_q,1",
        ] {
            assert_eq!(
                text.parse::<ProfileSet>().unwrap().to_string(),
                "MAX_Q,LLM_TRAINING",
                "{text}"
            );
        }
    }

    #[test]
    fn a_typo_is_quoted_with_the_nearest_name_on_one_line() {
        let message = "max-q,llm-trainig"
            .parse::<ProfileSet>()
            .unwrap_err()
            .to_string();
        assert!(
            message.starts_with("unknown profile 'llm-trainig' (nearest: llm-training)"),
            "{message}"
        );
        assert!(message.contains("`gpupower profiles`"));
        let far = "eco".parse::<ProfileSet>().unwrap_err().to_string();
        assert!(far.starts_with("unknown profile 'eco'. Use max-q"), "{far}");
        for text in [
            "",
            "max-q,",
            "25",
            "-1",
            "a\nb",
            "$(reboot)",
            &"x".repeat(100_000),
        ] {
            let message = text.parse::<ProfileSet>().unwrap_err().to_string();
            assert!(!message.contains('\n') && message.len() < 700, "{message}");
        }
    }

    #[test]
    fn masks_follow_nvml_s_layout() {
        let set: ProfileSet = [0, 13, 33, 255].map(ProfileId).into_iter().collect();
        assert_eq!(set.0, [0x2001, 2, 0, 0, 0, 0, 0, 1 << 31]);
        assert_eq!(set.to_string(), "MAX_P,HPC,PROFILE_33,PROFILE_255");
    }

    #[test]
    fn dps_counts_from_three() {
        assert_eq!(parse_dps_id("4"), Ok(ProfileId::MAX_Q));
        assert_eq!(
            DpsProfileId::from(ProfileId::LLM_TRAINING),
            DpsProfileId(10)
        );
        assert!(parse_dps_id("2").is_err() && parse_dps_id("258").is_err());
    }
}
