//! The program's exit status for each form of its command line.

use std::process::{Command, Output};

fn run(context: Option<&str>, words: &str) -> Output {
    Command::new(env!("CARGO_BIN_EXE_gpupower-hook"))
        .args(words.split_whitespace())
        .env_clear()
        .envs(context.map(|context| ("SLURM_SCRIPT_CONTEXT", context)))
        .output()
        .expect("the program starts")
}

#[test]
fn bad_arguments_fail_a_command_and_never_a_hook() {
    for words in [
        "",
        "--json",
        "--nonsense",
        "--config",
        "probe agent",
        "probe=1",
        "--config=",
    ] {
        let command = run(None, words);
        assert_eq!(command.status.code(), Some(2), "{words}");
        assert!(!command.stderr.is_empty(), "{words}");
        assert!(
            run(Some("prolog_slurmd"), words).status.success(),
            "{words}"
        );
    }
}

#[test]
fn help_and_version_are_answers() {
    for words in ["-h", "--help", "-V", "--version", "agent --help"] {
        let output = run(None, words);
        assert!(output.status.success(), "{words}");
        assert!(String::from_utf8_lossy(&output.stdout).contains("gpupower-hook"));
    }
}

#[test]
fn options_may_come_anywhere_and_the_last_one_counts() {
    let output = run(
        None,
        "--config /none/a --node=n1 probe --json --config=/none/b",
    );
    assert!(String::from_utf8_lossy(&output.stderr).contains("/none/b"));
}
