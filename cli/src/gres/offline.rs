//! Reads the files that the command line names.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use clap::Args;
use gres_check::evidence::{Evidence, EvidenceError, Hardware, SlurmdListing, no_answer};
use libpower::hostlist;
use serde::Deserialize;
use slurm::files::{SlurmFiles, read_source};
use slurm::shown_node::ShownNode;

use super::Subject;
use crate::outcome::Failure;

#[derive(Args)]
#[command(next_help_heading = "Offline")]
pub struct OfflineFiles {
    /// Check this slurm.conf, and the gres.conf beside it
    #[arg(long, value_name = "FILE")]
    slurm_conf: Option<PathBuf>,
    /// The gres.conf, if it lies elsewhere
    #[arg(long, value_name = "FILE", requires = "slurm_conf")]
    gres_conf: Option<PathBuf>,
    /// The output of `scontrol -d show node`
    #[arg(long, value_name = "FILE")]
    scontrol_nodes: Vec<PathBuf>,
    /// The output of `slurmd -G` on a node
    #[arg(long, value_name = "NODE=FILE", value_parser = NodeFile::parse, requires = "slurm_conf")]
    slurmd_g: Vec<NodeFile>,
    /// The output of `nvidia-smi -L`, `-q` or `-q -x` on a node; give it twice for two of them
    #[arg(long, value_name = "NODE=FILE", value_parser = NodeFile::parse, requires = "slurm_conf")]
    nvidia_smi: Vec<NodeFile>,
}

/// One file that speaks for a node, or for a hostlist of like nodes.
#[derive(Clone)]
struct NodeFile {
    nodes: Vec<String>,
    path: PathBuf,
}

impl NodeFile {
    fn parse(argument: &str) -> Result<NodeFile, String> {
        let parts = argument.split_once('=');
        let parts = parts.filter(|(nodes, path)| !nodes.is_empty() && !path.is_empty());
        let (nodes, path) =
            parts.ok_or("name the node that the output came from, as in gpu01=output.txt")?;
        Ok(NodeFile {
            nodes: hostlist::expand(nodes).map_err(|error| error.to_string())?,
            path: path.into(),
        })
    }

    /// Output of a command that could not look at the node becomes a note, which ends with `again`.
    fn read<T>(
        &self,
        parse: fn(&str) -> Result<T, EvidenceError>,
        again: &str,
        notes: &mut Vec<String>,
    ) -> Result<Option<T>, Failure> {
        let answer = read(&self.path, |text| match parse(text) {
            Err(EvidenceError::NoAnswer(why)) => Ok(Err(why)),
            other => other.map(Ok),
        })?;
        if let Err(why) = &answer {
            let (path, nodes) = (self.path.display(), hostlist::fold(&self.nodes));
            notes.push(format!(
                "{nodes} was not checked against {path}, because {why}. {again}"
            ));
        }
        Ok(answer.ok())
    }
}

fn read<T, E: Display>(path: &Path, parse: impl Fn(&str) -> Result<T, E>) -> Result<T, Failure> {
    let text = read_source(path).map_err(Failure::bad_input)?.text;
    let parsed = if text.contains('\0') {
        Err("it holds zero bytes, as UTF-16 does; save it as UTF-8 text".to_owned())
    } else {
        parse(&text).map_err(|error| error.to_string())
    };
    parsed.map_err(|why| Failure::BadInput(format!("{}: {why}", path.display())))
}

impl OfflineFiles {
    pub fn are_given(&self) -> bool {
        self.slurm_conf.is_some() || !self.scontrol_nodes.is_empty()
    }

    pub(super) fn read(&self) -> Result<Subject, Failure> {
        let mut notes = Vec::new();
        let files = match &self.slurm_conf {
            Some(path) => {
                SlurmFiles::load(path, self.gres_conf.as_deref()).map_err(Failure::bad_input)?
            }
            None => {
                notes.push("Without --slurm-conf, only the nodes' states were checked.".to_owned());
                SlurmFiles::default()
            }
        };
        if let Some(path) = &self.slurm_conf
            && files.slurm_conf.statements.is_empty()
            && files.slurm_conf.include_faults.is_empty()
        {
            return Err(Failure::BadInput(format!(
                "{} holds no settings; name the cluster's slurm.conf",
                path.display()
            )));
        }
        let mut evidence = Evidence::default();
        for path in &self.scontrol_nodes {
            let shown = read(path, |text| {
                let shown = shown_nodes(text);
                if shown.is_err()
                    && self.slurm_conf.is_some()
                    && let Some(why) = no_answer(&Vec::from_iter(text.lines().map(str::to_owned)))
                {
                    return Ok(Err(why));
                }
                shown.map(Ok)
            })?;
            match shown {
                Ok(nodes) => evidence.add_shown(nodes),
                Err(why) => notes.push(format!(
                    "The nodes' states were not checked against {}, because {why}. Run `scontrol -d show node` \
                     while slurmctld is up.",
                    path.display()
                )),
            }
        }
        for file @ NodeFile { nodes, .. } in &self.slurmd_g {
            let again = "Run `sudo slurmd -G 2>&1` on the node, as root. If that prints nothing too, \
                         slurmd finds no GPU.";
            let Some(listing) = file.read(SlurmdListing::parse, again, &mut notes)? else {
                continue;
            };
            evidence
                .slurmd
                .extend(nodes.iter().map(|node| (node.clone(), listing.clone())));
        }
        for file @ NodeFile { nodes, .. } in &self.nvidia_smi {
            let again = "Run `nvidia-smi -L` on the node, as root and outside any job.";
            let Some(hardware) = file.read(Hardware::parse, again, &mut notes)? else {
                continue;
            };
            for node in nodes {
                let known = evidence.hardware.entry(node.clone()).or_default();
                known.absorb(hardware.clone());
            }
        }
        let unnamed = evidence
            .hardware
            .iter()
            .filter(|(_, it)| !it.names_its_slices());
        let nodes = hostlist::fold(unnamed.map(|(node, _)| node));
        if !nodes.is_empty() {
            notes.push(format!(
                "The types of the MIG slices on {nodes} were not checked, because only \
                 `nvidia-smi -L` names them."
            ));
        }
        Ok(Subject {
            files,
            evidence,
            notes,
        })
    }
}

/// Reads scontrol's text, or its `--json`.
fn shown_nodes(text: &str) -> Result<Vec<ShownNode>, String> {
    #[derive(Deserialize)]
    struct ScontrolJson {
        nodes: Vec<JsonNode>,
    }
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct JsonNode {
        name: String,
        gres: Option<String>,
        gres_used: String,
        tres_used: Option<String>,
        alloc_cpus: Option<u64>,
        state: Vec<String>,
        reason: String,
        version: String,
    }
    let json = host::input::decode(text.as_bytes());
    let json = json.trim_start();
    if !json.starts_with('{') {
        return ShownNode::parse_all(text).map_err(|error| error.to_string());
    }
    let answer: ScontrolJson = serde_json::from_str(json)
        .map_err(|error| format!("{error}; give the output of `scontrol show node --json`"))?;
    let nodes = answer.nodes.into_iter().map(|node| ShownNode {
        name: node.name,
        gres: node.gres,
        gres_used: node.gres_used,
        alloc_tres: node.tres_used.unwrap_or_default(),
        cpus_allocated: node.alloc_cpus,
        state: node.state.join("+"),
        reason: node.reason,
        version: node.version.parse().ok(),
        gpus_held_by_jobs: None,
    });
    Ok(nodes.collect())
}
