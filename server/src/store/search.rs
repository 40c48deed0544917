//! Finding jobs by text.
