//! What Slurm tells a hook. Options and comments come from users, so they are checked again here.

use host::config::Config;
use host::node_files::Launcher;
use libpower::allocation::JobDevices;
use libpower::hostlist::expand;
use libpower::job::{Job, JobName};
use libpower::profile::ProfileSet;
use libpower::request::{JobOption, POOL_VARIABLE, Request};
use libpower::text::quote;
use libpower::units::{JobId, SlurmIndex};
use serde_json::Value;

const LONGEST_NAME: usize = 256;

pub fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().into_owned();
    // sbatch without an account gives the text "(null)".
    Some(value).filter(|value| !value.is_empty() && value != "(null)")
}

pub fn number(name: &str) -> Option<u32> {
    variable(name)?.parse().ok()
}

/// In lower case, as Slurm keeps it.
pub fn cluster() -> Option<String> {
    variable("SLURM_CLUSTER_NAME").map(|name| name.to_lowercase())
}

pub fn job() -> Option<Job> {
    let uid = number("SLURM_JOB_UID").or_else(|| number("SLURM_UID"));
    let uid = uid.unwrap_or_default();
    Some(Job {
        id: JobId(number("SLURM_JOB_ID").or_else(|| number("SLURM_JOBID"))?),
        restart_count: number("SLURM_JOB_RESTART_COUNT").unwrap_or_default(),
        cluster: cluster(),
        uid,
        user: variable("SLURM_JOB_USER").unwrap_or_else(|| host::system::user_name(uid)),
        account: variable("SLURM_JOB_ACCOUNT"),
        partition: variable("SLURM_JOB_PARTITION"),
        qos: variable("SLURM_JOB_QOS"),
        // A forged name is kept, so that the job is refused like any other that names no pool.
        pool: variable(&format!("SPANK_{POOL_VARIABLE}"))
            .map(|name| name.chars().take(LONGEST_NAME).collect()),
    })
}

/// Slurm's releases tell a node's Prolog the one or the other.
pub fn node_count() -> usize {
    let listed = variable("SLURM_JOB_NODELIST").and_then(|nodes| expand(&nodes).ok());
    let counted = number("SLURM_JOB_NUM_NODES").unwrap_or(1) as usize;
    listed.map_or(counted, |nodes| nodes.len())
}

/// The job's other name, if it is a task of an array or a part of a heterogeneous job.
pub fn alias() -> Option<JobName> {
    if let Some(job @ 1..) = number("SLURM_ARRAY_JOB_ID")
        && let Some(task) = number("SLURM_ARRAY_TASK_ID")
    {
        return Some(JobName::ArrayTask(JobId(job), task));
    }
    if let Some(job @ 1..) = number("SLURM_HET_JOB_ID")
        && let Some(part) = number("SLURM_HET_JOB_OFFSET")
    {
        return Some(JobName::HetPart(JobId(job), part));
    }
    None
}

/// The job's request, and a notice for each part of it that had to be ignored.
pub fn request() -> (Request, Vec<String>) {
    let mut request = Request::NONE;
    let mut notices = Vec::new();
    for option in JobOption::ALL {
        if let Some(text) = variable(&format!("SPANK_{}", option.variable()))
            && let Err(error) = request.set(option, &text)
        {
            notices.push(format!("ignored {error}"));
        }
    }
    if request.profiles.is_empty()
        && let Some(comment) = variable("SLURM_JOB_COMMENT")
    {
        match comment_profiles(&comment) {
            Some(Ok(profiles)) => request.profiles = profiles,
            Some(Err(why)) => notices.push(format!("ignored the profiles in --comment: {why}")),
            None => {}
        }
    }
    (request, notices)
}

/// Base Command Manager's `{"wpps": {"profiles": ...}}`. Any other comment gives `None`.
fn comment_profiles(comment: &str) -> Option<Result<ProfileSet, String>> {
    let comment: Value = serde_json::from_str(comment).ok()?;
    let Some(profiles) = comment.get("wpps")?.get("profiles") else {
        let hint = r#"write it as {"wpps":{"profiles":["max_q"]}}"#;
        return Some(Err(hint.to_owned()));
    };
    let items = profiles
        .as_array()
        .map_or(std::slice::from_ref(profiles), Vec::as_slice);
    let sets: Result<Vec<_>, _> = items.iter().map(comment_profile).collect();
    Some(sets.map(|sets| sets.into_iter().flat_map(ProfileSet::iter).collect()))
}

fn comment_profile(item: &Value) -> Result<ProfileSet, String> {
    let text = match item {
        Value::String(name) => name.clone(),
        Value::Number(id) => id.to_string(),
        other => {
            let other = quote(&other.to_string());
            return Err(format!("{other} is neither a name nor a number"));
        }
    };
    text.parse::<ProfileSet>()
        .map_err(|error| error.to_string())
}

/// The items of a variable that lists devices.
fn device_list(name: &str) -> Vec<String> {
    let text = variable(name).filter(|text| text != "NoDevFiles");
    let text = text.unwrap_or_default();
    let items = text.split(',').filter(|item| !item.is_empty());
    items.map(str::to_owned).collect()
}

pub fn indices(name: &str) -> Vec<SlurmIndex> {
    let items = device_list(name).into_iter();
    let numbers = items.filter_map(|index| index.parse().ok());
    numbers.map(SlurmIndex).collect()
}

/// How to run this program again as Slurm ran it, without the variables of the job.
pub fn launcher(config: &Config) -> Option<Launcher> {
    const OF_THE_JOB: [&str; 11] = [
        "SLURM_",
        "SPANK_",
        "CUDA_",
        "ROCR_",
        "ZE_",
        "GPU_DEVICE_",
        "OFFLOAD_",
        "OMPI_",
        "PWD",
        "SHLVL",
        "_",
    ];
    let variables = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    let kept = variables.filter(|(name, _)| {
        name == "SLURM_CONF" || !OF_THE_JOB.iter().any(|prefix| name.starts_with(prefix))
    });
    Some(Launcher {
        program: std::env::current_exe().ok()?,
        config: config.path.canonicalize().ok(),
        environment: kept.collect(),
    })
}

/// Whether anything but Slurm's own daemon has started this process.
pub fn is_wrapped() -> bool {
    let parent_id = std::os::unix::process::parent_id();
    let parent = std::fs::read_to_string(format!("/proc/{parent_id}/comm"));
    let daemons = ["slurmd", "slurmd-wlm", "slurmstepd", "slurmstepd-wlm"];
    !parent.is_ok_and(|name| daemons.contains(&name.trim()))
}

pub fn devices() -> JobDevices {
    JobDevices {
        is_left_without: false,
        names: device_names(),
        indices: indices("SLURM_JOB_GPUS"),
        is_mps_share: variable("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE")
            .is_some_and(|share| share != "100"),
    }
}

/// A UUID, where Slurm gives one, is surer than an index.
fn device_names() -> Vec<String> {
    let visible = device_list("CUDA_VISIBLE_DEVICES");
    let indices = device_list("SLURM_JOB_GPUS");
    let has_uuids = visible.iter().any(|device| device.parse::<u32>().is_err());
    if has_uuids || indices.is_empty() {
        visible
    } else {
        indices
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(comment: &str) -> Option<Result<String, String>> {
        comment_profiles(comment).map(|result| result.map(|profiles| profiles.to_string()))
    }

    #[test]
    fn a_comment_may_hold_a_list_a_name_or_a_number() {
        assert_eq!(
            read(r#"{"team": "x", "wpps": {"profiles": ["max_q", "7"]}}"#),
            Some(Ok("MAX_Q,LLM_TRAINING".into()))
        );
        assert_eq!(
            read(r#"{"wpps": {"profiles": "max_p"}}"#),
            Some(Ok("MAX_P".into()))
        );
        assert_eq!(
            read(r#"{"wpps": {"profiles": 6}}"#),
            Some(Ok("LLM_INFERENCE".into()))
        );
        assert_eq!(
            read(r#"{"wpps": {"profiles": []}}"#),
            Some(Ok(String::new()))
        );
    }

    #[test]
    fn other_comments_are_left_alone_and_bad_profiles_are_named() {
        for comment in [
            "wpps max_q",
            "[1]",
            r#"{"profiles": ["max_q"]}"#,
            &"[".repeat(5000),
        ] {
            assert_eq!(read(comment), None);
        }
        for profiles in ["\"max_x\"", "[null]", "1.5", "{}"] {
            assert!(
                read(&format!(r#"{{"wpps": {{"profiles": {profiles}}}}}"#))
                    .unwrap()
                    .is_err(),
                "{profiles}"
            );
        }
    }
}
