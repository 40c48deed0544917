//! The limits of docs/limits.md, and the ways of saving or spelling a file that must not matter.

use std::fs::File;
use std::path::Path;
use std::process::{Command, Stdio};

use host::config::Config;

const CONFIG: &str = r#"[server]
silent_after = "1m30s"
[policy]
idle_limit = "250W"
[bundles.Night]
target = "0.6kW"
floor = "40%"
"#;
const TOPOLOGY: &str = r#"[[domain]]
name = "rack"
limit = "7kW"
efficiency = "95%"
[[nodes]]
names = "n[1-2]"
parents = ["rack"]
base_load = "500W"
"#;
const DPS_TOPOLOGY: &str = r#"{"Entities": [
  {"Name": "rack", "Type": "PowerDomain", "OperatingLimit": {"PowerValue": {"Value": 7, "Type": "kW"}}},
  {"Name": "n1", "Type": "ComputerSystem", "Model": "Box"}],
 "Topology": {"Entities": [{"Name": "rack", "Children": ["n1"]}]}}
"#;
const DEVICES: &str = "- type: ComputerSystem\n  model: Box\n  spec:\n    maxLoadWatts: 3kW\n";
const TRACE: &str = "submission_time,duration,num_gpu\n0,600,2\n60,900,4\n";

/// The exit status, and all that is printed. Standard input has no end.
fn gpupower(folder: &Path, arguments: &str) -> (i32, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_gpupower"))
        .args(arguments.split(' '))
        .current_dir(folder)
        .stdin(Stdio::from(File::open("/dev/zero").expect("Linux")))
        .output()
        .expect("a built gpupower");
    let text = String::from_utf8([output.stdout, output.stderr].concat()).expect("UTF-8");
    (output.status.code().expect("no signal"), text)
}

fn with_files(arguments: &str, files: &[(&str, &str)]) -> (i32, String) {
    let folder = tempfile::tempdir().expect("a temporary folder");
    for (name, text) in files {
        std::fs::write(folder.path().join(name), text).expect("a writable folder");
    }
    gpupower(folder.path(), arguments)
}

/// Each unit that follows a number, or stands alone in quotes, written another way.
fn with_units(text: &str, change: fn(&str) -> String) -> String {
    let mut changed = text.replace("\"kW\"", &format!("\"{}\"", change("kW").trim()));
    for digit in '0'..='9' {
        for (unit, after) in [("kW", ""), ("W", ""), ("%", ""), ("s", "\""), ("m", "3")] {
            let written = |unit: &str| format!("{digit}{unit}{after}");
            changed = changed.replace(&written(unit), &written(&change(unit)));
        }
    }
    changed
}

const RESPELLINGS: [fn(&str) -> String; 7] = [
    |text| format!("\u{feff}{text}"),
    |text| text.replace('\n', "\r\n"),
    |text| text.trim_end().to_owned(),
    |text| with_units(text, str::to_uppercase),
    |text| with_units(text, str::to_lowercase),
    |text| with_units(text, |unit| format!(" {unit}")),
    |text| {
        format!(
            "\u{feff}{}",
            with_units(text, |unit| format!("\u{a0}{}", unit.to_uppercase())).replace('\n', "\r\n")
        )
    },
];

#[test]
fn a_config_reads_the_same_however_it_is_saved() {
    let read = |text: &str| format!("{:?}", Config::parse(text, Path::new("a.toml")).unwrap());
    for respell in RESPELLINGS {
        assert_ne!(respell(CONFIG), CONFIG);
        assert_eq!(read(&respell(CONFIG)), read(CONFIG));
    }
}

#[test]
fn topologies_and_traces_read_the_same_however_they_are_saved() {
    let files = [
        ("a.toml", TOPOLOGY),
        ("b.json", DPS_TOPOLOGY),
        ("devices.yaml", DEVICES),
        ("trace.csv", TRACE),
    ];
    for (command, sign) in [
        ("topology show a.toml --json", "7000"),
        ("topology show b.json --json", "7000"),
        (
            "simulate --trace trace.csv --gpus 4 --topology a.toml",
            "2 jobs",
        ),
    ] {
        let plain = with_files(command, &files);
        assert!(plain.0 == 0 && plain.1.contains(sign), "{plain:?}");
        for respell in RESPELLINGS {
            let texts = files.map(|(name, text)| (name, respell(text)));
            let files = texts.each_ref().map(|(name, text)| (*name, text.as_str()));
            assert_eq!(with_files(command, &files), plain, "{files:?}");
        }
    }
}

#[test]
fn a_file_over_its_limit_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let sparse = File::create(folder.path().join("huge")).unwrap();
    sparse.set_len(2 << 30).unwrap();
    let manual = include_str!("../../docs/limits.md");
    for (command, limit) in [
        ("status --config huge", "1 MiB"),
        ("status --config /dev/stdin", "1 MiB"),
        ("topology validate huge", "64 MiB"),
        ("gres check --slurm-conf huge", "64 MiB"),
        ("fit huge", "512 MiB"),
        ("simulate --trace huge --gpus 8 --budget 70%", "1024 MiB"),
    ] {
        let (status, message) = gpupower(folder.path(), command);
        assert_eq!(status, 2, "{command}: {message}");
        assert!(
            message.contains(&format!("it is larger than {limit}")),
            "{message}"
        );
        assert!(manual.contains(&format!("| {limit}")), "{limit}");
    }
}

#[test]
fn deep_nesting_is_refused_and_overflows_no_stack() {
    let deep = |open: &str, close: &str| open.repeat(100_000) + &close.repeat(100_000);
    let toml = [
        format!("a = {}", deep("[", "]")),
        format!("a = {}", deep("{a=", "}")),
        format!("{}a = 1", deep("a.", "")),
        format!("[{}a]", deep("a.", "")),
    ];
    let json = format!("{{\"nodes\": [{}], \"Entities\": {0}}}", deep("[", "]"));
    let mut cases = vec![
        ("topology validate file", json.clone()),
        ("fit file", json.clone()),
        ("simulate --trace file --gpus 8 --budget 70%", json.clone()),
        ("gres check --scontrol-nodes file", json),
        ("topology validate b.json --devices file", deep("- ", "")),
        ("topology validate b.json --devices file", deep("? ", "")),
        ("topology validate b.json --devices file", deep("[", "]")),
    ];
    for command in ["status --config file", "topology validate file"] {
        cases.extend(toml.iter().map(|text| (command, text.clone())));
    }
    for (command, text) in cases {
        let (status, message) = with_files(command, &[("file", &text), ("b.json", DPS_TOPOLOGY)]);
        let is_clear = message.contains("file") && message.len() < 1000;
        assert!(
            [1, 2].contains(&status) && is_clear,
            "{command}: {message:.1000}"
        );
    }
}

#[test]
fn a_small_topology_cannot_stand_for_a_vast_one() {
    let entry = |names: &str, parents: &str| {
        format!("[[nodes]]\nnames = \"{names}\"\nparents = [{parents}]\n")
    };
    for (nodes, refusal) in [
        (
            entry("r[1-999]n[1-999]", "'rack'").repeat(500),
            ":10: names: these bring the topology over its limit of 250000 nodes",
        ),
        (
            entry("m[1-60000]", &"'rack',".repeat(40)),
            "limit of 2000000 links",
        ),
        (
            entry("m[1-60000]", &format!("'{}'", "p".repeat(257))),
            "is longer than 256 bytes",
        ),
    ] {
        let (status, message) = with_files(
            "topology validate a.toml",
            &[("a.toml", &format!("{TOPOLOGY}{nodes}"))],
        );
        assert!(
            status == 1 && message.contains(refusal) && message.len() < 2000,
            "{message:.2000}"
        );
    }
}

#[test]
fn a_file_of_many_faults_gives_the_first_hundred_and_a_count() {
    for (name, text) in [
        (
            "a.json",
            format!(
                "{{\"Topology\": {{}}, \"Entities\": [{}1]}}",
                "1,\n".repeat(4999)
            ),
        ),
        ("a.toml", format!("domain = [{}]", "{},\n".repeat(5000))),
    ] {
        let (status, message) = with_files(&format!("topology validate {name}"), &[(name, &text)]);
        assert_eq!((status, message.lines().count()), (1, 101));
        assert!(
            message.contains(&format!("{name}:101: and 4900 more")),
            "{message}"
        );
    }
}

#[test]
fn dps_s_entities_and_topology_may_be_two_files() {
    let (entities, topology) = DPS_TOPOLOGY
        .split_once(",\n\"Topology\"")
        .unwrap_or_else(|| DPS_TOPOLOGY.split_once(",\n \"Topology\"").unwrap());
    let (entities, topology) = (format!("{entities}}}"), format!("{{\"Topology\"{topology}"));
    let whole = with_files("topology show a.json", &[("a.json", DPS_TOPOLOGY)]);
    for (arguments, first, second) in [
        ("topology.json", "entities.json", "topology.json"),
        (
            "lab-entities.json",
            "lab-entities.json",
            "lab-topology.json",
        ),
        ("b.json a.json", "a.json", "b.json"),
    ] {
        let files = [(first, entities.as_str()), (second, &topology)];
        assert_eq!(
            with_files(&format!("topology show {arguments}"), &files),
            whole
        );
    }
    let with_empty_halves = [
        (
            "entities.json",
            &*entities.replacen('{', "{\"Topology\": {},", 1),
        ),
        (
            "topology.json",
            &topology.replacen('{', "{\"Entities\": [],", 1),
        ),
    ];
    for (name, _) in with_empty_halves {
        assert_eq!(
            with_files(&format!("topology show {name}"), &with_empty_halves),
            whole
        );
    }
    let files = [
        ("entities.json", &*entities.replace("7,", "-7,")),
        ("topology.json", &topology),
    ];
    assert!(
        with_files("topology validate topology.json", &files)
            .1
            .starts_with("entities.json:2: ")
    );
}
