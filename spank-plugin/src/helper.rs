//! Starts `gpupower-hook`, which does all that needs NVML or the network.

use std::ffi::{CStr, OsStr, c_void};
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use libpower::request::{JobOption, Request};

use crate::job::JobFiles;
use crate::spank::Spank;

const PROGRAM: &str = "gpupower-hook";
/// No submission and no job's end waits longer for an answer.
const TIME_LIMIT: Duration = Duration::from_millis(900);

/// In slurmstepd: one of the hook's commands for a job, as Prolog was run.
pub fn on_node(job: &JobFiles, name: &str) -> Result<Command, Box<dyn std::error::Error>> {
    let launcher = job.files.launcher()?;
    let launcher = launcher.ok_or("Prolog has not said where gpupower-hook is")?;
    let mut command = Command::new(&launcher.program);
    command.arg(name);
    if let Some(config) = &launcher.config {
        command.arg("--config").arg(config);
    }
    command
        .current_dir("/")
        .env_clear()
        .envs(launcher.environment)
        .env("SLURMD_NODENAME", &job.files.node)
        .env("SLURM_JOB_ID", job.id.to_string());
    Ok(command)
}

/// In srun, sbatch and salloc: one of the hook's commands, as the user.
pub fn as_user(spank: &Spank, name: &str) -> Command {
    let mut command = Command::new(program());
    command.arg(name);
    if let Some(config) = spank.argument("config") {
        command.arg("--config").arg(config);
    }
    command
}

pub fn pass_request(command: &mut Command, request: Request) {
    for option in JobOption::ALL {
        let variable = format!("SPANK_{}", option.variable());
        match request.get(option) {
            Some(value) => command.env(variable, value),
            None => command.env_remove(variable),
        };
    }
}

/// The one that was built or installed with this plugin, since a user's `PATH` seldom has sbin.
fn program() -> PathBuf {
    let folder = own_path().and_then(Path::parent);
    let places = folder
        .into_iter()
        .flat_map(|it| [it.to_owned(), it.join("../../sbin")]);
    let mut programs = places.map(|place| place.join(PROGRAM));
    programs
        .find(|path| path.exists())
        .unwrap_or(PROGRAM.into())
}

fn own_path() -> Option<&'static Path> {
    // SAFETY: the struct holds only pointers, for which null is valid.
    let mut info: libc::Dl_info = unsafe { std::mem::zeroed() };
    // SAFETY: the address is in this library, and `info` has room for the answer.
    if unsafe { libc::dladdr(own_path as *const c_void, &mut info) } == 0
        || info.dli_fname.is_null()
    {
        return None;
    }
    // SAFETY: the name is a C string, which lasts while the library is loaded.
    let name = unsafe { CStr::from_ptr(info.dli_fname) };
    Some(Path::new(OsStr::from_bytes(name.to_bytes())))
}

/// The line that the command prints, which is empty if it prints none. Absent if it cannot be run, or is too slow.
pub fn answer_of(mut command: Command) -> Option<String> {
    let deadline = Instant::now() + TIME_LIMIT;
    command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    let mut child = command.spawn().ok()?;
    let mut output = child.stdout.take()?;
    let (mut bytes, mut buffer) = (Vec::new(), [0; 4096]);
    while !bytes.contains(&b'\n') {
        let Some(left) = deadline.checked_duration_since(Instant::now()) else {
            child.kill().ok();
            return None;
        };
        let mut wanted = libc::pollfd {
            fd: output.as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        };
        // SAFETY: there is one entry, and its descriptor is open.
        if unsafe { libc::poll(&mut wanted, 1, left.as_millis() as i32 + 1) } == 1 {
            match output.read(&mut buffer) {
                Ok(0) | Err(_) => break,
                Ok(length) => bytes.extend(&buffer[..length]),
            }
        }
    }
    // It has nothing left to do but exit. slurmstepd may have reaped it already.
    child.wait().ok();
    Some(String::from_utf8_lossy(&bytes).trim_end().to_owned())
}
