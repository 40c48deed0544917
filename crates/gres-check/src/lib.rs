//! `gpupower gres check`: its rules, its evidence and its fixes.

#![forbid(unsafe_code)]

pub mod evidence;
pub mod live;
pub mod patch;
pub mod rules;
