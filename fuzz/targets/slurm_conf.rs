//! slurm.conf, gres.conf, an included file and node g1's evidence, through `gres check` and Prolog's mapping.

#![no_main]

use std::path::Path;

use gpupower_fuzz::{has_long_hostlist, parts, sound};
use gres_check::evidence::{Evidence, Hardware, SlurmdListing};
use gres_check::patch;
use gres_check::rules::{Input, check};
use libpower::gpu::DetectedGpu;
use libpower::units::{GpuIndex, MinorNumber};
use slurm::conf::document::{Document, Files};
use slurm::conf::new_lines::conf_lines;
use slurm::conf::syntax::SourceFile;
use slurm::device_order::{NodeGpuConfig, Slurmd};
use slurm::shown_node::ShownNode;
use slurm::version::SlurmVersion;

/// The one file that can be included. Nothing is read from the disk.
struct Included<'a>(&'a str);

fn file(path: impl AsRef<Path>, text: &str) -> SourceFile {
    SourceFile {
        path: path.as_ref().to_owned(),
        text: text.to_owned(),
    }
}

impl Files for Included<'_> {
    fn read(&self, path: &Path) -> Result<SourceFile, String> {
        let found = path
            .ends_with("more.conf")
            .then(|| file("more.conf", self.0));
        found.ok_or_else(|| "no such file".to_owned())
    }

    fn list(&self, _: &Path) -> Vec<String> {
        vec!["more.conf".to_owned()]
    }
}

struct Unknown;

impl Slurmd for Unknown {
    fn version(&self) -> Option<SlurmVersion> {
        None
    }

    fn has_plugin(&self, _: &str) -> Option<bool> {
        None
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    if has_long_hostlist(text) {
        return;
    }
    let [
        slurm_conf,
        gres_conf,
        included,
        scontrol,
        slurmd,
        nvidia_smi,
        fake_gpus,
    ] = parts(text);
    let load =
        |name, text| Document::load(file(name, text), Path::new(""), None, &Included(included));
    let (slurm_conf, gres_conf) = (
        &load("slurm.conf", slurm_conf),
        &load("gres.conf", gres_conf),
    );

    let shown = ShownNode::parse_all(scontrol)
        .unwrap_or_default()
        .into_iter();
    let node = || Some("g1".to_owned());
    let evidence = &Evidence {
        shown: shown.map(|node| (node.name.clone(), node)).collect(),
        slurmd: node()
            .zip(SlurmdListing::parse(slurmd).ok())
            .into_iter()
            .collect(),
        hardware: node()
            .zip(Hardware::parse(nvidia_smi).ok())
            .into_iter()
            .collect(),
    };
    let gres_conf_path = Path::new("gres.conf");
    let report = check(&Input {
        slurm_conf,
        gres_conf,
        gres_conf_path,
        evidence,
        version: None,
        nodes: None,
    });
    assert!(
        report
            .findings
            .iter()
            .all(|it| !it.message.is_empty() && !it.fix.is_empty())
    );
    for file in patch::by_file(&report.findings) {
        file.hunks();
    }

    let gpus = [0, 1].map(|index| DetectedGpu {
        index: GpuIndex(index),
        minor: Some(MinorNumber(1 - index)),
        uuid: format!("GPU-{index}"),
        name: "NVIDIA H100 80GB HBM3".to_owned(),
        slices: Vec::new(),
    });
    conf_lines(slurm_conf, gres_conf, &[("g1".to_owned(), gpus.to_vec())]);
    let mut config = NodeGpuConfig::new(slurm_conf, gres_conf, "g1", || None);
    if !fake_gpus.is_empty() {
        config = config.with_fake_gpus(fake_gpus);
    }
    config.gpu_count();
    sound(config.device_order(&gpus, &Unknown));
});
