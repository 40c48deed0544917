//! Topology files as admins and DPS write them.

use gpupower_host::topology::{self, GpuSpec, TopologyError, TopologyFile};
use serde_json::{Value, json};

/// Reads the first file, with the others beside it.
fn read(files: &[(&str, &str)]) -> Result<TopologyFile, TopologyError> {
    let folder = tempfile::tempdir().expect("a temporary folder");
    for (name, text) in files {
        std::fs::write(folder.path().join(name), text).expect("a writable folder");
    }
    topology::read(&folder.path().join(files[0].0), Default::default())
}

#[track_caller]
fn assert_faults(files: &[(&str, &str)], expected: &[(usize, &str)]) {
    let Err(TopologyError::Faults(faults)) = read(files) else {
        panic!("no faults were found");
    };
    assert_eq!(faults.len(), expected.len(), "{faults:#?}");
    for (fault, (line, words)) in faults.iter().zip(expected) {
        assert!(
            fault.line == *line && fault.message.contains(words),
            "{fault} is not {line}: {words}"
        );
    }
}

const RACK: &str = r#"[[domain]]
name = "rack1"
limit = "7kW"
efficiency = 0.95
[[nodes]]
names = "n[1-2]"
parents = ["rack1"]
base_load = "500W"
max_load = "6kW"
"#;

#[test]
fn toml_reads_the_same_however_it_is_typed() {
    let plain = read(&[("t.toml", RACK)]).unwrap().topology;
    assert_eq!(plain.limits(), [7000.0]);
    let node = &plain.nodes()[1];
    assert_eq!(
        (&*node.name, node.base_w, node.max_w),
        ("n2", 500.0, Some(6000.0))
    );
    for text in [
        format!("\u{feff}{}", RACK.replace('\n', "\r\n")),
        RACK.replace("7kW", "7 KW"),
        RACK.replace("\"7kW\"", "7_000"),
        RACK.replace("\"7kW\"", "7e3"),
        RACK.replace("0.95", "\"95%\""),
        RACK.replace("[\"rack1\"]", "\"rack1\""),
        RACK.replace("\"n[1-2]\"", "[\"n1\", \"n2\"]"),
    ] {
        assert_eq!(
            read(&[("t.toml", &text)]).unwrap().topology,
            plain,
            "{text}"
        );
    }
}

#[test]
fn every_fault_of_a_toml_file_is_reported_once_with_its_line() {
    let text = r#"[[domain]]
name = "row"
parents = ["rack"]
limt = "5kW"
[[domain]]
name = "rack"
parents = ["row"]
limit = "7kA"
efficiency = 95
[[domain]]
name = "row"
[[nodes]]
names = "n[1-40]"
parents = ["rack",
           "rakc"]
[[nodes]]
names = "n[31-50]"
base_load = "2kW"
max_load = "1kW"
"#;
    let expected = [
        (4, "write limit"),
        (7, "cycle rack -> row -> rack"),
        (8, "is not a power"),
        (9, "efficiency must be"),
        (11, "duplicate domain row, first on line 2"),
        (15, "unknown parent \"rakc\""),
        (16, "parents is missing"),
        (17, "below the base load"),
        (17, "duplicate node n[31-40], first on line 13"),
    ];
    assert_faults(&[("t.toml", text)], &expected);
}

#[test]
fn an_empty_or_broken_file_is_no_topology() {
    assert_faults(&[("t.toml", "")], &[(1, "no nodes")]);
    assert_faults(
        &[("t.json", &hall()), ("devices.json", "[]")],
        &[(1, "no device specs")],
    );
    for (name, text) in [
        ("t.toml", "\n[[domain]\n"),
        ("t.json", "{\n\"Entities\": ["),
    ] {
        assert!(matches!(read(&[(name, text)]), Err(TopologyError::Syntax(at)) if at.line == 2));
    }
}

fn watts(value: u32) -> Value {
    json!({"PowerValue": {"Value": value, "Type": "W"}})
}

fn hall() -> String {
    let tray = |name| json!({"Name": name, "Type": "ComputerSystem", "Model": "Tray"});
    let shelf = |name| json!({"Name": name, "Type": "PowerSupply", "Model": "PowerSupply96_9000W"});
    json!({
        "Entities": [
            {"Name": "grid", "Type": "PowerDomain",
             "Constraints": {"PowerValue": {"Value": 50, "Type": "kVA"}, "PowerFactor": 0.9}},
            {"Name": "pdu", "Type": "PowerDistribution", "Model": "FloorPDU97",
             "OperatingLimit": watts(30_000), "StaticLoad": watts(400)},
            shelf("s1"), shelf("s2"), tray("t1"), tray("t2"), tray("spare"),
        ],
        "Topology": {"Name": "hall", "Entities": [
            {"Name": "grid", "FeedTag": "grid", "Children": ["pdu"]},
            {"Name": "pdu", "FeedTag": "pdu", "OperatingLimit": watts(35_000), "Children": ["s1", "s2"]},
            {"Name": "s1", "OperatingLimit": watts(12_000), "Children": ["t1", "t2"]},
            {"Name": "s2", "OperatingLimit": watts(8000), "Children": ["t1", "t2"]},
        ]},
    })
    .to_string()
}

#[test]
fn dps_limits_come_from_entities_relations_and_model_names() {
    let file = read(&[("t.json", &hall())]).unwrap();
    let topology = &file.topology;
    assert_eq!(topology.limits(), [45_000.0, 35_000.0, 9000.0, 8000.0]);
    let efficiencies = topology.domains().iter().map(|domain| domain.efficiency);
    assert_eq!(Vec::from_iter(efficiencies), [1.0, 0.97, 0.96, 0.96]);
    assert_eq!(topology.domains()[1].base_w, 400.0);
    assert_eq!(
        Vec::from_iter(topology.nodes().iter().map(|n| n.parents.len())),
        [2, 2]
    );
    let warnings = Vec::from_iter(file.warnings.iter().map(|w| &w.message));
    assert!(
        warnings[0].contains("no base load") && warnings[1].contains("spare"),
        "{warnings:?}"
    );
}

#[test]
fn device_specs_give_ratings_and_base_loads() {
    let specs = json!([
        {"type": "PowerDomain", "spec": {"efficiencyFactor": 0.98}},
        {"type": "PowerSupply", "model": "PowerSupply96_9000W", "spec": {"maxLoadWatts": 8500}},
        {"type": "GPU", "model": "G", "spec": {"minLoadWatts": 150, "maxLoadWatts": 1000}},
        {"type": "ComputerSystem", "model": "Tray",
         "spec": {"maxLoadWatts": 5200, "devices": [{"type": "GPU", "model": "G", "count": 4}]}},
    ]);
    // JSON is YAML too.
    let names = if cfg!(feature = "yaml") {
        &["devices.json", "devices.yaml"][..]
    } else {
        &["devices.json"]
    };
    for name in names {
        let file = read(&[("t.json", &hall()), (name, &specs.to_string())]).unwrap();
        assert_eq!(file.topology.limits()[2..], [8500.0, 8000.0]);
        assert_eq!(file.topology.domains()[0].efficiency, 0.98);
        let node = &file.topology.nodes()[0];
        assert_eq!((node.base_w, node.max_w), (1200.0, Some(5200.0)));
        let (min_w, max_w) = (600.0, 4000.0);
        assert_eq!(file.gpus[0], Some(GpuSpec { min_w, max_w }));
    }
}

#[test]
fn every_fault_of_a_dps_file_is_reported_with_its_line() {
    let text = r#"{"Entities": [
  {"Name": "a", "Type": "PowerDomain", "OperatingLimt": 5},
  {"Name": "b", "Type": "PowerDomain", "Constraints": {"PowerValue": {"Value": 32, "Type": "A"}}},
  {"Name": "n", "Type": "ComputerSystem", "Location": "aisle 4"},
  {"Name": "a", "Type": "PowerDomain"}],
 "Topology": {"Name": "t", "Entities": [
  {"Name": "a", "Children": ["b"]},
  {"Name": "b", "Children": ["a", "n",
                             "n", "ghost"]},
  {"Name": "phantom"}]}}"#;
    let expected = [
        (2, "write OperatingLimit"),
        (3, "kVA"),
        (5, "duplicate entity a, first on line 2"),
        (7, "cycle b -> a -> b"),
        (9, "duplicate child n of b"),
        (9, "unknown entity \"ghost\""),
        (10, "unknown entity \"phantom\""),
    ];
    assert_faults(&[("t.json", text)], &expected);
}
