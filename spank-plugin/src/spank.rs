//! Safe forms of the SPANK calls that the plugin makes. A call that this Slurm lacks fails.

use std::ffi::{CStr, CString, c_char, c_int};
use std::io::Write;

use crate::functions::{Log, SLURM};
use crate::sys;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SpankContext {
    /// srun.
    Local,
    /// sbatch and salloc.
    Allocator,
    /// slurmstepd.
    Remote,
    Other,
}

pub fn context() -> SpankContext {
    let Some(spank_context) = SLURM.spank_context else {
        return SpankContext::Other;
    };
    // SAFETY: the call takes no arguments.
    match unsafe { spank_context() } {
        sys::S_CTX_LOCAL => SpankContext::Local,
        sys::S_CTX_ALLOCATOR => SpankContext::Allocator,
        sys::S_CTX_REMOTE => SpankContext::Remote,
        _ => SpankContext::Other,
    }
}

/// SPANK gives sbatch, salloc and scrontab one context, so only their names tell them apart.
pub fn program_is(name: &str) -> bool {
    let program = std::env::current_exe().unwrap_or_default();
    let own = program.file_name().unwrap_or_default();
    own.as_encoded_bytes().starts_with(name.as_bytes())
}

fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

/// The message is never the format.
fn print(log: Option<Log>, message: &str) {
    match log {
        // SAFETY: the format takes exactly one C string.
        Some(log) => unsafe { log(c"gpupower: %s".as_ptr(), c_string(message).as_ptr()) },
        None => drop(writeln!(std::io::stderr(), "gpupower: {message}")),
    }
}

/// Prints an error for the user.
pub fn error(message: &str) {
    print(SLURM.slurm_error, message);
}

/// Prints a line for the user.
pub fn tell(message: &str) {
    print(SLURM.slurm_spank_log, message);
}

/// The items that Slurm gives as a `uint32_t`.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum SpankItem {
    JobId = sys::S_JOB_ID,
    StepId = sys::S_JOB_STEPID,
    NodeInStep = sys::S_JOB_NODEID,
    ArrayJob = sys::S_JOB_ARRAY_ID,
    ArrayTask = sys::S_JOB_ARRAY_TASK_ID,
    LocalTaskCount = sys::S_JOB_LOCAL_TASK_COUNT,
}

/// Slurm's handle for one call of one hook, and the plugin's arguments from plugstack.conf.
pub struct Spank {
    handle: sys::spank_t,
    arguments: Vec<String>,
}

impl Spank {
    /// # Safety
    /// `handle` must stay live for as long as the result, and `arguments` must hold `count` C strings.
    pub unsafe fn new(handle: sys::spank_t, count: c_int, arguments: *mut *mut c_char) -> Spank {
        let arguments = (0..usize::try_from(count).unwrap_or(0))
            // SAFETY: the caller vouches for each of the `count` strings.
            .map(|at| unsafe { CStr::from_ptr(*arguments.add(at)) })
            .map(|argument| argument.to_string_lossy().into_owned())
            .collect();
        Spank { handle, arguments }
    }

    pub fn argument(&self, key: &str) -> Option<&str> {
        let mut last_first = self.arguments.iter().rev();
        last_first.find_map(|argument| argument.strip_prefix(key)?.strip_prefix('='))
    }

    /// Whether plugstack.conf gives this argument, which has no value.
    pub fn has_flag(&self, flag: &str) -> bool {
        self.arguments.iter().any(|argument| argument == flag)
    }

    pub fn register(
        &self,
        name: &'static CStr,
        value_name: Option<&'static CStr>,
        help: &'static CStr,
        number: c_int,
        callback: sys::spank_opt_cb_f,
    ) -> bool {
        let Some(register) = SLURM.spank_option_register else {
            return false;
        };
        let mut option = sys::spank_option {
            name: name.as_ptr().cast_mut(),
            arginfo: value_name.map_or(std::ptr::null(), CStr::as_ptr).cast_mut(),
            usage: help.as_ptr().cast_mut(),
            has_arg: value_name.is_some().into(),
            val: number,
            cb: callback,
        };
        // SAFETY: the handle is live, the strings are static, and Slurm copies the option without writing to it.
        unsafe { register(self.handle, &mut option) == sys::ESPANK_SUCCESS }
    }

    /// Sets or removes a variable that the prologs and epilogs see behind `SPANK_`.
    pub fn set_for_hooks(&self, name: &str, value: Option<&str>) -> bool {
        let (Some(setenv), Some(unsetenv)) = (
            SLURM.spank_job_control_setenv,
            SLURM.spank_job_control_unsetenv,
        ) else {
            return false;
        };
        let name = c_string(name);
        // SAFETY: the handle is live, and Slurm copies the strings.
        let code = unsafe {
            match value {
                Some(value) => setenv(self.handle, name.as_ptr(), c_string(value).as_ptr(), 1),
                None => unsetenv(self.handle, name.as_ptr()),
            }
        };
        code == sys::ESPANK_SUCCESS
    }

    pub fn item(&self, item: SpankItem) -> Option<u32> {
        let get_item = SLURM.spank_get_item?;
        let mut value: u32 = 0;
        // SAFETY: the handle is live, and every `SpankItem` takes one pointer to a uint32_t.
        let code = unsafe { get_item(self.handle, item as u32, &raw mut value) };
        (code == sys::ESPANK_SUCCESS).then_some(value)
    }

    /// `None` for the extern step, which only holds the job's cgroup. Nobody reads its output.
    pub fn step_id(&self) -> Option<u32> {
        const EXTERN_STEP: u32 = 0xffff_fffc;
        self.item(SpankItem::StepId)
            .filter(|step| *step != EXTERN_STEP)
    }

    pub fn is_first_task_on_node(&self) -> bool {
        let mut task: c_int = 0;
        if let Some(get_item) = SLURM.spank_get_item {
            // SAFETY: the handle is live, and S_TASK_ID takes one pointer to an int.
            unsafe { get_item(self.handle, sys::S_TASK_ID, &raw mut task) };
        }
        task == 0
    }

    /// A variable of the job's own environment, which its user controls.
    pub fn job_variable(&self, name: &str) -> Option<String> {
        let getenv = SLURM.spank_getenv?;
        let mut buffer = [0u8; 4096];
        let (name, length) = (c_string(name), buffer.len() as c_int);
        let start = buffer.as_mut_ptr().cast();
        // SAFETY: the handle is live, and the length is the buffer's own.
        let code = unsafe { getenv(self.handle, name.as_ptr(), start, length) };
        if code != sys::ESPANK_SUCCESS {
            return None;
        }
        let value = CStr::from_bytes_until_nul(&buffer).ok()?;
        Some(value.to_string_lossy().into_owned())
    }
}
