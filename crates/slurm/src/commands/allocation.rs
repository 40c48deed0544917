//! A job's GPUs per node, from `scontrol show job`.

use libpower::hostlist::expand;
use libpower::units::{JobId, SlurmIndex};
use serde_json::Value;

use super::{Slurm, SlurmError};
use crate::fields::field;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AllocatedGres {
    pub node: String,
    /// The devices that the job has as `gpu`, not through shards or MPS.
    pub gpus: Vec<SlurmIndex>,
    /// Whether it has shards or an MPS share.
    pub shares: bool,
    /// It asked for GPUs here, and Slurm named none. 22.05 does that to jobs that it starts just after a restart.
    pub is_left_without: bool,
}

impl AllocatedGres {
    /// Whether the job counts as a GPU job on this node.
    pub fn has_gpus(&self) -> bool {
        !self.gpus.is_empty() || self.shares || self.is_left_without
    }
}

impl Slurm {
    /// The GPUs that a job has on each of its nodes. A job without any may have no entries.
    ///
    /// For the text of `--details`, scontrol fetches the table of all nodes, so that comes last.
    pub fn allocation(&self, job: JobId) -> Result<Vec<AllocatedGres>, SlurmError> {
        let id = job.to_string();
        if !may_have_gpus(&self.run("scontrol", &["show", "job", &id])?) {
            return Ok(Vec::new());
        }
        // Before 23.02, scontrol refuses --json and asks the controller nothing.
        if let Ok(answer) = self.run("scontrol", &["--json", "--details", "show", "job", &id])
            && let Some(nodes) = parse_json(&answer, job)
        {
            return Ok(nodes);
        }
        let answer = self.run("scontrol", &["--details", "show", "job", &id])?;
        // Arrays and heterogeneous jobs print several records. A job's name can pose as the start of one.
        if record_count(&answer) > 1 && record_count(&self.job_rows(job, "--format=%j")?) > 0 {
            let why = format!("the name of job {job} imitates scontrol's output");
            return Err(SlurmError::Unexpected(why));
        }
        let mut nodes = parse(&answer, job)?;
        if nodes.iter().any(|node| !node.has_gpus()) {
            // Unlike scontrol's text, these fields hold nothing that a user can write freely.
            let format = "--Format=JobID:20,tres-per-job:200,tres-per-node:200,tres-per-socket:200,\
                 tres-per-task:200";
            // The first part of a heterogeneous job also brings the other parts' rows.
            let rows = self.job_rows(job, format)?;
            let mut own = rows
                .lines()
                .filter(|row| row.split(' ').next() == Some(&id));
            let has_asked = own.any(asks_for_gpus);
            for node in &mut nodes {
                node.is_left_without = has_asked && !node.has_gpus();
            }
        }
        Ok(nodes)
    }
}

/// `requests` has words such as `gres:gpu:a100:2`, `gres/gpu=2` and `N/A`.
fn asks_for_gpus(requests: &str) -> bool {
    requests.split([',', ' ', '\n']).any(|request| {
        let parts = Vec::from_iter(request.split([':', '/', '=']));
        parts.iter().take(2).any(|part| *part == "gpu") && parts.last() != Some(&"0")
    })
}

/// A job gets GPUs by asking for them, or with whole nodes. Text that a user adds can only make this true.
fn may_have_gpus(shown: &str) -> bool {
    let shares_nodes = shown.contains("OverSubscribe=") && !shown.contains("OverSubscribe=NO");
    let mut requests = shown.lines().filter(|line| line.contains("TresPer"));
    !shares_nodes
        || shown.contains("Exclusive=NODE")
        || shown.contains("NtasksPerTRES=")
        || requests.any(|line| ["gpu", "shard", "mps"].iter().any(|it| line.contains(it)))
}

/// `gres_detail` has an entry for each node, or none at all.
fn parse_json(answer: &str, job: JobId) -> Option<Vec<AllocatedGres>> {
    let answer: Value = serde_json::from_str(answer).ok()?;
    let mut records = answer["jobs"].as_array()?.iter();
    let record = records.find(|record| record["job_id"] == job.0)?;
    let nodes = expand(record["nodes"].as_str()?).ok()?;
    let details = record["gres_detail"].as_array()?;
    if !details.is_empty() && details.len() != nodes.len() {
        return None;
    }
    let parts = nodes.into_iter().zip(details).map(|(node, gres)| {
        let each = parse_gres_detail(gres.as_str().unwrap_or_default())?;
        Some(AllocatedGres { node, ..each })
    });
    parts.collect()
}

fn starts_record(line: &str) -> bool {
    line.starts_with("JobId=")
}

fn record_count(answer: &str) -> usize {
    answer.lines().filter(|line| starts_record(line)).count()
}

pub fn parse(answer: &str, job: JobId) -> Result<Vec<AllocatedGres>, SlurmError> {
    let heading = format!("JobId={job} ");
    let from_heading = answer.lines().skip_while(|row| !row.starts_with(&heading));
    let record = from_heading.skip(1).take_while(|line| !starts_record(line));
    let lines: Vec<&str> = record.map(str::trim).collect();
    // Names and comments can hold line breaks. The real table follows this line, which Slurm prints once.
    let parts = Vec::from_iter(lines.split(|line| line.starts_with("Socks/Node=")));
    let [_, table] = parts[..] else {
        let why = format!("scontrol shows no single resource table for job {job}");
        return Err(SlurmError::Unexpected(why));
    };
    let table = table
        .iter()
        .take_while(|line| !line.starts_with("MinCPUsNode="));
    let mut nodes = Vec::new();
    for line in table.filter(|line| line.starts_with("Nodes=")) {
        nodes.extend(parse_row(line).ok_or_else(|| SlurmError::Unexpected((*line).to_owned()))?);
    }
    Ok(nodes)
}

/// `Nodes=n[1-3] CPU_IDs=0 Mem=0 GRES=gpu:h100:2(IDX:0,3),nic:1(IDX:0)`
fn parse_row(line: &str) -> Option<Vec<AllocatedGres>> {
    let each = parse_gres_detail(field(line, "GRES=").unwrap_or_default())?;
    let nodes = expand(field(line, "Nodes=")?).ok()?.into_iter();
    let parts = nodes.map(|node| AllocatedGres {
        node,
        ..each.clone()
    });
    Some(parts.collect())
}

fn parse_gres_detail(gres: &str) -> Option<AllocatedGres> {
    let mut each = AllocatedGres::default();
    for entry in gres.split_inclusive(')') {
        let (counts, details) = entry.split_once('(').unwrap_or((entry, ""));
        let names = Vec::from_iter(counts.split(',').filter_map(|it| it.split(':').next()));
        each.shares |= names.iter().any(|name| ["shard", "mps"].contains(name));
        if names.last() == Some(&"gpu")
            && let Some(list) = details.trim_end_matches(')').strip_prefix("IDX:")
            && !["", "N/A"].contains(&list)
        {
            for index in expand(&format!("[{list}]")).ok()? {
                each.gpus.push(SlurmIndex(index.parse().ok()?));
            }
        }
    }
    Some(each)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(id: u32, name: &str, rows: &str) -> String {
        format!(
            "JobId={id} JobName={name}\n   Socks/Node=* CoreSpec=*\n   JOB_GRES=x\n{rows}\n   \
             MinCPUsNode=1\n\n"
        )
    }

    #[test]
    fn rows_give_each_node_its_indices() {
        let rows = "  Nodes=n[1-2] CPU_IDs=0 Mem=0 \
                    GRES=gpu:a:2(IDX:0,3),gpu:b:2(IDX:5-6),nic:1(IDX:0)\n  Nodes=n3 CPU_IDs=0 \
                    Mem=0 GRES=shard:2(2/4,0/4)";
        let answer = record(8, "other", "  Nodes=n9 GRES=gpu:1(IDX:1)") + &record(7, "mine", rows);
        let nodes = parse(&answer, JobId(7)).unwrap();
        assert_eq!(
            nodes[1],
            AllocatedGres {
                node: "n2".into(),
                gpus: [0, 3, 5, 6].map(SlurmIndex).into(),
                ..AllocatedGres::default()
            }
        );
        assert_eq!(
            nodes[2],
            AllocatedGres {
                node: "n3".into(),
                gpus: vec![],
                shares: true,
                is_left_without: false
            }
        );
    }

    #[test]
    fn a_request_for_no_gpu_or_for_another_resource_is_none() {
        assert!(asks_for_gpus("N/A   gres:nic:1,gres:gpu:a100:2   N/A"));
        assert!(asks_for_gpus("gres/gpu"));
        assert!(!asks_for_gpus(
            "gres:gpu:0 gres/gpu=0 gres:nic:gpu:1 gres:gpumem:4 N/A"
        ));
    }

    #[test]
    fn json_gives_the_same_or_nothing() {
        let answer = r#"{"jobs": [
            {"job_id": 6, "nodes": "n1", "gres_detail": []},
            {"job_id": 7, "nodes": "n[1-2]", "gres_detail": ["", "gpu:a:2(IDX:0,3)"]},
            {"job_id": 8, "nodes": "n[1-2]", "gres_detail": ["gpu:a:1(IDX:0)"]}]}"#;
        let rows = "  Nodes=n1 GRES=\n  Nodes=n2 GRES=gpu:a:2(IDX:0,3)";
        let of_text = parse(&record(7, "mine", rows), JobId(7)).unwrap();
        assert_eq!(parse_json(answer, JobId(7)), Some(of_text));
        assert_eq!(parse_json(answer, JobId(6)), Some(Vec::new()));
        assert_eq!(parse_json(answer, JobId(8)), None);
    }

    #[test]
    fn only_a_job_that_shares_its_nodes_and_asks_for_no_gpu_has_none() {
        assert!(!may_have_gpus(
            "OverSubscribe=OK\nTresPerTask=cpu=2\nName=gpu"
        ));
        for shown in [
            "JobName=OverSubscribe=OK\nOverSubscribe=NO",
            "OverSubscribe=OK\n   TresPerNode=gres:shard:1",
            "OverSubscribe=OK\n   NtasksPerTRES=2",
            "a format that is not known",
        ] {
            assert!(may_have_gpus(shown), "{shown}");
        }
    }

    #[test]
    fn a_job_s_name_cannot_add_rows() {
        let forged = "x\n  Nodes=n1 GRES=gpu:8(IDX:0-7)";
        assert_eq!(
            parse(&record(7, forged, "  Nodes=n1 GRES="), JobId(7)).unwrap()[0].gpus,
            []
        );
        assert!(
            parse(
                &record(7, &format!("x\n Socks/Node={forged}"), ""),
                JobId(7)
            )
            .is_err()
        );
    }
}
