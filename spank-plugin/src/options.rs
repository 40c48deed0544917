//! The job options, and the request that they add up to.

use std::ffi::{CStr, c_char, c_int};
use std::sync::{Mutex, MutexGuard, PoisonError};

use libpower::request::{JobOption, Request};

use crate::spank::{self, Spank};
use crate::{Refused, guarded};

const OPTIONS: [(JobOption, &CStr, Option<&CStr>, &CStr); 4] = [
    (
        JobOption::Profile,
        c"gpu-power-profile",
        Some(c"LIST"),
        c"GPU power profiles, comma-separated: max-q, max-p, llm-training, max-q-inference, ... `gpupower profiles` lists them all.",
    ),
    (JobOption::Cap, c"gpu-power-cap", Some(c"LIMIT"), c"Power limit for each GPU, in watts (500 or 500W) or as a share of its maximum (80%)."),
    (JobOption::Cap, c"gpu-power", Some(c"LIMIT"), c"The same as --gpu-power-cap."),
    (JobOption::Strict, c"gpu-power-strict", None, c"Do not run the job unless it gets its profiles and its full limit."),
];

static REQUEST: Mutex<Request> = Mutex::new(Request::NONE);

/// The options read so far.
pub fn request() -> MutexGuard<'static, Request> {
    REQUEST.lock().unwrap_or_else(PoisonError::into_inner)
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
        let (option, ..) = usize::try_from(number)
            .ok()
            .and_then(|number| OPTIONS.get(number))
            .ok_or(Refused)?;
        let text = if value.is_null() {
            "".into()
        } else {
            // SAFETY: a pointer that is not null is a C string.
            unsafe { CStr::from_ptr(value) }.to_string_lossy()
        };
        match request().set(*option, &text) {
            Err(error) if remote == 0 => {
                spank::error(&error.to_string());
                Err(Refused)
            }
            // On a node the value can only be forged. The hooks have ignored it, and say so.
            _ => Ok(()),
        }
    })
}
