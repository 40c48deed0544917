//! `gpupower fit` and the topology commands that need no server.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::{Value, json};

fn example(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../slurm-conf-examples")
        .join(name)
}

/// Runs in a folder that holds these files. The first is also standard input.
fn gpupower(args: &str, files: &[(&str, &str)]) -> (i32, String, String) {
    let folder = tempfile::tempdir().expect("a temporary folder");
    for (name, text) in files {
        std::fs::write(folder.path().join(name), text).expect("a writable folder");
    }
    let Output {
        status,
        stdout,
        stderr,
    } = Command::new(env!("CARGO_BIN_EXE_gpupower"))
        .args(args.split(' '))
        .current_dir(&folder)
        .stdin(std::fs::File::open(folder.path().join(files[0].0)).expect("just written"))
        .output()
        .expect("a built gpupower");
    let text = |bytes| String::from_utf8(bytes).expect("UTF-8");
    (
        status.code().expect("no signal"),
        text(stdout),
        text(stderr),
    )
}

fn parse(text: &str) -> Value {
    serde_json::from_str(text).expect("JSON")
}

fn case(limit_w: f64) -> String {
    json!({
        "domains": [{"name": "rack1", "limit_w": limit_w, "efficiency": 1.0, "parents": []}],
        "nodes": [{"name": "n1", "base_w": 500.5, "parents": ["rack1"]}],
        "gpus": [
            {"node": "n1", "group": 8, "priority": 1.0, "floor_w": 299.5, "target_w": 700},
            {"node": "n1", "group": "job7", "priority": 0, "floor_w": 350, "target_w": 700.9},
        ],
    })
    .to_string()
}

#[test]
fn fit_gives_caps_in_input_order_from_a_file_or_standard_input() {
    for args in ["fit --json case.json", "-o json fit -"] {
        let (status, out, _) =
            gpupower(args, &[("case.json", &format!("\u{feff}{}", case(1700.5)))]);
        let answer = parse(&out);
        assert_eq!((status, &answer["caps_w"]), (0, &json!([500, 700])));
        assert_eq!(answer["limited_by"], json!(["rack1", null]));
        assert!(answer["solve_us"].as_u64().unwrap() > 0);
    }
}

#[test]
fn fit_names_the_domain_where_floors_do_not_fit() {
    let (status, out, _) = gpupower("fit -", &[("case.json", &case(1100.0))]);
    assert_eq!(status, 1);
    assert!(out.contains("do not fit in rack1: 51 W missing"), "{out}");
}

#[test]
fn fit_says_where_its_input_is_bad() {
    for (from, to, words) in [
        ("limit_w", "limit", "unknown field `limit`"),
        (
            "\"node\":\"n1\"",
            "\"node\":\"n2\"",
            "gpus[1]: unknown node \"n2\"",
        ),
        (
            "[\"rack1\"]",
            "[\"rack2\"]",
            "nodes[0]: unknown parent \"rack2\"",
        ),
        ("[]", "[\"rack1\"]", "domains[0]: cycle rack1 -> rack1"),
        ("350", "800", "gpus[1]: floor_w 800 is above target_w"),
        (
            "\"priority\":0",
            "\"priority\":-1",
            "gpus[1]: priority -1 is out of range",
        ),
        ("350", "-1", "gpus[1]: floor_w -1 is out of range"),
        (
            "\"group\":8",
            "\"group\":\"job7\"",
            "a group has one priority",
        ),
    ] {
        let (status, _, error) =
            gpupower("fit c.json", &[("c.json", &case(2e3).replace(from, to))]);
        assert!(
            status == 2 && error.contains("c.json: ") && error.contains(words),
            "{error}"
        );
    }
}

#[test]
fn the_examples_are_valid_and_are_found_through_the_config() {
    for name in ["topology.toml", "topology.json"] {
        let config = format!("[server]\ntopology = {:?}", example(name));
        let (status, out, _) = gpupower("--config c topology validate --json", &[("c", &config)]);
        assert_eq!((status, &parse(&out)["warnings"]), (0, &json!([])), "{out}");
    }
}

const RACK: &str = r#"[[domain]]
name = "rack"
limit = "7kW"
[[nodes]]
names = "n[1-2]"
parents = ["rack"]
"#;

#[test]
fn validate_says_what_the_file_tells_about_floors() {
    for (keys, expected_status, fit) in [
        ("base_load = 500", 0, json!(null)),
        ("max_load = 3500", 0, json!(true)),
        ("max_load = 3501", 0, json!(null)),
        ("base_load = 3501", 1, json!(false)),
    ] {
        let (status, out, _) = gpupower(
            "topology validate t --json",
            &[("t", &format!("{RACK}{keys}"))],
        );
        assert_eq!(
            (status, &parse(&out)["floors_fit"]),
            (expected_status, &fit),
            "{keys}"
        );
    }
}

#[test]
fn validate_takes_floors_from_device_specs() {
    let specs = "- type: GPU\n  model: G\n  spec:\n    minLoadWatts: 200\n    maxLoadWatts: 1200\n\
        - {type: ComputerSystem, model: HGX_8GPU, spec: {devices: [{type: GPU, model: G, count: 8}]}}";
    let topology = std::fs::read_to_string(example("topology.json")).unwrap();
    let files = [("t.json", &*topology), ("specs.yaml", specs)];
    let (status, out, _) = gpupower("topology validate t.json --devices specs.yaml", &files);
    assert!(
        status == 1 && out.contains("do not fit in pdu-a: 2000 W missing"),
        "{out}"
    );
}

#[test]
fn validate_tells_faults_from_unreadable_input() {
    let faulty = RACK.replace("[\"rack\"]", "[\"row\"]");
    let (status, out, _) = gpupower("topology validate t", &[("t", &faulty)]);
    assert!(
        status == 1 && out.starts_with("t:6: unknown parent \"row\""),
        "{out}"
    );
    for args in ["topology validate t", "topology validate missing"] {
        assert_eq!(gpupower(args, &[("t", "[[")]).0, 2);
    }
}

#[test]
fn show_draws_what_has_several_parents_once() {
    let topology = std::fs::read_to_string(example("topology.toml")).unwrap();
    let (_, out, _) = gpupower("topology show t", &[("t", &topology)]);
    let expected = "
                    LIMIT  ALLOTTED  DRAW  HEADROOM
row1              24000 W    5685 W     -   18315 W
└─ feed-a,feed-b  22000 W    2843 W     -   16315 W  each of 2; redundant
   ├─ rack1       11000 W    2700 W     -    8300 W  efficiency 0.95; split over feed-a,feed-b
   │  └─ n[1-2]              2400 W     -            2 nodes
   └─ rack2       11000 W    2700 W     -    8300 W  efficiency 0.95; split over feed-a,feed-b
      └─ n[3-4]              2400 W     -            2 nodes
";
    assert_eq!(format!("\n{out}"), expected);
}
