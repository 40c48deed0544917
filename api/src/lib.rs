//! The wire types, client and authentication of gpupowerd's API.

pub mod calls;
pub mod client;
pub mod munge;
pub mod signature;
