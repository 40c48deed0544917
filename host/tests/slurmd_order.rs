//! Compares the order of devices with the installed `slurmd -G`, on seeded random configurations.
//! Slurm's own `fake_gpus.conf` stands in for NVML.

use std::error::Error;
use std::fs;
use std::path::Path;
use std::process::Command;

use gpupower_host::slurm_files::NodeGres;
use libpower::gres::{DetectedGpu, OrderError};
use libpower::hostlist;
use libpower::units::{GpuIndex, MinorNumber};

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
