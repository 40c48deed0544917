//! Which GPU each of Slurm's indices means, for every way of configuring a node.

use std::path::Path;

use libpower::gpu::{DetectedGpu, DetectedSlice};
use libpower::units::{GpuIndex, MinorNumber};
use slurm::conf::document::{Document, Files};
use slurm::conf::syntax::SourceFile;
use slurm::device_order::{NodeGpuConfig, OrderError, Slurmd};
use slurm::version::SlurmVersion;

struct NoFiles;

impl Files for NoFiles {
    fn read(&self, _: &Path) -> Result<SourceFile, String> {
        Err("absent".to_owned())
    }

    fn list(&self, _: &Path) -> Vec<String> {
        Vec::new()
    }
}

#[derive(Default)]
struct Daemon {
    version: Option<SlurmVersion>,
    has_plugins: Option<bool>,
}

impl Slurmd for Daemon {
    fn version(&self) -> Option<SlurmVersion> {
        self.version
    }

    fn has_plugin(&self, _: &str) -> Option<bool> {
        self.has_plugins
    }
}

/// A node with this `Gres=`, or a dynamic one for an empty text.
fn node(gres: &str, gres_conf: &str) -> NodeGpuConfig {
    let load = |text: String| {
        let file = SourceFile {
            path: "conf".into(),
            text,
        };
        Document::load(file, Path::new(""), None, &NoFiles)
    };
    let slurm_conf = load(format!(
        "NodeName=DEFAULT Gres=\"{gres}\"\nNodeName=n[01-99]"
    ));
    let name = if gres.is_empty() { "cloud1" } else { "n07" };
    NodeGpuConfig::new(&slurm_conf, &load(gres_conf.to_owned()), name, || None)
}

/// Cards A to D in PCI order, with the minor numbers 2, 3, 0 and 1.
fn cards() -> Vec<DetectedGpu> {
    let card = |(index, uuid): (u32, &str)| DetectedGpu {
        index: GpuIndex(index),
        minor: Some(MinorNumber((index + 2) % 4)),
        uuid: uuid.to_owned(),
        name: "NVIDIA A100-SXM4-40GB".to_owned(),
        slices: Vec::new(),
    };
    (0..).zip(["A", "B", "C", "D"]).map(card).collect()
}

/// A and C have two slices each, which NVML lists against the order of their instance ids.
fn partitioned() -> Vec<DetectedGpu> {
    let mut cards = cards();
    for card in cards.iter_mut().step_by(2) {
        card.slices = Vec::from([2, 1].map(|gpu_instance| DetectedSlice {
            uuid: format!("{}{gpu_instance}", card.uuid),
            name: format!("{} MIG 3g.20gb", card.name),
            gpu_instance,
            compute_instance: 0,
        }));
    }
    cards
}

fn order(
    node: &NodeGpuConfig,
    gpus: &[DetectedGpu],
    slurmd: &Daemon,
) -> Result<String, OrderError> {
    let names = node
        .device_order(gpus, slurmd)?
        .into_iter()
        .map(|device| match device {
            Some(device) => device.slice_uuid.unwrap_or(device.gpu_uuid),
            None => "-".to_owned(),
        });
    Ok(names.collect::<Vec<_>>().join(" "))
}

#[test]
fn whole_gpus_are_numbered_as_slurmd_lists_them() {
    for (gres, gres_conf, expected) in [
        ("gpu:4", "Name=gpu File=/dev/nvidia[0-3]", "C D A B"),
        ("gpu:3", "Name=gpu File=/any/where/nvidia[3,0,2,1]", "B C A"),
        (
            "gpu:2",
            "Name=gpu File=/dev/dri/renderD128,/dev/nvidia1",
            "- D",
        ),
        (
            "gpu:b:1,gpu:A:1",
            "Name=gpu Type=a File=/dev/nvidia0\nName=gpu Type=b File=/dev/nvidia1",
            "D C",
        ),
        (
            "gpu:2",
            "NodeName=n07 Name=gpu File=/dev/nvidia0\nNodeName=n7 Name=gpu File=/dev/nvidia2\nName=gpu File=/dev/nvidia1",
            "D C",
        ),
        ("gpu:a100:4,shard:8", "AutoDetect=nvml", "A B C D"),
        ("gpu:3", "AutoDetect=nvml", "A C D"),
        (
            "gpu:2",
            "AutoDetect=nvml\nName=gpu File=/dev/nvidia[1-2]",
            "A D",
        ),
        (
            "gpu:v100:4",
            "AutoDetect=nvml\nName=gpu Type=v100 File=/dev/nvidia[0-3]",
            "C D A B",
        ),
        (
            "gpu:4",
            "AutoDetect=nvml\nNodeName=n07 AutoDetect=nvidia",
            "C D A B",
        ),
        ("gpu:2", "AutoDetect=rsmi", "- -"),
        ("", "Name=gpu File=/dev/nvidia[3,1]", "B D"),
    ] {
        let slurmd = Daemon {
            has_plugins: Some(true),
            version: None,
        };
        let found = order(&node(gres, gres_conf), &cards(), &slurmd);
        assert_eq!(found.as_deref(), Ok(expected), "{gres} with {gres_conf}");
    }
}

#[test]
fn a_slurmd_without_nvml_keeps_the_order_of_the_files() {
    let node = node("gpu:4", "AutoDetect=nvml\nName=gpu File=/dev/nvidia[0-3]");
    for (has_plugins, expected) in [(true, "A B C D"), (false, "C D A B")] {
        let slurmd = Daemon {
            has_plugins: Some(has_plugins),
            version: None,
        };
        assert_eq!(order(&node, &cards(), &slurmd).as_deref(), Ok(expected));
    }
}

#[test]
fn an_unknown_plugin_matters_only_where_the_orders_differ() {
    let on = |gres, gres_conf| order(&node(gres, gres_conf), &cards(), &Daemon::default());
    let unknown = Err(OrderError::UnknownPlugin("gpu_nvml"));
    assert_eq!(
        on("gpu:4", "AutoDetect=nvml\nName=gpu File=/dev/nvidia[0-3]"),
        unknown
    );
    assert_eq!(on("gpu:4", "AutoDetect=full"), unknown);
    assert_eq!(
        on("gpu:2", "AutoDetect=nvml\nName=gpu File=/dev/nvidia[2-3]").as_deref(),
        Ok("A B")
    );
}

#[test]
fn a_linked_file_keeps_its_place_and_leads_to_its_target() {
    let driver_name = |path: &str| match path {
        "/dev/card0" => Some("nvidia3".to_owned()),
        "/gpus/nvidia0" => Some("nvidia2".to_owned()),
        _ => None,
    };
    let files = "Name=gpu File=/gpus/nvidia0,/dev/nvidia1,/dev/card0";
    let slurmd = Daemon {
        has_plugins: Some(true),
        version: None,
    };
    for (autodetect, expected) in [("off", "A D B"), ("nvml", "D B A")] {
        let node = node("gpu:3", &format!("AutoDetect={autodetect}\n{files}"))
            .with_device_files(driver_name);
        assert_eq!(order(&node, &cards(), &slurmd).as_deref(), Ok(expected));
        assert_eq!(node.gpu_count(), Some(3));
    }
}

#[test]
fn physical_gpus_are_counted_once_each() {
    let slices = "Name=gpu MultipleFiles=/dev/nvidia0,/dev/nvidia-caps/nvidia-cap[12-13]\n\
                  Name=gpu File=/dev/nvidia-caps/nvidia-cap21\n\
                  Name=gpu File=/dev/nvidia1";
    for (gres, gres_conf, expected) in [
        ("gpu:3,shard:30", "Name=gpu File=/dev/nvidia[0-3]", Some(3)),
        ("gpu:h100:8", "AutoDetect=nvml", Some(8)),
        ("gpu:3", slices, Some(2)),
        (
            "gpu:a100:2,gpu:a100_3g.20gb:2,gpu:1g.5gb:2",
            "AutoDetect=nvml",
            Some(4),
        ),
        ("gpu:1c.3g.20gb:6", "AutoDetect=nvml", Some(1)),
        (
            "gpu:2",
            "Name=gpu File=/dev/dri/renderD128,/dev/nvidia1",
            Some(1),
        ),
        ("gpu:2", "AutoDetect=rsmi", Some(0)),
        ("nic:1", "Name=gpu File=/dev/nvidia0", Some(0)),
        ("", "Name=gpu File=/dev/nvidia[0-1]", Some(2)),
        ("", "AutoDetect=nvml", None),
    ] {
        assert_eq!(
            node(gres, gres_conf).gpu_count(),
            expected,
            "{gres} with {gres_conf}"
        );
    }
}

#[test]
fn the_order_of_slices_follows_the_release() {
    let node = node("gpu:a100:2,gpu:3g.20gb:4", "AutoDetect=nvml");
    let on = |version| {
        order(
            &node,
            &partitioned(),
            &Daemon {
                version,
                has_plugins: None,
            },
        )
    };
    assert_eq!(
        on(Some(SlurmVersion::new(23, 2, 7))).as_deref(),
        Ok("B D C1 C2 A1 A2")
    );
    assert_eq!(
        on(Some(SlurmVersion::new(23, 2, 6))).as_deref(),
        Ok("C2 A2 C1 A1 B D")
    );
    assert_eq!(on(None), Err(OrderError::UnknownRelease));
}

#[test]
fn slices_listed_by_hand_are_found_by_their_cap_files() {
    let gres_conf = "Name=gpu MultipleFiles=/dev/nvidia2,/dev/nvidia-caps/nvidia-cap[291-292]\n\
                     Name=gpu MultipleFiles=/dev/nvidia0,/dev/nvidia-caps/nvidia-cap12,/dev/nvidia-caps/nvidia-cap13\n\
                     Name=gpu MultipleFiles=/dev/nvidia1,/dev/dri/card1";
    let found = order(
        &node("gpu:3", gres_conf),
        &partitioned(),
        &Daemon::default(),
    );
    assert_eq!(found.as_deref(), Ok("A2 C1 D"));
}

#[test]
fn an_uncertain_order_is_refused() {
    let refusal = |gres, gres_conf, gpus: &[DetectedGpu]| {
        order(&node(gres, gres_conf), gpus, &Daemon::default()).unwrap_err()
    };
    let shortfall = OrderError::Shortfall {
        configured: 4,
        found: 3,
    };
    assert_eq!(
        refusal("gpu:4", "AutoDetect=nvml", &cards()[..3]),
        shortfall
    );
    assert_eq!(
        refusal("gpu:2", "AutoDetect=nvml", &cards()[1..]),
        OrderError::GpuGone
    );
    assert_eq!(
        refusal("", "AutoDetect=nvml", &cards()),
        OrderError::UnknownGres
    );
    let two_types = "Name=gpu Type=a File=/dev/nvidia0\nName=gpu Type=b File=/dev/nvidia1";
    assert_eq!(refusal("", two_types, &cards()), OrderError::UnknownGres);
}

#[test]
fn shards_and_mps_share_gpus() {
    assert!(node("gpu:1,shard:4", "").shares_gpus);
    assert!(node("gpu:1,mps:100", "").shares_gpus);
    assert!(!node("gpu:1,shard:0", "").shares_gpus);
}

#[test]
fn a_lost_gpu_keeps_its_place_where_that_is_certain() {
    let mut gpus = cards();
    gpus[1].minor = None;
    let on = |gres, gres_conf| order(&node(gres, gres_conf), &gpus, &Daemon::default());
    assert_eq!(
        on("gpu:4", "Name=gpu File=/dev/nvidia[0-3]").as_deref(),
        Ok("C D A -")
    );
    assert_eq!(on("gpu:4", "AutoDetect=nvml").as_deref(), Ok("A - C D"));
    assert_eq!(
        on("gpu:3", "AutoDetect=nvml"),
        Err(OrderError::NoMinor("B".to_owned()))
    );
}
