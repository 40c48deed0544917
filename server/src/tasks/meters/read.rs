//! One reading of a meter, from a command or from Prometheus.

use std::io;
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use api::http::{self, TlsError};
use host::config::MeterConfig;
use host::input::decode;
use libpower::text::quote;
use libpower::units::parse_power;
use serde::Deserialize;
use slurm::commands::output_within;

const TIME_LIMIT: Duration = Duration::from_secs(30);

/// Every user can see these messages, so they leave out what the meter said, which could hold a password.
#[derive(Debug, thiserror::Error)]
pub enum MeterError {
    #[error("the server could not start a thread to read it")]
    NoThread,
    #[error("its command cannot be run: {0}")]
    Spawn(#[from] io::Error),
    #[error("its command did not finish within {} s", TIME_LIMIT.as_secs())]
    Timeout,
    #[error("its command failed with {0}; gpupowerd's log has what it said")]
    Failed(ExitStatus, String),
    #[error("its answer is not one number of watts; gpupowerd's log has it")]
    NotWatts(String),
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error("Prometheus does not answer; gpupowerd's log says more")]
    Unreachable(String),
    #[error("Prometheus refuses the query; gpupowerd's log says why")]
    Refused(String),
    #[error("its query finds no series, so the exporter may be down or the query misspelt")]
    NoSeries,
    #[error("its query gives {0} series and must give one; add up the right ones with sum()")]
    ManySeries(usize),
}

impl MeterError {
    /// For the log alone.
    pub fn details(&self) -> &str {
        match self {
            MeterError::Failed(_, text)
            | MeterError::NotWatts(text)
            | MeterError::Unreachable(text)
            | MeterError::Refused(text) => text.trim(),
            _ => "",
        }
    }
}

pub fn read(meter: &MeterConfig) -> Result<f64, MeterError> {
    match meter {
        MeterConfig::Command { program, arguments } => run(program, arguments),
        MeterConfig::Prometheus { url, query, tls_ca } => ask(url, query, tls_ca.as_deref()),
    }
}

/// The ledger judges whether a number such as -1 can be true.
fn watts(text: &str) -> Result<f64, MeterError> {
    let watts = text.trim().parse().or_else(|_| parse_power(text));
    watts.map_err(|_| MeterError::NotWatts(quote(text.trim())))
}

fn run(program: &Path, arguments: &[String]) -> Result<f64, MeterError> {
    let mut command = Command::new(program);
    command.args(arguments);
    let output = output_within(command, TIME_LIMIT)?.ok_or(MeterError::Timeout)?;
    if !output.status.success() {
        return Err(MeterError::Failed(output.status, decode(&output.stderr)));
    }
    watts(&decode(&output.stdout))
}

#[derive(Deserialize)]
struct Answer {
    data: Data,
}

/// A sample is a time and a value.
#[derive(Deserialize)]
#[serde(tag = "resultType", content = "result", rename_all = "lowercase")]
enum Data {
    Scalar((f64, String)),
    Vector(Vec<Series>),
}

#[derive(Deserialize)]
struct Series {
    value: (f64, String),
}

fn ask(url: &str, query: &str, tls_ca: Option<&Path>) -> Result<f64, MeterError> {
    let request = http::agent(url, tls_ca)?.get(format!("{url}/api/v1/query"));
    let request = request.query("query", query).config();
    let reply = request.timeout_global(Some(TIME_LIMIT)).build().call();
    let answer = reply.and_then(|mut it| Ok((it.status(), it.body_mut().read_to_string()?)));
    let (status, text) = answer.map_err(|error| MeterError::Unreachable(error.to_string()))?;
    if !status.is_success() {
        return Err(MeterError::Refused(format!("{status}: {text}")));
    }
    match serde_json::from_str(&text).map(|answer: Answer| answer.data) {
        Ok(Data::Scalar((_, value))) => watts(&value),
        Ok(Data::Vector(all)) => match &all[..] {
            [] => Err(MeterError::NoSeries),
            [one] => watts(&one.value.1),
            _ => Err(MeterError::ManySeries(all.len())),
        },
        Err(_) => Err(MeterError::NotWatts(quote(&text))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn watts_come_as_scripts_print_them() {
        for text in ["3400\n", " 3400.0\r\n", "3.4 kW\n", "3400W", "3.4e3"] {
            assert_eq!(watts(text).unwrap(), 3400.0);
        }
        for text in ["", "3,400", "1700\n1700\n", "85%"] {
            assert!(watts(text).is_err(), "{text}");
        }
    }
}
