//! The `[meters.DOMAIN]` sections: where a domain's real load is read.

use std::path::PathBuf;

use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "MeterSection")]
pub enum MeterConfig {
    /// It prints watts.
    Command {
        program: PathBuf,
        arguments: Vec<String>,
    },
    Prometheus {
        url: String,
        query: String,
        tls_ca: Option<PathBuf>,
    },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct MeterSection {
    command: Option<Vec<String>>,
    prometheus: Option<String>,
    query: Option<String>,
    tls_ca: Option<PathBuf>,
}

impl TryFrom<MeterSection> for MeterConfig {
    type Error = &'static str;

    fn try_from(section: MeterSection) -> Result<MeterConfig, &'static str> {
        let tls_ca = section.tls_ca;
        match (
            section.command.as_deref(),
            section.prometheus,
            section.query,
        ) {
            (Some([program, arguments @ ..]), None, None) => Ok(MeterConfig::Command {
                program: program.into(),
                arguments: arguments.to_vec(),
            }),
            (None, Some(url), Some(query)) => {
                if !url.starts_with("http://") && !url.starts_with("https://") {
                    return Err("a meter's prometheus is an address, such as \"http://mon:9090\"");
                }
                let url = url.trim_end_matches('/').to_owned();
                Ok(MeterConfig::Prometheus { url, query, tls_ca })
            }
            _ => Err(
                "a meter needs either command = [\"PROGRAM\", \"ARGUMENT\"], or both prometheus and query",
            ),
        }
    }
}

impl MeterConfig {
    /// A program's bare name is looked for on the PATH.
    pub(super) fn path(&mut self) -> Option<&mut PathBuf> {
        match self {
            MeterConfig::Command { program, .. } => {
                (program.components().count() > 1).then_some(program)
            }
            MeterConfig::Prometheus { tls_ca, .. } => tls_ca.as_mut(),
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::config::tests::parse;

    #[test]
    fn a_meter_has_one_source() {
        for keys in [
            "",
            "command = []",
            "prometheus = 'http://a'",
            "command = ['a']\nquery = 'b'",
        ] {
            let error = parse(&format!("\n[meters.rack]\n{keys}")).unwrap_err();
            assert!(error.contains("line 2: a meter needs either"), "{error}");
        }
    }
}
