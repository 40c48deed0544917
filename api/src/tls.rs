//! TLS for the blocking clients.
