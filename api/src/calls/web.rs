//! The calls that only the web page needs.

calls! {}
