//! Prints the part of `<slurm/spank.h>` that the plugin uses, as Rust.

/// The plugin links none of these. It looks them up at run time, and checks their types against the output.
const FUNCTIONS: &[&str] = &[
    "slurm_error",
    "slurm_spank_log",
    "slurm_verbose",
    "spank_context",
    "spank_get_item",
    "spank_getenv",
    "spank_job_control_setenv",
    "spank_job_control_unsetenv",
    "spank_option_register",
    "spank_setenv",
    "spank_unsetenv",
];

/// Slurm's error enum grows with each release, so it is left out and only its width is checked.
const HEADER: &str = r#"
#include <slurm/spank.h>
_Static_assert(sizeof(spank_err_t) == sizeof(unsigned int), "spank_err_t changed its width");
"#;

const PREAMBLE: &str = "\
//! The part of `<slurm/spank.h>` that the plugin uses. `make bindings` writes this file.
#![allow(dead_code, non_camel_case_types, non_upper_case_globals)]

pub type spank_err_t = ::core::ffi::c_uint;";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let bindings = bindgen::builder()
        .header_contents("gpupower.h", HEADER)
        .allowlist_function(FUNCTIONS.join("|"))
        .allowlist_var("ESPANK_SUCCESS")
        .blocklist_type("spank_err_t|slurm_err_t")
        .raw_line(PREAMBLE)
        .disable_header_comment()
        .generate_comments(false)
        .layout_tests(false)
        .prepend_enum_name(false)
        .use_core()
        .rust_target(bindgen::RustTarget::stable(85, 0).map_err(|error| error.to_string())?)
        .rust_edition(bindgen::RustEdition::Edition2024)
        .merge_extern_blocks(true)
        .sort_semantically(true)
        .generate()?;
    print!("{bindings}");
    Ok(())
}
