//! The program's exit status.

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
