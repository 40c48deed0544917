//! `gpupower gpu`, `assign`, `unassign` and `mig`.

pub mod assign;
pub mod gpu;
pub mod mig;
