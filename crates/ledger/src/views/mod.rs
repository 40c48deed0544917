//! What the ledger shows to people and scripts.

mod details;
mod gpus;
mod groups;
mod inventory;
pub mod metrics;
mod pools;
mod status;
mod usage;
pub mod web;
