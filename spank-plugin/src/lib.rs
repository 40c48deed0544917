//! The SPANK plugin. It runs inside srun, sbatch, salloc and slurmstepd: no threads, no NVML, no network.
//!
//! The entry points only catch panics and switch on the context.

mod closing;
mod defaults;
mod disabled;
mod environment;
mod functions;
mod helper;
mod job;
mod options;
mod remote;
mod scrontab;
mod spank;
mod step;
mod submit;
mod sys;
mod version;

use std::ffi::{c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use spank::{Spank, SpankContext};

/// The job, or its submission, must not go on. The user has been told why.
struct Refused;

/// The status for Slurm. A panic is a fault of ours, which must neither cross into C nor cost a job.
fn guarded(hook: impl FnOnce() -> Result<(), Refused>) -> c_int {
    match catch_unwind(AssertUnwindSafe(hook)) {
        Ok(Err(Refused)) => -1,
        Ok(Ok(())) | Err(_) => 0,
    }
}

/// Defines a SPANK entry point. A disabled plugin does nothing there, unless it is told to.
macro_rules! entry_point {
    ($name:ident, $hook:expr) => {
        entry_point!($name, $hook, even_if_disabled: false);
    };
    ($name:ident, $hook:expr, even_if_disabled: $always:literal) => {
        /// # Safety
        /// Slurm calls this, with a live handle and `count` C strings.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(
            handle: sys::spank_t,
            count: c_int,
            arguments: *mut *mut c_char,
        ) -> c_int {
            guarded(|| {
                // SAFETY: the caller's contract is that of `Spank::new`.
                let spank = unsafe { Spank::new(handle, count, arguments) };
                if !$always && disabled::is_disabled(&spank) {
                    return Ok(());
                }
                $hook(&spank)
            })
        }
    };
}

entry_point!(slurm_spank_init, init, even_if_disabled: true);

fn init(spank: &Spank) -> Result<(), Refused> {
    let context = spank::context();
    if let SpankContext::Local | SpankContext::Allocator = context {
        environment::forget_inherited_options();
    }
    if disabled::is_disabled(spank) {
        disabled::register(spank);
    } else if context != SpankContext::Other {
        options::register(spank);
        if context != SpankContext::Remote {
            defaults::offer();
        }
    }
    Ok(())
}

entry_point!(slurm_spank_init_post_opt, |spank: &Spank| {
    match spank::context() {
        SpankContext::Local | SpankContext::Allocator => return submit::pass_on(spank),
        SpankContext::Remote => step::start(spank),
        SpankContext::Other => {}
    }
    Ok(())
});

// The one hook whose failure fails the job and does not drain the node.
entry_point!(slurm_spank_task_init_privileged, remote::before_task);

entry_point!(slurm_spank_task_exit, |spank: &Spank| {
    // srun hears of the last task's end only after this, so the next command finds the job's settings back.
    if step::has_ended_last_task(spank) {
        step::finish(spank);
        closing::after_last_task(spank);
    }
    Ok(())
});

entry_point!(slurm_spank_exit, |spank: &Spank| {
    step::finish(spank);
    closing::at_exit(spank);
    Ok(())
});
