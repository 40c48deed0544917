//! What a job asks for, and the variables that carry it from the plugin to the hooks.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::profile::{ProfileError, ProfileSet};
use crate::text::{is_plain_name, quote};
use crate::units::{Amount, PowerError};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Request {
    pub profiles: ProfileSet,
    pub cap: Option<Amount>,
    pub strict: bool,
}

/// Carries `--gpu-power-pool`, as [`JobOption::variable`] does the others.
pub const POOL_VARIABLE: &str = "GPUPOWER_POOL";

/// One of the job options.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobOption {
    Profile,
    Cap,
    Strict,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RequestError {
    #[error("--gpu-power-profile: {0}")]
    Profile(#[from] ProfileError),
    #[error("--gpu-power-cap: {0}")]
    Cap(#[from] PowerError),
    #[error("--gpu-power-pool: {0} is not a pool's name; `gpupower pool list` shows them")]
    Pool(String),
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
    pub const ALL: [JobOption; 3] = [JobOption::Profile, JobOption::Cap, JobOption::Strict];

    /// The option's variable in the job's control environment. Hooks see it behind `SPANK_`.
    pub fn variable(self) -> &'static str {
        match self {
            JobOption::Profile => "GPUPOWER_PROFILE",
            JobOption::Cap => "GPUPOWER_CAP",
            JobOption::Strict => "GPUPOWER_STRICT",
        }
    }
}

impl Request {
    pub const NONE: Request = Request {
        profiles: ProfileSet([0; 8]),
        cap: None,
        strict: false,
    };

    /// Whether the job wants its GPUs changed.
    pub fn has_settings(&self) -> bool {
        !self.profiles.is_empty() || self.cap.is_some()
    }

    /// This request, with what it leaves open taken from `base`.
    pub fn over(mut self, base: Request) -> Request {
        if self.profiles.is_empty() {
            self.profiles = base.profiles;
        }
        self.cap = self.cap.or(base.cap);
        self
    }

    /// Takes in one option's text.
    pub fn set(&mut self, option: JobOption, text: &str) -> Result<(), RequestError> {
        match option {
            JobOption::Profile => self.profiles = text.parse()?,
            JobOption::Cap => self.cap = Some(text.parse()?),
            JobOption::Strict => self.strict = true,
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
        }
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts = Vec::from_iter(self.get(JobOption::Profile));
        parts.extend(self.cap.map(|cap| format!("cap {cap}")));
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
