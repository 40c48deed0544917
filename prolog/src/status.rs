//! A command's exit status and its answer.

use std::io::Write;

#[derive(Clone, Copy)]
pub enum Status {
    Done = 0,
    /// Also a strict job's refusal.
    Faulted = 1,
    BadInput = 2,
}

impl Status {
    pub fn faulted_if(has_faults: bool) -> Status {
        if has_faults {
            Status::Faulted
        } else {
            Status::Done
        }
    }
}

/// A reader that has gone away is no failure.
pub fn print(answer: &str) -> Status {
    writeln!(std::io::stdout(), "{answer}").ok();
    Status::Done
}
