//! Slurm's functions, looked up at run time. Were they linked, a release that lacks one could not
//! load the plugin, and would take no job at all.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::LazyLock;

use crate::sys::{self, spank_err_t, spank_t};

macro_rules! functions {
    ($($name:ident: $type:ty,)*) => {
        pub struct Functions {
            $(pub $name: Option<$type>,)*
        }

        // Checks each type against spank.h. An unnamed constant links nothing.
        $(const _: $type = sys::$name;)*

        impl Functions {
            fn look_up() -> Functions {
                Functions {
                    // SAFETY: the address is null, or that of a function whose type is checked above.
                    $($name: unsafe {
                        let address = address(concat!(stringify!($name), "\0"));
                        std::mem::transmute::<*mut c_void, Option<$type>>(address)
                    },)*
                }
            }

            /// The name of a function that this Slurm lacks.
            pub fn missing(&self) -> Option<&'static str> {
                $(if self.$name.is_none() {
                    return Some(stringify!($name));
                })*
                None
            }
        }
    };
}

pub type Log = unsafe extern "C" fn(*const c_char, ...);

functions! {
    slurm_error: Log,
    slurm_spank_log: Log,
    spank_context: unsafe extern "C" fn() -> sys::spank_context_t,
    spank_get_item: unsafe extern "C" fn(spank_t, sys::spank_item_t, ...) -> spank_err_t,
    spank_getenv: unsafe extern "C" fn(spank_t, *const c_char, *mut c_char, c_int) -> spank_err_t,
    spank_job_control_setenv:
        unsafe extern "C" fn(spank_t, *const c_char, *const c_char, c_int) -> spank_err_t,
    spank_job_control_unsetenv: unsafe extern "C" fn(spank_t, *const c_char) -> spank_err_t,
    spank_option_register: unsafe extern "C" fn(spank_t, *mut sys::spank_option) -> spank_err_t,
}

pub static SLURM: LazyLock<Functions> = LazyLock::new(Functions::look_up);

fn address(name_with_nul: &str) -> *mut c_void {
    let name = CStr::from_bytes_with_nul(name_with_nul.as_bytes()).unwrap_or_default();
    // SAFETY: the name is a C string.
    unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }
}
