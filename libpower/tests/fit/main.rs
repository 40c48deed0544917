//! The fit and the gate on raises, by example and against exact arithmetic.

mod case;
mod exact;
mod examples;
mod idle;
mod properties;
mod topology;
