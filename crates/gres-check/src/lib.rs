//! Finds what is wrong with Slurm's GPU configuration, for `gpupower gres check` and the web page.
//!
//! [`rules::check`] judges slurm.conf and gres.conf, together with any [`evidence`] about the
//! nodes. Its findings carry their fixes as edits, which [`patch`] turns into a diff. Only
//! [`live`] does I/O: it gathers the evidence from a running cluster.

#![forbid(unsafe_code)]

mod edit;
pub mod evidence;
pub mod live;
pub mod patch;
pub mod rules;

pub use edit::TextEdit;
