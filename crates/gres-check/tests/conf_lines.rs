//! The lines for repartitioned nodes, judged by `gres check`.

use std::path::Path;

use gres_check::evidence::{Evidence, Hardware};
use gres_check::rules::{Input, check};
use libpower::gpu::{DetectedGpu, DetectedSlice};
use libpower::protocol::mig::ConfLines;
use libpower::units::{GpuIndex, MinorNumber};
use slurm::conf::document::{Document, Files};
use slurm::conf::new_lines::conf_lines;
use slurm::conf::syntax::SourceFile;

const MODEL: &str = "NVIDIA H100 80GB HBM3";
const SETTINGS: &str = "SelectType=select/cons_tres\nGresTypes=gpu,nic,shard";

struct NoIncludes;

impl Files for NoIncludes {
    fn read(&self, _: &Path) -> Result<SourceFile, String> {
        Err("no such file".to_owned())
    }

    fn identity(&self, path: &Path) -> std::path::PathBuf {
        path.to_owned()
    }

    fn list(&self, _: &Path) -> Vec<String> {
        Vec::new()
    }
}

fn document(name: &str, text: &str) -> Document {
    let file = SourceFile {
        path: name.into(),
        text: format!("{text}\n"),
    };
    Document::load(file, Path::new(""), None, &NoIncludes)
}

fn gpus(partitions: u32) -> Vec<DetectedGpu> {
    let gpu = |index| DetectedGpu {
        index: GpuIndex(index),
        minor: Some(MinorNumber(index)),
        uuid: format!("GPU-{index}"),
        name: MODEL.to_owned(),
        slices: Vec::from_iter((1..=partitions).map(|gpu_instance| DetectedSlice {
            uuid: format!("MIG-{index}-{gpu_instance}"),
            name: format!("{MODEL} MIG 3g.40gb"),
            gpu_instance,
            compute_instance: 0,
        })),
    };
    (0..2).map(gpu).collect()
}

/// Changes n2 of n[1-3], puts the lines in place, and has the result checked against the hardware.
fn change_n2(nodes: &str, gres_conf: &str, partitions: u32) -> ConfLines {
    let slurm_conf = format!("{SETTINGS}\n{nodes}");
    let old = [
        document("slurm.conf", &slurm_conf),
        document("gres.conf", gres_conf),
    ];
    let lines = conf_lines(&old[0], &old[1], &[("n2".to_owned(), gpus(partitions))]);
    let edited = |name: &str, text: &str, new: &[String]| {
        let numbered = text.lines().zip(1..);
        let kept =
            numbered.filter(|(_, number)| !lines.replaces.contains(&format!("{name}:{number}")));
        let all = kept
            .map(|(line, _)| line)
            .chain(new.iter().map(String::as_str));
        document(name, &Vec::from_iter(all).join("\n"))
    };
    let mut evidence = Evidence::default();
    for (node, partitions) in [("n1", 0), ("n2", partitions), ("n3", 0)] {
        let hardware = Hardware {
            gpus: gpus(partitions),
            ..Hardware::default()
        };
        evidence.hardware.insert(node.to_owned(), hardware);
    }
    let report = check(&Input {
        slurm_conf: &edited("slurm.conf", &slurm_conf, &lines.slurm_conf),
        gres_conf: &edited("gres.conf", gres_conf, &lines.gres_conf),
        gres_conf_path: Path::new("gres.conf"),
        evidence: &evidence,
        version: None,
        nodes: None,
    });
    assert!(
        report.findings.is_empty(),
        "{lines:#?}\n{:#?}",
        report.findings
    );
    assert_eq!(report.nodes_checked, 3);
    lines
}

#[test]
fn a_shared_line_is_split_with_its_lists_and_other_resources() {
    let lines = change_n2(
        "NodeName=n[1-3] NodeAddr=10.0.0.[11-13] Port=[7001-7003] CPUs=8 Gres=gpu:h100:2,nic:1",
        "Name=gpu Type=h100 File=/dev/nvidia[0-1] Cores=0-7\nName=nic Count=1",
        2,
    );
    assert_eq!(
        lines.slurm_conf,
        [
            "NodeName=n[1,3] NodeAddr=10.0.0.[11,13] Port=[7001,7003] CPUs=8 Gres=gpu:h100:2,nic:1",
            "NodeName=n2 NodeAddr=10.0.0.12 Port=7002 CPUs=8 Gres=gpu:3g.40gb:4,nic:1",
        ]
    );
    assert_eq!(
        lines.gres_conf[..2],
        [
            "NodeName=n[1,3] Name=gpu Type=h100 File=/dev/nvidia[0-1] Cores=0-7",
            "NodeName=n2 Name=gpu Type=3g.40gb MultipleFiles=/dev/nvidia0,/dev/nvidia-caps/nvidia-cap12,/dev/nvidia-caps/nvidia-cap13 Cores=0-7",
        ]
    );
}

#[test]
fn the_lines_pass_whichever_way_the_site_declares_its_gpus() {
    let node_lines = [
        "NodeName=n[1-3] CPUs=8 Gres=gpu:h100:2",
        "NodeName=DEFAULT CPUs=8 Gres=gpu:h100:2\nNodeName=n1\nNodeName=n[2-3]",
        "NodeName=n[1,3] CPUs=8 Gres=gpu:h100:2\nNodeName=n2 CPUs=8 Gres=gpu:h100:2,shard:8",
    ];
    let gres_confs = [
        "AutoDetect=nvml",
        "AutoDetect=nvidia",
        "NodeName=n[1-3] AutoDetect=nvml",
        "AutoDetect=nvml\nName=gpu Type=h100 File=/dev/nvidia[0-1]",
        "AutoDetect=nvml\nNodeName=n[2-3] AutoDetect=off Name=gpu Type=h100 File=/dev/nvidia[0-1]",
        "NodeName=n[1-2] Name=gpu Type=h100 File=/dev/nvidia[0-1]\nNodeName=n3 Name=gpu Type=h100 File=/dev/nvidia[0-1]",
    ];
    for nodes in node_lines {
        for gres_conf in gres_confs {
            for partitions in [0, 2] {
                change_n2(nodes, gres_conf, partitions);
            }
        }
    }
}

#[test]
fn a_node_that_slurm_conf_lacks_gets_a_line_and_a_note() {
    let lines = conf_lines(
        &Document::default(),
        &Document::default(),
        &[("d1".to_owned(), gpus(0))],
    );
    assert_eq!(lines.slurm_conf, ["NodeName=d1 Gres=gpu:h100:2"]);
    assert_eq!(
        lines.gres_conf,
        ["NodeName=d1 Name=gpu Type=h100 File=/dev/nvidia[0-1]"]
    );
    assert_eq!(lines.notes.len(), 1);
}
