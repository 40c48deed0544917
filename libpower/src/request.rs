//! What a job asks for, and the variables that carry it from the plugin to the hooks.

use std::fmt;
use std::str::FromStr;

use arrayvec::ArrayString;
use serde::{Deserialize, Serialize};

use crate::profile::{ProfileError, ProfileId, ProfileSet};
use crate::slowdown::{Slowdown, SlowdownError};
use crate::text::{is_plain_name, quote};
use crate::units::{Amount, PowerError};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Request {
    pub profiles: ProfileSet,
    pub cap: Option<Amount>,
    pub strict: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<String>"))]
    pub bundle: Option<BundleName>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<String>"))]
    pub slowdown: Option<Slowdown>,
}

/// A bundle as a job names it. Only the policy knows whether there is one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct BundleName(ArrayString<32>);

impl BundleName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for BundleName {
    type Err = RequestError;

    fn from_str(text: &str) -> Result<BundleName, RequestError> {
        match ArrayString::from(text) {
            Ok(name) if is_plain_name(text) => Ok(BundleName(name)),
            _ => Err(RequestError::Bundle(quote(text))),
        }
    }
}

impl TryFrom<String> for BundleName {
    type Error = RequestError;

    fn try_from(text: String) -> Result<BundleName, RequestError> {
        text.parse()
    }
}

impl From<BundleName> for String {
    fn from(name: BundleName) -> String {
        name.as_str().to_owned()
    }
}

/// Carries `--gpu-power-pool`, as [`JobOption::variable`] does the others.
pub const POOL_VARIABLE: &str = "GPUPOWER_POOL";

/// One of the job options.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobOption {
    Profile,
    Cap,
    Strict,
    Bundle,
    Slowdown,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RequestError {
    #[error("--gpu-power-profile: {0}")]
    Profile(#[from] ProfileError),
    #[error("--gpu-power-cap: {0}")]
    Cap(#[from] PowerError),
    #[error("--gpu-power-pool: {0} is not a pool's name; `gpupower pool list` shows them")]
    Pool(String),
    #[error("--gpu-power-bundle: {0} is not a bundle's name; `gpupower profiles` shows them")]
    Bundle(String),
    #[error("--gpu-power-slowdown: {0}")]
    Slowdown(#[from] SlowdownError),
}

/// Checks the form of a pool's name. Only the server knows which pools exist.
pub fn parse_pool(text: &str) -> Result<String, RequestError> {
    if is_plain_name(text) {
        Ok(text.to_owned())
    } else {
        Err(RequestError::Pool(quote(text)))
    }
}

impl JobOption {
    pub const ALL: [JobOption; 5] = [
        JobOption::Profile,
        JobOption::Cap,
        JobOption::Strict,
        JobOption::Bundle,
        JobOption::Slowdown,
    ];

    /// The option's variable in the job's control environment. Hooks see it behind `SPANK_`.
    pub fn variable(self) -> &'static str {
        match self {
            JobOption::Profile => "GPUPOWER_PROFILE",
            JobOption::Cap => "GPUPOWER_CAP",
            JobOption::Strict => "GPUPOWER_STRICT",
            JobOption::Bundle => "GPUPOWER_BUNDLE",
            JobOption::Slowdown => "GPUPOWER_SLOWDOWN",
        }
    }
}

impl Request {
    pub const NONE: Request = Request {
        profiles: ProfileSet([0; 8]),
        cap: None,
        strict: false,
        bundle: None,
        slowdown: None,
    };

    /// Whether the job wants its GPUs changed.
    pub fn has_settings(&self) -> bool {
        self.has_power_settings() || self.slowdown.is_some()
    }

    pub fn has_power_settings(&self) -> bool {
        !self.profiles.is_empty() || self.cap.is_some() || self.bundle.is_some()
    }

    /// Whether its profiles stand for a bundle.
    pub fn has_bundle_profile(&self) -> bool {
        self.profiles.contains(ProfileId::MAX_Q) || self.profiles.contains(ProfileId::MAX_P)
    }

    /// This request, with what it leaves open taken from `base`.
    pub fn over(mut self, base: Request) -> Request {
        if !self.has_bundle_profile() {
            self.bundle = self.bundle.or(base.bundle);
        }
        if self.profiles.is_empty() {
            self.profiles = base.profiles;
        }
        self.cap = self.cap.or(base.cap);
        self.slowdown = self.slowdown.or(base.slowdown);
        self
    }

    /// Takes in one option's text.
    pub fn set(&mut self, option: JobOption, text: &str) -> Result<(), RequestError> {
        match option {
            JobOption::Profile => self.profiles = text.parse()?,
            JobOption::Cap => self.cap = Some(text.parse()?),
            JobOption::Strict => self.strict = true,
            JobOption::Bundle => self.bundle = Some(text.parse()?),
            JobOption::Slowdown => self.slowdown = Some(text.parse()?),
        }
        Ok(())
    }

    /// One option's text, as `set` reads it, if the option was given.
    pub fn get(&self, option: JobOption) -> Option<String> {
        match option {
            JobOption::Profile if self.profiles.is_empty() => None,
            JobOption::Profile => Some(self.profiles.to_string()),
            JobOption::Cap => self.cap.map(|cap| cap.to_string()),
            JobOption::Strict if self.strict => Some("1".to_owned()),
            JobOption::Strict => None,
            JobOption::Bundle => self.bundle.map(String::from),
            JobOption::Slowdown => self.slowdown.map(String::from),
        }
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts = Vec::from_iter(self.get(JobOption::Profile));
        parts.extend(self.bundle.map(|name| format!("bundle {}", name.as_str())));
        parts.extend(self.cap.map(|cap| format!("cap {cap}")));
        parts.extend(self.slowdown.map(|bound| format!("slowdown {bound}")));
        if self.strict {
            parts.push("strict".to_owned());
        }
        if parts.is_empty() {
            f.write_str("no options")
        } else {
            f.write_str(&parts.join(", "))
        }
    }
}
