//! The job options, and the request that they add up to.

use std::ffi::{CStr, c_char, c_int};
use std::sync::{Mutex, MutexGuard, PoisonError};

use libpower::request::{JobOption, POOL_VARIABLE, Request, RequestError, parse_pool};

use crate::spank::program_is;
use crate::spank::{self, Spank};
use crate::{Refused, guarded, scrontab};

/// What each option sets in the request, its name, its value's name and its help. The pool is no part of the request.
const OPTIONS: [(Option<JobOption>, &CStr, Option<&CStr>, &CStr); 7] = [
    (
        Some(JobOption::Profile),
        c"gpu-power-profile",
        Some(c"LIST"),
        c"GPU power profiles, comma-separated: max-q, max-p, llm-training, max-q-inference, ... `gpupower profiles` lists them all.",
    ),
    (Some(JobOption::Cap), c"gpu-power-cap", Some(c"LIMIT"), c"Power limit for each GPU, in watts (500 or 500W) or as a share of its default (80%)."),
    (Some(JobOption::Cap), c"gpu-power", Some(c"LIMIT"), c"The same as --gpu-power-cap."),
    (Some(JobOption::Strict), c"gpu-power-strict", None, c"Do not run the job unless it gets its profiles and its full limit."),
    (Some(JobOption::Bundle), c"gpu-power-bundle", Some(c"NAME"), c"One of the site's bundles of power limits. `gpupower profiles` lists them."),
    (Some(JobOption::Slowdown), c"gpu-power-slowdown", Some(c"PERCENT"), c"Save energy by lowering the GPUs' clocks, aiming at no more loss of speed than this, such as 5%."),
    (
        None,
        c"gpu-power-pool", Some(c"POOL"), c"The power pool to run in. `gpupower pool list` shows them."),
];

#[derive(Clone, Default, PartialEq)]
pub struct GivenOptions {
    pub request: Request,
    pub pool: Option<String>,
}

impl GivenOptions {
    /// Each option's variable, and its value if it was given.
    pub fn variables(&self) -> impl Iterator<Item = (&'static str, Option<String>)> {
        let of_request = JobOption::ALL.map(|option| (option.variable(), self.request.get(option)));
        let of_pool = (POOL_VARIABLE, self.pool.clone());
        of_request.into_iter().chain([of_pool])
    }

    /// The reverse of `variables`. A value that cannot be read is left out.
    pub fn from_variables(value_of: impl Fn(&str) -> Option<String>) -> GivenOptions {
        let mut given = GivenOptions::default();
        for option in JobOption::ALL.map(Some).into_iter().chain([None]) {
            if let Some(text) = value_of(option.map_or(POOL_VARIABLE, JobOption::variable)) {
                given.set(option, &text).ok();
            }
        }
        given
    }

    fn set(&mut self, option: Option<JobOption>, text: &str) -> Result<(), RequestError> {
        match option {
            Some(option) => self.request.set(option, text)?,
            None => self.pool = Some(parse_pool(text)?),
        }
        Ok(())
    }
}

static GIVEN: Mutex<GivenOptions> = Mutex::new(GivenOptions {
    request: Request::NONE,
    pool: None,
});

/// The options read so far.
pub fn given() -> MutexGuard<'static, GivenOptions> {
    GIVEN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Each option's name, and that of its value if it takes one.
pub fn forms() -> impl Iterator<Item = (&'static CStr, Option<&'static CStr>)> {
    OPTIONS.iter().map(|(_, name, value, _)| (*name, *value))
}

/// Whether the option at this position takes this value.
pub fn check(number: usize, text: &str) -> Result<(), String> {
    let checked = GivenOptions::default().set(OPTIONS[number].0, text);
    checked.map_err(|error| error.to_string())
}

pub fn register(spank: &Spank) {
    for (number, (_, name, value_name, help)) in (0..).zip(OPTIONS) {
        if !spank.register(name, value_name, help, number, Some(read_option)) {
            spank::error(&format!(
                "cannot offer --{}; another plugin in plugstack.conf has that option",
                name.to_string_lossy()
            ));
        }
    }
}

/// # Safety
/// `value` must be null or a C string.
unsafe extern "C" fn read_option(number: c_int, value: *const c_char, remote: c_int) -> c_int {
    guarded(|| {
        let number = usize::try_from(number).map_err(|_| Refused)?;
        let (option, name, ..) = OPTIONS.get(number).ok_or(Refused)?;
        if program_is("scrontab") {
            return scrontab::refuse(name);
        }
        let text = if value.is_null() {
            "".into()
        } else {
            // SAFETY: a pointer that is not null is a C string.
            unsafe { CStr::from_ptr(value) }.to_string_lossy()
        };
        match given().set(*option, &text) {
            Err(error) if remote == 0 => {
                spank::error(&error.to_string());
                Err(Refused)
            }
            // On a node the value can only be forged. The hooks have ignored it, and say so.
            _ => Ok(()),
        }
    })
}
