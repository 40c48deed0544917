//! Normalizes gres types: one GPU model from any of its spellings, and the types that AutoDetect makes.

pub mod autodetect;
mod model;

pub use model::GpuModel;
