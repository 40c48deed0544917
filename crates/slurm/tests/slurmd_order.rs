//! Compares the order of devices with the installed `slurmd -G`, on seeded random configurations.
//! Slurm's own `fake_gpus.conf` stands in for NVML. Also counts what scontrol is asked.

use std::error::Error;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use host::config::SlurmConfig;
use libpower::gpu::{DetectedGpu, DetectedSlice};
use libpower::hostlist;
use libpower::units::{GpuIndex, MinorNumber};
use slurm::commands::Slurm;
use slurm::device_order::OrderError;
use slurm::node_gres::NodeGres;

const GPUS: usize = 6;

struct Dice(u64);

impl Dice {
    fn roll(&mut self, sides: usize) -> usize {
        self.0 = self
            .0
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        (self.0 >> 33) as usize % sides
    }

    fn shuffled(&mut self) -> Vec<usize> {
        let mut numbers: Vec<usize> = (0..GPUS).collect();
        numbers.sort_by_cached_key(|_| self.roll(1000));
        numbers
    }
}

/// Writes one node's files, and returns its GPUs. Each GPU's UUID is its device file.
fn write_node(folder: &Path, dice: &mut Dice) -> Result<Vec<DetectedGpu>, Box<dyn Error>> {
    let file = |minor: usize| format!("{}/nvidia{minor}", folder.display());
    let (mut gpus, mut fakes) = (Vec::new(), String::new());
    for (index, minor) in dice.shuffled().into_iter().enumerate() {
        std::os::unix::fs::symlink("/dev/null", file(minor))?;
        let name = ["nvidia_l4", "nvidia_l40s"][dice.roll(2)];
        let links: Vec<_> = (0..GPUS)
            .map(|to| if to == index { "-1" } else { "0" })
            .collect();
        fakes += &format!("{name}|1|(null)|{}|{}\n", links.join(","), file(minor));
        gpus.push(DetectedGpu {
            index: GpuIndex(index as u32),
            minor: Some(MinorNumber(minor as u32)),
            uuid: file(minor),
            name: name.to_owned(),
            slices: Vec::new(),
        });
    }
    let detects = dice.roll(3) > 0;
    if detects {
        fs::write(folder.join("fake_gpus.conf"), fakes)?;
    }
    let mut gres_conf = String::new();
    if !detects || dice.roll(2) == 0 {
        for minors in dice.shuffled().chunks(1 + dice.roll(2)) {
            let nodes = ["", "NodeName=n[1-2] ", "NodeName=n1 ", "NodeName=n2 "][dice.roll(4)];
            let kind = ["l4", "l40s"][dice.roll(2)];
            let files = hostlist::compress(minors.iter().map(|minor| file(*minor)));
            gres_conf += &format!("{nodes}Name=gpu Type={kind} File={files}\n");
        }
    }
    fs::write(folder.join("gres.conf"), gres_conf)?;
    let gres = match dice.roll(3) {
        0 => format!("gpu:{}", 1 + dice.roll(GPUS)),
        1 => format!("gpu:l4:{},gpu:l40s:{}", 1 + dice.roll(2), 1 + dice.roll(2)),
        _ => format!("gpu:l40s:{},gpu:l4:{}", 1 + dice.roll(2), 1 + dice.roll(2)),
    };
    let slurm_conf = format!(
        "ClusterName=c\nSlurmctldHost=localhost\nSelectType=select/cons_tres\nGresTypes=gpu\n\
         ProctrackType=proctrack/linuxproc\nNodeName=n1 CPUs=1 Gres={gres}\n"
    );
    fs::write(folder.join("slurm.conf"), slurm_conf)?;
    Ok(gpus)
}

fn slurmds_files(slurm_conf: &Path) -> Result<Vec<String>, Box<dyn Error>> {
    let path = format!("{}:/usr/sbin", std::env::var("PATH")?);
    let mut slurmd = Command::new("slurmd");
    slurmd.env("PATH", path).env("SLURM_CONF", slurm_conf);
    let output = slurmd.args(["-G", "-N", "n1"]).output()?;
    let text = String::from_utf8([output.stdout, output.stderr].concat())?;
    assert!(
        output.status.success() || text.contains("duplicate device file"),
        "{text}"
    );
    let words = text
        .lines()
        .filter(|line| line.contains("Gres Name=gpu"))
        .flat_map(|line| line.split(' '));
    let files: Vec<_> = words
        .filter_map(|word| word.strip_prefix("File="))
        .collect();
    Ok(hostlist::expand(&files.join(","))?)
}

#[test]
fn the_order_is_slurmds() {
    let mut dice = Dice(1);
    let mut compared = 0;
    for _ in 0..120 {
        let folder = tempfile::tempdir().unwrap();
        let gpus = write_node(folder.path(), &mut dice).unwrap();
        let slurm_conf = folder.path().join("slurm.conf");
        let expected = slurmds_files(&slurm_conf).unwrap();
        let shown = ["slurm.conf", "gres.conf", "fake_gpus.conf"]
            .map(|name| fs::read_to_string(folder.path().join(name)).unwrap_or_default())
            .concat();
        match NodeGres::load(&slurm_conf, "n1")
            .unwrap()
            .device_order(&gpus)
        {
            Ok(order) => {
                let files: Vec<_> = order
                    .into_iter()
                    .map(|device| device.unwrap().gpu_uuid)
                    .collect();
                assert_eq!(files, expected, "{shown}");
                compared += 1;
            }
            Err(OrderError::Shortfall { found, .. }) => {
                assert_eq!(found, expected.len(), "{shown}")
            }
            Err(OrderError::RepeatedFile(_)) => assert!(expected.is_empty(), "{shown}"),
            Err(other) => panic!("{other}\n{shown}"),
        }
    }
    assert!(compared > 60, "{compared}");
}

/// Two cards with two MIG slices each, whose order changed in Slurm 23.02.7.
fn partitioned_gpus() -> [DetectedGpu; 2] {
    [0, 1].map(|index| DetectedGpu {
        index: GpuIndex(index),
        minor: Some(MinorNumber(index)),
        uuid: index.to_string(),
        name: "A100".to_owned(),
        slices: Vec::from([1, 2].map(|gpu_instance| DetectedSlice {
            uuid: format!("{index}.{gpu_instance}"),
            name: "A100 MIG 3g.20gb".to_owned(),
            gpu_instance,
            compute_instance: 0,
        })),
    })
}

#[test]
fn scontrol_is_asked_only_when_the_order_depends_on_it_and_then_once() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    let scontrol = "#!/bin/sh\ncd \"${0%/*}\"; echo \"$*\" >> asked\n\
                    printf 'NodeName=unseen Version=22.05.8\\nPluginDir = %s\\n' \"$PWD\"";
    fs::write(path("script"), scontrol).unwrap();
    // A program that this process wrote could still be open in another test's child.
    let mut install = Command::new("install");
    assert!(
        install
            .args([path("script"), path("scontrol")])
            .status()
            .unwrap()
            .success()
    );
    for name in ["asked", "gpu_generic.so", "gpu_nvml.so"] {
        fs::write(path(name), "").unwrap();
    }
    fs::write(path("slurm.conf"), "NodeName=unseen Gres=gpu:4").unwrap();
    let config = SlurmConfig {
        conf: None,
        bin_dir: Some(folder.path().to_owned()),
    };
    let slurm = Slurm::new(&config, Duration::from_secs(60));
    let order = |gres_conf| {
        fs::write(path("gres.conf"), gres_conf).unwrap();
        let gres = NodeGres::load(&path("slurm.conf"), "unseen")
            .unwrap()
            .asking(&slurm);
        let order = gres.device_order(&partitioned_gpus()).unwrap();
        String::from_iter(order.into_iter().flatten().map(|device| device.gpu_uuid))
    };
    let asked = || fs::read_to_string(path("asked")).unwrap();

    assert_eq!(order("Name=gpu File=/dev/nvidia[1,0]"), "10");
    assert_eq!(asked(), "");
    let slices = "AutoDetect=nvml\n\
        Name=gpu MultipleFiles=/dev/nvidia0,/dev/nvidia-caps/nvidia-cap12,/dev/nvidia-caps/nvidia-cap13\n\
        Name=gpu MultipleFiles=/dev/nvidia0,/dev/nvidia-caps/nvidia-cap21,/dev/nvidia-caps/nvidia-cap22\n\
        Name=gpu MultipleFiles=/dev/nvidia1,/dev/nvidia-caps/nvidia-cap147,/dev/nvidia-caps/nvidia-cap148\n\
        Name=gpu MultipleFiles=/dev/nvidia1,/dev/nvidia-caps/nvidia-cap156,/dev/nvidia-caps/nvidia-cap157";
    assert_eq!([order(slices), order(slices)], ["0101", "0101"]);
    assert_eq!(asked(), "--all show node unseen\nshow config\n");
}
