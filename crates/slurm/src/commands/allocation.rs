//! A job's GPUs per node, from `scontrol --details show job`.

use libpower::hostlist::expand;
use libpower::units::{JobId, SlurmIndex};

use super::SlurmError;
use crate::fields::field;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AllocatedGres {
    pub node: String,
    /// The devices that the job has as `gpu`, not through shards or MPS.
    pub gpus: Vec<SlurmIndex>,
    /// Whether it has shards or an MPS share.
    pub shares: bool,
}

impl AllocatedGres {
    pub fn has_gpus(&self) -> bool {
        !self.gpus.is_empty() || self.shares
    }
}

fn starts_record(line: &str) -> bool {
    line.starts_with("JobId=")
}

pub fn record_count(answer: &str) -> usize {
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
    let mut each = AllocatedGres::default();
    let gres = field(line, "GRES=").unwrap_or_default();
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
    let nodes = expand(field(line, "Nodes=")?).ok()?.into_iter();
    let parts = nodes.map(|node| AllocatedGres {
        node,
        ..each.clone()
    });
    Some(parts.collect())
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
                shares: false
            }
        );
        assert_eq!(
            nodes[2],
            AllocatedGres {
                node: "n3".into(),
                gpus: vec![],
                shares: true
            }
        );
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
