//! The wire types, client and authentication of gpupowerd's API.

pub mod calls;
pub mod client;
pub mod dps;
pub mod hook_time;
pub mod munge;
pub mod signature;
pub mod tls;
