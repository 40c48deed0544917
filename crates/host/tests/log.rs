//! The log is global to a process, so each test runs this program again and reads what it wrote.

#![cfg(feature = "log")]

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};

use gpupower_host::config::LogLevel;
use gpupower_host::log::{self, LastError};

#[test]
#[ignore = "the other tests run it as their child"]
fn child() {
    log::init("program");
    tracing::debug!("hidden by default");
    tracing::info!(job = 7, "before the config");
    log::set_level(LogLevel::Warn);
    tracing::info!("hidden by the config");
    tracing::error!("two\nlines");
    let mut last = LastError::default();
    for error in ["a", "a", "b"] {
        last.warn(error);
    }
    assert!(last.clear() && !last.clear());
    last.warn("b");
}

fn run_child(variable: &str, value: &str, stderr: impl Into<Stdio>) {
    let output = Command::new(std::env::current_exe().expect("this program"))
        .args(["--ignored", "--exact", "child"])
        .env_clear()
        .env(variable, value)
        .stderr(stderr)
        .output();
    assert!(output.expect("a child").status.success());
}

/// `STDERR` in the value stands for the device and inode of the child's standard error.
fn log_with(variable: &str, value: &str) -> String {
    let file = tempfile::NamedTempFile::new().expect("a file");
    let metadata = fs::metadata(&file).expect("its metadata");
    let value = value.replace("STDERR", &format!("{}:{}", metadata.dev(), metadata.ino()));
    run_child(variable, &value, file.reopen().expect("a second handle"));
    fs::read_to_string(file).expect("the log")
}

const PLAIN: &str =
    "program: before the config job=7\nprogram: two\nlines\nprogram: a\nprogram: b\nprogram: b\n";

#[test]
fn only_the_journal_gets_priorities() {
    assert_eq!(log_with("JOURNAL_STREAM", "1:1"), PLAIN);
    assert_eq!(
        log_with("JOURNAL_STREAM", "STDERR"),
        "<6>program: before the config job=7\n<3>program: two\n<3>lines\n\
         <4>program: a\n<4>program: b\n<4>program: b\n"
    );
}

#[test]
fn rust_log_overrides_the_config() {
    assert_eq!(log_with("RUST_LOG", "error"), "program: two\nlines\n");
    assert_eq!(log_with("RUST_LOG", "debug").matches("hidden").count(), 2);
    for idle in ["", "other_program=trace", "a=b=c"] {
        assert_eq!(log_with("RUST_LOG", idle), PLAIN, "{idle}");
    }
}

#[test]
fn a_log_that_cannot_be_written_stops_nothing() {
    let (reader, writer) = std::io::pipe().expect("a pipe");
    drop(reader);
    run_child("RUST_LOG", "info", writer);
    run_child("RUST_LOG", "info", File::open("/dev/null").expect("a file"));
}
