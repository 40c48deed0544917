//! The calls of gpupowerd's API, and their client with MUNGE and TLS.

pub mod calls;
pub mod channel;
pub mod client;
pub mod hook_time;
pub mod http;
pub mod leader;
pub mod link;
pub mod munge;
pub mod signature;
