//! Where the process starts and ends. Rust's own entry point also prepares a message for stack
//! overflows, which costs a hook more than reading its config.

use std::ffi::c_int;

pub const PANICKED: u8 = 101;

/// The program's exit status.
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

#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, expect(dead_code))]
extern "C" fn main() -> c_int {
    // SAFETY: signal takes plain integers. A closed pipe is then an error, and not the process's death.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    fill_standard_streams();
    std::panic::catch_unwind(crate::run).map_or(PANICKED.into(), |status| status as c_int)
}

/// Or the first files opened would take their numbers, and messages would be written into them.
fn fill_standard_streams() {
    for stream in [libc::STDIN_FILENO, libc::STDOUT_FILENO, libc::STDERR_FILENO] {
        // SAFETY: the path is a C string. Opening takes the lowest free number, which is this stream's.
        unsafe {
            if libc::fcntl(stream, libc::F_GETFD) < 0 {
                libc::open(c"/dev/null".as_ptr(), libc::O_RDWR);
            }
        }
    }
}
