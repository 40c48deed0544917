//! Runs the cases in `cases/`. A case is:
//!
//! ```text
//! == its title
//! > SEVERITY KIND NODES FILE:LINE     one line for each finding, in order
//! ~ text                              that the report must hold
//! + text                              that the patch must write; no error or warning may be left
//! ! reason                            why tests/test_gres_against_slurm.py cannot try it
//! -- FILE                             and its lines
//! ```

use super::Site;

fn run(cases: &str) {
    let mut failures = Vec::new();
    for case in format!("\n{cases}").split("\n== ").skip(1) {
        let (head, _) = case.split_once("\n-- ").unwrap();
        let marked = |mark| head.lines().filter_map(move |line| line.strip_prefix(mark));
        let site = Site::new(case);
        let report = String::from_utf8(site.check(&[]).stdout).unwrap();
        let verdicts = site.verdicts();
        if !verdicts.iter().eq(marked("> ")) || !marked("~ ").all(|text| report.contains(text)) {
            failures.push(format!("== {head}\ngot {verdicts:#?}\n{report}"));
        } else if marked("+ ").next().is_some() {
            let diff = String::from_utf8(site.check(&["--diff"]).stdout).unwrap();
            let writes = |text| {
                diff.lines()
                    .any(|line| line.starts_with(['+', '-']) && line.contains(text))
            };
            site.apply_patch();
            let left = site.verdicts();
            if !marked("+ ").all(writes) || left.iter().any(|left| !left.starts_with("advice")) {
                failures.push(format!("== {head}\nleft {left:#?}\n{diff}"));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn valid_configurations_raise_no_error_or_warning() {
    run(include_str!("cases/valid.txt"));
}

#[test]
fn faults_of_syntax_and_node_names() {
    run(include_str!("cases/syntax.txt"));
}

#[test]
fn faults_of_types_counts_and_settings() {
    run(include_str!("cases/config.txt"));
}

#[test]
fn faults_that_need_evidence() {
    run(include_str!("cases/evidence.txt"));
}
